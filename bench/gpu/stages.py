"""Stages are processes, so that a crash or a hang ends one stage and no more."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PASSED = "passed"


class Process:
    """Python with `arguments`, in a process group of its own, so that its compilers end with it."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._command, self._environment, self.log = [sys.executable, *arguments], environment, log
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "bufsize": 0}
            self._popen = subprocess.Popen(
                self._command, cwd=ROOT, env=self._environment, start_new_session=True, **streams
            )
        self._stopped = False

    def code(self) -> int | None:
        return self._popen.poll()

    def proceed(self) -> None:
        """Send the line that a waiting worker reads."""
        with contextlib.suppress(BrokenPipeError):
            self._popen.stdin.write(b"\n")

    def stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot end
            self._popen.wait(5)
        self._popen.stdin.close()


@dataclasses.dataclass
class Stage:
    """Ends with its process or, if there is a `ready` file, when the process has written that."""

    name: str
    process: Process
    limit: float  # seconds
    ready: Path | None = None
    restarts: int = 0  # after a crash
    status: str | None = None
    seconds: float = 0.0

    def update(self, seconds: float) -> None:
        self.seconds = seconds
        code = self.process.code()
        if code is None and self.ready is not None and self.ready.exists():
            self.status = PASSED
        elif code is not None or seconds > self.limit:
            self.process.stop()
            if code is None:
                self.status = "timed out"
            elif code >= 0:
                self.status = f"failed with exit status {code}" if code else PASSED
            elif self.restarts:
                self.restarts -= 1
                self.process.start()
            else:
                self.status = f"crashed with signal {-code}"


def as_they_end(stages: Sequence[Stage]) -> Iterator[Stage]:
    start, running = time.monotonic(), list(stages)
    while running:
        time.sleep(0.05)
        for stage in running[:]:
            stage.update(time.monotonic() - start)
            if stage.status is not None:
                running.remove(stage)
                yield stage
