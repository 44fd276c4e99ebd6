"""The steps of a fused op: what it does to each value before and after its core."""

from dataclasses import dataclass

import torch

from .._keys import Mask


@dataclass(frozen=True)
class Operand:
    """A tensor that a step reads, and the axes along which it varies. A bias has only `channels`; a residual, all."""

    dtype: torch.dtype
    samples: bool = False
    examples: bool = False
    cells: bool = False
    channels: bool = True

    @property
    def is_vector(self) -> bool:
        return not (self.samples or self.examples or self.cells)

    def __str__(self) -> str:
        return "vector" if self.is_vector else "map" if self.cells else "rows"


@dataclass(frozen=True)
class Multiply:
    operand: Operand | float


@dataclass(frozen=True)
class Add:
    operand: Operand | float


@dataclass(frozen=True)
class Activate:
    name: str  # in `ACTIVATIONS`
    operand: Operand | float = 0.0  # the slope of "prelu"


@dataclass(frozen=True)
class Normalise:
    """To mean 0 and variance 1: over each row's groups of channels or, without `groups`, over each cell's channels."""

    groups: int | None
    eps: float


@dataclass(frozen=True)
class Drop:
    """Zero what the mask drops, and scale the rest.

    The stream counts axis 1 of the model's tensor as channels. If the tensor is (N, L, C), that axis holds the map's
    cells, and the step is `transposed`: the mask covers a row of the map in the order of its memory.
    """

    mask: Mask
    transposed: bool = False

    @property
    def by_row(self) -> bool:
        """Whether it keeps or drops whole rows, as layer dropout does."""
        return self.mask.coupled and self.mask.covers_map


@dataclass(frozen=True)
class Store:
    """The values so far are a result."""

    dtype: torch.dtype


Step = Multiply | Add | Activate | Normalise | Drop | Store


def operand_of(step: Step) -> Operand | None:
    """The tensor that a step reads, if any."""
    operand = getattr(step, "operand", None)
    return operand if isinstance(operand, Operand) else None


def describe(step: Step) -> str:
    match step:
        case Multiply(operand) | Add(operand):
            return f"{type(step).__name__.lower()}({operand})"
        case Activate(name):
            return name
        case Drop(mask):
            return f"drop(site {mask.site_word >> 16})"
    return type(step).__name__.lower()
