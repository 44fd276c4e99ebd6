"""The convolutions with chains that the Triton kernels take, and their tiles. This module imports without Triton."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...chain.descriptions import ChainedConv
from . import conv_plan
from .conv_plan import MANY_PIXELS, MOST_PIXELS, Tiles, allows_tf32, count

SHORT_SUM = 4  # steps. With no more, a program's loads could not run ahead unless it went on to the next tile.


class Device(NamedTuple):
    major: int
    multiprocessors: int


@functools.cache
def device_of(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(9, 1)  # the interpreter takes all of Hopper's paths
    card = torch.cuda.get_device_properties(device)
    return Device(card.major, card.multi_processor_count)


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
    def of(conv: ChainedConv) -> "Stencil":
        (out_channels, _, *taps), geometry = conv.weight.shape, conv.geometry
        z, y, x = (Axis(), Axis(), *map(Axis, taps, geometry.stride, geometry.padding, geometry.dilation))[-3:]
        tf32 = conv.weight.dtype == torch.float32 and allows_tf32(conv.x.device)
        return Stencil(conv.x.shape[1], out_channels, math.prod(taps), z, y, x, tf32)


class Volumes(NamedTuple):
    depth: int
    height: int
    width: int
    out_depth: int
    out_height: int
    out_width: int

    @staticmethod
    def of(conv: ChainedConv) -> "Volumes":
        return Volumes(*(1, 1, *conv.x.shape[2:])[-3:], *(1, 1, *conv.after.shape[2:])[-3:])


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


def unsupported(conv: ChainedConv) -> str | None:
    """Why the kernels cannot compute this convolution, or None if they can."""
    if conv.geometry.transposed or (conv.geometry.groups > 1 and not conv.depthwise):
        return "it is transposed" if conv.geometry.transposed else "it has groups"
    if conv.after.norm is not None and not conv.depthwise:
        return "the norm after it needs all its result"
    if conv.before is not None:
        return conv_plan.unsupported(conv.masked())
    if sum((1, 1, *conv.weight.shape[2:])[-3:]) > 31:  # a bit for each tap of each axis says whether it is in the map
        return f"its kernel is {'x'.join(map(str, conv.weight.shape[2:]))}"
    padded = [n + 2 * padding for n, padding in zip(conv.x.shape[2:], conv.geometry.padding, strict=True)]
    if conv.x.shape[0] * math.prod(padded) > MOST_PIXELS:
        return "it has more than 2**30 pixels"
    return "it has more than 2**31 weights" if math.prod(conv.weight.shape) >= 1 << 31 else None


def skips_rows(conv: ChainedConv) -> bool:
    return conv.needed_rows is not None and not conv.depthwise


def takes_boxes(conv: ChainedConv) -> bool:
    """TMA needs sm_90, lines of a multiple of 16 bytes, and pixels side by side. float32 is rounded in registers.

    Its tiles have at least 64 channels either way: the rows of a wgmma, and a line of the widest swizzle. All tensors
    are dense, which keeps them clear of a fault in Blackwell's drivers that Triton 3.6 does not work around.
    """
    outputs, inputs, *_ = conv.weight.shape
    dense = max(conv.geometry.stride) == 1 and inputs % 8 == outputs % 8 == 0
    return dense and min(inputs, outputs) > 32 and conv.x.dtype.itemsize == 2 and device_of(conv.x.device).major >= 9


def plan_product(conv: ChainedConv, stencil: Stencil) -> Tiles:
    pixels, itemsize = conv.x.shape[0] * conv.after.cells, conv.x.dtype.itemsize
    tiles = conv_plan.plan_gather(pixels, stencil.out_channels, stencil.in_channels, itemsize, stencil.tf32, itemsize)
    if itemsize > 2 or tiles.stages < 3 or device_of(conv.x.device).major not in (9, 10):
        return tiles  # operands pass through registers, which are short
    # Two programs of four warps fit in a multiprocessor, so one multiplies while the other runs its chain. Where there
    # are few programs, they wait on their loads.
    return replace(tiles, warps=4, stages=4 if pixels < MANY_PIXELS else 3)


def persistent_programs(conv: ChainedConv, stencil: Stencil, tiles: Tiles, total: int) -> int | None:
    """How many programs take turns at the `total` tiles, or None if each has one. Two fit in a multiprocessor.

    For Blackwell, Triton cannot pipeline a loop that needs a tile's number both before and after its sum.
    """
    major, multiprocessors = device_of(conv.x.device)
    short = stencil.taps * count(stencil.in_channels, tiles.k) <= SHORT_SUM
    pays = short and total > 4 * multiprocessors and major == 9 and not skips_rows(conv)
    return 2 * multiprocessors if pays else None


def plan_depthwise(channels: int) -> Tiles:
    n = min(64, 1 << (channels - 1).bit_length())
    return Tiles((1024 if channels % 8 else 4096) // n, n, 0, 4, 1)
