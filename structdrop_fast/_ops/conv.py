"""The registered masked convolution. Backward keeps the input and the key, and draws the mask again."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _backends
from .._keys import ConvGeometry, Draw, Epilogue, Key, MaskSpec
from . import launch, launch_conv, launch_gradients, pins
from .launch_conv import Conv, memory_format
from .masks import MASK_SCHEMA, drop, parse_mask, rate_tensor
from .transforms import transforms_active
from .workspace import Workspace

# What follows the tensors in each op here. The pin is from `pins.capture`.
_OPTIONS = f"int[] stride, int[] padding, int[] dilation, int groups, {MASK_SCHEMA}, Tensor? pin=None"
_PIN = 4 + len(MASK_SCHEMA.split(","))


def drop_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple, spec: MaskSpec, p: Tensor, draw: Draw
) -> Tensor:
    """conv2d(mask(x), weight, bias, *options), differentiably."""
    if _casts_first(x):
        x, weight, bias = _autocast(x), _autocast(weight), None if bias is None else _autocast(bias)
    if _suits_op(x, weight, bias, spec):
        geometry = launch_conv.geometry_of(x, weight, *options)
        if geometry is not None:
            return _drop_conv2d(x, weight, bias, *geometry, p, *draw, *spec, pins.capture(draw.state))
    return F.conv2d(drop(x, spec, p, draw), weight, bias, *options)


def unmasked_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple) -> Tensor:
    """conv2d(x, weight, bias, *options), on the CPU kernels if they take it."""
    spec, geometry = MaskSpec("channel", 2), launch_conv.geometry_of(x, weight, *options)
    if geometry is None or not _suits_op(x, weight, bias, spec) or launch_conv.on_gpu_backend(x.device):
        return F.conv2d(x, weight, bias, *options)
    if launch_conv.why_not_fused(Conv(x, weight, geometry)):
        return F.conv2d(x, weight, bias, *options)
    return drop_conv2d(x, weight, bias, options, spec, rate_tensor(0.0), Draw.of(Key(0), 0, x.device))


def _casts_first(x: Tensor) -> bool:
    """Whether autocast's casts come before the mask, which lets a GPU's kernels take the call."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return False
    return x.is_cuda or (not torch.compiler.is_compiling() and launch_conv.on_gpu_backend(x.device))


def _autocast(operand: Tensor) -> Tensor:
    eligible = operand.is_floating_point() and operand.dtype != torch.float64
    return operand.to(torch.get_autocast_dtype(operand.device.type)) if eligible else operand


def _suits_op(x: Tensor, weight: Tensor, bias: Tensor | None, spec: MaskSpec) -> bool:
    """Everything else is composed of two ops, so that casts, transforms and errors are PyTorch's own."""
    if not torch.compiler.is_compiling() and transforms_active():
        return False
    if x.is_meta or x.dtype != weight.dtype or spec.dims not in (0, 2) or spec.centred:
        return False
    if torch.is_autocast_enabled(x.device.type) and not _casts_first(x):
        return False
    return bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype and bias.device == x.device)


def _geometry(x: Tensor, weight: Tensor, options: tuple) -> ConvGeometry:
    geometry = launch_conv.geometry_of(x, weight, *options)
    if geometry is None:
        raise ValueError(f"cannot convolve input {tuple(x.shape)} with weight {tuple(weight.shape)} and {options}")
    return geometry


def _parse(x: Tensor, weight: Tensor, arguments: tuple) -> tuple[Conv, Tensor | None]:
    """The call and its pin, which the dispatcher leaves out where it is None."""
    conv = Conv(x, weight, _geometry(x, weight, arguments[:4]), parse_mask(x, *arguments[4:_PIN])[1])
    return conv, arguments[_PIN] if len(arguments) > _PIN else None


def _laid_out(y: Tensor, layout: torch.memory_format) -> Tensor:
    """`y` with exactly the strides that a fake kernel promises."""
    out = torch.empty(y.shape, dtype=y.dtype, device="meta", memory_format=layout)
    if y.is_contiguous(memory_format=layout):
        # Not a view of `y`, which autograd would not let the caller change in place.
        return y.new_empty(0).set_(y.untyped_storage(), y.storage_offset(), out.shape, out.stride())
    return torch.empty_like(out, device=y.device).copy_(y)


