"""The definition of every activation that a kernel may apply."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._keys.fusion import Activation

_WITHOUT_SLOPE: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: torch.relu,
    Activation.SILU: F.silu,
    Activation.RELU6: F.relu6,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: functools.partial(F.gelu, approximate="tanh"),
    Activation.HARDSWISH: F.hardswish,
    Activation.SIGMOID: torch.sigmoid,
    Activation.HARDSIGMOID: F.hardsigmoid,
}


def activate(x: Tensor, activation: Activation, slope: Tensor | float | None = None) -> Tensor:
    """`x` is (rows, channels, *space). Only PRELU reads `slope`: one number, or one for each channel."""
    if activation != Activation.PRELU:
        return _WITHOUT_SLOPE[activation](x)
    assert slope is not None
    slope = slope.view(-1, *[1] * (x.dim() - 2)) if isinstance(slope, Tensor) else slope
    return torch.where(x > 0, x, x * slope)
