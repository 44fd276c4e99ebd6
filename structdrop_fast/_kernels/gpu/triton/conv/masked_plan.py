"""The masked convolutions that the Triton kernels take, and their tiles. This module imports without Triton.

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

from ....._ir.cores import Conv, WeightGradient
from ....._ir.ops import FusedOp
from ....._ir.steps import Activate, Add, Drop, Multiply, Operand, Store
from ....._keys import Mask
from ... import hardware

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
    def of(op: FusedOp) -> "Filter":
        out_channels, in_channels, taps, _ = (conv := conv_of(op)).weight.shape
        return Filter(in_channels, out_channels, taps, conv.window.stride[0], uses_tf32(op))


class Maps(NamedTuple):
    height: int
    width: int
    out_height: int
    out_width: int
    pad_y: int
    pad_x: int

    @staticmethod
    def of(op: FusedOp) -> "Maps":
        """Of the forward pass, also for a gradient."""
        window = conv_of(op).window
        sizes = (*window.out_size, *op.size) if conv_of(op).transposed else (*op.size, *window.out_size)
        return Maps(*sizes, *window.padding)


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


class Prologue(NamedTuple):
    """mask(activation(x * scale + shift))"""

    affine: bool
    activation: str
    mask: Mask


def prologue_of(op: FusedOp) -> Prologue | None:
    """The op's prologue, if the masked convolution can apply it."""
    *steps, last = op.prologue
    vector = Operand(torch.float32)
    affine = steps[:2] == [Multiply(vector), Add(vector)]
    if isinstance(last, Drop) and not last.transposed and not last.mask.centred and len(op.size) == 2:
        for name in ("identity", "relu", "silu"):
            if steps[2 * affine :] == [Activate(name)] * (name != "identity") and last.mask.over((1, *op.size)):
                return Prologue(affine, name, last.mask)
    return None


def conv_of(op: FusedOp) -> Conv:
    conv = op.core.conv if isinstance(op.core, WeightGradient) else op.core
    assert isinstance(conv, Conv)
    return conv


def is_input_gradient(op: FusedOp) -> bool:
    """Whether it is a transposed convolution of one sample, and then a mask."""
    match op.core, op.prologue, op.epilogue:
        case Conv(transposed=True), (), (Drop(transposed=False) as drop, Store(dtype)):
            return op.samples == 1 and len(op.size) == 2 and dtype == op.dtype and not drop.mask.centred
    return False


def skipped_rows(op: FusedOp) -> Mask | None:
    """The layer mask in whose dropped rows a convolution takes its product for 0."""
    skips = isinstance(op.core, Conv) and not (op.core.depthwise or op.core.transposed)
    return (op.row_mask or op.live) if skips else None


def uses_tf32(op: FusedOp) -> bool:
    return op.dtype == torch.float32 and hardware.allows_tf32(op.device) and hardware.of(op.device).major >= 8


def unsupported(op: FusedOp) -> str | None:
    """Why the kernels cannot compute this masked convolution or its gradient, or None if they can."""
    conv, maps = conv_of(op), Maps.of(op)
    taps, stride, dilation, *_ = conv.window
    if conv.transposed and not is_input_gradient(op):
        return "it is transposed"
    if isinstance(op.core, WeightGradient) and (len(op.prologue) > 1 or op.samples > 1):
        return "it has other steps than a mask of one sample"
    if taps not in ((1, 1), (3, 3)):
        return f"its kernel is {taps[0]}x{taps[1]}"
    if stride not in ((1, 1), (2, 2)):
        return f"its stride is {stride}"
    if dilation != (1, 1) or conv.groups != 1:
        return "it is dilated" if dilation != (1, 1) else "it has groups"
    if op.rows * (maps.height + 2 * maps.pad_y) * (maps.width + 2 * maps.pad_x) > MOST_PIXELS:
        return "it has more than 2**30 pixels"
    return "it has more than 2**31 weights" if math.prod(conv.weight.shape) >= 1 << 31 else None


def plan_gather(pixels: int, channels: int, summed_channels: int, itemsize: int, tf32: bool) -> Tiles:
    """Tiles for the convolution and its input gradient."""
    if _short_of_registers(channels, summed_channels, itemsize, tf32):
        return Tiles(64, _fit(channels, 32), 16, 4, 2)
    k = _fit(summed_channels, 128 // itemsize)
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
