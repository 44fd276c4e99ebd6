"""Launchers that turn norms into a scale and a shift."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import next_power_of_2

from ....._ir.ops import FusedOp
from ....._ir.steps import Normalise
from ....target import Context
from ...instructions import Arguments, Code
from ..conv.masked_plan import Tiles, count
from ..jit import launch
from .norm_kernels import fold_kernel, group_norm_kernel, join_kernel

MOST_FOLDED = 120  # a kernel has 4096 bytes of arguments, and each norm four addresses
FOLD_BLOCK = 256
ENOUGH_PROGRAMS = 1024
COUNTERS = 1 << 16  # one launch clears enough for all the norms of a usual chunk
LEAST_TILES = 8  # that a program sums, where a row is split among several


def fold(vectors: Sequence[Tensor], eps: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """`functions.fold_norms` in float32. Each result starts on a multiple of 16 bytes."""
    norms = len(sizes)
    eps_starts = [0, *itertools.accumulate(sizes)]
    starts = [0, *itertools.accumulate(count(size, 4) * 4 for size in [*sizes, *sizes])]
    out = eps.new_empty(starts[-1])
    for first in range(0, norms, MOST_FOLDED):
        some = range(first, min(norms, first + MOST_FOLDED))
        own = tuple(vectors[kind * norms + n].resolve_neg().contiguous() for n in some for kind in range(4))
        places = tuple(at for n in some for at in (eps_starts[n], starts[n], starts[norms + n]))
        grid = len(some), count(max(sizes), FOLD_BLOCK)
        launch(fold_kernel, grid, out, own, eps, out, tuple(sizes[n] for n in some), places, FOLD_BLOCK)
    return tuple(out[start : start + size] for start, size in zip(starts, [*sizes, *sizes], strict=False))


@dataclass(frozen=True)
class Band:
    """The channels of one program: whole tiles and whole groups. The last three are the tile that joins their sums."""

    channels: int
    group_size: int
    spans: int
    groups: int
    members: int

    @staticmethod
    def of(channels: int, group_size: int, tile: int) -> "Band":
        width = min(math.lcm(tile, group_size), count(channels, tile) * tile)
        groups, members = next_power_of_2(min(width, channels) // group_size), next_power_of_2(group_size)
        return Band(width, group_size, max(1, 1024 // (groups * members)), groups, members)


def scale_and_shift(
    op: FusedOp, norm: Normalise, code: Code, arguments: Arguments, context: Context
) -> tuple[Tensor, Tensor]:
    """Of a norm with groups, for the values that `code` computes."""
    assert norm.groups is not None
    rows, channels, cells, examples = op.rows, op.channels, math.prod(op.size), op.examples
    size = rows * channels
    scale, shift = (torch.empty(size, dtype=torch.float32, device=op.device) for _ in range(2))
    n = min(64, next_power_of_2(channels))
    tiles = Tiles((1024 if channels % 8 else 2048) // n, n, 0, 4, 1)
    options = {"CODE": code, "TILES": tiles, "num_warps": tiles.warps, "maxnreg": tiles.registers}
    band = Band.of(channels, channels // norm.groups, n)
    programs = rows * count(channels, band.channels)
    span = max(LEAST_TILES, count(cells, tiles.m * count(ENOUGH_PROGRAMS, programs))) * tiles.m
    spans = count(cells, span)
    arrivals = _zeros(programs, op.device, context) if spans > 1 else scale.view(torch.int32)  # which is not read
    launch(
        group_norm_kernel, (programs * spans,), scale, tuple(arguments), scale.new_empty(2 * spans * size), arrivals,
        scale, shift, norm.eps, examples, cells, span, spans, CHANNELS=channels, BAND=band, **options,
    )  # fmt: skip
    return scale, shift


def joined(parts: Tensor, norm: Normalise, cells: int, span: int) -> tuple[Tensor, Tensor]:
    """`scale_and_shift`, from the mean and the squared deviations of each span, as (rows, spans, channels, 2)."""
    rows, spans, channels, _ = parts.shape
    assert norm.groups is not None
    scale, shift = (torch.empty(rows * channels, dtype=torch.float32, device=parts.device) for _ in range(2))
    band = Band.of(channels, channels // norm.groups, 4)  # 32 bytes of each span, so that there are many programs
    grid = (rows * count(channels, band.channels),)
    launch(join_kernel, grid, parts, parts, scale, shift, norm.eps, cells, span, spans, channels, band)
    return scale, shift


def _zeros(count: int, device: torch.device, context: Context) -> Tensor:
    if context.zeros is None or len(context.zeros) < count or context.zeros.device != device:
        context.zeros = torch.zeros(max(count, COUNTERS), dtype=torch.int32, device=device)
    taken, context.zeros = context.zeros[:count], context.zeros[count:]
    return taken
