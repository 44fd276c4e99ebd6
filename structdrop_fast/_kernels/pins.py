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

    A pin overrides the CPU's rule, and holds for compiled models without a recompile. A CUDA graph keeps the route that
    it was captured with. On a GPU a pin skips the trial, and so its check. A trial runs once for each kind of call, on
    random operands from a generator of its own:

    - A kind is the weight's shape, the geometry, types, layouts and fused parts, and the sizes of the map and the batch
      in powers of four, up to about 2**25 values. Skipping channels makes a kind of its own, by the rate in eighths.
    - It times the device alone. For small single layers outside a graph, where launching is most of the cost, try both
      pins.
    - A route that fails to launch or disagrees with the reference is dropped with a warning, and that is not cached. If
      both are, or memory runs out, the kind is unfused. An illegal memory access ends the process's use of CUDA.
    - During a capture, a kind without a choice is unfused. If the cache is read-only, choices last for the process.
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
