"""Whether the CUDA library can run here, and why not."""

import torch

from ... import unbuilt
from . import library

OLDEST = (8, 0)


def missing() -> str | None:
    if not library.PATH.exists():
        return unbuilt.advice("CUDA", "put nvcc on PATH")
    try:
        versions = library.versions()
    except (OSError, AttributeError) as error:
        return f"the CUDA kernels do not load ({error}); reinstall the package"
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA"
    if not any(versions.driver):
        return "there is no GPU: no NVIDIA driver is installed"
    if versions.driver[0] < versions.toolkit[0]:
        return _old_driver(versions, f"{versions.toolkit[0]}.0")
    if not torch.cuda.is_available():
        return "there is no GPU: PyTorch sees no CUDA device"
    reasons = [unsupported(index) for index in range(torch.cuda.device_count())]
    return None if None in reasons else "; ".join(dict.fromkeys(filter(None, reasons)))


def unsupported(index: int | None) -> str | None:
    """Why a library that loads cannot run on one device, or None if it can."""
    capability = torch.cuda.get_device_capability(index)
    if capability < OLDEST:
        return f"the architecture {sm(capability)} is not supported; the CUDA kernels need {sm(OLDEST)} or newer"
    versions = library.versions()
    # Machine code runs on later devices of its own major version. Others need a driver that can compile the PTX.
    has_code = any(built[0] == capability[0] and built <= capability for built in versions.architectures)
    if not has_code and versions.driver < versions.toolkit:
        return _old_driver(versions, f"{dotted(versions.toolkit)} to compile them for {sm(capability)}")
    return None


def sm(capability: tuple[int, int]) -> str:
    return f"sm_{capability[0]}{capability[1]}"


def dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _old_driver(versions: library.Versions, needed: str) -> str:
    return (
        f"the NVIDIA driver is too old: it supports CUDA {dotted(versions.driver)}, and kernels built with CUDA "
        f"{dotted(versions.toolkit)} need {needed}; update it, or reinstall with an older nvcc"
    )
