"""Launchers of the masked convolution and its gradients, for calls that `conv_plan.unsupported` has passed."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...._keys.fusion import Operands
from ...chain.code import Code
from ...descriptions import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT, Conv, Kernel
from ..mask.apply import Stored, affine_of
from .conv_kernels import conv_kernel
from .conv_plan import Filter, Maps, Tiles, count, plan_gather, plan_weight_gradient, weight_tiles
from .gradient_kernels import input_gradient_kernel, weight_gradient_kernel
from .kept import pack
from .kept_plan import Packing


class _Gain(NamedTuple):
    """The factor for kept values. No tuple here holds another, since Triton 3.6 loses the types of nested ones."""

    scale: float
    scales: Tensor | None


class _Epilogue(NamedTuple):
    scale: Tensor | None
    shift: Tensor | None
    row_scale: float
    residual: Tensor | None


def _gain(conv: Conv, operands: Operands) -> _Gain | None:
    return conv.prologue.mask and _Gain(conv.prologue.mask.scale, operands.mask_scales)


def _epilogue(conv: Conv, operands: Operands) -> tuple[Stored | None, _Epilogue]:
    """The row mask's words, and the rest."""
    rows = conv.epilogue.row_mask
    rest = _Epilogue(operands.scale, operands.shift, 1.0 if rows is None else rows.scale, operands.residual)
    return Stored.of(rows and rows.over(), operands), rest


def _options(filter: Filter, tiles: Tiles) -> dict[str, object]:
    sizes = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers}
    return {"FILTER": filter, "TILES": tiles, **sizes}


def output(conv: Conv, code: Code | None = None) -> Kernel:
    """The activated input is rounded to the product's dtype. If the call skips channels, the kept ones are packed.

    With `code` the kernel takes that chain's arguments for `y`, and of the epilogue only skips the row mask's rows.
    """
    filter, maps, mask, dtype = Filter.of(conv), Maps.of(conv), conv.prologue.mask, conv.product_dtype
    rows, groups, packing = conv.shape[0], 1, None
    pixels, loaded = rows * maps.out_height * maps.out_width, conv.x.dtype.itemsize
    tiles = plan_gather(pixels, filter.out_channels, filter.in_channels, dtype.itemsize, filter.tf32, loaded)
    if conv.skips_channels and mask is not None:
        groups, depth, tiles = packing = Packing.of(conv, mask)
        filter = replace(filter, in_channels=depth)
    grid = (groups * count(pixels // groups, tiles.m) * count(filter.out_channels, tiles.n),)
    examples = next((m.examples for m in (mask, conv.epilogue.row_mask) if m is not None), rows)
    sizes = (
        pixels // groups,
        rows if packing else conv.x.shape[0],
        examples,
        (conv.epilogue.residual or conv).shape[0],
    )
    options = _options(filter, tiles) | {"ACTIVATION": int(conv.epilogue.activation), "CODE": code}
    options["IN_ACTIVATION"] = 0 if packing else int(conv.prologue.activation)

    def kernel(x: Tensor, weight: Tensor, y: Tensor, operands: Operands) -> None:
        weight = weight.to(dtype, memory_format=torch.channels_last)
        row_mask, epilogue = _epilogue(conv, operands)
        if packing is None:
            weight, steps = weight.permute(0, 2, 3, 1).contiguous(), None
            affine, stored = affine_of(operands), Stored.of(mask, operands)
        else:
            (x, weight, steps), affine, stored = pack(x, weight, conv.prologue, operands, row_mask, packing), None, None
        gain = _gain(conv, operands)
        with torch.cuda.device_of(x):
            conv_kernel[grid](x, weight, y, affine, stored, steps, gain, row_mask, epilogue, maps, *sizes, **options)

    return kernel


def input_gradient(conv: Conv) -> Kernel:
    filter, maps, rows, itemsize = Filter.of(conv), Maps.of(conv), conv.shape[0], conv.weight.dtype.itemsize
    pixels = rows * maps.out_height * maps.out_width
    tiles = plan_gather(pixels, filter.in_channels, filter.out_channels, itemsize, filter.tf32, itemsize)
    in_phase = rows * count(maps.height, filter.stride) * count(maps.width, filter.stride)
    grid = (count(in_phase, tiles.m) * filter.stride**2 * count(filter.in_channels, tiles.n),)
    options = _options(filter, tiles)

    def kernel(out: Tensor, weight: Tensor, gradient: Tensor, operands: Operands) -> None:
        weight, stored = weight.permute(1, 2, 3, 0).contiguous(), Stored.of(conv.prologue.mask, operands)
        with torch.cuda.device_of(out):
            input_gradient_kernel[grid](gradient, weight, out, stored, _gain(conv, operands), maps, rows, **options)

    return kernel


def weight_gradient(conv: Conv) -> Kernel:
    filter, maps, rows = Filter.of(conv), Maps.of(conv), conv.shape[0]
    pixels = rows * maps.out_height * maps.out_width
    tiles, span = plan_weight_gradient(filter, pixels, conv.x.dtype.itemsize)
    grid, options = (count(pixels, span) * weight_tiles(filter, tiles),), _options(filter, tiles)

    def kernel(x: Tensor, out: Tensor, gradient: Tensor, operands: Operands) -> None:
        target, stored = out.permute(0, 2, 3, 1), Stored.of(conv.prologue.mask, operands)
        parts = x.new_empty((count(pixels, span), *target.shape), dtype=torch.float32)
        with torch.cuda.device_of(x):
            weight_gradient_kernel[grid](gradient, x, parts, stored, _gain(conv, operands), maps, rows, span, **options)
        target.copy_(parts[0] if len(parts) == 1 else parts.sum(0))

    return kernel


JOBS = {OUTPUT: output, INPUT_GRADIENT: input_gradient, WEIGHT_GRADIENT: weight_gradient}
