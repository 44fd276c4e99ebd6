"""The backends, and the one place that chooses among them."""

import contextlib
import contextvars
import functools
import importlib
import warnings
from collections.abc import Iterator
from typing import Protocol, cast

import torch
from torch import Tensor

from .._keys import Activation, Mask, check_choice

NAMES = ("reference", "cpu", "triton", "cuda")
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton",)}

_forced: contextvars.ContextVar[str | None] = contextvars.ContextVar("structdrop_backend", default=None)


class Backend(Protocol):
    """A module of launchers. `_ops.launch` has checked their arguments, and no tensor is empty."""

    NAME: str

    def missing(self) -> str | None:
        """Why this backend cannot run on this machine, or None if it can."""

    def describe(self) -> str:
        """A line about a backend that is not missing."""

    def runs_on(self, device: torch.device) -> bool: ...

    def drop(
        self,
        x: Tensor,
        out: Tensor,
        channels_last: bool,
        mask: Mask | None,
        activation: Activation,
        scales: Tensor | None,
    ) -> None:
        """Write `reference._masks.drop(x, mask, activation)` to `out`, which may be `x`.

        Both are (rows, channels, *space), dense in that order or, if `channels_last`, as (rows, *space, channels).
        Output row r comes from input row r % len(x). `scales`, in float64, replaces `mask.scale` for each sample.
        """

    def count_dropped(self, mask: Mask) -> Tensor:
        """For each sample, in int64, the true cells of `reference._masks.dropped_cells(mask)`."""


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))


def choose(device: torch.device) -> Backend:
    """The backend for tensors on `device`: the one that `use_backend` names, or else the fastest."""
    name = _forced.get()
    if name is None:
        return _fastest(device)
    backend = load(name)
    if not backend.runs_on(device):
        raise RuntimeError(f"the {name} backend cannot run on {device.type} tensors ({backend.describe()})")
    return backend


@functools.cache
def _fastest(device: torch.device) -> Backend:
    reasons = []
    for name in _PREFERRED.get(device.type, ()):
        backend = load(name)
        reason = backend.missing()
        if reason is None and backend.runs_on(device):
            return backend
        reasons.append(reason or f"the {name} backend does not support {device}")
    why = "; ".join(reasons) or "there are no kernels for this device"
    warnings.warn(f"structdrop_fast runs on the slow reference for {device.type} tensors: {why}", stacklevel=2)
    return load("reference")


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
