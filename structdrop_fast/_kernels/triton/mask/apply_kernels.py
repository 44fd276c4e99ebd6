"""The kernel that activates, masks, scales and fans out a tensor in one pass over memory."""

import triton
import triton.language as tl

from ...._keys.fusion import Activation
from .stream import halo_of, locate, program_place, window_words

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
RELU = tl.constexpr(int(Activation.RELU))
SILU = tl.constexpr(int(Activation.SILU))
RELU6 = tl.constexpr(int(Activation.RELU6))
GELU = tl.constexpr(int(Activation.GELU))
GELU_TANH = tl.constexpr(int(Activation.GELU_TANH))
HARDSWISH = tl.constexpr(int(Activation.HARDSWISH))
SIGMOID = tl.constexpr(int(Activation.SIGMOID))
HARDSIGMOID = tl.constexpr(int(Activation.HARDSIGMOID))


@triton.jit(
    do_not_specialize=["scales", "state", "offsets", "site_word", "threshold", "samples", "examples", "fan_out"]
)
def drop_kernel(
    x: tl.tensor, out: tl.tensor, affine: tl.tuple, scale: tl.float64, scales: tl.tensor, stored: tl.tuple,
    state: tl.tensor, offsets: tl.tensor, site_word: tl.int64, threshold: tl.int64, samples: tl.int32,
    examples: tl.int64, fan_out: tl.int32, shape: tl.tuple, span: tl.int32,
    ACTIVATION: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The mask is drawn here if there is a `state`, and read if it is `stored`. With neither there is none."""
    COMPUTE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    sample, first, first_group = program_place(shape, samples, span, WINDOW)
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
        if affine is not None:
            y *= _by_channel(affine[0], shape, first_group, WINDOW, TILE)
            y += _by_channel(affine[1], shape, first_group, WINDOW, TILE)
        y = tl.where(y < 0, 0.0, y) if ACTIVATION == RELU else activate(y, ACTIVATION)  # as torch, this keeps -0
        if state is not None:
            words = window
            if WINDOW.spreads:
                index = (halo_of(shape, WINDOW) + done) * WINDOW.groups + tl.arange(0, TILE.pixels * WINDOW.groups)
                words = tl.gather(window, tl.minimum(index, WINDOW.pixels * WINDOW.groups - 1), 0)
            y = _drop(y * factor, words, 1 << lane, WINDOW, TILE)
        elif stored is not None:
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
def _by_channel(
    vector: tl.tensor, shape: tl.tuple, first_group: tl.tensor, WINDOW: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """A vector's values along the tile's channels. The pixel axis is added after the load, so no thread repeats it."""
    channel = 32 * first_group.to(tl.int64) + tl.arange(0, TILE.lanes)
    if TILE.channels_last:
        channel = channel[None, :] + 32 * tl.arange(0, WINDOW.groups)[:, None]
        values = tl.load(vector + channel, mask=channel < _whole_vectors(shape.channels, TILE.vector))[None, :, :]
    else:
        values = tl.load(vector + channel, mask=channel < shape.channels)[:, None, None]
    return values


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


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Any activation without a slope. Those after SiLU take float32."""
    if ACTIVATION == RELU:
        y = tl.maximum(y, tl.zeros_like(y), propagate_nan=tl.PropagateNan.ALL).to(y.dtype)
    elif ACTIVATION == SILU:
        y = widen(y)
        y /= 1 + tl.exp(-y)
    elif ACTIVATION == RELU6:
        y = _relu6(y)
    elif ACTIVATION == GELU:
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        y /= 1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == HARDSWISH:
        y *= _relu6(y + 3) * (1 / 6)
    elif ACTIVATION == SIGMOID:
        y = 1 / (1 + tl.exp(-y))
    elif ACTIVATION == HARDSIGMOID:
        y = _relu6(y + 3) * (1 / 6)
    return y


@triton.jit
def _relu6(y: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(y, 0.0, tl.PropagateNan.ALL), 6.0, tl.PropagateNan.ALL)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """`x` in the type that it is computed in: float32 for the half types."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def narrow(y: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`y` rounded to the nearest DTYPE, ties to even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter's own conversion truncates
        bits = y.to(tl.uint32, bitcast=True)
        bits = tl.where(y != y, 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        y = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return y.to(DTYPE)
