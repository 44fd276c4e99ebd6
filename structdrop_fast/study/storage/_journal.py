"""The log from which a killed `predict` carries on: a line that names the job, then a line of JSON for each step."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .._errors import CommandError
from ._locks import lock_file

_MARK = b"structdrop_fast.journal 1 "

# For one image: its file's index, its name, and its outcome. That is its class's index, confidence, entropy and mutual
# information, or why it is unreadable.
Row = tuple[int, str | int, list[float] | str]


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

    def replay(self) -> Iterator[list[Row]]:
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

    def append(self, step: list[Row]) -> None:
        self._file.write(f"{json.dumps(step)}\n".encode())
        self._file.flush()


@contextlib.contextmanager
def journal(path: Path, job: str) -> Iterator[Journal]:
    """The journal of `job`, a digest of all that decides its steps. It is removed unless the block raises."""
    lock = path.with_name(f".{path.name}.lock")
    with lock_file(lock, path, wait=False), contextlib.ExitStack() as stack, path.open("a+b") as file:
        stack.callback(lock.unlink, missing_ok=True)
        file.seek(0)
        if not _MARK.startswith(file.read(len(_MARK)).rstrip(b"\0")):
            raise CommandError(f"{path} is in the way, and is not from this release of structdrop; move or delete it")
        yield Journal(file, _MARK + f"{job}\n".encode())
        path.unlink(missing_ok=True)
