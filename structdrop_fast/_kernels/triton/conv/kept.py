"""The launchers that pack a convolution's operands to their kept channels. See `kept_plan`."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...._keys.fusion import Activation, Operands, Prologue
from ..mask.apply import Stored, affine_of
from .conv_plan import count
from .kept_kernels import list_kernel, pack_kernel
from .kept_plan import Packing, plan_pack


class Packed(NamedTuple):
    """Only the first steps[group] * tiles.k channels of a group are set."""

    x: Tensor  # (rows, height, width, depth)
    weight: Tensor  # (groups * out_channels, taps, taps, depth)
    steps: Tensor


def pack(
    x: Tensor, weight: Tensor, prologue: Prologue, operands: Operands, row_mask: Stored | None, packing: Packing
) -> Packed:
    """The activated input, fanned out and in the weight's dtype, and a weight for each group."""
    (groups, depth, tiles), mask = packing, prologue.mask
    stored = Stored.of(mask, operands)
    assert mask is not None
    assert stored is not None
    order, steps = x.new_empty((groups, depth), dtype=torch.int32), x.new_empty((groups,), dtype=torch.int32)
    sizes = {"CHANNELS": mask.channels, "DEPTH": depth, "STEP": tiles.k}
    copy_tiles = plan_pack(depth)

    def copy(source: Tensor, rows: int, operands: Operands, activation: Activation, row_mask: Stored | None) -> Tensor:
        out = weight.new_empty((rows, *source.shape[2:], depth))
        cells = source.shape[2] * source.shape[3]
        span = rows // groups * cells
        pack_kernel[(groups * count(span, copy_tiles.m) * (depth // copy_tiles.n),)](
            source.permute(0, 2, 3, 1).contiguous(),
            out,
            order,
            steps,
            affine_of(operands),
            row_mask,
            span,
            len(source) * cells // span,
            cells,
            mask.examples,
            ACTIVATION=int(activation),
            TILES=copy_tiles,
            num_warps=copy_tiles.warps,
            maxnreg=copy_tiles.registers,
            **sizes,
        )
        return out

    with torch.cuda.device_of(x):
        list_kernel[(groups,)](stored.words, order, steps, BLOCK=1 << (depth - 1).bit_length(), **sizes)
        weights = copy(weight, groups * len(weight), Operands(), Activation.NONE, None)
        return Packed(copy(x, mask.rows, operands, prologue.activation, row_mask), weights, steps)
