"""`structdrop info`. It is for diagnosing broken installations, so a failure is reported and never raised."""

import functools
import importlib.metadata
import platform
from collections.abc import Callable

import torch

from ..._kernels import select
from ..._version import __version__

_PACKAGES = ("numpy", "triton", "torchvision", "scikit-learn", "matplotlib", "pillow", "tifffile", "jinja2", "tqdm")


def report() -> str:
    sections: dict[str, dict[str, Callable[[], str]]] = {
        "Versions": {
            "structdrop_fast": lambda: __version__,
            "Python": platform.python_version,
            "torch": lambda: torch.__version__,
            **{name: functools.partial(_version, name) for name in _PACKAGES},
        },
        "Backends": {name: functools.partial(_backend, name) for name in select.BACKENDS},
        "Machine": {
            "system": lambda: f"{platform.system()} {platform.machine()}",
            "instruction set": _instruction_set,
            "threads": lambda: str(torch.get_num_threads()),
            "CUDA devices": _cuda_devices,
        },
    }
    return "\n\n".join(
        "\n".join([title, *(f"  {name:17}{_or_failure(ask)}" for name, ask in rows.items())])
        for title, rows in sections.items()
    )


def _or_failure(ask: Callable[[], str]) -> str:
    try:
        return ask()
    except Exception as error:
        return f"failed: {type(error).__name__}: {error}"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _backend(name: str) -> str:
    backend = select.load(name)
    reason = backend.missing()
    return backend.describe() if reason is None else f"missing: {reason}"


def _instruction_set() -> str:
    from ..._kernels.cpu import library

    torchs = f"torch uses {torch.backends.cpu.get_cpu_capability().lower()}"
    if select.load("cpu").missing() is not None:
        return f"none, as the cpu backend is missing; {torchs}"
    return f"{library.instruction_set()} (usable: {', '.join(library.usable())}); {torchs}"


def _cuda_devices() -> str:
    return ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())) or "none"
