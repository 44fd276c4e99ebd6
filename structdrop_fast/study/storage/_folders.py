"""A run's folder. Its settings.json ties it to one command, one set of settings and one set of data."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from .._errors import CommandError
from . import _locks
from ._formats import Format
from ._results import Setting, Settings


class _Saved(TypedDict):
    command: str
    settings: Settings


SETTINGS = "settings.json"
NETWORKS = "networks"  # in a study. A new study may find some there, copied or trained beforehand.
_FORMAT = Format[_Saved]("settings")


def claim(folder: Path, command: str, settings: Settings) -> None:
    """Makes the folder, or checks that it was made in the same way."""
    check(folder, command, settings)
    if not (folder / SETTINGS).exists():
        with _locks.lock(folder):
            record(folder, command, settings)


@contextlib.contextmanager
def hold(folder: Path, command: str, settings: Settings) -> Iterator[None]:
    """`claim`, for one process alone. If that ends with nothing saved, the folder is free for other settings."""
    check(folder, command, settings)
    with _locks.lock(folder, wait=False):
        record(folder, command, settings)
        try:
            yield
        finally:
            if _entries(folder) == [SETTINGS]:
                (folder / SETTINGS).unlink()


def record(folder: Path, command: str, settings: Settings) -> None:
    """`claim`, for a caller that holds the folder's lock."""
    check(folder, command, settings)
    if not (folder / SETTINGS).exists():
        _FORMAT.save(folder / SETTINGS, {"command": command, "settings": settings})


def check(folder: Path, command: str, settings: Settings) -> None:
    """Raises if `claim` would, and writes nothing."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise CommandError(f"{folder} is not a folder")
    # Listed first: another process writes the settings before anything else.
    others = [name for name in _entries(folder) if (command, name) != ("study", NETWORKS)]
    if not (folder / SETTINGS).exists():
        if others:
            raise CommandError(f"{folder} holds {others[0]} but no {SETTINGS}; give --out a new or empty folder")
        return
    found, wanted = settings_of(folder, command), json.loads(json.dumps(settings))
    differences = [
        f"{name.replace('_', ' ')} ({_show(found.get(name))} there, {_show(wanted.get(name))} now)"
        for name in {**wanted, **found}
        if found.get(name) != wanted.get(name)
    ]
    if differences:
        keep = f"; to keep what still applies, copy {NETWORKS}/ there" if command == "study" else ""
        raise CommandError(f"{folder} was made with other settings: {'; '.join(differences)}. Use another --out{keep}")


def settings_of(folder: Path, command: str) -> Settings:
    content = _FORMAT.load(folder / SETTINGS)
    with _FORMAT.reading(folder / SETTINGS):
        if content["command"] != command:
            raise CommandError(f"{folder} belongs to structdrop {content['command']}, not to structdrop {command}")
        return dict(content["settings"])


def earlier_settings(folder: Path) -> Settings | None:
    """Those of the run that has begun in the folder, or of a network that was copied there."""
    for path in [*folder.glob(SETTINGS), *sorted(folder.glob(f"{NETWORKS}/*/{SETTINGS}"))]:
        with _FORMAT.reading(path):
            return dict(_FORMAT.load(path)["settings"])
    return None


def _entries(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def _show(value: Setting) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value)) or "none"
    return "none" if value is None else str(value)
