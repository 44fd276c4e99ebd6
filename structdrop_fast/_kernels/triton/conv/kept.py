"""The launchers that pack a convolution's operands to their kept channels. See `kept_plan`."""

import torch
from torch import Tensor

from ...._keys.fusion import Activation, Operands, Prologue
from ..mask.apply import Stored, affine_of
from .conv_plan import count
from .kept_kernels import list_kernel, pack_kernel
from .kept_plan import Packing, plan_pack


def pack(
    x: Tensor, weight: Tensor, prologue: Prologue, operands: Operands, row_mask: Stored | None, packing: Packing
) -> tuple[Tensor, Tensor, Tensor]:
    """The activated input, fanned out and in the weight's dtype, a weight for each group, and each group's steps.

    Both copies are channels-last with `depth` channels, of which only those of a group's steps are set.
    """
    groups, depth, mask, stored = packing.groups, packing.depth, prologue.mask, Stored.of(prologue.mask, operands)
    assert mask is not None
    assert stored is not None
    order, steps = x.new_empty((groups, depth), dtype=torch.int32), x.new_empty((groups,), dtype=torch.int32)
    sizes = {"CHANNELS": mask.channels, "DEPTH": depth, "STEP": packing.tiles.k}
    tiles = plan_pack(depth)
    options = {"TILES": tiles, "num_warps": tiles.warps, "maxnreg": tiles.registers}

    def copy(source: Tensor, rows: int, operands: Operands, activation: Activation, row_mask: Stored | None) -> Tensor:
        out = weight.new_empty((rows, *source.shape[2:], depth))
        cells = source.shape[2] * source.shape[3]
        span = rows // groups * cells
        lines = source.permute(0, 2, 3, 1).contiguous()
        extents = (span, len(source) * cells // span, cells, mask.examples)
        kernel = pack_kernel[(groups * count(span, tiles.m) * (depth // tiles.n),)]
        kernel(lines, out, order, steps, affine_of(operands), row_mask, *extents, int(activation), **sizes, **options)
        return out

    with torch.cuda.device_of(x):
        list_kernel[(groups,)](stored.words, order, steps, BLOCK=1 << (depth - 1).bit_length(), **sizes)
        weights = copy(weight, groups * len(weight), Operands(), Activation.NONE, None)
        return copy(x, mask.rows, operands, prologue.activation, row_mask), weights, steps
