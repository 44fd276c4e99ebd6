"""The gradients of `Backend.drop`: by a kernel on the GPU backends, and from the mask kernel itself on the others."""

import importlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._keys import NO_ACTIVATION, Activation, Mask
from ..reference._masks import activate, by_channel

if TYPE_CHECKING:
    from . import Backend

_KERNELS = {"cuda": "cuda", "triton": "triton.backward"}


def drop_backward(
    backend: "Backend",
    gradient: Tensor,
    x: Tensor,
    to_x: Tensor,
    channels_last: bool,
    mask: Mask | None,
    activation: Activation,
    scales: Tensor | None,
) -> Tensor | None:
    """Write the gradient to `x`, summed over the samples that share it. Return those to scale and shift, stacked.

    `gradient` belongs to the result of `backend.drop(x, ...)`. The three tensors are dense, in the same layout.
    """
    if backend.NAME in _KERNELS:
        launcher = importlib.import_module(f"{__package__}.{_KERNELS[backend.NAME]}")
        return launcher.drop_backward(gradient, x, to_x, channels_last, mask, activation, scales)

    dtype = torch.promote_types(x.dtype, torch.float32)
    masked = gradient.to(dtype, copy=True)
    backend.drop(masked, masked, channels_last, mask, NO_ACTIVATION, scales)
    through, sums = through_activation(masked, x.to(dtype), activation)
    to_x.copy_(through)
    return sums


def through_activation(masked: Tensor, x: Tensor, activation: Activation) -> tuple[Tensor, Tensor | None]:
    """From the masked gradient of every sample to the gradients of `x` and of the vectors, differentiably."""
    g = masked if len(masked) == len(x) else masked.unflatten(0, (-1, len(x))).sum(0)
    if activation.relu:
        g = torch.where(activate(x, activation._replace(relu=False)) <= 0, 0.0, g)
    if activation.scale is None:
        return g, None
    axes = (0, *range(2, x.dim()))
    return g * by_channel(activation.scale, g), torch.stack([(g * x).sum(axes), g.sum(axes)])
