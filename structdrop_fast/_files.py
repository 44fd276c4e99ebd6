"""Files and folders that appear whole or not at all: each is written under another name, and then renamed."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL_FILES = ".*.partial-*"  # matches those that `atomic` is writing, or was writing when it was killed


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` when the block ends without an exception."""
    partial = partial_of(path.with_name(f".{path.name}"))
    try:
        with partial.open("xb") as file:
            yield file
        commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def partial_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial-{secrets.token_hex(4)}")


def commit(partial: Path, path: Path) -> None:
    """Renames a file, or a folder of files, once its content is on the disk."""
    for written in (*partial.glob("*"), partial):
        sync(written)
    partial.replace(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
