"""The launcher of an op without a core."""

import math

import torch
from torch import Tensor

from ....._ir.ops import FusedOp
from ....._keys import Mask
from ...instructions import Arguments, Code, CodeKernel
from ..mask.plan import Shape, plan_pointwise
from ..mask.words import offsets_of
from .pointwise_kernels import pointwise_kernel


def prepare(op: FusedOp, code: Code, drawn: Mask | None) -> CodeKernel:
    examples, channels = op.examples, op.channels
    shape = Shape(channels, math.prod(op.size)) if drawn is None else Shape.of(drawn)
    stream = (0, 0) if drawn is None else (drawn.site_word, drawn.threshold)
    window, tile = plan_pointwise(shape)
    grid, sizes = window.grid(shape, op.samples, examples), (op.samples, examples, shape, window.span(shape.halo))

    def kernel(arguments: Arguments, state: Tensor | None) -> None:
        with torch.cuda.device_of(arguments[0]):
            pointwise_kernel[grid](
                tuple(arguments), state, None if state is None else offsets_of(state), *stream, *sizes,
                CODE=code, CHANNELS=channels, WINDOW=window, TILE=tile, num_warps=window.warps,
                maxnreg=window.registers or 168,  # left to itself, ptxas spills a few bytes to get under a lower limit
            )  # fmt: skip

    return kernel
