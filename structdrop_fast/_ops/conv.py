"""The registered masked convolution. Backward keeps the input and the key, and draws the mask again."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _backends
from .._backends.cpu import conv_plan as cpu_plan
from .._keys import ConvGeometry, Draw, Epilogue, Key, MaskSpec
from . import launch, launch_conv, launch_gradients, pins
from .launch_conv import Conv, memory_format
from .launch_gradients import INPUT, WEIGHT
from .masks import MASK_SCHEMA, drop, is_unobserved, parse_mask, rate_tensor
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
            direct = not torch.compiler.is_compiling() and all(
                is_unobserved(t) for t in (x, weight, bias) if t is not None
            )
            run = _ConvDirectly.apply if direct else _drop_conv2d
            return run(x, weight, bias, *geometry, p, *draw, *spec, pins.capture(draw.state))
    return F.conv2d(drop(x, spec, p, draw), weight, bias, *options)


def unmasked_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple) -> Tensor:
    """conv2d(x, weight, bias, *options) for CPU tensors, as the op if the kernels would gain on it.

    No pin or forced backend has a say in that, since checkpointing may run the call again outside their context.
    """
    spec, geometry = MaskSpec("channel", 2), launch_conv.geometry_of(x, weight, *options)
    if geometry is None or not _suits_op(x, weight, bias, spec) or _backends.load("cpu").missing():
        return F.conv2d(x, weight, bias, *options)
    if cpu_plan.unsupported(weight, geometry) or cpu_plan.unprofitable(
        weight, geometry, geometry.output_shape(x, weight)
    ):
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
    _, c, h, w = y.shape
    strides = (h * w * c, 1, w * c, c) if layout == torch.channels_last else (c * h * w, h * w, w, 1)
    if not y.is_contiguous(memory_format=layout):
        return torch.empty_like(y, memory_format=layout).copy_(y)
    if y.stride() == strides and not y._is_view():
        return y
    # Not a view of `y`, which autograd would not let the caller change in place.
    return y.new_empty(0).set_(y.untyped_storage(), y.storage_offset(), y.shape, strides)


def _output(conv: Conv, pin: Tensor | None, bias: Tensor | None) -> Tensor:
    x, weight, *_ = conv
    with pins.restore(pin):
        if launch_conv.on_gpu_backend(x.device) and launch_conv.stays_contiguous(conv):
            y = F.conv2d(launch.drop(x, torch.empty_like(x), conv.mask), weight, bias, *conv.geometry)
        else:
            shift = None if bias is None else bias.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
            y = launch_conv.conv2d(conv._replace(epilogue=Epilogue(shift=shift)), Workspace())
    return _laid_out(y, memory_format(x, weight))


def _gradient(job: str, conv: Conv, pin: Tensor | None, upstream: Tensor) -> Tensor:
    with pins.restore(pin):
        gradient = launch_gradients.gradient_of(job, conv, upstream)
    if job == INPUT:
        return _laid_out(gradient, memory_format(conv.x, conv.weight))
    # The weight's own strides, even on axes of length 1: DistributedDataParallel compares them.
    return gradient if gradient.stride() == conv.weight.stride() else torch.empty_like(conv.weight).copy_(gradient)


@torch.library.custom_op(
    "structdrop::drop_conv2d", mutates_args=(), schema=f"(Tensor x, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor"
)
def _drop_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    return _output(*_parse(x, weight, arguments), bias)


@_drop_conv2d.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    shape = _geometry(x, weight, arguments[:4]).output_shape(x, weight)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format(x, weight))


def _gradient_op(name: str, job: str) -> Callable[..., Tensor]:
    """An op for one gradient, so that a compiled backward pass too finds its route as it runs."""

    @torch.library.custom_op(
        f"structdrop::{name}",
        mutates_args=(),
        schema=f"(Tensor gradient, Tensor x, Tensor weight, {_OPTIONS}) -> Tensor",
    )
    def op(gradient: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
        return _gradient(job, *_parse(x, weight, arguments), gradient)

    @op.register_fake
    def _(gradient: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
        if job == WEIGHT:
            return torch.empty_like(weight)
        return torch.empty(x.shape, dtype=x.dtype, device=x.device, memory_format=memory_format(x, weight))

    return op


_input_gradient = _gradient_op("drop_conv2d_input_gradient", INPUT)
_weight_gradient = _gradient_op("drop_conv2d_weight_gradient", WEIGHT)


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weight, _, *arguments = inputs
    ctx.options, (p, state, *ctx.fields) = arguments[:4], arguments[4:_PIN]
    ctx.pin = arguments[_PIN]  # not among the saved tensors, which checkpointing would make again without the pin
    ctx.backend = _backends.forced()  # not `choose`: a compiler calls this with tensors that hold no data
    ctx.parsed = None
    ctx.save_for_backward(x, weight, p, state)


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    needs = list(ctx.needs_input_grad[:3])
    # The gradient ops have no derivatives or batching rules of their own.
    transformed = (
        torch.is_grad_enabled() or transforms_active() or torch._C._functorch.is_legacy_batchedtensor(gradient)
    )
    with _backends.as_in_forward(ctx.backend):
        gradients = (_composed if transformed or ctx.backend == "reference" else _routed)(ctx, gradient, needs)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


def _routed(ctx: Any, gradient: Tensor, needs: list[bool]) -> tuple:
    x, weight, p, state = ctx.saved_tensors
    gradient = gradient.contiguous(memory_format=memory_format(x, weight))  # once, for both ops
    direct = ctx.parsed is not None and not torch.compiler.is_compiling() and is_unobserved(gradient)

    def compute(job: str, op: Callable[..., Tensor]) -> Tensor:
        if direct:
            return _gradient(job, Conv(x, weight, *ctx.parsed), ctx.pin, gradient)
        return op(gradient, x, weight, *ctx.options, p, state, *ctx.fields, ctx.pin)

    return (
        compute(INPUT, _input_gradient) if needs[0] else None,
        compute(WEIGHT, _weight_gradient) if needs[1] else None,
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


class _ConvDirectly(torch.autograd.Function):
    """The op without the dispatcher, and parsed once. For narrow layers that is a tenth of a training step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
        conv, pin = _parse(x, weight, arguments)
        _setup_context(ctx, (x, weight, bias, *arguments), x)
        ctx.parsed = conv.geometry, conv.mask
        return _output(conv, pin, bias)

    backward = staticmethod(_backward)
