"""Kernels on a buffer of mask words, laid out as (samples, examples, cells, groups)."""

import triton
import triton.language as tl

from .stream import fired_words, halo_of, program_place, window_words


@triton.jit(do_not_specialize=["state", "offsets", "site_word", "shared", "threshold", "strata", "samples", "examples"])
def draw_kernel(
    words: tl.tensor, state: tl.tensor, offsets: tl.tensor, site_word: tl.int64, shared: tl.int32,
    threshold: tl.int64, strata: tl.tensor, samples: tl.int32, examples: tl.int64, shape: tl.tuple, span: tl.int32,
    WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    sample, first, first_group = program_place(shape.channels, samples, span, WINDOW)
    draw = (state, site_word, shared, threshold)
    drawn = window_words(draw, strata, offsets, examples, shape, sample, first, first_group, WINDOW)

    index = tl.arange(0, WINDOW.pixels * WINDOW.groups)
    offset = index // WINDOW.groups - halo_of(shape, WINDOW)
    pixels = examples.to(tl.int64) * shape.cells
    groups = (tl.cast(shape.channels, tl.int64) + 31) // 32
    place = (sample * pixels + first + offset) * groups + first_group + index % WINDOW.groups
    tl.store(words + place, drawn.to(tl.int32), mask=(offset >= 0) & (offset < tl.minimum(span, pixels - first)))


@triton.jit(do_not_specialize=["state", "offsets", "strata", "samples"])
def maps_kernel(
    words: tl.tensor, table: tl.tensor, state: tl.tensor, offsets: tl.tensor, strata: tl.tensor, samples: tl.int32,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Many masks whose one box covers the map. The `table` has a row for each."""
    entry = table + 6 * tl.program_id(1)
    start, examples, channels = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    draw = (state, tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5))
    groups = (channels + 31) // 32
    sample, first = (tl.program_id(0) % samples).to(tl.int64), (tl.program_id(0) // samples).to(tl.int64) * BLOCK
    if first < examples * groups:
        index = first + tl.arange(0, BLOCK)
        exists = index < examples * groups
        example, group = index // groups, index % groups
        absent = 32 - tl.minimum(channels - 32 * group, 32)
        wanted = tl.where(exists, tl.full((), 0xFFFFFFFF, tl.uint32) >> absent.to(tl.uint32), 0)
        if offsets is not None:
            example = tl.load(offsets + example, exists, 0)
        fired = fired_words(draw, strata, sample, example, group, wanted)
        tl.store(words + start + sample * examples * groups + index, fired.to(tl.int32), exists)


@triton.jit(do_not_specialize=["count", "extent", "stride"])
def spread_kernel(
    words: tl.tensor, out: tl.tensor, count: tl.int64, extent: tl.int64, stride: tl.int64, BLOCK: tl.constexpr
) -> None:
    """OR each word with the extent - 1 that lie `stride` apart before it."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    source = tl.where(index < count, index, -1)
    spread = tl.zeros((BLOCK,), tl.int32)
    left = extent.to(tl.int64)
    while left > 0:
        spread |= tl.load(words + source, mask=source >= 0, other=0)
        source -= stride
        left -= 1
    tl.store(out + index, spread, mask=index < count)


@triton.jit(do_not_specialize=["samples", "per_sample"])
def count_kernel(
    words: tl.tensor, totals: tl.tensor, samples: tl.int32, per_sample: tl.int64, BLOCK: tl.constexpr
) -> None:
    """Add the set bits of each sample to its total."""
    sample = (tl.program_id(0) % samples).to(tl.int64)
    index = (tl.program_id(0) // samples).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(words + sample * per_sample + index, mask=index < per_sample, other=0).to(tl.uint32)
    # Sum the bits by pairs, then by nibbles, then by bytes; the product sums the bytes into the top one.
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    bits = tl.mul((bits + (bits >> 4)) & 0x0F0F0F0F, 0x01010101, sanitize_overflow=False) >> 24
    tl.atomic_add(totals + sample, tl.sum(bits).to(tl.int64), sem="relaxed")
