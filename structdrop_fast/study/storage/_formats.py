"""Files that appear whole or not at all, carry a format version, and load without running code."""

import contextlib
import hashlib
import json
import os
import pickle
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from .._errors import CommandError

VERSION = 1
_PREFIX = "structdrop_fast."


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that replaces `path` when the block ends without an exception."""
    partial = path.with_name(f".{path.name}.partial-{secrets.token_hex(4)}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_partial(path: Path) -> bool:
    """Whether this is a file that `atomic` is writing, or was writing when its process was killed."""
    return path.name.startswith(".") and ".partial-" in path.name


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def save_json(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format": _PREFIX + kind, "version": VERSION, **content}, indent=1, allow_nan=False)
    with atomic(path) as file:
        file.write(f"{text}\n".encode())


def load_json(path: Path, kind: str) -> dict[str, Any]:
    with reading(path, kind):
        return _checked(json.loads(path.read_bytes()), path, kind)


def save_tensors(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    with atomic(path) as file:
        torch.save({"format": _PREFIX + kind, "version": VERSION, **content}, file)


def load_tensors(path: Path, kind: str) -> dict[str, Any]:
    with reading(path, kind), path.open("rb") as file:
        with zipfile.ZipFile(file) as archive:
            records = {name.rpartition("/")[2] for name in archive.namelist()}
            if "data.pkl" not in records or "constants.pkl" in records:  # such as an .npz file, or TorchScript
                raise _foreign(path, kind)
            if archive.testzip() is not None:  # torch.load ignores the checksums
                raise ValueError("a checksum is wrong")
        file.seek(0)
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError("it holds more than tensors and plain values") from None
        return _checked(content, path, kind)


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turns whatever a missing or malformed file raises into a `CommandError` that names it."""
    try:
        yield
    except (CommandError, MemoryError):
        raise
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise CommandError(f"{path} is damaged, or is not a structdrop {kind} file: {cause}") from None


def _foreign(path: Path, kind: str) -> CommandError:
    return CommandError(f"{path} is not a structdrop {kind} file")


def _checked(content: Any, path: Path, kind: str) -> dict[str, Any]:
    if not isinstance(content, dict) or content.get("format") != _PREFIX + kind:
        raise _foreign(path, kind)
    if content["version"] != VERSION:
        raise CommandError(
            f"{path} has format version {content['version']}, and this release reads version {VERSION}: "
            "upgrade structdrop_fast"
        )
    return content
