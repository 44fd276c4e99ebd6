"""The launcher that applies a mask."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from ....._ir.ops import FusedOp
from ....._keys import Mask
from ....target import MaskKernel
from ..jit import launch
from .apply_kernels import drop_kernel
from .plan import VECTOR_BYTES, Shape, draws_while_applying, plan_drop
from .words import dropped_words, offsets_of


class Stored(NamedTuple):
    """The result of `dropped_words`, as the kernel reads it."""

    words: Tensor
    row_stride: int
    cell_stride: int
    shared: int  # flags are 0 or 1, since Triton 3.6's interpreter takes no bool
    coupled: int

    @staticmethod
    def of(mask: Mask, words: Tensor) -> "Stored":
        _, _, cells, groups = words.shape
        return Stored(words, cells * groups, groups if cells > 1 else 0, int(mask.shared), int(mask.coupled))


def prepare(op: FusedOp) -> MaskKernel:
    (mask,), channels, samples, examples = op.masks, op.channels, op.samples, op.examples
    draws = draws_while_applying(mask)
    shape = Shape.of(mask) if draws else Shape(channels, math.prod(op.size))
    plan = functools.cache(functools.partial(plan_drop, shape, op.dtype.itemsize))

    def kernel(x: Tensor, out: Tensor, channels_last: bool, state: Tensor, scales: Tensor | None) -> None:
        if 1 in (channels, shape.cells):  # the two layouts are the same, so run along the longer axis
            channels_last = channels > 1
        window, tile = plan(channels_last, x.data_ptr() % VECTOR_BYTES == 0 and out.data_ptr() % VECTOR_BYTES == 0)
        source = (
            (None, state, offsets_of(state)) if draws else (Stored.of(mask, dropped_words(mask, state)), None, None)
        )
        launch(
            drop_kernel, window.grid(shape, samples, examples), x,
            x, out, mask.scale, scales, *source, mask.site_word, mask.threshold,
            samples, examples, int(len(x) < op.rows), shape, window.span(shape.halo),
            WINDOW=window, TILE=tile, num_warps=window.warps, maxnreg=window.registers,
        )  # fmt: skip

    return kernel
