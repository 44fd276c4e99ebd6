"""Launchers of the masked convolution and its gradients.

Maps are dense and channels-last, and `conv_plan.unsupported` has passed. Weights may have any strides. `scales`, in
float64, replaces `mask.scale` for each sample.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..._keys import Activation, ConvGeometry, Epilogue, Mask
from .apply import Stored
from .conv_kernels import conv_kernel, finish_kernel
from .conv_plan import Filter, Maps, count, plan_finish, plan_gather, plan_weight_gradient, weight_tiles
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

    @staticmethod
    def of(epilogue: Epilogue) -> "_Epilogue":
        scale, shift, row_mask, residual, _ = epilogue
        return _Epilogue(scale, shift, 1.0 if row_mask is None else row_mask.scale, residual)


def _stored_rows(row_mask: Mask | None) -> Stored | None:
    return None if row_mask is None else Stored.of(row_mask._replace(channels=1, size=(1, 1, 1), block=(1, 1, 1)))


def conv2d(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    geometry: ConvGeometry,
    mask: Mask | None,
    activation: Activation,
    epilogue: Epilogue,
    scales: Tensor | None,
) -> None:
    """Write `reference._conv.drop_conv2d` to `out`. The activated input is rounded to the weight's dtype."""
    filter, pixels = Filter.of(weight, geometry), out.numel() // out.shape[1]
    tiles = plan_gather(pixels, filter.out_channels, filter.in_channels, weight.itemsize, filter.tf32, x.itemsize)
    either_mask = mask or epilogue.row_mask
    with torch.cuda.device_of(x):
        conv_kernel[(count(pixels, tiles.m) * count(filter.out_channels, tiles.n),)](
            x,
            weight.permute(0, 2, 3, 1).contiguous(),
            out,
            None if activation.scale is None else (activation.scale, activation.shift),
            None if mask is None else Stored.of(mask),
            None,
            None if mask is None else _Gain(mask.scale, scales),
            _stored_rows(epilogue.row_mask),
            _Epilogue.of(epilogue),
            Maps.of(x, out, geometry),
            pixels,
            len(x),
            len(x) if either_mask is None else either_mask.examples,
            len(out if epilogue.residual is None else epilogue.residual),
            RELU_IN=activation.relu,
            RELU_OUT=epilogue.relu,
            FILTER=filter,
            TILES=tiles,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=tiles.registers,
        )


def conv2d_of_kept(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    geometry: ConvGeometry,
    mask: Mask,
    activation: Activation,
    epilogue: Epilogue,
    scales: Tensor | None,
) -> None:
    """`conv2d` for a mask of whole channels, without the products of the dropped ones."""
    filter, pixels = Filter.of(weight, geometry), out.numel() // out.shape[1]
    groups, depth, tiles = packing = Packing.of(mask, pixels, filter.out_channels, weight.itemsize, filter.tf32)
    row_mask = _stored_rows(epilogue.row_mask)
    packed = pack(x, weight, mask, activation, row_mask, packing)
    with torch.cuda.device_of(x):
        conv_kernel[(groups * count(pixels // groups, tiles.m) * count(filter.out_channels, tiles.n),)](
            packed.x,
            packed.weight,
            out,
            None,
            None,
            packed.steps,
            _Gain(mask.scale, scales),
            row_mask,
            _Epilogue.of(epilogue),
            Maps.of(x, out, geometry),
            pixels // groups,
            len(out),
            mask.examples,
            len(out if epilogue.residual is None else epilogue.residual),
            RELU_IN=False,
            RELU_OUT=epilogue.relu,
            FILTER=replace(filter, in_channels=depth),
            TILES=tiles,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=tiles.registers,
        )


def finish(y: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    """Write the epilogue of another convolution's result to `out`, which may be `y`."""
    rows, channels, height, width = y.shape
    tiles = plan_finish(channels)
    with torch.cuda.device_of(y):
        finish_kernel[(count(rows * height * width, tiles.m) * count(channels, tiles.n),)](
            y,
            out,
            _stored_rows(epilogue.row_mask),
            _Epilogue.of(epilogue),
            rows * height * width,
            height * width,
            rows if epilogue.row_mask is None else epilogue.row_mask.examples,
            rows if epilogue.residual is None else len(epilogue.residual),
            RELU=epilogue.relu,
            CHANNELS=channels,
            TILES=tiles,
            num_warps=tiles.warps,
        )


def input_gradient(
    gradient: Tensor, weight: Tensor, out: Tensor, geometry: ConvGeometry, mask: Mask, scales: Tensor | None
) -> None:
    """Write the gradient of conv2d(mask(x), weight) with respect to x to `out`. The mask has one sample."""
    filter, maps = Filter.of(weight, geometry), Maps.of(out, gradient, geometry)
    pixels = gradient.numel() // filter.out_channels
    tiles = plan_gather(pixels, filter.in_channels, filter.out_channels, weight.itemsize, filter.tf32, weight.itemsize)
    in_phase = len(out) * count(maps.height, filter.stride) * count(maps.width, filter.stride)
    with torch.cuda.device_of(out):
        input_gradient_kernel[(count(in_phase, tiles.m) * filter.stride**2 * count(filter.in_channels, tiles.n),)](
            gradient,
            weight.permute(1, 2, 3, 0).contiguous(),
            out,
            Stored.of(mask),
            _Gain(mask.scale, scales),
            maps,
            len(out),
            FILTER=filter,
            TILES=tiles,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=tiles.registers,
        )


def weight_gradient(
    gradient: Tensor, x: Tensor, out: Tensor, geometry: ConvGeometry, mask: Mask, scales: Tensor | None
) -> None:
    """Write the gradient of conv2d(mask(x), weight) with respect to the weight to `out`. The mask has one sample."""
    filter = Filter.of(out, geometry)
    pixels = gradient.numel() // filter.out_channels
    tiles, span = plan_weight_gradient(filter, pixels, x.itemsize)
    target = out.permute(0, 2, 3, 1)
    parts = x.new_empty((count(pixels, span), *target.shape), dtype=torch.float32)
    with torch.cuda.device_of(x):
        weight_gradient_kernel[(len(parts) * weight_tiles(filter, tiles),)](
            gradient,
            x,
            parts,
            Stored.of(mask),
            _Gain(mask.scale, scales),
            Maps.of(x, gradient, geometry),
            len(x),
            span,
            FILTER=filter,
            TILES=tiles,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=tiles.registers,
        )
    target.copy_(parts[0] if len(parts) == 1 else parts.sum(0))
