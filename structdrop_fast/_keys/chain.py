"""A chain: all the work between two convolutions, as links that one kernel applies to each value in turn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .fusion import Activation
from .mask import Mask


@dataclass(frozen=True)
class Operand:
    """The type of a tensor that a link reads, and the axes of the chain along which it varies."""

    dtype: torch.dtype
    samples: bool = False
    examples: bool = False
    cells: bool = False
    channels: bool = True

    def shape(self, samples: int, of: Sequence[int]) -> tuple[int, ...]:
        """As (rows, channels, *space), in a chain over so many samples of this shape."""
        rows = (samples if self.samples else 1) * (of[0] if self.examples else 1)
        return rows, of[1] if self.channels else 1, *[n if self.cells else 1 for n in of[2:]]


@dataclass(frozen=True)
class Multiply:
    operand: Operand | float


@dataclass(frozen=True)
class Add:
    operand: Operand | float


@dataclass(frozen=True)
class Activate:
    activation: Activation
    operand: Operand | float = 0.0  # the slope


@dataclass(frozen=True)
class Normalise:
    """To mean 0 and variance 1: over each row's groups of channels or, without `groups`, over each pixel's channels."""

    groups: int | None
    eps: float


@dataclass(frozen=True)
class Store:
    """The values so far are a result."""

    dtype: torch.dtype


Link = Multiply | Add | Activate | Mask | Normalise | Store


def operands_of(links: Sequence[object]) -> list[Operand]:
    """The tensors that these links read, in order."""
    return [operand for link in links if isinstance(operand := getattr(link, "operand", None), Operand)]


class Geometry(NamedTuple):
    """The options of `aten.convolution`, with an entry for each of one to three axes."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @staticmethod
    def of(dims: int, *options: Sequence[int] | int) -> "Geometry":
        """ATen lets one entry stand for all the axes."""
        return Geometry._make([(*x,) * (dims // len(x)) if isinstance(x, Sequence) else x for x in options])

    def output_shape(self, x: Sequence[int], weight: Sequence[int]) -> tuple[int, ...]:
        reach = [d * (taps - 1) + 1 - 2 * p for d, taps, p in zip(self.dilation, weight[2:], self.padding, strict=True)]
        axes = zip(x[2:], self.stride, reach, self.output_padding, strict=True)
        if self.transposed:
            return x[0], weight[1] * self.groups, *[(n - 1) * stride + r + more for n, stride, r, more in axes]
        return x[0], weight[0], *[(n - r) // stride + 1 for n, stride, r, _ in axes]

    def terms(self, weight: Sequence[int]) -> int:
        """About how many products make one value of the result."""
        return (weight[0] // self.groups if self.transposed else weight[1]) * math.prod(weight[2:])
