"""BatchNorm, ReLU, a mask and the fan-out to samples as one differentiable op. Backward draws the mask again."""

from typing import Any

import torch
from torch import Tensor

from .. import _backends
from .._backends import gradients
from .._keys import Activation, Draw, Mask, MaskSpec, check_int
from .._keys.key import SAMPLES
from ..reference._masks import activate
from . import launch
from .masks import MASK_SCHEMA, drop, parse_mask
from .transforms import transforms_active

_SCHEMA = f"Tensor x, Tensor? scale, Tensor? shift, bool relu, int samples, bool fan_out, {MASK_SCHEMA}"


def fused_drop(
    x: Tensor, activation: Activation, spec: MaskSpec, p: Tensor, draw: Draw, *, samples: int = 1, fan_out: bool = True
) -> Tensor:
    """`reference._masks.drop` for `samples` consecutive samples, with gradients to `x` and the activation's vectors.

    `x` is (rows, channels, *space). With `fan_out` every sample starts from all of it; without, it holds one sample
    after another.
    """
    if not torch.compiler.is_compiling() and transforms_active():
        _rows(x, samples, fan_out)  # for its checks
        y = activate(x.to(torch.promote_types(x.dtype, torch.float32)), activation)
        inputs = [y] * samples if fan_out else y.tensor_split(samples)
        return _drop_each(list(inputs), spec, p, draw).to(x.dtype)
    return _fused_drop(x, *activation, samples, fan_out, p, *draw, *spec)


def _drop_each(inputs: list[Tensor], spec: MaskSpec, p: Tensor, draw: Draw) -> Tensor:
    """A sample at a time through the plain mask op, which has forward mode, torch.func and derivatives of any order."""
    step = torch.arange(3, device=draw.state.device) == 1
    return torch.cat([drop(x, spec, p, draw._replace(state=draw.state + t * step)) for t, x in enumerate(inputs)])


def _channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and launch.is_channels_last(x)


def _empty(x: Tensor, rows: int) -> Tensor:
    """Rows like those of `x`: channels-last if it is, else contiguous."""
    if _channels_last(x):
        order = (0, *range(2, x.dim()), 1)
        return torch.empty_permuted((rows, *x.shape[1:]), order, dtype=x.dtype, device=x.device)
    return x.new_empty((rows, *x.shape[1:]))


def _rows(x: Tensor, samples: int, fan_out: bool) -> int:
    check_int("samples", samples, 1, SAMPLES)
    if x.dim() < 2 or not (fan_out or x.shape[0] % samples == 0):
        raise ValueError(f"input must be (rows, channels, ...) with whole samples, got {tuple(x.shape)} for {samples}")
    return x.shape[0] * samples if fan_out else x.shape[0]


def _mask(x: Tensor, samples: int, fan_out: bool, arguments: tuple) -> Mask:
    spec, mask = parse_mask(x if fan_out else x[: len(x) // samples], *arguments)
    if spec.as_batch(x).dim() != x.dim():
        raise ValueError(f"input must have a batch dimension, got shape {tuple(x.shape)}")
    return mask._replace(samples=samples)


@torch.library.custom_op("structdrop::fused_drop", mutates_args=(), schema=f"({_SCHEMA}) -> Tensor")
def _fused_drop(x: Tensor, *arguments: Any) -> Tensor:
    scale, shift, relu, samples, fan_out = arguments[:5]
    out = _empty(x, _rows(x, samples, fan_out))
    if x.numel():
        launch.drop(x, out, _mask(x, samples, fan_out, arguments[5:]), Activation(scale, shift, relu))
    return out


@_fused_drop.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    return _empty(x, _rows(x, *arguments[3:5]))


def _empty_sums(x: Tensor) -> Tensor:
    return x.new_empty((2, x.shape[1]), dtype=torch.promote_types(x.dtype, torch.float32))


@torch.library.custom_op(
    "structdrop::fused_drop_backward", mutates_args=(), schema=f"(Tensor gradient, {_SCHEMA}) -> (Tensor, Tensor)"
)
def _fused_drop_backward(gradient: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """The gradient to `x`, and those to scale and shift stacked: zeros if there are no such vectors."""
    scale, shift, relu, samples, fan_out = arguments[:5]
    shape = (_rows(x, samples, fan_out), *x.shape[1:])
    if (gradient.shape, gradient.dtype, gradient.device) != (shape, x.dtype, x.device):
        got = f"{gradient.dtype} of shape {tuple(gradient.shape)} on {gradient.device}"
        raise ValueError(f"gradient must be {x.dtype} of shape {shape} on {x.device}, got {got}")
    to_x, sums = _empty(x, len(x)), None
    if x.numel():
        mask, activation = _mask(x, samples, fan_out, arguments[5:]), Activation(scale, shift, relu)
        launch.check_operands(x, mask, activation)
        launch.check_storage("gradient", gradient)
        channels_last = _channels_last(x)
        dense = (_dense(gradient, channels_last), _dense(x, channels_last), to_x)
        scales = launch.counted_scales(mask)
        sums = gradients.drop_backward(_backends.choose(x.device), *dense, channels_last, mask, activation, scales)
    return to_x, _empty_sums(x).zero_() if sums is None else sums


def _dense(x: Tensor, channels_last: bool) -> Tensor:
    x = x.resolve_neg()
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x.contiguous()


@_fused_drop_backward.register_fake
def _(gradient: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return _empty(x, x.shape[0]), _empty_sums(x)


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, scale, shift, ctx.relu, ctx.samples, ctx.fan_out, p, state, *ctx.fields = inputs
    ctx.backend = _backends.forced()
    ctx.save_for_backward(x, scale, shift, p, state)


def _backward(ctx: Any, gradient: Tensor) -> tuple:
    with _backends.as_in_forward(ctx.backend):
        return _gradients(ctx, gradient)


def _gradients(ctx: Any, gradient: Tensor) -> tuple:
    x, scale, shift, p, state = ctx.saved_tensors
    activation = Activation(scale, shift, ctx.relu)
    if torch.is_grad_enabled():  # the gradients will be differentiated in turn
        site, shared, strata, *spec = ctx.fields
        dtype = torch.promote_types(x.dtype, torch.float32)
        parts = list(gradient.to(dtype).tensor_split(ctx.samples))
        masked = _drop_each(parts, MaskSpec(*spec), p, Draw(state, site, shared, strata))
        to_x, sums = gradients.through_activation(masked, x.to(dtype), activation)
    else:
        to_x, sums = _fused_drop_backward(gradient, x, *activation, ctx.samples, ctx.fan_out, p, state, *ctx.fields)
    to_vectors = (None, None) if scale is None or sums is None else sums.unbind()
    return to_x.to(x.dtype), *to_vectors, *[None] * (len(ctx.needs_input_grad) - 3)


_fused_drop.register_autograd(_backward, setup_context=_setup_context)
