"""The kernel for steps that go by token: a LayerNorm, and a transposed mask, in whose words each bit is a token."""

import triton
import triton.language as tl

from ..mask.stream import fired_words, locate
from .instructions import run_code

_SIZES = ["samples", "examples", "cells", "channels", "tokens", "inner"]


@triton.jit(do_not_specialize=["state", "offsets", "site_word", "shared", "threshold", "pitch", *_SIZES])
def token_kernel(
    arguments: tl.tuple, stored: tl.tuple, state: tl.tensor, offsets: tl.tensor, site_word: tl.int64,
    shared: tl.int32, threshold: tl.int64, pitch: tl.int64, samples: tl.int32, examples: tl.int64, cells: tl.int64,
    channels: tl.int32, tokens: tl.int64, inner: tl.int32,
    CODE: tl.constexpr, VECTOR: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """A sample is (sequences, tokens, inner, channels), and a program takes 32 tokens for TILES.n channels.

    It needs one word for each channel. It draws those from a `state`, or else reads any that are `stored`.
    """
    channels, cells = channels // VECTOR * VECTOR, tl.cast(cells, tl.int64)
    across, groups = tl.cdiv(channels, TILES.n), tl.cast(tl.cdiv(tokens, 32), tl.int32)
    first, rest = tl.program_id(0) % across * TILES.n, tl.program_id(0) // across
    sample, rest = (rest % samples).to(tl.int64), rest // samples
    within, rest = (rest % inner).to(tl.int64), rest // inner
    group, sequence = (rest % groups).to(tl.int64), (rest // groups).to(tl.int64)
    count = tl.minimum(tokens - 32 * group, 32).to(tl.int32)

    channel = first + tl.arange(0, TILES.n)
    position = within * channels + channel
    if state is not None:
        drawn_example = sequence if offsets is None else tl.load(offsets + sequence)
        bits = tl.where(channel < channels, tl.full((), 0xFFFFFFFF, tl.uint32) >> (32 - count).to(tl.uint32), 0)
        draw = (state, site_word, shared, threshold)
        words = fired_words(draw, None, sample, drawn_example, group * pitch + position, bits).to(tl.int32)
    elif stored is not None:
        source = stored.words + sample * stored.sample + sequence * stored.example + group * stored.group
        words = tl.load(source + position * stored.cell, channel < channels, 0) * stored.sign

    start = (sequence * tokens + 32 * group) * inner + within
    done = 0
    while done < count:
        wanted = done + tl.arange(0, TILES.m)
        token = tl.minimum(wanted, count - 1)
        example, cell = locate(start, token * inner, cells, False)
        place = (sample, example, cell, start + token * inner, wanted < count, examples, cells)
        y = tl.full((TILES.m, TILES.n), 0, tl.float32)
        if state is None and stored is None:
            run_code(y, arguments, place, first, None, CODE, channels)
        else:
            run_code(y, arguments, place, first, words[None, :] & (1 << token)[:, None] != 0, CODE, channels)
        done += TILES.m
