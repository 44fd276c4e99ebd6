"""Launchers that store a mask as bits, for any kernel to read, and that count them."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ....._keys import Mask
from ....._keys.strata import least_prime
from ..jit import launch
from .plan import Shape, plan_words
from .word_kernels import count_kernel, draw_kernel, maps_kernel, spread_kernel

MAPS_BLOCK = 128
SPREAD_BLOCK = 1024
COUNT_BLOCK = 4096


def dropped_words(mask: Mask, state: Tensor) -> Tensor:
    """`reference._masks.dropped_cells` as contiguous int32 of (samples, examples, cells, mask.groups).

    Bit j of group g is drawn channel 32 * g + j, and bits past the last one are 0. An axis along which the mask cannot
    vary has length 1: the examples of a shared mask, and the cells where one box covers the map.
    """
    examples, strata = 1 if mask.shared else mask.examples, mask.strata
    shape = Shape.of(mask)
    window = plan_words(shape, strata > 0)
    words = torch.empty((mask.samples, examples, shape.cells, shape.groups), dtype=torch.int32, device=state.device)
    launch(
        draw_kernel, window.grid(shape, mask.samples, examples), state,
        words, state, offsets_of(state), mask.site_word, int(mask.shared), mask.threshold, _packed(strata),
        mask.samples, examples, shape, window.span(shape.halo),
        WINDOW=window, num_warps=window.warps, maxnreg=window.registers,
    )  # fmt: skip
    return words if window.spreads else _spread(words, shape)


def prepare_maps(masks: Sequence[Mask], device: torch.device) -> Callable[[Tensor], dict[Mask, Tensor]]:
    """`dropped_words` of many masks in one launch. They have the same samples, and in each one box covers the map."""
    ((samples, strata),) = {(mask.samples, mask.strata) for mask in masks}
    shapes = [(samples, 1 if mask.shared else mask.examples, 1, mask.groups) for mask in masks]
    *starts, size = 0, *itertools.accumulate(-(-math.prod(shape) // 4) * 4 for shape in shapes)  # on 16 bytes each
    parts = list(zip(masks, starts, shapes, strict=True))
    rows = [[at, shape[1], m.drawn_channels, m.site_word, m.shared, m.threshold] for m, at, shape in parts]
    table = torch.tensor(rows, dtype=torch.int64, device="cpu").to(device)
    grid = samples * max(-(-math.prod(shape[1:]) // MAPS_BLOCK) for shape in shapes), len(masks)

    def draw(state: Tensor) -> dict[Mask, Tensor]:
        words = torch.empty(size, dtype=torch.int32, device=device)
        launch(maps_kernel, grid, words, words, table, state, offsets_of(state), _packed(strata), samples, MAPS_BLOCK)
        return {mask: words[at : at + math.prod(shape)].view(shape) for mask, at, shape in parts}

    return draw


def _packed(strata: int) -> int | None:
    return strata + (least_prime(strata) << 16) if strata else None  # None compiles their code away


def offsets_of(state: Tensor) -> Tensor | None:
    """How far each row's example lies from the first example, or None if they are consecutive."""
    return state[3:] if state.numel() > 3 else None


def _spread(words: Tensor, shape: Shape) -> Tensor:
    """From fired origins to dropped cells, with one pass over the words for each axis."""
    count, grid = words.numel(), (-(-words.numel() // SPREAD_BLOCK),)
    extents = (shape.block_width, shape.block_height, shape.block_depth)
    for extent, stride in zip(extents, (1, shape.width, shape.width * shape.height), strict=True):
        if extent > 1:
            out = torch.empty(words.shape, dtype=words.dtype, device=words.device)
            launch(spread_kernel, grid, out, words, out, count, extent, stride * shape.groups, SPREAD_BLOCK)
            words = out
    return words


def count_dropped(mask: Mask, state: Tensor) -> Tensor:
    words = dropped_words(mask, state)
    samples, examples, cells, groups = words.shape
    per_sample = examples * cells * groups
    totals = words.new_zeros(samples, dtype=torch.int64)
    grid = (samples * -(-per_sample // COUNT_BLOCK),)
    launch(count_kernel, grid, words, words, totals, samples, per_sample, COUNT_BLOCK)
    repeats = mask.examples * math.prod(mask.size) // (examples * cells)
    return totals if repeats == 1 else totals * repeats
