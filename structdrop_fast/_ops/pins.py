"""Pinning the route of masked convolutions, and carrying a pin from a call to its backward pass."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

import torch
from torch import Tensor

from .._keys import check_choice
from .._keys.state import is_exporting

FUSED, UNFUSED = ROUTES = ("fused", "unfused")
_CODES = (None, *ROUTES)

_pinned: contextvars.ContextVar[str | None] = contextvars.ContextVar("structdrop_route", default=None)


@contextlib.contextmanager
def use_route(name: str) -> Iterator[None]:
    """Run every masked convolution in this context, and later its backward pass, on one route.

    "fused" is the package's own convolution, wherever it supports the call. "unfused" is the mask kernel followed by
    PyTorch's convolution. This overrides the variable STRUCTDROP_ROUTE.
    """
    token = _pinned.set(check_choice("route", name, ROUTES))
    try:
        yield
    finally:
        _pinned.reset(token)


def pinned() -> str | None:
    name = _pinned.get()
    if name is None and (variable := os.environ.get("STRUCTDROP_ROUTE")):
        return check_choice("STRUCTDROP_ROUTE", variable, ROUTES)
    return name


def capture(state: Tensor) -> Tensor | None:
    """The pin as a tensor for autograd to keep, since backward may run after the context or in another thread.

    A compiled graph reads the pin each time it runs. `state` only keeps that from being folded into a constant.
    """
    if torch.compiler.is_compiling():
        return None if is_exporting() else _current_pin(state)
    return None if pinned() is None else _encode()


def restore(pin: Tensor | None) -> contextlib.AbstractContextManager[None]:
    name = None if pin is None else _CODES[int(pin)]
    return contextlib.nullcontext() if name is None else use_route(name)


def _encode() -> Tensor:
    return torch.tensor(_CODES.index(pinned()), device="cpu")


@torch.library.custom_op("structdrop::current_pin", mutates_args=())
def _current_pin(state: Tensor) -> Tensor:
    return _encode()


@_current_pin.register_fake
def _(state: Tensor) -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")
