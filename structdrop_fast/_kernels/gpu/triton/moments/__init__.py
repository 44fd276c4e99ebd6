"""The launchers of the fused reduction: from a chunk's logits to running sums, and from those to the measures."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..jit import launch
from .measure_kernels import measures_kernel
from .moment_kernels import moments_kernel

VALUES_PER_THREAD = 4  # each keeps four float64 sums and two addresses in registers
MOST_CLASSES = 1024  # in one tile
REGISTERS = {4: 168, 8: 128}  # by warps; left to itself, ptxas spills a few bytes to get under a lower limit


class Layout(NamedTuple):
    """Triton compiles a kernel for whether each value in a tuple is 1 or a multiple of 16."""

    classes: int
    class_stride: int
    cell_stride: int


def add_samples(mean: Tensor, squares: Tensor, entropies: Tensor | None, count: int, logits: Tensor, link: str) -> None:
    """Add (samples, rows, classes, cells), with any strides, to the contiguous float64 sums of `count` samples."""
    if link != "softmax" and logits[0].is_contiguous():  # every value stands alone, so any tiling will do
        logits = logits.view(len(logits), 1, 1, -1)
    samples, rows, classes, cells = logits.shape
    tile_classes = min(MOST_CLASSES, 1 << (classes - 1).bit_length())
    warps = 8 if tile_classes == MOST_CLASSES else 4
    tile_positions = 32 * warps * VALUES_PER_THREAD // tile_classes
    normalisers = None
    if link == "softmax" and classes > tile_classes:
        normalisers = logits.new_empty(rows * cells, samples, 2, dtype=torch.promote_types(logits.dtype, torch.float32))
    launch(
        moments_kernel, (-(-rows * cells // tile_positions),), logits,
        logits, Layout(classes, *logits.stride()[2:]), cells, *logits.stride()[:2], mean, squares, entropies,
        normalisers, count, samples, rows * cells,
        LINK=link, CLASSES=tile_classes, POSITIONS=tile_positions, num_warps=warps, maxnreg=REGISTERS[warps],
    )  # fmt: skip


def write_measures(
    mean: Tensor, squares: Tensor, entropies: Tensor | None, count: int, joint: bool,
    out: Sequence[Tensor], errors: Tensor | None, counts: Tensor | None,
) -> None:  # fmt: skip
    """From the sums of `count` samples to contiguous measures; see `measures_kernel`."""
    rows, classes, cells = mean.shape
    tile_classes = min(128, 1 << (classes - 1).bit_length())
    tile_positions = 256 // tile_classes  # two values for each thread, as logarithms in float64 need many registers
    launch(
        measures_kernel, (-(-rows * cells // tile_positions),), mean,
        mean, squares, entropies, tuple(out), errors, counts, count, rows * cells, classes, cells,
        JOINT=int(joint), CLASSES=tile_classes, POSITIONS=tile_positions, maxnreg=REGISTERS[4],
    )  # fmt: skip
