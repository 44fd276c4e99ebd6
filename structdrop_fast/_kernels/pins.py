"""Pinning the route of masked convolutions."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

from .._keys import check_choice

FUSED, UNFUSED = ROUTES = ("fused", "unfused")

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


def named() -> str | None:
    """What `use_route` or the variable says, unchecked."""
    return _pinned.get() or os.environ.get("STRUCTDROP_ROUTE") or None


def pinned() -> str | None:
    return (name := named()) and check_choice("STRUCTDROP_ROUTE", name, ROUTES)
