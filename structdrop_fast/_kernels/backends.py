"""The backends, and which of them serves a device."""

import contextlib
import contextvars
import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import cast

import torch

from .._keys import check_choice
from . import self_check
from .descriptions import Backend

NAMES = ("reference", "cpu", "triton", "cuda")
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

_forced: contextvars.ContextVar[str | None] = contextvars.ContextVar("structdrop_backend", default=None)
_fastest: dict[torch.device, Backend] = {}
_triton_works: dict[torch.device, bool] = {}


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__package__}.{name}"))


def forced() -> str | None:
    """The backend that `use_backend` names in this context."""
    return _forced.get()


def as_in_forward(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Restores a forward pass's `forced()` for its backward pass, which on a GPU runs in another thread."""
    return contextlib.nullcontext() if name is None else use_backend(name)


def choose(device: torch.device) -> Backend:
    """The backend for tensors on `device`: the one that `use_backend` names, or else the fastest."""
    name = _forced.get()
    if name is None:
        return _fastest.get(device) or _find_fastest(device)
    backend = load(name)
    if not backend.runs_on(device):
        raise RuntimeError(f"the {name} backend cannot run on {device.type} tensors ({backend.describe()})")
    return backend


def _find_fastest(device: torch.device) -> Backend:
    """A GPU backend must first pass its self-check. That waits for the device, so a graph capture postpones it."""
    postponed = capturing(device)
    reasons = []
    for name in _PREFERRED.get(device.type, ()):
        backend = load(name)
        reason = backend.missing()
        if reason is None and not backend.runs_on(device):
            reason = f"the {name} backend does not support {device}"
        if reason is None and device.type == "cuda" and not postponed:
            reason = failed_self_check(name, device)
        if reason is None:
            break
        reasons.append(reason)
    else:
        why = "; ".join(reasons) or "there are no kernels for this device"
        warnings.warn(f"structdrop_fast runs on the slow reference for {device.type} tensors: {why}", stacklevel=2)
        backend = load("reference")
    if not postponed:
        _fastest[device] = backend
    return backend


@functools.cache
def failed_self_check(name: str, device: torch.device) -> str | None:
    """Compare a backend with the reference, once for each device. Warn of a failure, and return it."""
    failure = self_check.failure(load(name), device)
    if failure is None:
        return None
    reason = f"the {name} backend failed its self-check on {device}: {failure}"
    warnings.warn(f"{reason}; structdrop_fast will not use it there", stacklevel=2)
    return reason


def triton_works(device: torch.device) -> bool:
    """Whether Triton's kernels launch on `device`. It can import and still fail, as it does without a C compiler."""
    if device not in _triton_works:
        if load("triton").missing() is not None or capturing(device):
            return False
        _triton_works[device] = device.type != "cuda" or failed_self_check("triton", device) is None
    return _triton_works[device]


def capturing(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every op in this context on one backend: "reference", "cpu", "triton" or "cuda".

    A backend that is missing, or that cannot take a tensor's device, raises; nothing falls back.
    """
    reason = load(check_choice("backend", name, NAMES)).missing()
    if reason is not None:
        raise RuntimeError(f"the {name} backend is not available: {reason}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)
