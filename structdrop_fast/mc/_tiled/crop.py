"""Tells a network that crops from one that downscales: either may make 16 cells of a window of 32."""

from collections.abc import Callable

import torch
from torch import Tensor


def crop_of(run: Callable[[Tensor], Tensor], window: Tensor, axis: int) -> float | None:
    """The cells that `run` cuts off each end of `axis`, or None if that is unclear. `run` is a pass without dropout.

    From a window of 64, unpadded convolutions make 48 cells and a downscaling network 32. A network that crops to
    the middle half, or to a fixed size, shows when the input shifts: its output shifts as far.
    """
    blank = run(torch.zeros_like(window))
    size, cells = window.shape[axis], blank.shape[axis]
    if cells == size:
        return 0
    try:
        growth = run(torch.cat([window, window], axis)).shape[axis] - cells
    except (RuntimeError, ValueError, AssertionError):  # the model takes one size only
        growth = 0
    if growth > 0 and growth != cells:
        scale = round(growth / size) if growth > 0.7 * size else 1 / round(size / growth)
        return max(0, size - cells / scale) / 2 if abs(growth / size / scale - 1) < 0.15 else None
    if not 1 < cells < size:
        return 0 if growth else None
    noise = torch.rand(window.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(window)
    shift = 1 << (cells.bit_length() - 2)  # a power of two, as strides are
    before, after = ((run(x) - blank).movedim(axis, 0) for x in (noise, noise.roll(shift, axis)))
    as_crop, as_scale = ((after[k:] - before[: cells - k]).abs().mean() for k in (shift, shift * cells // size))
    if as_crop < as_scale / 2:
        return (size - cells) / 2
    return 0 if growth or as_scale < as_crop / 2 else None
