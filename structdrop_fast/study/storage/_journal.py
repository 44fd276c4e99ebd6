"""A log of finished steps, from which a killed run carries on: a line that names the job, then JSON lines."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .._errors import CommandError

_MARK = b"structdrop_fast.journal 1 "


class Journal:
    def __init__(self, file: IO[bytes], header: bytes) -> None:
        self._file = file
        file.seek(0)
        first = file.readline(len(header))
        self.discarded = first != header and first.endswith(b"\n")  # whether another job's steps were here
        if first != header:
            file.truncate(0)
            file.write(header)
            file.flush()
        self._start = len(header)

    def replay(self) -> Iterator[Any]:
        """The steps so far. A line that a kill or a power cut left unfinished is cut off, with all after it."""
        end = self._file.seek(self._start)
        for line in iter(self._file.readline, b""):
            try:
                step = json.loads(line[: line.index(b"\n")])
            except ValueError:
                break
            end += len(line)
            yield step
        self._file.truncate(end)

    def append(self, step: Any) -> None:
        self._file.write(f"{json.dumps(step)}\n".encode())
        self._file.flush()


@contextlib.contextmanager
def journal(path: Path, job: str) -> Iterator[Journal]:
    """The journal of `job`, a digest of all that decides its steps. It is removed unless the block raises."""
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            busy = os.fstat(file.fileno()).st_nlink == 0  # its holder finished since it was opened
        except BlockingIOError:
            busy = True
        if busy:
            raise CommandError(f"another process is writing {path}")
        file.seek(0)
        if not _MARK.startswith(file.read(len(_MARK)).rstrip(b"\0")):
            raise CommandError(f"{path} is in the way, and is not from this release of structdrop; move or delete it")
        yield Journal(file, _MARK + f"{job}\n".encode())
        path.unlink(missing_ok=True)
