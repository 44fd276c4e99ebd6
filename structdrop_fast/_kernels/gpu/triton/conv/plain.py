"""Launchers of the convolutions without a prologue, for ops that `plain_plan.unsupported` has passed."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ....._ir.ops import FusedOp
from ....target import Context
from ...instructions import Arguments, Code, drop_by, norm_of, words_of
from ..jit import launch
from ..pointwise.norms import joined
from . import plain_plan
from .masked_plan import Tiles, conv_of, count, skipped_rows
from .plain_kernels import boxed_conv_kernel, depthwise_conv_kernel, gathered_conv_kernel, weights_kernel
from .plain_plan import Axis, Box, Stencil, Volumes

# Takes the op's tensors up to the weight, of which the first is dense, and the arguments of the epilogue's code.
# For an op with a norm, it returns the norm's scale and shift.
ConvKernel = Callable[[Sequence[Tensor], Arguments, Context], tuple[Tensor, ...]]

MOST_PACKED = 256  # a kernel has 4096 bytes of arguments
PACK_BLOCK = 1024


def output(op: FusedOp, code: Code) -> ConvKernel:
    return (_boxed if plain_plan.takes_boxes(op) else _gathered)(op, code)


def pack_weights(weights: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Channels-last copies in `dtype`, in one launch. All the weights have one dtype and one device."""
    packed = []
    for first in range(0, len(weights), MOST_PACKED):
        some = [weight.resolve_neg() for weight in weights[first : first + MOST_PACKED]]
        *starts, blocks = 0, *itertools.accumulate(count(weight.numel(), PACK_BLOCK) for weight in some)
        out, sources, table = some[0].new_empty(blocks * PACK_BLOCK, dtype=dtype), [], []
        for weight, start in zip(some, starts, strict=True):
            moved, size = weight.movedim(1, -1), weight.numel()
            sources.append(moved if moved.is_contiguous() else weight.contiguous())
            table += [start, size, weight.shape[1], 1 if moved.is_contiguous() else math.prod(weight.shape[2:])]
            packed.append(out[start * PACK_BLOCK :][:size].view(moved.shape).movedim(-1, 1))
        launch(weights_kernel, (blocks,), out, tuple(sources), out, tuple(table), PACK_BLOCK)
    return tuple(packed)


def _options(op: FusedOp, code: Code, stencil: Stencil, tiles: Tiles) -> dict[str, object]:
    sizes = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": 255}  # see `Tiles.registers`
    skip = {} if conv_of(op).depthwise else {"SKIP": (rows := skipped_rows(op)) and drop_by(rows)}
    return {"CODE": code, "STENCIL": stencil, "TILES": tiles, **skip, **sizes}


def _gathered(op: FusedOp, code: Code) -> ConvKernel:
    """Dense or depthwise."""
    stencil, rows, norm, depthwise = Stencil.of(op), skipped_rows(op), norm_of(op), conv_of(op).depthwise
    tiles = plain_plan.plan_depthwise(op.channels) if depthwise else plain_plan.plan_product(op, stencil)
    cells, options = math.prod(op.out_size), _options(op, code, stencil, tiles)
    down = op.rows * count(cells, tiles.m) if norm else count(op.rows * cells, tiles.m)
    grid, sizes = (down * count(op.out_channels, tiles.n),), (Volumes.of(op), op.rows * cells, op.examples)

    def kernel(tensors: Sequence[Tensor], arguments: Arguments, context: Context) -> tuple[Tensor, ...]:
        (x, weight), shape = tensors, (op.rows, count(cells, tiles.m), op.out_channels, 2)
        weight = context.workspace.contiguous(weight.movedim(0 if depthwise else 1, -1))
        parts = torch.empty(shape, dtype=torch.float32, device=op.device) if norm else None
        if depthwise:
            launch(depthwise_conv_kernel, grid, x, x, weight, arguments, parts, *sizes, **options)
        else:
            skipped, steps = rows and words_of(rows, context), stencil.taps * count(op.channels, tiles.k)
            launch(gathered_conv_kernel, grid, x, x, weight, arguments, parts, skipped, *sizes, steps, **options)
        return () if norm is None or parts is None else joined(parts, norm, cells, tiles.m)

    return kernel


def _boxed(op: FusedOp, code: Code) -> ConvKernel:
    stencil, volumes, needed, rows = Stencil.of(op), Volumes.of(op), skipped_rows(op), op.rows
    tiles = plain_plan.plan_product(op, stencil)
    if stencil.z == stencil.y == stencil.x == Axis():  # a plain matrix product, whose pixels are all one line
        rows, volumes, box = rows * math.prod(op.out_size), Volumes(1, 1, 1, 1, 1, 1), Box(tiles.m, 1, 1, 1)
    else:
        box = Box.of(tiles.m, rows, volumes)
    total = box.covering((rows, *volumes[3:])) * count(stencil.out_channels, tiles.n)
    programs = plain_plan.persistent_programs(op, stencil, tiles, total)
    tiles = replace(tiles, stages=2) if programs else tiles  # the epilogue needs shared memory beside the next tile's
    options = _options(op, code, stencil, tiles) | {"BOX": box, "PERSISTENT": int(programs is not None)}
    sizes = volumes, rows, math.prod(op.out_size), op.examples, total

    def kernel(tensors: Sequence[Tensor], arguments: Arguments, context: Context) -> tuple[Tensor, ...]:
        x, weight = tensors
        weight, skipped = context.workspace.contiguous(weight.movedim(1, -1)), needed and words_of(needed, context)
        maps = _described(x, [rows, *volumes[:3]], [box.rows, box.depth, box.height, box.width, tiles.k])
        taps = _described(weight, [stencil.out_channels], [tiles.n, tiles.k])
        launch(boxed_conv_kernel, (programs or total,), x, maps, taps, arguments, skipped, *sizes, **options)
        return ()

    return kernel


def _described(x: Tensor, lines: list[int], box: list[int]) -> TensorDescriptor:
    """A descriptor is passed by value, so a graph keeps it. Its memory must start on a multiple of 16 bytes."""
    flat = x.view(-1)
    flat = flat.clone() if flat.data_ptr() % 16 else flat
    return TensorDescriptor.from_tensor(flat.view(*lines, -1), box)
