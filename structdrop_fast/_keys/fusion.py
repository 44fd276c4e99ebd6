"""The work that kernels do around a mask and a convolution, described as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from .mask import Mask


class TensorType(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: Tensor) -> "TensorType":
        return TensorType(tuple(x.shape), x.stride(), x.dtype, x.device)

    @property
    def channels_last(self) -> bool:
        """Whether conv2d takes these four axes for channels-last."""
        return 1 not in (self.shape[1], self.shape[2] * self.shape[3]) and self.strides[1] < self.strides[3]


class Activation(IntEnum):
    """Numbered as in csrc/common/mask.h. All but the two sigmoids map 0 to 0."""

    NONE = 0
    RELU = 1
    SILU = 2
    RELU6 = 3
    PRELU = 4  # LeakyReLU too; it takes a slope
    GELU = 5
    GELU_TANH = 6
    HARDSWISH = 7
    SIGMOID = 8
    HARDSIGMOID = 9


class Norm(IntEnum):
    NONE = 0
    BATCH = 1  # BatchNorm in eval mode, folded to x * scale + shift by channel


@dataclass(frozen=True)
class Prologue:
    """mask(activation(norm(x))), each part optional."""

    norm: Norm = Norm.NONE
    activation: Activation = Activation.NONE
    mask: Mask | None = None


@dataclass(frozen=True)
class Epilogue:
    """activation(row_mask(y * scale + shift) + residual) for a convolution's result y, each part optional."""

    scale: bool = False
    shift: bool = False  # a bias is a shift
    row_mask: Mask | None = None  # layer dropout; only its rows count
    residual: TensorType | None = None  # has the output's rows, or one sample's
    activation: Activation = Activation.NONE


class Operands(NamedTuple):
    """The tensors of a prologue and an epilogue. Kernels read vectors in float32, or float64 for a float64 input."""

    state: Tensor | None = None  # a `Draw`'s, for all masks of the call
    in_scale: Tensor | None = None  # the prologue's norm
    in_shift: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    residual: Tensor | None = None
    gradient: Tensor | None = None  # of a convolution's output
    mask_scales: Tensor | None = None  # set by a launch: in float64, they replace `mask.scale` for each sample
    words: Mapping[Mask, Tensor] = {}  # on a GPU, those of the masks that have been drawn already


class ConvGeometry(NamedTuple):
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    def output_shape(self, x: Sequence[int], weight: Sequence[int]) -> tuple[int, int, int, int]:
        stride, padding, dilation, _ = self
        h, w = ((x[2 + i] + 2 * padding[i] - dilation[i] * (weight[2 + i] - 1) - 1) // stride[i] + 1 for i in range(2))
        return x[0], weight[0], h, w
