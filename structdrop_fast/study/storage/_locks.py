"""Locks on folders. The system releases one when its process dies, so none is ever stale."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock

from ..._files import PARTIAL_FILES
from .._errors import BusyError, say


@contextlib.contextmanager
def lock(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Makes the folder if need be. Only the holder writes there, so partial files are debris, and are removed."""
    folder.mkdir(parents=True, exist_ok=True)
    with lock_file(folder / ".lock", folder, wait=wait):
        for path in list(folder.glob(PARTIAL_FILES)):
            path.unlink()
        yield


def lock_file(path: Path, guarded: Path, *, wait: bool) -> contextlib.AbstractContextManager[object]:
    try:
        return filelock.FileLock(path).acquire(blocking=wait)
    except filelock.Timeout:
        raise BusyError(f"another process is working on {guarded}") from None


def share(jobs: Mapping[Path, Callable[[], None]]) -> None:
    """Runs each job under its folder's lock, leaving for last those that another process is working on.

    A job must return quickly if its work is done, and take up what a killed process has left.
    """
    busy = []
    for folder, job in jobs.items():
        try:
            with lock(folder, wait=False):
                job()
        except BusyError:
            busy.append(folder)
    for folder in busy:
        say(f"waiting for the process that works on {folder}")
        with lock(folder):
            jobs[folder]()
