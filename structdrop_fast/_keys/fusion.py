"""The work that kernels do around a mask and a convolution, described as data."""

from typing import NamedTuple

from torch import Tensor

from .mask import Mask


class Activation(NamedTuple):
    """relu(x * scale + shift), by channel: BatchNorm in eval mode and a ReLU, each optional.

    `scale` and `shift` come together, as contiguous vectors in float32 (float64 for a float64 input).
    """

    scale: Tensor | None = None
    shift: Tensor | None = None
    relu: bool = False


NO_ACTIVATION = Activation()


class Epilogue(NamedTuple):
    """relu(row_mask(y * scale + shift) + residual) for a convolution's result y, each part optional.

    `scale` and `shift` are vectors as in `Activation`, but may come alone: a bias is a shift.
    """

    scale: Tensor | None = None
    shift: Tensor | None = None
    row_mask: Mask | None = None  # layer dropout, made for the output's shape
    residual: Tensor | None = None  # has the output's rows, or one sample's
    relu: bool = False


class ConvGeometry(NamedTuple):
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    def output_shape(self, x: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
        h, w = (
            (x.shape[2 + i] + 2 * self.padding[i] - self.dilation[i] * (weight.shape[2 + i] - 1) - 1) // self.stride[i]
            for i in range(2)
        )
        return x.shape[0], weight.shape[0], h + 1, w + 1

    def unfusable(self, weight: Tensor) -> str | None:
        """Why no fused kernel has this form of convolution, or None if they do."""
        if weight.shape[2:] not in ((1, 1), (3, 3)):
            return f"its kernel is {weight.shape[2]}x{weight.shape[3]}"
        if self.stride not in ((1, 1), (2, 2)):
            return f"its stride is {self.stride}"
        if self.dilation != (1, 1):
            return "it is dilated"
        return "it has groups" if self.groups != 1 else None
