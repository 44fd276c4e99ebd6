"""Files that carry a format version, and load without running code."""

import contextlib
import hashlib
import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar, cast

import torch

from ..._files import atomic
from .._errors import CommandError

VERSION = 1
_Content = TypeVar("_Content", bound=Mapping[str, object])


@dataclass(frozen=True)
class Format(Generic[_Content]):
    kind: str
    tensors: bool = False  # whether it is torch's archive, and not JSON

    def save(self, path: Path, content: _Content) -> None:
        marked = {"format": f"structdrop_fast.{self.kind}", "version": VERSION, **content}
        with atomic(path) as file:
            if self.tensors:
                torch.save(marked, file)
            else:
                file.write(f"{json.dumps(marked, indent=1, allow_nan=False)}\n".encode())

    def load(self, path: Path) -> _Content:
        """Only the format and version are checked, so take the rest apart under `reading`."""
        with self.reading(path):
            content = _load_tensors(path) if self.tensors else json.loads(path.read_bytes())
            if not isinstance(content, dict) or content.get("format") != f"structdrop_fast.{self.kind}":
                raise CommandError(f"{path} is not a structdrop {self.kind} file")
            if content["version"] != VERSION:
                found = f"{path} has format version {content['version']}"
                raise CommandError(f"{found}, and this release reads version {VERSION}: upgrade structdrop_fast")
        return cast(_Content, content)

    def matches(self, path: Path) -> bool:
        """Whether this archive claims to be of this format. If it is damaged, reading it as any will say so."""
        with contextlib.suppress(Exception):
            return torch.load(path, map_location="meta", weights_only=True)["format"] == f"structdrop_fast.{self.kind}"
        return False

    @contextlib.contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Turns whatever a missing or malformed file raises into a `CommandError` that names it."""
        try:
            yield
        except (CommandError, MemoryError):
            raise
        except OSError as error:
            raise CommandError(f"cannot read {path}: {error.strerror or error}") from None
        except Exception as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise CommandError(f"{path} is damaged, or is not a structdrop {self.kind} file: {cause}") from None


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _load_tensors(path: Path) -> object:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        records = {name.rpartition("/")[2] for name in archive.namelist()}
        if "data.pkl" not in records or "constants.pkl" in records:  # such as an .npz file, or TorchScript
            return None
        if archive.testzip() is not None:  # torch.load ignores the checksums
            raise ValueError("a checksum is wrong")
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError("it holds more than tensors and plain values") from None
