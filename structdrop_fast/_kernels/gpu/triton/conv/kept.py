"""The launchers that pack a convolution's operands to their kept channels. See `kept_plan`."""

import torch
from torch import Tensor

from ..jit import launch
from ..mask.apply import Stored
from .kept_kernels import list_kernel, pack_kernel
from .kept_plan import Packing, plan_pack
from .masked_plan import Prologue, count

Affine = tuple[Tensor, ...] | None  # a scale and a shift


def pack(
    x: Tensor,
    weight: Tensor,
    prologue: Prologue,
    affine: Affine,
    words: Tensor,
    row_mask: Stored | None,
    packing: Packing,
) -> tuple[Tensor, Tensor, Tensor]:
    """The activated input, fanned out, a weight for each group, and each group's steps.

    `x` and `weight` are dense (rows, height, width, channels), and so are their copies. Those have `depth` channels, of
    which only those of a group's steps are set.
    """
    groups, depth, mask = packing.groups, packing.depth, prologue.mask
    order, steps = x.new_empty((groups, depth), dtype=torch.int32), x.new_empty((groups,), dtype=torch.int32)
    sizes = {"CHANNELS": mask.channels, "DEPTH": depth, "STEP": packing.tiles.k}
    tiles = plan_pack(depth)
    options = {"TILES": tiles, "num_warps": tiles.warps, "maxnreg": tiles.registers}

    def copy(source: Tensor, rows: int, activation: str, *operands: Affine | Stored | Tensor) -> Tensor:
        out = weight.new_empty((rows, *source.shape[1:3], depth))
        cells = source.shape[1] * source.shape[2]
        span = rows // groups * cells
        extents = (span, len(source) * cells // span, cells, mask.examples)
        grid = (groups * count(span, tiles.m) * (depth // tiles.n),)
        launch(pack_kernel, grid, x, source, out, order, steps, *operands, *extents, activation, **sizes, **options)
        return out

    launch(list_kernel, (groups,), x, words, order, steps, BLOCK=1 << (depth - 1).bit_length(), **sizes)
    weights = copy(weight, groups * len(weight), "identity", None, None, words)
    return copy(x, mask.rows, prologue.activation, affine, row_mask, None), weights, steps
