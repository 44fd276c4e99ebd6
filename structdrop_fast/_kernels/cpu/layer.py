"""What the CPU's kernels compute in one call: a chain of layers, as hashable values without tensors.

A map is (rows, *size, channels) in float32. Sizes have three axes, of which the first may be 1. A layer names its
operands by their places in a list of its own.
"""

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._keys import Mask
from ..._keys.fusion import Activation, TensorType

Size = tuple[int, ...]
ONES, ZEROS = (1, 1, 1), (0, 0, 0)


class Kind(enum.IntEnum):
    """Numbered as in csrc/cpu/layer.h."""

    MAP = 0  # only the two ends
    DIRECT = 1  # a convolution; `algorithms.choose` may make it one of the next three
    WINOGRAD = 2
    SMALL_WINOGRAD = 3
    DEPTHWISE = 4
    AVERAGE = 5  # pooling, whose padding counts
    MAXIMUM = 6
    MEAN = 7  # over each channel of a row. This and the next have one source, and no ends.
    MOMENTS = 8  # for each row, the scale and then the shift by channel that normalise each of its `groups`


class Source(NamedTuple):
    """Some channels of the input, upsampled by repeating each cell."""

    operand: int
    channels: int
    repeat: Size = ONES


class Affine(NamedTuple):
    """(x - mean) / sqrt(variance + eps) * weight + bias by channel."""

    mean: int | None = None
    variance: int | None = None
    weight: int | None = None
    bias: int | None = None
    eps: float = 0.0


class End(NamedTuple):
    affines: tuple[Affine, ...] = ()
    activation: Activation = Activation.NONE
    slope: float = 0.0  # of PRELU, unless there is an operand of `slopes`: one, or one for each channel
    slopes: int | None = None


@dataclass(frozen=True)
class Layer:
    """activation(row_mask(affines(kernel(x))) + residual), for x = mask(gate * activation(affines(norm(sources))))."""

    kind: Kind
    sources: tuple[Source, ...]
    size: Size
    out_size: Size
    out_channels: int
    rows: int = 1
    taps: Size = ONES
    stride: Size = ONES
    dilation: Size = ONES
    padding: Size = ZEROS  # before; `out_size` says how much comes after
    groups: int = 1
    transposed: bool = False
    weight: int | None = None
    in_axis: int = 1  # of the weight

    moments: int | None = None  # the result of a MOMENTS layer
    layer_norm: bool = False
    eps: float = 0.0  # of that, or of this MOMENTS layer
    before: End = field(default_factory=End)
    gate: int | None = None  # (rows, channels)
    mask: Mask | None = None
    masks_first: bool = False  # before an activation that maps 0 to 0

    after: End = field(default_factory=End)
    row_mask: Mask | None = None
    needed_rows: Mask | None = None  # a later layer mask: the rows that it drops are not written
    residual: int | None = None

    @property
    def in_channels(self) -> int:
        return sum(source.channels for source in self.sources)

    @property
    def row_floats(self) -> int:
        return math.prod(self.out_size) * self.out_channels

    @property
    def maps(self) -> dict[int, int]:
        """The operands that have rows, each with the floats in one."""
        cells, channels = math.prod(self.size), self.in_channels
        found = {s.operand: cells // math.prod(s.repeat) * s.channels for s in self.sources}
        others = ((self.moments, 2 * channels), (self.gate, channels), (self.residual, self.row_floats))
        return found | {operand: floats for operand, floats in others if operand is not None}

    @property
    def only_drops_channels(self) -> bool:
        """Whether a kernel can read its input where it lies."""
        mask, (source, *others) = self.mask, self.sources
        bare = self.moments is None and self.gate is None and not self.layer_norm and self.before == End()
        return (
            bare
            and not others
            and source.repeat == ONES
            and (not mask or (mask.block == mask.size and mask.eps is None))
        )


@dataclass(frozen=True)
class Chain:
    """Its tensors are numbered: first the inputs, then each layer's result. An input with fewer rows repeats."""

    inputs: tuple[TensorType, ...]
    layers: tuple[Layer, ...]
    operands: tuple[tuple[int, ...], ...]  # for each layer
    outputs: tuple[int, ...]
