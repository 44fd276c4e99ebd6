"""Autotuning's choices on disk. Each has a file of its own, so processes that write at once lose nothing.

The cache only saves time: an entry that cannot be read is measured again, and one that cannot be written is not kept.
"""

import contextlib
import functools
import hashlib
import json
import os
import platform
from pathlib import Path

import torch

from .._files import atomic
from .._version import __version__

FORMAT = 3


def load(device: torch.device, kind: str) -> str | None:
    header = _header(device, kind)
    try:
        entry = json.loads(_path(header).read_bytes())
    except (OSError, ValueError, RuntimeError):  # RuntimeError: there is no home folder, or the nesting is too deep
        return None
    fits = isinstance(entry, dict) and all(entry.get(name) == value for name, value in header.items())
    return entry["choice"] if fits and isinstance(entry.get("choice"), str) else None


def store(device: torch.device, kind: str, choice: str, seconds: dict[str, float]) -> None:
    header = _header(device, kind)
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(header)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            file.write(json.dumps(header | {"choice": choice, "seconds": seconds}, indent=1).encode())


def remove(device: torch.device, kind: str) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        _path(_header(device, kind)).unlink()


def folder() -> Path:
    if chosen := os.environ.get("STRUCTDROP_CACHE_DIR"):
        return Path(chosen).expanduser() / "routes"
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "structdrop_fast" / "routes"


@functools.cache
def machine(device: torch.device) -> dict[str, object]:
    """The device and the versions that a measurement holds for."""
    import triton

    name = platform.machine()
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        name = f"{card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} multiprocessors"
    return {
        "device": name,
        "structdrop_fast": __version__,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "interpreted": bool(triton.knobs.runtime.interpret),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None,
    }


def _header(device: torch.device, kind: str) -> dict[str, object]:
    return {"format": FORMAT, "machine": machine(device), "kind": kind}


def _path(header: dict[str, object]) -> Path:
    return folder() / f"{hashlib.sha256(json.dumps(header, sort_keys=True).encode()).hexdigest()[:32]}.json"
