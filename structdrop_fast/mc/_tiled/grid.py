"""Where the windows lie and what they weigh. Both follow MONAI's `sliding_window_inference`."""

import functools
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._keys import check_choice, check_int

Box = tuple[slice, ...]
Sides = int | Sequence[int]  # for all spatial axes, or for each

_SIGMA = 0.125  # of the Gaussian, in sides of a window
_LEAST_WEIGHT = 1e-3
_MOST_COVER = 512  # windows over one cell


class Axis(NamedTuple):
    size: int
    tile: int
    starts: tuple[int, ...]  # of the windows; negative where the input is padded to one window

    @staticmethod
    def of(size: int, tile: int, overlap: float) -> "Axis":
        if size <= tile:
            return Axis(size, tile, (-((tile - size) // 2),))
        return Axis(size, tile, (*range(0, size - tile, max(1, int(tile * (1 - overlap)))), size - tile))

    def scaled(self, tile: int) -> "Axis":
        """The same windows, in an output that has `tile` cells for each."""
        scale = Fraction(tile, self.tile)
        if self.size >= self.tile:
            return Axis(int(self.size * scale), tile, tuple(int(start * scale) for start in self.starts))
        before = round(-self.starts[0] * scale)
        return Axis(round((self.size - self.starts[0]) * scale) - before, tile, (-before,))


class Grid:
    """The windows of one example, in row-major order. `tile` is what is left of a window after the network's `crop`.

    Along the spatial axis `sliced`, if there is one, a window is one cell thick, and the network does not see the axis.
    """

    def __init__(self, axes: Sequence[Axis], weights: Tensor, crop: Sequence[int], sliced: int | None) -> None:
        self.axes, self._weights, self.crop, self.sliced = axes, weights, crop, sliced
        self.size, self.tile = tuple(axis.size for axis in axes), tuple(axis.tile for axis in axes)
        self.count = math.prod(len(axis.starts) for axis in axes)
        self.window = tuple(side + 2 * cut for side, cut in zip(self.tile, crop, strict=True))

    @staticmethod
    def of(
        size: Sequence[int], tile: Sides, overlap: float | Sequence[float], blend: str, crop: Sides, sliced: int | None
    ) -> "Grid":
        whole, size = size, [side for axis, side in enumerate(size) if axis != sliced]
        sides = [check_int("tile", side, 1) for side in _for_each_axis("tile", tile, size)]
        filled = math.prod(map(min, sides, size))
        if math.prod(sides) > (most := min(2**27, max(2**22, 64 * filled))):
            raise ValueError(f"tile={tile!r} has {math.prod(sides):,} cells; for {tuple(size)} the limit is {most:,}")
        overlaps = _for_each_axis("overlap", overlap, size)
        if not all(isinstance(part, (float, numbers.Real)) and 0 <= part < 1 for part in overlaps):
            raise ValueError(f"overlap must be a share of the tile, at least 0 and less than 1, got {overlap!r}")
        if (cover := math.prod(1 / (1 - part) for part in overlaps)) > _MOST_COVER:
            raise ValueError(f"overlap={overlap!r} puts {cover:,.0f} windows on each cell; the limit is {_MOST_COVER}")
        cuts = _for_each_axis("crop", crop, size)
        crop = [check_int("crop", cut, 0, (side - 1) // 2) for cut, side in zip(cuts, sides, strict=True)]
        sides = [side - 2 * cut for side, cut in zip(sides, crop, strict=True)]
        gaussian = check_choice("blend", blend, ("gaussian", "constant")) == "gaussian"
        weights = _gaussian(sides) if gaussian else torch.ones(sides, dtype=torch.float32, device="cpu")
        axes = list(map(Axis.of, size, sides, overlaps))
        if sliced is None:
            return Grid(axes, weights, crop, None)
        axes.insert(sliced, Axis.of(whole[sliced], 1, 0))
        return Grid(axes, weights.unsqueeze(sliced), [*crop[:sliced], 0, *crop[sliced:]], sliced)

    def seen(self, sides: Sequence[int]) -> tuple[int, ...]:
        """The sides that the network sees."""
        return tuple(side for axis, side in enumerate(sides) if axis != self.sliced)

    def scaled(self, seen: Sequence[int]) -> "Grid":
        """For an output that has these sides for each window."""
        tile = tuple(seen) if self.sliced is None else (*seen[: self.sliced], 1, *seen[self.sliced :])
        weights = F.interpolate(self._weights[None, None], tile, mode="nearest-exact")[0, 0]
        return Grid(list(map(Axis.scaled, self.axes, tile)), weights, [0] * len(tile), self.sliced)

    def voxels(self, window: int, seen: Sequence[int]) -> Tensor:
        """For each cell of an output with these sides, how many of the input's cells it counts for in the blend."""
        grid = self.scaled(seen)
        voxels, inner = torch.zeros_like(grid._weights), grid.boxes(window)[1]
        voxels[inner] = grid.shares(window)[inner] * (math.prod(self.tile) / math.prod(seen))
        return voxels.view(*seen)

    def boxes(self, window: int) -> tuple[Box, Box]:
        """What the window and the whole have in common, as an index into the whole and one into the window."""
        corner = [at - cut for at, cut in zip(self._corner(window), self.crop, strict=True)]
        return _common([0] * len(corner), self.size, corner, self.window)

    def shares(self, window: int) -> Tensor:
        """At each of the window's cells, its weight over that of all the windows there."""
        corner, total = self._corner(window), torch.zeros_like(self._weights)
        near = [[s for s in axis.starts if abs(s - at) < axis.tile] for axis, at in zip(self.axes, corner, strict=True)]
        for other in itertools.product(*near):
            here, there = _common(corner, self.tile, other, self.tile)
            total[here] += self._weights[there]
        return self._weights / total

    def parts(self) -> Iterator[Box]:
        """Boxes no larger than a window, which cover the whole once."""
        return itertools.product(*[[slice(at, at + a.tile) for at in range(0, a.size, a.tile)] for a in self.axes])

    def _corner(self, window: int) -> list[int]:
        places = numpy.unravel_index(window, [len(axis.starts) for axis in self.axes])
        return [axis.starts[place] for axis, place in zip(self.axes, places, strict=True)]


def _for_each_axis(name: str, value: float | Sequence[float], size: Sequence[int]) -> list[float]:
    values = list(value) if isinstance(value, (Sequence, numpy.ndarray)) else [value] * len(size)
    if len(values) != len(size):
        raise ValueError(
            f"{name}={value!r} is for {len(values)} axes, but the input is read as (batch, channels, *space), with the "
            f"space {tuple(size)}; x[None, None] adds the first two, and slice_axis= serves a 2d model"
        )
    return values


def _gaussian(tile: Sequence[int]) -> Tensor:
    offsets = [(torch.arange(n, dtype=torch.float32, device="cpu") - (n - 1) / 2) / (_SIGMA * n) for n in tile]
    curves = [x.square().div(-2).exp() for x in offsets]
    return functools.reduce(lambda a, b: a[..., None] * b, curves).clamp_min(_LEAST_WEIGHT)


def _common(a: Sequence[int], a_size: Sequence[int], b: Sequence[int], b_size: Sequence[int]) -> tuple[Box, Box]:
    """Where the boxes with the corners `a` and `b` meet, as an index into each."""
    spans = [(max(i, j), min(i + m, j + n)) for i, m, j, n in zip(a, a_size, b, b_size, strict=True)]
    first, second = (tuple(slice(lo - at, hi - at) for (lo, hi), at in zip(spans, c, strict=True)) for c in (a, b))
    return first, second
