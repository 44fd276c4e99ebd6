"""The launcher that applies a mask."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...._keys import Mask
from ...._keys.fusion import Operands
from ...descriptions import Drop, Kernel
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
    def of(mask: Mask | None, operands: Operands) -> "Stored | None":
        if mask is None or operands.state is None:
            return None
        words = operands.words[mask] if mask in operands.words else dropped_words(mask, operands.state)
        _, _, cells, groups = words.shape
        return Stored(words, cells * groups, groups if cells > 1 else 0, int(mask.shared), int(mask.coupled))


def prepare(drop: Drop) -> Kernel:
    mask, (rows, channels, *space) = drop.prologue.mask, drop.shape
    shape, site_word, threshold, draws = Shape(channels, math.prod(space)), 0, 0, False
    if mask is not None and (draws := draws_while_applying(mask)):
        shape, site_word, threshold = Shape.of(mask), mask.site_word, mask.threshold
    samples, examples, scale = (1, rows, 1.0) if mask is None else (mask.samples, mask.examples, mask.scale)
    activation = int(drop.prologue.activation)
    plan = functools.cache(functools.partial(plan_drop, shape, drop.x.dtype.itemsize, drop.prologue))

    def kernel(x: Tensor, out: Tensor, channels_last: bool, operands: Operands) -> None:
        if 1 in (channels, shape.cells):  # the two layouts are the same, so run along the longer axis
            channels_last = channels > 1
        window, tile = plan(channels_last, x.data_ptr() % VECTOR_BYTES == 0 and out.data_ptr() % VECTOR_BYTES == 0)
        state, stored = (operands.state, None) if draws else (None, Stored.of(mask, operands))
        offsets = None if state is None else offsets_of(state)
        with torch.cuda.device_of(x):
            drop_kernel[window.grid(shape, samples, examples)](
                x, out, affine_of(operands), scale, operands.mask_scales, stored, state, offsets, site_word, threshold,
                samples, examples, int(len(x) < rows), shape, window.span(shape.halo),
                ACTIVATION=activation, WINDOW=window, TILE=tile, num_warps=window.warps, maxnreg=window.registers,
                enable_fp_fusion=False,  # the reference rounds BatchNorm's product before it adds the shift
            )  # fmt: skip

    return kernel


def affine_of(operands: Operands) -> tuple[Tensor, Tensor | None] | None:
    return None if operands.in_scale is None else (operands.in_scale, operands.in_shift)
