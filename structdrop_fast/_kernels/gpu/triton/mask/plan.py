"""Tiles for the mask kernels. No tile depends on the batch size, the rate or the key, so those never recompile.

A pixel is one cell of one example, and a sample's pixels are numbered straight through its examples. A word holds the
mask bits of a group of 32 channels at one pixel. A program takes a span of pixels, for a few groups of one sample.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ....._keys import Mask

VECTOR_BYTES = 16
MAX_GROUPS = 4
WORDS_PER_THREAD = 8  # drawn at once; each needs about eight registers
SPAN_STEP = 16  # spans start on a multiple of every vector width
NARROW_CELLS = 1 << 31  # smaller maps are divided up in 32 bits


class Shape(NamedTuple):
    """One example, and the boxes that are dropped from it."""

    channels: int
    cells: int
    height: int = 1
    width: int = 1
    block_depth: int = 1
    block_height: int = 1
    block_width: int = 1
    pitch: int = 0  # as `Mask.pitch`

    @staticmethod
    def of(mask: Mask) -> "Shape":
        if mask.covers_map:
            return Shape(mask.drawn_channels, 1, pitch=mask.pitch)
        if mask.block == (1, 1, 1):
            return Shape(mask.drawn_channels, math.prod(mask.size), pitch=mask.pitch)
        return Shape(mask.drawn_channels, math.prod(mask.size), *mask.size[1:], *mask.block)

    @property
    def groups(self) -> int:
        return (self.channels + 31) // 32

    @property
    def halo(self) -> int:
        """How many pixels lie from a box's origin to its last cell."""
        return ((self.block_depth - 1) * self.height + self.block_height - 1) * self.width + self.block_width - 1


@dataclass(frozen=True)
class Window:
    """The words that a program holds: those of its span, after those of the halo whose boxes reach into it."""

    pixels: int
    groups: int
    warps: int
    spreads: bool  # boxes are larger than a cell
    wide: bool  # a cell's number needs 64 bits

    @property
    def registers(self) -> int:
        """A limit that fits three or two programs in a multiprocessor, so that one draws while another loads.

        Without one, ptxas spills a few bytes to get under a lower limit.
        """
        return {4: 168, 8: 128}[self.warps]

    def span(self, halo: int) -> int:
        return (self.pixels - halo) // SPAN_STEP * SPAN_STEP if self.spreads else self.pixels

    def grid(self, shape: Shape, samples: int, examples: int) -> tuple[int]:
        """One axis, since only the first takes more than 65535 programs."""
        spans = -(-examples * shape.cells // self.span(shape.halo))
        return (spans * samples * (shape.groups // self.groups),)


@dataclass(frozen=True)
class Tile:
    """The values that a program loads at once: pixels x the window's groups x lanes."""

    pixels: int
    lanes: int  # channels of a group; under 32 only if the tensor has fewer
    vector: int  # values in one access
    channels_last: bool


def draws_while_applying(mask: Mask) -> bool:
    """Whether the kernel that applies the mask also draws it, so that Philox runs while other programs wait on memory.

    Words that serve many tiles are stored first, and so are those of boxes that reach too far for one program,
    and stratified ones, which need more registers.
    """
    if mask.coupled or mask.shared or mask.strata:
        return False
    if mask.block == (1, 1, 1):
        return True
    return not mask.covers_map and _spreading_window(Shape.of(mask), 1) is not None


def plan_words(shape: Shape, stratified: bool) -> Window:
    """The window for storing words. If it does not spread, the words are the origins', still to be spread."""
    groups = math.gcd(shape.groups, MAX_GROUPS)
    spreading = None if stratified else _spreading_window(shape, groups)  # stratified words need too many registers
    return spreading or Window(256 // groups, groups, 4, False, shape.cells >= NARROW_CELLS)


def plan_drop(shape: Shape, itemsize: int, channels_last: bool, aligned: bool) -> tuple[Window, Tile]:
    """Tiles for applying a mask. `aligned` says that both tensors start on a multiple of VECTOR_BYTES."""
    run = shape.channels if channels_last else shape.cells
    vector = math.gcd(run, VECTOR_BYTES // itemsize) if aligned else 1
    lanes = min(32, 1 << (shape.channels - 1).bit_length())
    groups = math.gcd(shape.groups, MAX_GROUPS) if channels_last else 1
    window = _spreading_window(shape, groups)
    values = 8 * vector if window else max(8 * vector, 32)  # with under a word's worth, threads would draw it twice
    values = min(values, WORDS_PER_THREAD * lanes)  # for each thread
    window = window or Window(128 * values // (lanes * groups), groups, 4, False, shape.cells >= NARROW_CELLS)
    return window, Tile(32 * window.warps * values // (lanes * window.groups), lanes, vector, channels_last)


def plan_pointwise(shape: Shape) -> tuple[Window, Tile]:
    """Tiles for steps, which are channels-last. A thread has fewer values than for a mask, as each needs more.

    Two groups fill a cache line, and with no more than those, layers of most widths share one kernel.
    """
    lanes, groups = min(32, 1 << (shape.channels - 1).bit_length()), math.gcd(shape.groups, 2)
    window, vector = _spreading_window(shape, groups), math.gcd(shape.channels, 8)
    values = min(8 if vector < 8 else 16 if window else 32, WORDS_PER_THREAD * lanes)
    window = window or Window(128 * values // (lanes * groups), groups, 4, False, shape.cells >= NARROW_CELLS)
    return window, Tile(32 * window.warps * values // (lanes * window.groups), lanes, vector, True)


def _spreading_window(shape: Shape, most_groups: int) -> Window | None:
    """The smallest window of which the halo, drawn by two programs, is at most a quarter."""
    # Two groups fill a 128-byte line in half precision, so they are worth a larger program.
    for groups in range(min(2, most_groups), 0, -1):
        for warps in (4, 8):
            pixels = 32 * warps * WORDS_PER_THREAD // groups
            if 0 < 4 * shape.halo <= pixels:
                return Window(pixels, groups, warps, True, shape.cells >= NARROW_CELLS)
    return None
