"""Kernels that list each group's kept channels, and pack them to the front of a copy. See `kept_plan`."""

import triton
import triton.language as tl

from ..values import activate, narrow, widen
from .gemm import quotient, trips
from .masked_kernels import dropped_rows, group_tile


@triton.jit
def list_kernel(
    words: tl.tensor, order: tl.tensor, steps: tl.tensor,
    CHANNELS: tl.constexpr, DEPTH: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """order[group] = the kept channels, then -1; steps[group] = how many STEPs hold them, and at least one."""
    group = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, BLOCK)
    word = tl.load(words + group * ((CHANNELS + 31) // 32) + channel // 32, channel < CHANNELS, -1)
    kept = 1 - ((word >> (channel % 32)) & 1)
    so_far, total = tl.cumsum(kept, 0), tl.sum(kept)
    slot = tl.where(kept != 0, so_far - 1, total + channel - so_far)  # a permutation, so no two stores meet
    tl.store(order + group * DEPTH + slot, tl.where(kept != 0, channel, -1), channel < DEPTH)
    tl.store(steps + group, tl.maximum((total + STEP - 1) // STEP, 1))


@triton.jit(do_not_specialize=["span", "source_groups", "cells", "examples"])
def pack_kernel(
    source: tl.tensor, out: tl.tensor, order: tl.tensor, steps: tl.tensor, affine: tl.tuple, row_mask: tl.tuple,
    words: tl.tensor, span: tl.int32, source_groups: tl.int32, cells: tl.int32, examples: tl.int32,
    ACTIVATION: tl.constexpr, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, STEP: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """out[g, line, slot] = activation(source[g % source_groups, line, order[g, slot]]), or 0 where the order is -1.

    A group has `span` lines: pixels of the input, or taps of the filters. Slots past the last step are not written, and
    neither are the lines of dropped rows: the convolution discards whatever it makes of them.

    A weight comes with the mask's `words`. Zero times an infinite or NaN weight is NaN, so a line that has one in a
    dropped channel gets NaN in its first slot.
    """
    group, line, exists, slot = group_tile(span, DEPTH, TILES)
    channel = tl.load(order + group.to(tl.int64) * DEPTH + slot)
    live = exists & ~dropped_rows(row_mask, examples, quotient(line, cells))
    kept = (channel >= 0) & (tl.max(live.to(tl.int32)) != 0)
    source += (line - (group - group % source_groups) * span).to(tl.int64)[:, None] * CHANNELS
    # Gathered flat, so that neighbouring threads read one line. Given two axes, Triton 3.6 sends them down the lines.
    places, read = tl.broadcast(source + channel[None, :], kept[None, :])
    values = tl.load(tl.ravel(places), tl.ravel(read), 0.0)
    values = widen(tl.reshape(values, (TILES.m, TILES.n)))
    if affine is not None:  # which leaves the zeros zero
        scale, shift = tl.load(affine[0] + channel, kept, 0.0), tl.load(affine[1] + channel, kept, 0.0)
        values = values * scale[None, :] + shift[None, :]
    values = activate(values, ACTIVATION)
    if words is not None:
        zeros = tl.zeros((TILES.m, TILES.n), tl.float32)
        for part in range(trips(tl.where(tl.min(slot) == 0, DEPTH // TILES.n, 0))):
            own = part * TILES.n + tl.arange(0, TILES.n)
            word = tl.load(words + group.to(tl.int64) * ((CHANNELS + 31) // 32) + own // 32, own < CHANNELS, 0)
            weights = widen(tl.load(source + own[None, :], (own < CHANNELS)[None, :], 0.0))
            zeros += tl.where((word >> (own % 32) & 1 != 0)[None, :], weights * 0, 0.0)
        values += tl.where((slot == 0)[None, :], tl.sum(zeros, 1)[:, None], 0.0)
    wanted = live[:, None] & (slot < tl.load(steps + group) * STEP)[None, :]
    tl.store(out + line.to(tl.int64)[:, None] * DEPTH + slot[None, :], narrow(values, out.dtype.element_ty), wanted)
