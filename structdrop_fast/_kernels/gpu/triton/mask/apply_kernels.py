"""The kernel that masks, scales and fans out a tensor in one pass over memory."""

import triton
import triton.language as tl

from ..values import narrow, widen
from .stream import halo_of, locate, program_place, window_words


@triton.jit(
    do_not_specialize=["scales", "state", "offsets", "site_word", "threshold", "samples", "examples", "fan_out"]
)
def drop_kernel(
    x: tl.tensor, out: tl.tensor, scale: tl.float64, scales: tl.tensor, stored: tl.tuple,
    state: tl.tensor, offsets: tl.tensor, site_word: tl.int64, threshold: tl.int64, samples: tl.int32,
    examples: tl.int64, fan_out: tl.int32, shape: tl.tuple, span: tl.int32,
    WINDOW: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The mask is drawn here if there is a `state`, and else read from `stored`."""
    COMPUTE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    sample, first, first_group = program_place(shape.channels, samples, span, WINDOW)
    pixels = examples.to(tl.int64) * shape.cells
    count = tl.minimum(pixels - first, span).to(tl.int32)
    per_sample = _whole_vectors(pixels * shape.channels, TILE.vector)
    x += tl.where(fan_out != 0, 0, sample) * per_sample
    out += sample * per_sample
    factor = (tl.full((), scale, tl.float64) if scales is None else tl.load(scales + sample)).to(COMPUTE)

    # A tile's axes follow memory: (pixels, groups, lanes) for channels-last, else (lanes, one group, pixels).
    lane = tl.arange(0, TILE.lanes)[None, None, :] if TILE.channels_last else tl.arange(0, TILE.lanes)[:, None, None]
    channel = 32 * (first_group + tl.arange(0, WINDOW.groups)).to(tl.int64)[None, :, None] + lane
    if state is not None:
        draw = (state, site_word, 0, threshold)
        window = window_words(draw, None, offsets, examples, shape, sample, first, first_group, WINDOW)

    done = 0
    more = True
    while more:
        place, inside = _tile_places(shape, first + done, count - done, channel, WINDOW, TILE)
        y = widen(tl.load(x + place, mask=inside))
        if state is not None:
            words = window
            if WINDOW.spreads:
                index = (halo_of(shape, WINDOW) + done) * WINDOW.groups + tl.arange(0, TILE.pixels * WINDOW.groups)
                words = tl.gather(window, tl.minimum(index, WINDOW.pixels * WINDOW.groups - 1), 0)
            y = _drop(y * factor, words, 1 << lane, WINDOW, TILE)
        else:
            words = _stored_words(stored, shape, sample, examples, first, count, first_group, WINDOW)
            y = _drop(y * factor, words, 1 << tl.where(stored.coupled != 0, 0, lane), WINDOW, TILE)
        tl.store(out + place, narrow(y, out.dtype.element_ty), mask=inside)
        done += TILE.pixels
        more = done < count if WINDOW.spreads else False  # any other window is one tile


@triton.jit
def _tile_places(
    shape: tl.tuple, first: tl.tensor, count: tl.tensor, channel: tl.tensor, WINDOW: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Where the values of `count` pixels from `first` lie in their sample, and which of the tile's values exist."""
    VECTOR: tl.constexpr = TILE.vector
    offset = tl.arange(0, TILE.pixels)
    if TILE.channels_last:
        channels = _whole_vectors(shape.channels, VECTOR)
        place = ((first + offset) * channels)[:, None, None] + channel
        inside = (offset < count)[:, None, None] & (channel < channels)
    else:
        example, cell = locate(first, offset, shape.cells, WINDOW.wide)
        pixel = example * shape.channels * shape.cells + cell.to(tl.int64)
        pixel = tl.max_contiguous(tl.multiple_of(pixel, VECTOR), VECTOR)
        place = pixel[None, None, :] + channel * _whole_vectors(shape.cells, VECTOR)
        inside = (offset < _whole_vectors(count, VECTOR))[None, None, :] & (channel < shape.channels)
    return place, inside


@triton.jit
def _whole_vectors(length: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`length`, a multiple of VECTOR, in a form from which the compiler can tell so."""
    return length // VECTOR * VECTOR


@triton.jit
def _stored_words(
    stored: tl.tuple, shape: tl.tuple, sample: tl.tensor, examples: tl.tensor, first: tl.tensor, count: tl.tensor,
    first_group: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Flat words of (WINDOW.pixels, WINDOW.groups), from the result of `words.dropped_words`."""
    index = tl.arange(0, WINDOW.pixels * WINDOW.groups)
    offset = index // WINDOW.groups
    example, cell = locate(first, offset, shape.cells, WINDOW.wide)
    row = tl.where(stored.shared != 0, sample, sample * examples + example)
    group = tl.where(stored.coupled != 0, 0, first_group + index % WINDOW.groups)
    place = row * stored.row_stride + cell.to(tl.int64) * stored.cell_stride + group
    return tl.load(stored.words + place, mask=offset < count)


@triton.jit
def _drop(y: tl.tensor, words: tl.tensor, bit: tl.tensor, WINDOW: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    words = words.to(tl.int32)
    words = tl.reshape(words, (TILE.pixels, WINDOW.groups))[:, :, None] if TILE.channels_last else words[None, None, :]
    return tl.where(words & bit != 0, 0.0, y)
