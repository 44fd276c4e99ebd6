"""The launcher that applies a mask."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._keys import Activation, Mask
from .apply_kernels import drop_kernel
from .plan import VECTOR_BYTES, Shape, plan_drop, spreads_in_window
from .words import dropped_words


class Stored(NamedTuple):
    """The result of `dropped_words`, as the kernel reads it."""

    words: Tensor
    row_stride: int
    cell_stride: int
    shared: int  # flags are 0 or 1, since Triton 3.6's interpreter takes no bool
    coupled: int

    @staticmethod
    def of(mask: Mask) -> "Stored":
        words = dropped_words(mask)
        _, _, cells, groups = words.shape
        return Stored(words, cells * groups, groups if cells > 1 else 0, int(mask.draw.shared), int(mask.coupled))


def draws_while_applying(mask: Mask) -> bool:
    """Whether the kernel that applies the mask also draws it, so that Philox runs while other programs wait on memory.

    Words that serve many tiles are stored first, and so are those of boxes that reach too far for one program,
    and stratified ones, which need more registers.
    """
    if mask.coupled or mask.draw.shared or mask.draw.strata:
        return False
    if mask.block == (1, 1, 1):
        return True
    return mask.block != mask.size and spreads_in_window(Shape.of(mask.channels, mask.size, mask.block))


def drop(
    x: Tensor, out: Tensor, channels_last: bool, mask: Mask | None, activation: Activation, scales: Tensor | None
) -> None:
    shape = Shape(x.shape[1], math.prod(x.shape[2:]))
    stored, state, site, threshold = None, None, 0, 0
    if mask is not None and draws_while_applying(mask):
        shape = Shape.of(mask.channels, mask.size, mask.block)
        state, site, threshold = mask.draw.state, mask.draw.site, mask.threshold
    elif mask is not None:
        stored = Stored.of(mask)
    samples, examples, scale = (1, len(x), 1.0) if mask is None else (mask.samples, mask.examples, mask.scale)

    if 1 in (shape.channels, shape.cells):  # the two layouts are the same, so run along the longer axis
        channels_last = shape.channels > 1
    aligned = x.data_ptr() % VECTOR_BYTES == 0 and out.data_ptr() % VECTOR_BYTES == 0
    affine = None if activation.scale is None else (activation.scale, activation.shift)
    window, tile = plan_drop(shape, x.element_size(), channels_last, aligned, affine is not None)

    with torch.cuda.device_of(x):
        drop_kernel[window.grid(shape, samples, examples)](
            x,
            out,
            affine,
            scale,
            scales,
            stored,
            state,
            None if mask is None or state is None else mask.draw.offsets,
            site,
            threshold,
            samples,
            examples,
            int(len(x) < len(out)),
            shape,
            window.span(shape.halo),
            RELU=activation.relu,
            WINDOW=window,
            TILE=tile,
            num_warps=window.warps,
            maxnreg=window.registers,
            enable_fp_fusion=False,  # the reference rounds BatchNorm's product before it adds the shift
        )
