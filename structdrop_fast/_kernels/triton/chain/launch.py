"""The launcher of a chain."""

import torch
from torch import Tensor

from ...._keys import Mask
from ...chain.code import Arguments, ChainKernel, Code
from ...chain.descriptions import Chain
from ..mask.plan import Shape, plan_chain
from ..mask.words import offsets_of
from .chain_kernels import chain_kernel


def prepare(chain: Chain, code: Code, drawn: Mask | None) -> ChainKernel:
    examples, channels = chain.shape[:2]
    shape = Shape(channels, chain.cells) if drawn is None else Shape.of(drawn)
    stream = (0, 0) if drawn is None else (drawn.site_word, drawn.threshold)
    window, tile = plan_chain(shape)
    grid, sizes = window.grid(shape, chain.samples, examples), (chain.samples, examples, shape, window.span(shape.halo))

    def kernel(arguments: Arguments, state: Tensor | None) -> None:
        with torch.cuda.device_of(arguments[0]):
            chain_kernel[grid](
                tuple(arguments), state, None if state is None else offsets_of(state), *stream, *sizes,
                CODE=code, CHANNELS=channels, WINDOW=window, TILE=tile, num_warps=window.warps,
                maxnreg=window.registers or 168,  # left to itself, ptxas spills a few bytes to get under a lower limit
            )  # fmt: skip

    return kernel
