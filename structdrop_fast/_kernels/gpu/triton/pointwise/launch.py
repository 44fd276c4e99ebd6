"""The launcher of an op without a core."""

import math

from torch import Tensor

from ....._ir.ops import FusedOp
from ....._keys import Mask
from ...instructions import Arguments, Code, CodeKernel
from ..jit import launch
from ..mask.plan import Shape, plan_pointwise
from ..mask.words import offsets_of
from .pointwise_kernels import pointwise_kernel


def prepare(op: FusedOp, code: Code, drawn: Mask | None) -> CodeKernel:
    shape = Shape(op.channels, math.prod(op.size)) if drawn is None else Shape.of(drawn)
    stream = (0, 0) if drawn is None else (drawn.site_word, drawn.threshold)
    window, tile = plan_pointwise(shape)
    grid = window.grid(shape, op.samples, op.examples)
    sizes = op.samples, op.examples, shape.channels, shape.cells, drawn and shape, window.span(shape.halo)

    def kernel(arguments: Arguments, state: Tensor | None) -> None:
        assert isinstance(arguments[0], Tensor)
        launch(
            pointwise_kernel, grid, arguments[0],
            tuple(arguments), state, None if state is None else offsets_of(state), *stream, *sizes,
            CODE=code, WINDOW=window, TILE=tile, num_warps=window.warps, maxnreg=window.registers,
        )  # fmt: skip

    return kernel
