"""Kernels that turn norms into a scale and a shift. Variances are Welford's, so a map may lie far from 0."""

import triton
import triton.language as tl

from .instructions import run_code


@triton.jit
def fold_kernel(
    vectors: tl.tuple, eps: tl.tensor, out: tl.tensor, SIZES: tl.constexpr, STARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """BatchNorms, each with four `vectors`. The addresses are arguments, so there is no table that could go stale.

    `STARTS` has for each norm where its eps, its scale and its shift begin.
    """
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mean = tl.zeros((BLOCK,), tl.float32)
    variance, weight, bias = mean, mean, mean
    size, own_eps, scale_at, shift_at = 0, 0, 0, 0
    for n in tl.static_range(len(SIZES)):
        if tl.program_id(0) == n:
            size, own_eps, scale_at, shift_at = SIZES[n], STARTS[3 * n], STARTS[3 * n + 1], STARTS[3 * n + 2]
            at = tl.minimum(channel, size - 1)
            mean = tl.load(vectors[4 * n] + at).to(tl.float32)
            variance = tl.load(vectors[4 * n + 1] + at).to(tl.float32)
            weight = tl.load(vectors[4 * n + 2] + at).to(tl.float32)
            bias = tl.load(vectors[4 * n + 3] + at).to(tl.float32)
    scale = weight * tl.rsqrt(variance + tl.load(eps + own_eps))
    tl.store(out + scale_at + channel, scale, channel < size)
    tl.store(out + shift_at + channel, bias - mean * scale, channel < size)


@triton.jit
def _welford(count: tl.tensor, mean: tl.tensor, squares: tl.tensor, y: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """Each place of a tile keeps sums of its own."""
    count += exists.to(tl.float32)
    deviation = tl.where(exists, y - mean, 0.0)
    mean += deviation * (1 / tl.maximum(count, 1.0))
    return count, mean, squares + deviation * tl.where(exists, y - mean, 0.0)


@triton.jit
def _joined(count: tl.tensor, mean: tl.tensor, squares: tl.tensor, total: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The mean of the `total` values along an axis, and the sum of their squared deviations."""
    whole = tl.sum(count * mean, AXIS) / total
    apart = mean - tl.expand_dims(whole, AXIS)
    return whole, tl.sum(squares + count * apart * apart, AXIS)


@triton.jit(do_not_specialize=["arrivals", "examples", "cells", "span", "spans"])
def group_norm_kernel(
    arguments: tl.tuple, parts: tl.tensor, arrivals: tl.tensor, scale: tl.tensor, shift: tl.tensor, eps: tl.float32,
    examples: tl.int64, cells: tl.int64, span: tl.int64, spans: tl.int32,
    CODE: tl.constexpr, CHANNELS: tl.constexpr, TILES: tl.constexpr, BAND: tl.constexpr,
) -> None:  # fmt: skip
    """Over the groups of each row. A program sums a span of cells for a band of whole groups, channel by channel.

    `parts` is (rows, spans, channels, 2). With several spans, `arrivals` counts from 0 for each row and band, and the
    program that comes last joins the parts. It does so in their own order, so the result does not depend on which.
    """
    BANDS: tl.constexpr = (CHANNELS + BAND.channels - 1) // BAND.channels
    cells = tl.cast(cells, tl.int64)
    band, part = tl.program_id(0) % BANDS, (tl.program_id(0) // BANDS).to(tl.int64)
    row, start = part // spans, part % spans * span
    end = tl.minimum(start + span, cells)
    for tile in range(BAND.channels // TILES.n):
        first = band * BAND.channels + tile * TILES.n
        count = tl.full((TILES.m, 1), 0, tl.float32)
        mean = tl.full((TILES.m, TILES.n), 0, tl.float32)
        squares = mean
        done = start
        while done < end:
            wanted = done + tl.arange(0, TILES.m)
            cell = tl.minimum(wanted, end - 1)
            example = row % examples + tl.zeros_like(cell)
            place = (row // examples, example, cell, example * cells + cell, wanted < end, examples, cells)
            y = run_code(mean, arguments, place, first, None, CODE, CHANNELS)
            count, mean, squares = _welford(count, mean, squares, y, (wanted < end)[:, None])
            done += TILES.m
        centre, spread = _joined(count, mean, squares, (end - start).to(tl.float32), 0)
        _store_part(parts, part, first, centre, spread, CHANNELS)

    tl.debug_barrier()  # every thread has stored, before one of them releases the program's parts
    last = spans == 1
    if spans > 1:
        last = tl.atomic_add(arrivals + row * BANDS + band, 1, sem="acq_rel", scope="gpu") == spans - 1
        tl.debug_barrier()
    if last:
        _join_groups(parts, scale, shift, eps, row, band, cells, span, spans, CHANNELS, BAND)


@triton.jit
def sum_tile(
    y: tl.tensor, exists: tl.tensor, parts: tl.tensor, part: tl.tensor, first: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    """Store one of the `parts` of `group_norm_kernel`, from a tile of (pixels, channels) that another kernel holds."""
    centre = tl.sum(tl.where(exists[:, None], y, 0.0), 0) / tl.sum(exists.to(tl.float32))
    apart = tl.where(exists[:, None], y - centre[None, :], 0.0)
    _store_part(parts, part.to(tl.int64), first, centre, tl.sum(apart * apart, 0), CHANNELS)


@triton.jit
def _store_part(
    parts: tl.tensor, part: tl.tensor, first: tl.tensor, centre: tl.tensor, spread: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    channel = first + tl.arange(0, centre.shape[0])
    tl.store(parts + 2 * (part * CHANNELS + channel), centre, channel < CHANNELS)
    tl.store(parts + 2 * (part * CHANNELS + channel) + 1, spread, channel < CHANNELS)


@triton.jit(do_not_specialize=["cells", "span", "spans"])
def join_kernel(
    parts: tl.tensor, scale: tl.tensor, shift: tl.tensor, eps: tl.float32, cells: tl.int64, span: tl.int64,
    spans: tl.int32, CHANNELS: tl.constexpr, BAND: tl.constexpr,
) -> None:  # fmt: skip
    """The end of `group_norm_kernel`, for the parts that a convolution has stored."""
    BANDS: tl.constexpr = (CHANNELS + BAND.channels - 1) // BAND.channels
    row, band = (tl.program_id(0) // BANDS).to(tl.int64), tl.program_id(0) % BANDS
    _join_groups(parts, scale, shift, eps, row, band, cells.to(tl.int64), span, spans, CHANNELS, BAND)


@triton.jit
def _join_groups(
    parts: tl.tensor, scale: tl.tensor, shift: tl.tensor, eps: tl.tensor, row: tl.tensor, band: tl.tensor,
    cells: tl.tensor, span: tl.tensor, spans: tl.tensor, CHANNELS: tl.constexpr, BAND: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are (spans, groups, channels of a group). One pass finds the means, and a second the variances."""
    member = tl.arange(0, BAND.members)[None, :]
    within = tl.arange(0, BAND.groups)[:, None] * BAND.group_size + member
    channel = band * BAND.channels + within
    exists = (member < BAND.group_size) & (within < BAND.channels) & (channel < CHANNELS)
    centre = tl.full((BAND.groups, 1), 0, tl.float32)
    for second in tl.static_range(2):
        total = tl.full((BAND.spans, BAND.groups, BAND.members), 0, tl.float32)
        done = 0
        while done < spans:
            number = (done + tl.arange(0, BAND.spans))[:, None, None]
            wanted = (number < spans) & exists[None, :, :]
            source = parts + 2 * ((row * spans + number) * CHANNELS + channel[None, :, :])
            count = tl.where(wanted, tl.minimum(span, cells - number * span).to(tl.float32), 0.0)
            apart = tl.load(source, wanted, 0.0, volatile=True) - centre[None, :, :]
            total += (
                tl.load(source + 1, wanted, 0.0, volatile=True) + count * apart * apart if second else count * apart
            )
            done += BAND.spans
        average = tl.sum(tl.sum(total, 0), 1, keep_dims=True) / (cells * BAND.group_size).to(tl.float32)
        if not second:
            centre = average
    factor = tl.rsqrt(average + eps)
    tl.store(scale + row * CHANNELS + channel, factor, exists)
    tl.store(shift + row * CHANNELS + channel, -centre * factor, exists)
