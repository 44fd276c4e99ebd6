"""The launcher of an op without a core whose steps go by token."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from triton import next_power_of_2

from ....._ir.ops import FusedOp
from ....._keys import Mask
from ....target import Context, Kernel
from ...binder import Binder
from ...instructions import norm_of, transposed_masks, words_of
from ..conv.masked_plan import Tiles, count
from ..jit import launch
from ..mask.words import offsets_of
from .token_kernels import token_kernel


class Stored(NamedTuple):
    """The result of `dropped_words`, with its strides."""

    words: Tensor
    sample: int
    example: int
    cell: int
    group: int
    sign: int  # a coupled word is 0 or 1, and -1 spreads that bit over all tokens

    @staticmethod
    def of(mask: Mask, context: Context) -> "Stored":
        words = words_of(mask, context)
        sample, example, cell, group = (s * (n > 1) for s, n in zip(words.stride(), words.shape, strict=True))
        return Stored(words, sample, example, cell, group, -1 if mask.coupled else 1)


def prepare(op: FusedOp) -> Kernel:
    mask, cells, vector = next(iter(transposed_masks(op)), None), math.prod(op.size), math.gcd(op.channels, 8)
    bind, draws = Binder(op, mask), mask is not None and mask.block == (1, 1, 1) and not (mask.coupled or mask.strata)
    sequences, tokens = (op.examples, mask.channels) if mask else (1, op.examples * cells)
    inner = cells // tokens if mask else 1
    stream = (mask.site_word, int(mask.shared), mask.threshold, mask.pitch or inner * op.channels) if mask else (0,) * 4

    n = next_power_of_2(op.channels if norm_of(op) else min(op.channels, 128))  # a norm needs whole tokens
    warps = max(4, n // 256)
    tiles = Tiles(min(32, 32 * warps * (16 if vector == 8 else 8) // n), n, 0, warps, 1)
    grid = (op.samples * sequences * count(tokens, 32) * inner * count(op.channels, n),)

    def kernel(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        arguments, results = bind(tensors[0], tensors[1:], context)
        state, stored = context.state if draws else None, Stored.of(mask, context) if mask and not draws else None
        launch(
            token_kernel, grid, results[0], tuple(arguments), stored, state,
            None if state is None else offsets_of(state), *stream,
            op.samples, op.examples, cells, op.channels, tokens, inner,
            CODE=bind.code, VECTOR=vector, TILES=tiles, num_warps=warps, maxnreg=min(255, 2048 // warps),
        )  # fmt: skip
        return results

    return kernel
