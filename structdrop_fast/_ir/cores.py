"""The cores of a fused op: the work in which an output depends on more than one value of the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._keys import Mask

Size = tuple[int, ...]


class TensorType(NamedTuple):
    """All of a tensor but its values."""

    shape: Size
    strides: Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: Tensor) -> "TensorType":
        return TensorType(tuple(x.shape), x.stride(), x.dtype, x.device)

    def resized(self, shape: Sequence[int]) -> "TensorType":
        """A contiguous tensor of another shape."""
        strides = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * shape[axis]
        return TensorType(tuple(shape), tuple(strides), self.dtype, self.device)

    @property
    def channels_last(self) -> bool:
        """Whether a convolution takes (rows, channels, *space) for channels-last."""
        return 1 not in (self.shape[1], math.prod(self.shape[2:])) and self.strides[1] < self.strides[-1]

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def three_axes(size: Sequence[int], fill: int = 1) -> Size:
    """As kernels take a size: (5, 7) is (1, 5, 7). One of over three axes is a line."""
    return (1, 1, math.prod(size)) if len(size) > 3 else (fill, fill, fill, *size)[-3:]


class Window(NamedTuple):
    """A sliding window, with an entry for each axis. `padding` comes before the map; `out_size` implies the rest."""

    taps: Size
    stride: Size
    dilation: Size
    padding: Size
    out_size: Size

    @staticmethod
    def of(
        taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int], padding: Sequence[int], out_size: Size
    ) -> "Window":
        """ATen lets one entry stand for all the axes."""
        options = (taps, stride, dilation, padding)
        return Window._make([*[tuple(x) * (len(out_size) // len(x)) for x in options], out_size])

    def spans(self, size: Size) -> list[int]:
        """The cells that `size` windows cover along each axis."""
        return [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(size, *self[:3], strict=True)]


@dataclass(frozen=True)
class Conv:
    """It reads a weight in PyTorch's shape, with any strides."""

    weight: TensorType
    window: Window
    groups: int = 1
    transposed: bool = False

    @property
    def in_channels(self) -> int:
        return self.weight.shape[0] if self.transposed else self.weight.shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return self.weight.shape[1] * self.groups if self.transposed else self.weight.shape[0]

    @property
    def depthwise(self) -> bool:
        return self.in_channels == self.out_channels == self.groups > 1 and not self.transposed

    def options(self, size: Size) -> tuple[Size, Size, Size, bool, Size, int] | None:
        """The last arguments of `torch.convolution` for an input of this size, or None if the padding is uneven."""
        _, stride, dilation, padding, out_size = window = self.window
        short, long = (size, out_size) if self.transposed else (out_size, size)
        spare = tuple(n + 2 * p - span for n, p, span in zip(long, padding, window.spans(short), strict=True))
        if not self.transposed and not all(0 <= n < step for n, step in zip(spare, stride, strict=True)):
            return None
        return stride, padding, dilation, self.transposed, spare if self.transposed else (0,) * len(size), self.groups


@dataclass(frozen=True)
class WeightGradient:
    """The gradient of a convolution's weight. It reads the gradient of the output, and its result is no map."""

    conv: Conv


@dataclass(frozen=True)
class MatMul:
    """A linear layer on each cell. The weight is (input channels, output channels)."""

    weight: TensorType


@dataclass(frozen=True)
class Pool:
    """An average counts the padding."""

    kind: Literal["max", "average"]
    window: Window


@dataclass(frozen=True)
class Mean:
    """Over the cells of each row."""


class Heads(NamedTuple):
    """Where an argument of attention has a vector of `width` values for each of `number` heads and each token.

    Each row of the argument has `floats` values. Q, K and V can thus be three windows into one product's result.
    """

    floats: int
    offset: int
    number: int  # if fewer than the queries', each head serves several of those
    head_step: int
    token_step: int
    width: int
    sampled: bool = False
    by_example: bool = True

    def fits(self, tokens: int) -> bool:
        last = self.offset + (self.number - 1) * self.head_step + (tokens - 1) * self.token_step + self.width
        return min(self[1:5]) >= 0 and min(self.number, self.width, tokens) > 0 and last <= self.floats


@dataclass(frozen=True)
class Attention:
    """mask(softmax(q k^T * scale + bias)) v for each head. The op's input holds the queries, and its cells are theirs.

    It reads the keys, the values, any bias, and with `key_span` the first key and the one after the last that each
    example sees.
    """

    queries: Heads
    keys: Heads
    values: Heads
    key_count: int
    scale: float
    bias: Heads | None = None  # its tokens are the queries, and its width the keys
    fills: bool = False  # the bias replaces each score where it is not 0, as `masked_fill` does
    causal: bool = False
    safe: bool = False  # a query that sees no key gives 0, and not NaN
    mask: Mask | None = None  # of (keys, queries, heads) if it has a pitch, and else of (heads, queries, keys)
    key_span: bool = False
    bias_dtype: torch.dtype | None = None  # if it is not the op's


Core = Conv | WeightGradient | MatMul | Pool | Mean | Attention
