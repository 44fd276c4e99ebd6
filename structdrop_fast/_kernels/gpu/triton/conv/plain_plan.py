"""The plain convolutions that the Triton kernels take, and their tiles. This module imports without Triton."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ....._ir.cores import three_axes
from ....._ir.ops import FusedOp
from ... import hardware
from ...instructions import norm_of
from .masked_plan import MANY_PIXELS, MOST_PIXELS, Tiles, conv_of, count, plan_gather, skipped_rows, uses_tf32

SHORT_SUM = 4  # steps. With no more, a program's loads could not run ahead unless it went on to the next tile.


@dataclass(frozen=True)
class Axis:
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


@dataclass(frozen=True)
class Stencil:
    """What is compiled into a kernel. Every map has three axes here, of which the first ones may have length 1."""

    in_channels: int
    out_channels: int
    taps: int
    z: Axis
    y: Axis
    x: Axis
    tf32: bool

    @staticmethod
    def of(op: FusedOp) -> "Stencil":
        taps, stride, dilation, padding, _ = conv_of(op).window
        z, y, x = (Axis(), Axis(), *map(Axis, taps, stride, padding, dilation))[-3:]
        return Stencil(op.channels, op.out_channels, math.prod(taps), z, y, x, uses_tf32(op))


class Volumes(NamedTuple):
    depth: int
    height: int
    width: int
    out_depth: int
    out_height: int
    out_width: int

    @staticmethod
    def of(op: FusedOp) -> "Volumes":
        return Volumes(*three_axes(op.size), *three_axes(op.out_size))


@dataclass(frozen=True)
class Box:
    """A tile's pixels as a box, which the tensor memory accelerator (TMA) copies with zeros where it leaves the map."""

    rows: int
    depth: int
    height: int
    width: int

    def covering(self, extents: tuple[int, ...]) -> int:
        return math.prod(map(count, extents, (self.rows, self.depth, self.height, self.width)))

    @staticmethod
    def of(pixels: int, rows: int, volumes: Volumes) -> "Box":
        """The one that wastes least, and of those the one with the longest lines. Few batch sizes recompile."""
        sides = [1 << bits for bits in range(pixels.bit_length())]
        shapes = [shape for shape in itertools.product(sides, repeat=3) if math.prod(shape) <= pixels]
        boxes = [Box(pixels // math.prod(shape), *shape) for shape in shapes]
        extents = (min(32, 1 << (rows - 1).bit_length()), *volumes[3:])
        return min(boxes, key=lambda box: (box.covering(extents), box.rows, box.depth, box.height))


def unsupported(op: FusedOp) -> str | None:
    """Why the kernels cannot compute this convolution, or None if they can."""
    conv = conv_of(op)
    if conv.transposed or (conv.groups > 1 and not conv.depthwise):
        return "it is transposed" if conv.transposed else "it has groups"
    if sum(three_axes(conv.window.taps)) > 31:  # a bit for each tap of each axis says whether it is in the map
        return f"its kernel is {'x'.join(map(str, conv.window.taps))}"
    if op.rows * math.prod(n + 2 * p for n, p in zip(op.size, conv.window.padding, strict=True)) > MOST_PIXELS:
        return "it has more than 2**30 pixels"
    return "it has more than 2**31 weights" if math.prod(conv.weight.shape) >= 1 << 31 else None


def takes_boxes(op: FusedOp) -> bool:
    """TMA needs sm_90, lines of a multiple of 16 bytes, and pixels side by side. float32 is rounded in registers.

    Its tiles have at least 64 channels either way: the rows of a wgmma, and a line of the widest swizzle. All tensors
    are dense, which keeps them clear of a fault in Blackwell's drivers that Triton 3.6 does not work around.
    """
    outputs, inputs = op.out_channels, op.channels
    dense = max(conv_of(op).window.stride) == 1 and inputs % 8 == outputs % 8 == 0
    suits = dense and min(inputs, outputs) > 32 and not (conv_of(op).depthwise or norm_of(op))
    return suits and op.dtype.itemsize == 2 and hardware.of(op.device).major >= 9


def plan_product(op: FusedOp, stencil: Stencil) -> Tiles:
    pixels, itemsize = op.rows * math.prod(op.out_size), op.dtype.itemsize
    tiles = plan_gather(pixels, stencil.out_channels, stencil.in_channels, itemsize, stencil.tf32)
    if itemsize > 2 or tiles.stages < 3 or hardware.of(op.device).major not in (9, 10):
        return tiles  # operands pass through registers, which are short
    # Two programs of four warps fit in a multiprocessor, so one multiplies while the other runs its epilogue. Where
    # there are few programs, they wait on their loads.
    return replace(tiles, warps=4, stages=4 if pixels < MANY_PIXELS else 3)


def persistent_programs(op: FusedOp, stencil: Stencil, tiles: Tiles, total: int) -> int | None:
    """How many programs take turns at the `total` tiles, or None if each has one. Two fit in a multiprocessor.

    For Blackwell, Triton cannot pipeline a loop that needs a tile's number both before and after its sum.
    """
    major, multiprocessors = hardware.of(op.device)
    short = stencil.taps * count(stencil.in_channels, tiles.k) <= SHORT_SUM
    pays = short and total > 4 * multiprocessors and major == 9 and not skipped_rows(op)
    return 2 * multiprocessors if pays else None


def plan_depthwise(channels: int) -> Tiles:
    n = min(64, 1 << (channels - 1).bit_length())
    return Tiles((1024 if channels % 8 else 4096) // n, n, 0, 4, 1)
