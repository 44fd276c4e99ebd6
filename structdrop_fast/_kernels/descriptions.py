"""What a kernel call computes, as hashable values without tensors, and what a backend does with them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from .._keys import Mask
from .._keys.fusion import ConvGeometry, Epilogue, Prologue, TensorType
from .._keys.spec import DTYPES

OUTPUT, INPUT_GRADIENT, WEIGHT_GRADIENT = "convolution", "input gradient", "weight gradient"

# A backend's prepared call, on checked tensors. For a `Drop` it takes (x, out, channels_last, operands): both are
# dense, as (rows, channels, *space) or (rows, *space, channels). For a `Conv` it takes (x, weight, y, operands), with
# dense channels-last maps, and writes y, or from the gradient y writes x or the weight.
Kernel = Callable[..., None]


@dataclass(frozen=True)
class Drop:
    """`reference._masks.drop` of (rows, channels, *space). If x has one sample's rows, every sample starts from it."""

    x: TensorType
    prologue: Prologue

    def __post_init__(self) -> None:
        shape, mask = self.x.shape, self.prologue.mask
        if self.x.dtype not in DTYPES or len(shape) < 2 or min(shape) < 1:
            raise ValueError(f"input must be a non-empty floating-point batch, got {self.x.dtype} of shape {shape}")
        if mask is not None:
            fits = shape[0] in (mask.rows, mask.examples) and shape[1] == mask.channels
            if not fits or math.prod(shape[2:]) != math.prod(mask.size):
                raise ValueError(f"the mask was not made for input of shape {shape}")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape if self.prologue.mask is None else (self.prologue.mask.rows, *self.x.shape[1:])


@dataclass(frozen=True)
class Conv:
    """`reference._conv.drop_conv2d`, or a gradient of it where only a mask of one sample is fused."""

    x: TensorType
    weight: TensorType
    geometry: ConvGeometry
    prologue: Prologue = field(default_factory=Prologue)
    epilogue: Epilogue = field(default_factory=Epilogue)
    needed_rows: Mask | None = None  # a later layer mask: the fused route may skip the rows that it drops
    job: str = OUTPUT
    any_layout: bool = False  # the result need not be channels-last
    autocast: torch.dtype | None = None  # this and the next are set by `prepare`
    skips_channels: bool = False

    def __post_init__(self) -> None:
        x, weight, mask, residual = self.x, self.weight, self.prologue.mask, self.epilogue.residual
        fits = geometry_of(x.shape, weight.shape, *self.geometry) == self.geometry and x.device == weight.device
        if not fits or (mask is not None and mask.size != (1, *x.shape[2:])):
            raise ValueError(f"input {x.shape}, weight {weight.shape} and {self.geometry} do not fit together")
        rows, *rest = shape = self.shape
        for row_mask in filter(None, (self.epilogue.row_mask, self.needed_rows)):
            if row_mask.rows != rows or row_mask.drawn_channels * math.prod(row_mask.origins) > 1:
                raise ValueError(f"a row mask must be layer dropout of the output's {rows} rows, got {row_mask}")
        if residual is not None:
            fits = list(residual.shape[1:]) == rest and residual.shape[0] > 0 and rows % residual.shape[0] == 0
            if not fits or residual.device != x.device:
                raise ValueError(f"a residual of shape {residual.shape} does not fit an output of {shape}")
        if self.job != OUTPUT and (mask is None or mask.samples > 1):
            raise ValueError(f"the {self.job} needs a mask of one sample")

    @functools.cached_property
    def shape(self) -> tuple[int, int, int, int]:
        return self.geometry.output_shape(Drop(self.x, self.prologue).shape, self.weight.shape)

    @property
    def product_dtype(self) -> torch.dtype:
        """The dtype that F.conv2d computes in."""
        return self.weight.dtype if self.autocast is None or self.weight.dtype == torch.float64 else self.autocast

    @property
    def dtype(self) -> torch.dtype:
        """The result's. Under autocast a residual may be wider than the product."""
        residual = self.epilogue.residual
        return self.product_dtype if residual is None else torch.promote_types(self.product_dtype, residual.dtype)

    def unfusable(self, dtypes: Sequence[torch.dtype]) -> str | None:
        """Why fused kernels for these dtypes do not have this form of convolution, or None if they do."""
        if self.x.dtype != self.weight.dtype and self.autocast is None:
            return "its input and weight differ in dtype"
        for operand in filter(None, (self.x, self.weight, self.epilogue.residual)):
            if operand.dtype not in dtypes:
                return f"it is {operand.dtype}"
        if self.weight.shape[2:] not in ((1, 1), (3, 3)):
            return f"its kernel is {self.weight.shape[2]}x{self.weight.shape[3]}"
        if self.geometry.stride not in ((1, 1), (2, 2)):
            return f"its stride is {self.geometry.stride}"
        if self.geometry.dilation != (1, 1) or self.geometry.groups != 1:
            return "it is dilated" if self.geometry.dilation != (1, 1) else "it has groups"
        return "its mask is centred" if self.prologue.mask is not None and self.prologue.mask.centred else None


class Backend(Protocol):
    """A module of kernels. Their operands have been checked, and no tensor is empty."""

    NAME: str

    def missing(self) -> str | None:
        """Why this backend cannot run on this machine, or None if it can."""

    def describe(self) -> str:
        """A line about a backend that is not missing."""

    def runs_on(self, device: torch.device) -> bool: ...

    def supports(self, description: Drop | Conv) -> str | None:
        """Why this backend has no kernel for the call, or None if it has."""

    def prepare(self, description: Drop | Conv) -> Kernel: ...

    def count_dropped(self, mask: Mask, state: Tensor) -> Tensor:
        """For each sample, in int64, the true cells of `reference._masks.dropped_cells`."""


def lacks(description: Drop | Conv, activations: Sequence[int]) -> str | None:
    """Which activation of the call is not among a backend's, if any."""
    parts = (description.prologue, description.epilogue) if isinstance(description, Conv) else (description.prologue,)
    absent = [part.activation.name for part in parts if part.activation and part.activation not in activations]
    return f"the kernels have no {absent[0]}" if absent else None


def geometry_of(
    x: Sequence[int], weight: Sequence[int], stride: object, padding: object, dilation: object, groups: object
) -> ConvGeometry | None:
    """conv2d's options for these shapes as pairs, or None for a call to leave to PyTorch: odd, empty or wrong."""
    if len(x) != 4 or len(weight) != 4 or 0 in x or 0 in weight:
        return None
    stride, dilation = _pair(stride, 1), _pair(dilation, 1)
    if padding == "same" and stride == (1, 1) and dilation and weight[2] % 2 and weight[3] % 2:
        padding = (dilation[0] * (weight[2] // 2), dilation[1] * (weight[3] // 2))
    padding = _pair(0 if padding == "valid" else padding, 0)
    if not (stride and padding and dilation and isinstance(groups, int)) or x[1] != weight[1] * groups:
        return None
    geometry = ConvGeometry(stride, padding, dilation, groups)
    return geometry if all(n > 0 for n in geometry.output_shape(x, weight)[2:]) else None


def _pair(value: object, least: int) -> tuple[int, int] | None:
    if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is int:  # as most are
        return value if least <= min(value) and max(value) < 2**31 else None
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) in (1, 2) and all(isinstance(v, int) and least <= v < 2**31 for v in values):
        return values[0], values[-1]
    return None
