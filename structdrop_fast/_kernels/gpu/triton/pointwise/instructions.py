"""Device code that runs instructions on a tile of (pixels, channels). Any kernel may end in it.

A tile's `place` is (sample, example, cell, pixel, exists, examples, cells). The pixel counts through its sample, in
int64. Where a pixel does not exist, the others name one that does, so only stores need to know.
"""

import triton
import triton.language as tl

from ...instructions import Op
from ..values import activate, narrow, widen

LOAD, MULTIPLY, ADD, ACTIVATE, DROP, DRAW, STORE, NORMALISE = (tl.constexpr(int(op)) for op in Op)


@triton.jit
def run_code(
    y: tl.tensor, arguments: tl.tuple, place: tl.tuple, first: tl.tensor, drawn: tl.tensor,
    CODE: tl.constexpr, channels: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`y` is in float32, and has the channels from `first`, a multiple of its width. `drawn` is true where dropped."""
    for at in tl.static_range(len(CODE)):
        y = _run(y, arguments[at], place, first, drawn, CODE, at, channels)
    return y


@triton.jit
def _run(
    y: tl.tensor, argument: tl.tensor, place: tl.tuple, first: tl.tensor, drawn: tl.tensor,
    CODE: tl.constexpr, AT: tl.constexpr, channels: tl.tensor,
) -> tl.tensor:  # fmt: skip
    DO: tl.constexpr = CODE[AT]
    ACTIVATION: tl.constexpr = DO.activation  # Triton 3.6 cannot pass a bare string on
    channel = first + tl.arange(0, y.shape[1])
    if DO.op == STORE:
        wanted = place[4][:, None] & (channel < channels)[None, :]
        target = argument + line_of(place, DO)[:, None] * channels + channel[None, :]
        tl.store(target, narrow(y, argument.dtype.element_ty), wanted)
    elif DO.op == DRAW:
        y = tl.where(drawn, 0.0, y)
    elif DO.op == DROP:
        y = tl.where(_dropped(argument, line_of(place, DO), first, DO, channels, y.shape[1]), 0.0, y)
    elif DO.op == LOAD:
        y = _value(argument, place, channel, DO, channels)
    elif DO.op == MULTIPLY:
        y *= _value(argument, place, channel, DO, channels)
    elif DO.op == ADD:
        y += _value(argument, place, channel, DO, channels)
    elif DO.op == NORMALISE:  # the tile has all the channels
        inside = (channel < channels)[None, :]
        y = tl.where(inside, y - (tl.sum(tl.where(inside, y, 0.0), 1) / channels)[:, None], 0.0)
        y *= tl.rsqrt(tl.sum(y * y, 1) / channels + argument)[:, None]
    elif ACTIVATION == "prelu":
        y = tl.where(y > 0, y, y * _value(argument, place, channel, DO, channels))
    else:
        y = activate(y, ACTIVATION)
    return y


@triton.jit
def line_of(place: tl.tuple, DO: tl.constexpr) -> tl.tensor:
    """For each pixel, which of the argument's lines of channels is its own."""
    sample, example, cell, pixel, _, examples, cells = place
    lines = tl.full((), 1, tl.int64)  # in a sample
    line = tl.zeros_like(pixel)
    if DO.examples:
        lines *= examples
        line = example.to(tl.int64)
    if DO.cells:
        lines *= cells
        line = pixel if DO.examples else cell.to(tl.int64)
    if DO.samples:
        line += sample * lines
    return line


@triton.jit
def _value(
    argument: tl.tensor, place: tl.tuple, channel: tl.tensor, DO: tl.constexpr, channels: tl.tensor
) -> tl.tensor:
    """The argument in a shape that broadcasts to the tile. An axis that it lacks is added after the load."""
    BY_PIXEL: tl.constexpr = DO.samples or (DO.examples or DO.cells)
    if not DO.tensor:
        value = argument
    elif BY_PIXEL and DO.channels:
        source = argument + line_of(place, DO)[:, None] * channels + channel[None, :]
        value = widen(tl.load(source, (channel < channels)[None, :], 0.0))
    elif BY_PIXEL:
        value = widen(tl.load(argument + line_of(place, DO)))[:, None]
    elif DO.channels:
        value = widen(tl.load(argument + channel, channel < channels, 0.0))[None, :]
    else:
        value = widen(tl.load(argument))
    return value


@triton.jit
def _dropped(
    words: tl.tensor, line: tl.tensor, first: tl.tensor, DO: tl.constexpr, channels: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    groups = (channels + 31) // 32
    if DO.channels and LANES > 128:
        group = tl.minimum(first // 32 + tl.arange(0, LANES // 32), groups - 1)
        bits = tl.load(words + line[:, None] * groups + group[None, :])[:, :, None] & (1 << tl.arange(0, 32))
        dropped = tl.reshape(bits, (line.shape[0], LANES)) != 0
    elif DO.channels:
        lane = tl.arange(0, LANES)[None, :]
        for index in tl.static_range((LANES + 31) // 32):
            word = tl.load(words + line * groups + tl.minimum(first // 32 + index, groups - 1))[:, None]
            if LANES < 32:
                word >>= first % 32
            if index == 0:
                found = word
            if index > 0:
                found = tl.where(lane >= 32 * index, word, found)
        dropped = found & (1 << (lane % 32)) != 0
    else:
        dropped = (tl.load(words + line) != 0)[:, None]
    return dropped
