"""Two ops that only exported graphs name, composed of the mask op: BatchNorm, ReLU, a mask and the fan-out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._keys.fusion import Activation, Norm, Operands, Prologue
from ..reference import _masks
from .masks import MASK_SCHEMA

_SCHEMA = f"Tensor x, Tensor? scale, Tensor? shift, bool relu, int samples, bool fan_out, {MASK_SCHEMA}"
torch.library.define("structdrop::fused_drop", f"({_SCHEMA}) -> Tensor")
torch.library.define("structdrop::fused_drop_backward", f"(Tensor gradient, {_SCHEMA}) -> (Tensor, Tensor)")


def _activate(x: Tensor, scale: Tensor | None, shift: Tensor | None, relu: bool) -> Tensor:
    x, norm = x.to(torch.promote_types(x.dtype, torch.float32)), Norm.NONE if scale is None else Norm.BATCH
    return _masks.drop(x, Prologue(norm, Activation(relu)), Operands(None, scale, shift))


def _drop_each(samples: Sequence[Tensor], p: Tensor, state: Tensor, *mask: Any) -> Tensor:
    step = torch.arange(len(state), device=state.device) == 1
    return torch.cat([torch.ops.structdrop.drop(x, p, state + t * step, *mask) for t, x in enumerate(samples)])


@torch.library.impl("structdrop::fused_drop", "CompositeImplicitAutograd")
def _forward(x: Tensor, *arguments: Any) -> Tensor:
    y, (samples, fan_out, *mask) = _activate(x, *arguments[:3]), arguments[3:]
    return _drop_each([y] * samples if fan_out else y.unflatten(0, (samples, -1)).unbind(), *mask).to(x.dtype)


@torch.library.impl("structdrop::fused_drop_backward", "CompositeImplicitAutograd")
def _backward(gradient: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """The gradient to `x`, and those to scale and shift stacked: zeros if there are no such vectors."""
    y, (scale, _, relu, samples, fan_out, *mask) = _activate(x, *arguments[:3]), arguments
    g = _drop_each(gradient.to(y.dtype).unflatten(0, (samples, -1)).unbind(), *mask)
    g = g.unflatten(0, (samples if fan_out else 1, len(x))).sum(0).masked_fill((y <= 0) & relu, 0)
    sums = torch.stack([g * x, g]).sum((1, *range(3, x.dim() + 1)))
    to_x = g if scale is None else g * _masks.by_channel(scale, g)
    return torch.empty_like(x).copy_(to_x), sums.zero_() if scale is None else sums
