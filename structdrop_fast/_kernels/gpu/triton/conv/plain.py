"""Launchers of the convolutions without a prologue, for ops that `plain_plan.unsupported` has passed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ....._ir.ops import FusedOp
from ....target import Context
from ...instructions import Arguments, Code, drop_by, words_of
from . import plain_plan
from .masked_plan import Tiles, conv_of, count, skipped_rows
from .plain_kernels import boxed_conv_kernel, depthwise_conv_kernel, gathered_conv_kernel
from .plain_plan import Axis, Box, Stencil, Volumes

# Takes the op's tensors up to the weight, of which the first is dense, and the arguments of the epilogue's code.
ConvKernel = Callable[[Sequence[Tensor], Arguments, Context], None]


def output(op: FusedOp, code: Code) -> ConvKernel:
    return (_depthwise if conv_of(op).depthwise else _boxed if plain_plan.takes_boxes(op) else _gathered)(op, code)


def _options(op: FusedOp, code: Code, stencil: Stencil, tiles: Tiles) -> dict[str, object]:
    sizes = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": 255}  # see `Tiles.registers`
    skip = {} if conv_of(op).depthwise else {"SKIP": (rows := skipped_rows(op)) and drop_by(rows)}
    return {"CODE": code, "STENCIL": stencil, "TILES": tiles, **skip, **sizes}


def _gathered(op: FusedOp, code: Code) -> ConvKernel:
    stencil, rows, pixels = Stencil.of(op), skipped_rows(op), op.rows * math.prod(op.out_size)
    tiles = plain_plan.plan_product(op, stencil)
    grid, options = (
        (count(pixels, tiles.m) * count(stencil.out_channels, tiles.n),),
        _options(op, code, stencil, tiles),
    )
    sizes = Volumes.of(op), pixels, op.examples, stencil.taps * count(stencil.in_channels, tiles.k)

    def kernel(tensors: Sequence[Tensor], arguments: Arguments, context: Context) -> None:
        x, weight = tensors
        weight, skipped = context.workspace.contiguous(weight.movedim(1, -1)), rows and words_of(rows, context)
        with torch.cuda.device_of(x):
            gathered_conv_kernel[grid](x, weight, arguments, skipped, *sizes, **options)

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

    def kernel(tensors: Sequence[Tensor], arguments: Arguments, context: Context) -> None:
        x, weight = tensors
        weight, skipped = context.workspace.contiguous(weight.movedim(1, -1)), needed and words_of(needed, context)
        maps = _described(x, [rows, *volumes[:3]], [box.rows, box.depth, box.height, box.width, tiles.k])
        taps = _described(weight, [stencil.out_channels], [tiles.n, tiles.k])
        with torch.cuda.device_of(x):
            boxed_conv_kernel[(programs or total,)](maps, taps, arguments, skipped, *sizes, **options)

    return kernel


def _described(x: Tensor, lines: list[int], box: list[int]) -> TensorDescriptor:
    """A descriptor is passed by value, so a graph keeps it. Its memory must start on a multiple of 16 bytes."""
    flat = x.view(-1)
    flat = flat.clone() if flat.data_ptr() % 16 else flat
    return TensorDescriptor.from_tensor(flat.view(*lines, -1), box)


def _depthwise(op: FusedOp, code: Code) -> ConvKernel:
    stencil, pixels = Stencil.of(op), op.rows * math.prod(op.out_size)
    tiles = plain_plan.plan_depthwise(stencil.in_channels)
    grid, options = (
        (count(pixels, tiles.m) * count(stencil.out_channels, tiles.n),),
        _options(op, code, stencil, tiles),
    )
    sizes = Volumes.of(op), pixels, op.examples

    def kernel(tensors: Sequence[Tensor], arguments: Arguments, context: Context) -> None:
        x, weight = tensors
        with torch.cuda.device_of(x):
            depthwise_conv_kernel[grid](
                x, context.workspace.contiguous(weight.movedim(0, -1)), arguments, *sizes, **options
            )

    return kernel
