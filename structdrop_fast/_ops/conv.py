"""The registered masked convolution. Backward keeps the input and the key, and draws the mask again."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._keys import ConvGeometry, Draw, Epilogue, MaskSpec
from . import launch_conv
from .masks import MASK_SCHEMA, drop, parse_mask
from .transforms import transforms_active
from .workspace import Workspace


def drop_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple, spec: MaskSpec, p: Tensor, draw: Draw
) -> Tensor:
    """conv2d(mask(x), weight, bias, *options), differentiably."""
    if _suits_op(x, weight, bias, spec):
        geometry = launch_conv.geometry_of(x, weight, *options)
        if geometry is not None:
            return _drop_conv2d(x, weight, bias, *geometry, p, *draw, *spec)
    return F.conv2d(drop(x, spec, p, draw), weight, bias, *options)


def _suits_op(x: Tensor, weight: Tensor, bias: Tensor | None, spec: MaskSpec) -> bool:
    """Everything else is composed of two ops, so that casts, transforms and errors are PyTorch's own."""
    if not torch.compiler.is_compiling() and transforms_active():
        return False
    if x.is_meta or torch.is_autocast_enabled(x.device.type) or x.dtype != weight.dtype or spec.dims not in (0, 2):
        return False
    return bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype and bias.device == x.device)


def _memory_format(x: Tensor, weight: Tensor) -> torch.memory_format:
    """As for conv2d, the output is channels-last if either operand is."""
    last = any(1 not in (t.shape[1], t.shape[2] * t.shape[3]) and t.stride(1) < t.stride(3) for t in (x, weight))
    return torch.channels_last if last else torch.contiguous_format


def _geometry(x: Tensor, weight: Tensor, options: tuple) -> ConvGeometry:
    geometry = launch_conv.geometry_of(x, weight, *options)
    if geometry is None:
        raise ValueError(f"cannot convolve input {tuple(x.shape)} with weight {tuple(weight.shape)} and {options}")
    return geometry


@torch.library.custom_op(
    "structdrop::drop_conv2d",
    mutates_args=(),
    schema="(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups, "
    f"{MASK_SCHEMA}) -> Tensor",
)
def _drop_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    geometry = _geometry(x, weight, arguments[:4])
    _, mask = parse_mask(x, *arguments[4:])
    shift = None if bias is None else bias.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    y = launch_conv.conv2d(launch_conv.Conv(x, weight, geometry, mask, epilogue=Epilogue(shift=shift)), Workspace())
    out = torch.empty(y.shape, dtype=y.dtype, device="meta", memory_format=_memory_format(x, weight))
    if y.is_contiguous(memory_format=_memory_format(x, weight)):
        return y.as_strided(out.shape, out.stride())
    return torch.empty_like(out, device=y.device).copy_(y)


@_drop_conv2d.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    shape = _geometry(x, weight, arguments[:4]).output_shape(x, weight)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_memory_format(x, weight))


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weight, _, *arguments = inputs
    ctx.options, (p, state, *ctx.fields) = arguments[:4], arguments[4:]
    ctx.save_for_backward(x, weight, p, state)


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    x, weight, p, state = ctx.saved_tensors
    stride, padding, dilation, groups = ctx.options
    site, shared, *fields = ctx.fields
    mask = (MaskSpec(*fields), p, Draw(state, site, shared))
    needs = list(ctx.needs_input_grad[:3])
    masked = drop(x, *mask) if needs[1] else x  # the other gradients read only its shape
    to_masked, to_weight, to_bias = torch.ops.aten.convolution_backward(
        gradient, masked, weight, [len(weight)], stride, padding, dilation, False, [0, 0], groups, needs
    )
    gradients = (drop(to_masked, *mask) if needs[0] else None, to_weight, to_bias if needs[2] else None)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


_drop_conv2d.register_autograd(_backward, setup_context=_setup_context)
