"""The gradients of conv2d(mask(x), weight) for the rows of one sample, each as an implicit matrix product."""

import triton
import triton.language as tl

from ..values import narrow
from .gemm import accumulate, dropped_bits, load_operand, mask_scale, split_pixels, trips, within, word_places


@triton.jit(do_not_specialize=["rows"])
def input_gradient_kernel(
    gradient: tl.tensor, weight: tl.tensor, out: tl.tensor, stored: tl.tuple, gain: tl.tuple, maps: tl.tuple,
    rows: tl.int32,
    FILTER: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """out[row, y, x, c] = mask(sum over dy, dx, n of gradient[row, y', x', n] * weight[c, dy, dx, n]).

    Here y' = (y + pad_y - dy) / stride where that is whole, and likewise x'. A program takes pixels of one phase,
    (y % stride, x % stride), so that they share their taps and no product is spent on a gap.
    """
    C: tl.constexpr = FILTER.in_channels
    N: tl.constexpr = FILTER.out_channels
    S: tl.constexpr = FILTER.stride
    ACROSS: tl.constexpr = (C + TILES.n - 1) // TILES.n
    first_channel = tl.program_id(0) % ACROSS * TILES.n
    channel = first_channel + tl.arange(0, TILES.n)[None, :]
    phase_y = tl.program_id(0) // (ACROSS * S) % S
    phase_x = tl.program_id(0) // ACROSS % S
    pixel = tl.program_id(0) // (ACROSS * S * S) * TILES.m + tl.arange(0, TILES.m)
    row, line, column = split_pixels(pixel, (maps.height + S - 1) // S, (maps.width + S - 1) // S)

    # The phase's taps are dy = first_dy + S * i, and they read y' = bottom - i.
    first_dy = (phase_y + maps.pad_y) % S
    first_dx = (phase_x + maps.pad_x) % S
    taps_x = (FILTER.taps - first_dx + S - 1) // S
    taps = (FILTER.taps - first_dy + S - 1) // S * taps_x
    bottom = line + (phase_y + maps.pad_y) // S
    right = column + (phase_x + maps.pad_x) // S
    gradient += ((row.to(tl.int64) * maps.out_height + bottom) * maps.out_width + right)[:, None] * N
    weight += channel * (FILTER.taps * FILTER.taps * N)

    total = tl.full((TILES.m, TILES.n), 0, tl.float32)
    for step in range(trips(taps * ((N + TILES.k - 1) // TILES.k))):
        summed = step // taps * TILES.k + tl.arange(0, TILES.k)
        i = step % taps // taps_x
        j = step % taps_x
        inside = (row < rows) & within(bottom - i, right - j, maps.out_height, maps.out_width)
        moved = tl.cast(i * maps.out_width + j, tl.int64)
        a = load_operand(gradient + (summed[None, :] - moved * N), inside[:, None] & (summed < N)[None, :])
        tap = (first_dy + S * i) * FILTER.taps + first_dx + S * j
        b = load_operand(weight + (tap * N + summed[:, None]), (summed < N)[:, None] & (channel < C))
        total = accumulate(total, a, b, weight.dtype.element_ty, FILTER.tf32, AS_LOADED=True)

    y = line * S + phase_y
    x = column * S + phase_x
    exists = (row < rows) & (y < maps.height) & (x < maps.width)
    cell = y * maps.width + x
    place = word_places(stored, rows, row, cell)
    dropped = dropped_bits(stored, place, exists, first_channel, C, TILES.n, 1)
    total = tl.where(dropped, 0.0, total * mask_scale(gain, 0))
    out += (row.to(tl.int64) * maps.height * maps.width + cell)[:, None] * C
    tl.store(out + channel, narrow(total, out.dtype.element_ty), exists[:, None] & (channel < C))


@triton.jit(do_not_specialize=["rows", "span"])
def weight_gradient_kernel(
    gradient: tl.tensor, x: tl.tensor, parts: tl.tensor, stored: tl.tuple, gain: tl.tuple, maps: tl.tuple,
    rows: tl.int32, span: tl.int32,
    FILTER: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """parts[s, n, dy, dx, c] = sum over the output pixels of span s of gradient[pixel, n] * mask(x)[pixel', c].

    Here pixel' is the one under tap (dy, dx). The spans are added afterwards, so the order of the sum is fixed.
    """
    C: tl.constexpr = FILTER.in_channels
    N: tl.constexpr = FILTER.out_channels
    TAPS: tl.constexpr = FILTER.taps * FILTER.taps
    DOWN: tl.constexpr = (C + TILES.m - 1) // TILES.m
    ACROSS: tl.constexpr = (N + TILES.n - 1) // TILES.n
    tap = tl.program_id(0) % TAPS
    first_channel = tl.program_id(0) // TAPS % DOWN * TILES.m
    channel = first_channel + tl.arange(0, TILES.m)[:, None]
    out_channel = tl.program_id(0) // (TAPS * DOWN) % ACROSS * TILES.n + tl.arange(0, TILES.n)[None, :]
    part = tl.program_id(0) // (TAPS * DOWN * ACROSS)
    start = part * span
    end = tl.minimum(start + span, rows * maps.out_height * maps.out_width)

    total = tl.full((TILES.m, TILES.n), 0, tl.float32)
    for step in range(trips((end - start + TILES.k - 1) // TILES.k)):
        pixel = start + step * TILES.k + tl.arange(0, TILES.k)
        row, out_y, out_x = split_pixels(pixel, maps.out_height, maps.out_width)
        in_y = out_y * FILTER.stride - maps.pad_y + tap // FILTER.taps
        in_x = out_x * FILTER.stride - maps.pad_x + tap % FILTER.taps
        inside = (pixel < end) & within(in_y, in_x, maps.height, maps.width)
        cell = in_y * maps.width + in_x
        source = (row * maps.height * maps.width + cell)[None, :].to(tl.int64) * C + channel
        a = load_operand(x + source, inside[None, :] & (channel < C))
        place = word_places(stored, rows, row, cell)
        a = tl.where(dropped_bits(stored, place, inside, first_channel, C, TILES.m, 0), 0.0, a)
        wanted = (pixel < end)[:, None] & (out_channel < N)
        b = load_operand(gradient + pixel[:, None].to(tl.int64) * N + out_channel, wanted)
        total = accumulate(total, a, b, gradient.dtype.element_ty, FILTER.tf32, AS_LOADED=False)

    parts += part.to(tl.int64) * (N * TAPS * C) + (out_channel * TAPS + tap) * C
    tl.store(parts + channel, total * mask_scale(gain, 0), (channel < C) & (out_channel < N))
