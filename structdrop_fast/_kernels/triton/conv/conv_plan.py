"""The convolutions that the Triton kernels take, and their tiles. This module imports without Triton.

Each kernel is a matrix product of (m, k) by (k, n) whose first operand is gathered from a channels-last map:

    kernel             m                 n                  k
    convolution        output pixels     output channels    taps x input channels
    input gradient     input pixels      input channels     taps x output channels
    weight gradient    input channels    output channels    output pixels, for one tap
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...descriptions import Conv

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MOST_PIXELS = 1 << 30  # pixels are numbered in 32 bits, and the values in them in 64
MANY_PIXELS = 1 << 14  # from here on, large tiles still fill a device
SPLIT_PROGRAMS = 512  # a weight gradient's sum is split until there are about this many programs,
LEAST_SPAN = 256  # but no further than this many pixels for each


@dataclass(frozen=True)
class Filter:
    """What is compiled into a kernel. The size of the map and of the batch are not."""

    in_channels: int
    out_channels: int
    taps: int  # along each axis
    stride: int
    tf32: bool

    @staticmethod
    def of(conv: Conv) -> "Filter":
        out_channels, in_channels, taps, _ = conv.weight.shape
        return Filter(in_channels, out_channels, taps, conv.geometry.stride[0], uses_tf32(conv))


class Maps(NamedTuple):
    height: int
    width: int
    out_height: int
    out_width: int
    pad_y: int
    pad_x: int

    @staticmethod
    def of(conv: Conv) -> "Maps":
        return Maps(conv.x.shape[2], conv.x.shape[3], *conv.shape[2:], *conv.geometry.padding)


@dataclass(frozen=True)
class Tiles:
    m: int
    n: int
    k: int
    warps: int
    stages: int

    @property
    def registers(self) -> int | None:
        """Left alone, the assembler may spill to fit one more small program in a multiprocessor. Two always fit."""
        return 255 if self.warps == 4 else None


def allows_tf32(device: torch.device) -> bool:
    """Whether PyTorch's own float32 convolutions may use TF32. The older `allow_tf32` sets this flag too."""
    return device.type != "cpu" and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def uses_tf32(conv: Conv) -> bool:
    return conv.product_dtype == torch.float32 and allows_tf32(conv.x.device)


def unsupported(conv: Conv) -> str | None:
    """Why the kernels cannot compute this convolution, or None if they can."""
    mask, row_mask, maps = conv.prologue.mask, conv.epilogue.row_mask, Maps.of(conv)
    if reason := conv.unfusable(DTYPES):
        return reason
    if mask is not None and row_mask is not None and mask.samples != row_mask.samples:
        return "its two masks differ in their number of samples"
    if conv.shape[0] * (maps.height + 2 * maps.pad_y) * (maps.width + 2 * maps.pad_x) > MOST_PIXELS:
        return "it has more than 2**30 pixels"
    return "it has more than 2**31 weights" if math.prod(conv.weight.shape) >= 1 << 31 else None


def plan_gather(pixels: int, channels: int, summed_channels: int, itemsize: int, tf32: bool, loaded: int) -> Tiles:
    """Tiles for the convolution and its input gradient. The weight has `itemsize` bytes a value, the map `loaded`."""
    if _short_of_registers(channels, summed_channels, itemsize, tf32):
        return Tiles(64, _fit(channels, 32), 16, 4, 2)
    k = _fit(summed_channels, 128 // loaded)
    if pixels < MANY_PIXELS:
        return Tiles(64, _fit(channels, 64), k, 4, 3)
    # Each program along n activates and masks the same input again, so n is as wide as registers allow.
    return Tiles(128, _fit(channels, 128), k, 8, 3)


def plan_weight_gradient(filter: Filter, pixels: int, itemsize: int) -> tuple[Tiles, int]:
    """The tiles, and the span of output pixels that one program sums."""
    if _short_of_registers(filter.in_channels, filter.out_channels, itemsize, filter.tf32):
        tiles = Tiles(_fit(filter.in_channels, 64), _fit(filter.out_channels, 32), 16, 4, 2)
    else:
        tiles = Tiles(_fit(filter.in_channels, 64), _fit(filter.out_channels, 128), 128 // itemsize, 4, 3)
    splits = count(SPLIT_PROGRAMS, weight_tiles(filter, tiles))
    return tiles, count(max(count(pixels, splits), LEAST_SPAN), tiles.k) * tiles.k


def weight_tiles(filter: Filter, tiles: Tiles) -> int:
    return filter.taps**2 * count(filter.in_channels, tiles.m) * count(filter.out_channels, tiles.n)


def count(length: int, tile: int) -> int:
    return -(-length // tile)


def _short_of_registers(channels: int, other_channels: int, itemsize: int, tf32: bool) -> bool:
    """Without vector accesses each value needs an address, and without tensor cores a thread holds all its terms."""
    return channels % 8 != 0 or other_channels % 8 != 0 or (itemsize == 4 and not tf32)


def _fit(length: int, most: int) -> int:
    """The power of two that covers `length`, from the least that a tensor core takes up to `most`."""
    return min(most, max(16, 1 << (length - 1).bit_length()))
