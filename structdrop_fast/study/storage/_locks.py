"""Locks on folders. The system releases one when its process dies, so none is ever stale."""

import contextlib
import fcntl
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ._formats import is_partial

FILE_NAME = ".lock"


@contextlib.contextmanager
def lock(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yields whether the lock is held. Only its holder writes there, so partial files are debris, and are removed."""
    with (folder / FILE_NAME).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except BlockingIOError:
            held = False
        if held:
            for path in filter(is_partial, folder.iterdir()):
                path.unlink()
        yield held


def share(jobs: Mapping[Path, Callable[[], None]]) -> None:
    """Runs each job under its folder's lock, leaving for last those that another process is working on.

    A job must return quickly if its work is done, and take up what a killed process has left.
    """
    busy = []
    for folder, job in jobs.items():
        folder.mkdir(parents=True, exist_ok=True)
        with lock(folder, wait=False) as held:
            if held:
                job()
            else:
                busy.append(folder)
    for folder in busy:
        print(f"waiting for the process that works on {folder}", file=sys.stderr)
        with lock(folder):
            jobs[folder]()
