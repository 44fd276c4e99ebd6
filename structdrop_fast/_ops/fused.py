"""Two ops that only exported graphs name, composed of the mask op: BatchNorm, ReLU, a mask and the fan-out."""

import torch
from torch import Tensor

from .._keys.fusion import Activation, Norm, Operands, Prologue
from ..reference import _masks
from .masks import MASK_SCHEMA

_SCHEMA = f"Tensor x, Tensor? scale, Tensor? shift, bool relu, int samples, bool fan_out, {MASK_SCHEMA}"
torch.library.define("structdrop::fused_drop", f"({_SCHEMA}) -> Tensor")
torch.library.define("structdrop::fused_drop_backward", f"(Tensor gradient, {_SCHEMA}) -> (Tensor, Tensor)")


def _forward(x: Tensor, arguments: tuple, gradient: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The activated input, and each of its samples masked, or else each of the `gradient`'s."""
    scale, shift, relu, samples, fan_out, p, state, *fields = arguments
    prologue = Prologue(Norm.NONE if scale is None else Norm.BATCH, Activation(relu))
    y = _masks.drop(x.to(torch.promote_types(x.dtype, torch.float32)), prologue, Operands(None, scale, shift))
    source = y if gradient is None else gradient.to(y.dtype)
    each = [y] * samples if fan_out and gradient is None else source.unflatten(0, (samples, -1)).unbind()
    step = torch.arange(len(state), device=state.device) == 1
    return y, torch.cat([torch.ops.structdrop.drop(one, p, state + t * step, *fields) for t, one in enumerate(each)])


def _backward(gradient: Tensor, x: Tensor, arguments: tuple) -> tuple[Tensor, Tensor]:
    """The gradient to `x`, and those to scale and shift stacked: zeros if there are no such vectors."""
    (y, g), (scale, _, relu, samples, fan_out, *_) = _forward(x, arguments, gradient), arguments
    g = g.unflatten(0, (samples if fan_out else 1, len(x))).sum(0).masked_fill((y <= 0) & relu, 0)
    sums = torch.stack([g * x, g]).sum((1, *range(3, x.dim() + 1)))
    to_x = g if scale is None else g * _masks.by_channel(scale, g)
    return torch.empty_like(x).copy_(to_x), sums.zero_() if scale is None else sums


_COMPOSITE = "CompositeImplicitAutograd"
torch.library.impl("structdrop::fused_drop", _COMPOSITE, lambda x, *rest: _forward(x, rest)[1].to(x.dtype))
torch.library.impl("structdrop::fused_drop_backward", _COMPOSITE, lambda g, x, *rest: _backward(g, x, rest))
