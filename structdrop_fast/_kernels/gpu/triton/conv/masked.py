"""Launchers of the masked convolution and its gradients, for ops that `masked_plan.unsupported` has passed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ....._ir.ops import FusedOp
from ....._keys import Mask
from ....target import Context, Kernel
from ...instructions import Arguments, Code, words_of
from ..jit import launch
from ..mask.apply import Stored
from ..mask.words import count_dropped
from .gradient_kernels import input_gradient_kernel, weight_gradient_kernel
from .kept import pack
from .kept_plan import Packing
from .masked_kernels import conv_kernel
from .masked_plan import (
    Filter,
    Maps,
    Tiles,
    count,
    plan_gather,
    plan_weight_gradient,
    prologue_of,
    skipped_rows,
    weight_tiles,
)
from .plain import ConvKernel


class _Gain(NamedTuple):
    """The factor for kept values. No tuple here holds another, since Triton 3.6 loses the types of nested ones."""

    scale: float
    scales: Tensor | None


def _mask(mask: Mask, context: Context) -> tuple[Stored, _Gain]:
    assert context.state is not None
    scales = None if mask.eps is None else mask.counted_scales(count_dropped(mask, context.state))
    return Stored.of(mask, words_of(mask, context)), _Gain(mask.scale, scales)


def _options(filter: Filter, tiles: Tiles) -> dict[str, object]:
    sizes = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers}
    return {"FILTER": filter, "TILES": tiles, **sizes}


def output(op: FusedOp, code: Code, skips_channels: bool) -> ConvKernel:
    """The activated input is rounded to the weight's dtype. To skip channels, the kept ones are packed."""
    filter, maps, prologue, rows = Filter.of(op), Maps.of(op), prologue_of(op), skipped_rows(op)
    assert prologue is not None
    pixels, groups, packing = op.rows * maps.out_height * maps.out_width, 1, None
    tiles = plan_gather(pixels, filter.out_channels, filter.in_channels, op.dtype.itemsize, filter.tf32)
    if skips_channels:
        groups, depth, tiles = packing = Packing.of(op, prologue.mask)
        filter = replace(filter, in_channels=depth)
    grid = (groups * count(pixels // groups, tiles.m) * count(filter.out_channels, tiles.n),)
    sizes = maps, pixels // groups, op.rows if packing or op.inputs[0].sampled else op.examples, op.examples
    options = _options(filter, tiles) | {"ACTIVATION": "identity" if packing else prologue.activation, "CODE": code}

    def kernel(tensors: Sequence[Tensor], arguments: Arguments, context: Context) -> tuple[Tensor, ...]:
        x, *vectors, weight = tensors
        affine, weight = tuple(map(context.workspace.contiguous, vectors)) or None, weight.movedim(1, -1)
        (stored, gain), weight = _mask(prologue.mask, context), context.workspace.contiguous(weight)
        row_mask = rows and Stored.of(rows, words_of(rows, context))
        if packing is None:
            launch(conv_kernel, grid, x, x, weight, arguments, affine, stored, None, gain, row_mask, *sizes, **options)
        else:
            x = x.view(-1, *op.size, op.channels)
            x, weight, steps = pack(x, weight, prologue, affine, stored.words, row_mask, packing)
            launch(conv_kernel, grid, x, x, weight, arguments, None, None, steps, gain, row_mask, *sizes, **options)
        return ()

    return kernel


def input_gradient(op: FusedOp) -> Kernel:
    filter, maps, rows = Filter.of(op), Maps.of(op), op.rows
    pixels = rows * maps.out_height * maps.out_width
    tiles = plan_gather(pixels, filter.in_channels, filter.out_channels, op.dtype.itemsize, filter.tf32)
    in_phase = rows * count(maps.height, filter.stride) * count(maps.width, filter.stride)
    grid = (count(in_phase, tiles.m) * filter.stride**2 * count(filter.in_channels, tiles.n),)

    def kernel(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        upstream, weight = map(context.workspace.contiguous, (tensors[0], tensors[1].movedim(0, -1)))
        out, mask = upstream.new_empty(op.result_shape), _mask(op.masks[0], context)
        launch(input_gradient_kernel, grid, out, upstream, weight, out, *mask, maps, rows, **_options(filter, tiles))
        return [out]

    return kernel


def weight_gradient(op: FusedOp) -> Kernel:
    filter, maps, rows = Filter.of(op), Maps.of(op), op.rows
    pixels = rows * maps.out_height * maps.out_width
    tiles, span = plan_weight_gradient(filter, pixels, op.dtype.itemsize)
    grid, options = (count(pixels, span) * weight_tiles(filter, tiles),), _options(filter, tiles)

    def kernel(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        x, upstream = map(context.workspace.contiguous, tensors)
        shape = count(pixels, span), filter.out_channels, filter.taps, filter.taps, filter.in_channels
        parts, mask = x.new_empty(shape, dtype=torch.float32), _mask(op.masks[0], context)
        launch(weight_gradient_kernel, grid, x, upstream, x, parts, *mask, maps, rows, span, **options)
        return [(parts[0] if len(parts) == 1 else parts.sum(0)).to(x.dtype).movedim(-1, 1)]

    return kernel