@torch.library.custom_op(
    "structdrop::drop_conv2d", mutates_args=(), schema=f"(Tensor x, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor"
)
def _drop_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    conv, pin = _parse(x, weight, arguments)
    with pins.restore(pin):
        if launch_conv.on_gpu_backend(x.device) and launch_conv.stays_contiguous(conv):
            y = F.conv2d(launch.drop(x, torch.empty_like(x), conv.mask), weight, bias, *conv.geometry)
        else:
            shift = None if bias is None else bias.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
            y = launch_conv.conv2d(conv._replace(epilogue=Epilogue(shift=shift)), Workspace())
    return _laid_out(y, memory_format(x, weight))


@_drop_conv2d.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    shape = _geometry(x, weight, arguments[:4]).output_shape(x, weight)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format(x, weight))


def _gradient_op(name: str, job: str) -> Callable[..., Tensor]:
    """An op for one gradient, so that a compiled backward pass too finds its route as it runs."""

    def result(x: Tensor, weight: Tensor) -> tuple[Tensor, torch.memory_format]:
        return (x, memory_format(x, weight)) if job == launch_gradients.INPUT else (weight, memory_format(weight))

    @torch.library.custom_op(
        f"structdrop::{name}",
        mutates_args=(),
        schema=f"(Tensor gradient, Tensor x, Tensor weight, {_OPTIONS}) -> Tensor",
    )
    def op(gradient: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
        conv, pin = _parse(x, weight, arguments)
        with pins.restore(pin):
            return _laid_out(launch_gradients.gradient_of(job, conv, gradient), result(x, weight)[1])

    @op.register_fake
    def _(gradient: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
        like, layout = result(x, weight)
        return torch.empty(like.shape, dtype=like.dtype, device=like.device, memory_format=layout)

    return op


_input_gradient = _gradient_op("drop_conv2d_input_gradient", launch_gradients.INPUT)
_weight_gradient = _gradient_op("drop_conv2d_weight_gradient", launch_gradients.WEIGHT)


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weight, _, *arguments = inputs
    ctx.options, (p, state, *ctx.fields) = arguments[:4], arguments[4:_PIN]
    ctx.pin = arguments[_PIN]  # not among the saved tensors, which checkpointing would make again without the pin
    ctx.backend = _backends.forced()  # not `choose`: a compiler calls this with tensors that hold no data
    ctx.routed = ctx.backend != "reference"
    ctx.save_for_backward(x, weight, p, state)


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    needs = list(ctx.needs_input_grad[:3])
    # The gradient ops have no derivatives of their own.
    differentiated = torch.is_grad_enabled() or transforms_active()
    with _backends.as_in_forward(ctx.backend):
        gradients = (_composed if differentiated or not ctx.routed else _routed)(ctx, gradient, needs)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


def _routed(ctx: Any, gradient: Tensor, needs: list[bool]) -> tuple:
    x, weight, p, state = ctx.saved_tensors
    gradient = gradient.contiguous(memory_format=memory_format(x, weight))  # once, for both ops
    arguments = (gradient, x, weight, *ctx.options, p, state, *ctx.fields, ctx.pin)
    return (
        _input_gradient(*arguments) if needs[0] else None,
        _weight_gradient(*arguments) if needs[1] else None,
        gradient.sum((0, 2, 3)) if needs[2] else None,
    )


def _composed(ctx: Any, gradient: Tensor, needs: list[bool]) -> tuple:
    x, weight, p, state = ctx.saved_tensors
    stride, padding, dilation, groups = ctx.options
    site, shared, strata, *fields = ctx.fields
    mask = (MaskSpec(*fields), p, Draw(state, site, shared, strata))
    masked = drop(x, *mask) if needs[1] else x  # the other gradients read only its shape
    to_masked, to_weight, to_bias = torch.ops.aten.convolution_backward(
        gradient, masked, weight, [len(weight)], stride, padding, dilation, False, [0, 0], groups, needs
    )
    return drop(to_masked, *mask) if needs[0] else None, to_weight, to_bias if needs[2] else None


_drop_conv2d.register_autograd(_backward, setup_context=_setup_context)
