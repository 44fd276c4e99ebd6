"""The masked convolution as an implicit matrix product."""

import triton
import triton.language as tl

from ..pointwise.instructions import run_code
from ..values import activate
from .gemm import (
    accumulate,
    by_channel,
    dropped_bits,
    load_operand,
    mask_scale,
    place_of,
    quotient,
    split_pixels,
    trips,
    within,
    word_places,
)


@triton.jit(do_not_specialize=["pixels", "x_rows", "examples"])
def conv_kernel(
    x: tl.tensor, weight: tl.tensor, arguments: tl.tuple, affine: tl.tuple, stored: tl.tuple, kept_steps: tl.tensor,
    gain: tl.tuple, row_mask: tl.tuple, maps: tl.tuple, pixels: tl.int32, x_rows: tl.int32, examples: tl.int32,
    ACTIVATION: tl.constexpr, CODE: tl.constexpr, FILTER: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """out[row, y, x, n] = epilogue(sum over dy, dx, c of mask(activation(x))[row, y', x', c] * weight[n, dy, dx, c]).

    Here y' = y * stride - pad_y + dy, and likewise x'. Output row r reads input row r % x_rows.

    With `kept_steps`, the operands come from `kept.pack`: each group of `pixels` output pixels has a weight of its own,
    and sums only so many steps of channels.

    The epilogue is CODE, with its `arguments`. A tile whose rows `row_mask` all drops sums nothing.
    """
    C: tl.constexpr = FILTER.in_channels
    TAPS: tl.constexpr = FILTER.taps * FILTER.taps
    if kept_steps is None:
        pixel, exists, channel = _program_tile(pixels, FILTER.out_channels, TILES)
        steps = tl.full((), TAPS * ((C + TILES.k - 1) // TILES.k), tl.int32)
    else:
        group, pixel, exists, channel = group_tile(pixels, FILTER.out_channels, TILES)
        steps = TAPS * tl.load(kept_steps + group)
        weight += group.to(tl.int64) * (FILTER.out_channels * TAPS * C)
    row, out_y, out_x = split_pixels(pixel, maps.out_height, maps.out_width)
    top = out_y * FILTER.stride - maps.pad_y
    left = out_x * FILTER.stride - maps.pad_x
    corner = top * maps.width + left
    x += ((row - quotient(row, x_rows) * x_rows) * maps.height * maps.width + corner)[:, None].to(tl.int64) * C
    weight += channel[None, :] * (TAPS * C)
    if stored is not None:
        place = word_places(stored, examples, row, corner)

    if row_mask is not None:
        steps = tl.where(tl.min(dropped_rows(row_mask, examples, row).to(tl.int32)) == 0, steps, 0)

    total = tl.full((TILES.m, TILES.n), 0, tl.float32)
    for step in range(trips(steps)):  # taps vary fastest, as they read the same cache lines
        first = step // TAPS * TILES.k
        dy = step % TAPS // FILTER.taps
        dx = step % FILTER.taps
        inside = within(top + dy, left + dx, maps.height, maps.width)
        moved = tl.cast(dy * maps.width + dx, tl.int64)
        summed = first + tl.arange(0, TILES.k)
        loaded = load_operand(x + (moved * C + summed[None, :]), inside[:, None] & (summed < C)[None, :])
        a = loaded
        if affine is not None:
            a = a.to(tl.float32) * by_channel(affine[0], summed, C) + by_channel(affine[1], summed, C)
        if ACTIVATION != "identity":
            a = activate(a, ACTIVATION)
        if stored is not None:
            at = place + moved * stored.cell_stride
            a = tl.where(dropped_bits(stored, at, inside, first, C, TILES.k, 1), 0.0, a)
        wanted = (summed < C)[:, None] & (channel < FILTER.out_channels)[None, :]
        b = load_operand(weight + (step % TAPS * C + summed[:, None]), wanted)
        total = accumulate(total, a, b, weight.dtype.element_ty, FILTER.tf32, AS_LOADED=a is loaded)

    total *= mask_scale(gain, quotient(row, examples)[:, None])
    N: tl.constexpr = FILTER.out_channels
    cells = maps.out_height * maps.out_width
    first_channel = tl.program_id(0) % ((N + TILES.n - 1) // TILES.n) * TILES.n
    run_code(total, arguments, place_of(pixel, exists, examples, cells), first_channel, None, CODE, N)


@triton.jit
def _program_tile(pixels: tl.tensor, CHANNELS: tl.constexpr, TILES: tl.constexpr) -> tl.tuple:
    """This program's pixels, which of them exist, and its channels.

    Pixels past the last one repeat it. Channels vary fastest, so programs with the same input run together.
    """
    ACROSS: tl.constexpr = (CHANNELS + TILES.n - 1) // TILES.n
    pixel = tl.program_id(0) // ACROSS * TILES.m + tl.arange(0, TILES.m)
    channel = tl.program_id(0) % ACROSS * TILES.n + tl.arange(0, TILES.n)
    return tl.minimum(pixel, pixels - 1), pixel < pixels, channel


@triton.jit
def group_tile(span: tl.tensor, CHANNELS: tl.constexpr, TILES: tl.constexpr) -> tl.tuple:
    """This program's group of `span` pixels, and a tile like `_program_tile`'s that stays inside it."""
    ACROSS: tl.constexpr = (CHANNELS + TILES.n - 1) // TILES.n
    down, in_group = tl.program_id(0) // ACROSS, (span + TILES.m - 1) // TILES.m
    group = quotient(down, in_group)
    pixel = (down - group * in_group) * TILES.m + tl.arange(0, TILES.m)
    channel = tl.program_id(0) % ACROSS * TILES.n + tl.arange(0, TILES.n)
    return group, group * span + tl.minimum(pixel, span - 1), pixel < span, channel


@triton.jit
def dropped_rows(row_mask: tl.tuple, examples: tl.tensor, row: tl.tensor) -> tl.tensor:
    dropped = tl.zeros(row.shape, tl.int1)
    if row_mask is not None:
        dropped = tl.load(row_mask.words + word_places(row_mask, examples, row, tl.zeros_like(row))) != 0
    return dropped
