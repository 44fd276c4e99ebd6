"""The kernel that runs an op without a core in one pass over memory. It takes its tiles as the mask kernel does."""

import triton
import triton.language as tl

from ..mask.stream import halo_of, locate, program_place, window_words
from .instructions import run_code


@triton.jit(
    do_not_specialize=["state", "offsets", "site_word", "threshold", "samples", "examples", "channels", "cells"]
)
def pointwise_kernel(
    arguments: tl.tuple, state: tl.tensor, offsets: tl.tensor, site_word: tl.int64, threshold: tl.int64,
    samples: tl.int32, examples: tl.int64, channels: tl.int64, cells: tl.int64, shape: tl.tuple, span: tl.int32,
    CODE: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """With a `state`, it draws one mask itself, of that `shape`. No size is compiled in."""
    WIDTH: tl.constexpr = WINDOW.groups * TILE.lanes
    channels = channels // TILE.vector * TILE.vector  # from which the compiler can tell that vectors are whole
    sample, first, first_group = program_place(channels, samples, span, WINDOW)
    count = tl.minimum(examples.to(tl.int64) * cells - first, span).to(tl.int32)
    if state is not None:
        draw = (state, site_word, 0, threshold)
        window = window_words(draw, None, offsets, examples, shape, sample, first, first_group, WINDOW)

    done = 0
    more = True
    while more:
        wanted = done + tl.arange(0, TILE.pixels)
        offset = tl.minimum(wanted, count - 1)
        example, cell = locate(first, offset, cells, WINDOW.wide)
        place = (sample, example, cell, first + offset, wanted < count, examples, cells.to(tl.int64))
        y = tl.full((TILE.pixels, WIDTH), 0, tl.float32)
        if state is None:
            run_code(y, arguments, place, 32 * first_group, None, CODE, channels)
        else:
            words = window
            if WINDOW.spreads:
                index = (halo_of(shape, WINDOW) + done) * WINDOW.groups + tl.arange(0, TILE.pixels * WINDOW.groups)
                words = tl.gather(window, tl.minimum(index, WINDOW.pixels * WINDOW.groups - 1), 0)
            words = tl.reshape(words.to(tl.int32), (TILE.pixels, WINDOW.groups))[:, :, None]
            bits = words & (1 << tl.arange(0, TILE.lanes))[None, None, :]
            run_code(y, arguments, place, 32 * first_group, tl.reshape(bits, y.shape) != 0, CODE, channels)
        done += TILE.pixels
        more = done < count if WINDOW.spreads else False  # any other window is one tile
