"""What a chain's kernel computes, as hashable values without tensors."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..._keys import Mask
from ..._keys.chain import Activate, Add, Geometry, Link, Multiply, Normalise, Operand, Store, operands_of
from ..._keys.fusion import Activation, ConvGeometry, Epilogue, Norm, Prologue, TensorType
from ..descriptions import Conv

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MOST_LINKS = 16
_FOLDED_NORM = (Multiply(Operand(torch.float32)), Add(Operand(torch.float32)))


@dataclass(frozen=True)
class Chain:
    """`reference._chain.run_chain`. All its results are channels-last."""

    shape: tuple[int, ...]  # of one sample: (examples, channels, *space)
    samples: int
    dtype: torch.dtype  # of the input
    device: torch.device
    links: tuple[Link, ...]
    fans_out: bool = False  # the input has one sample's rows

    def __post_init__(self) -> None:
        links, shape = self.links, self.shape
        if len(shape) < 2 or min(self.samples, *shape) < 1:
            raise ValueError(f"a chain takes a non-empty batch, got {self.samples} samples of shape {shape}")
        dtypes = {self.dtype, *self.results, *[operand.dtype for operand in operands_of(links)]}
        if not dtypes.issubset(DTYPES):
            raise ValueError(f"a chain takes {DTYPES}, got {dtypes}")
        if not 0 < len(links) <= MOST_LINKS or not isinstance(links[-1], Store):
            raise ValueError(f"a chain has at most {MOST_LINKS} links and ends in a Store, got {links}")
        for mask in self.masks:
            extents = mask.samples, mask.examples, mask.channels, math.prod(mask.size)
            if extents != (self.samples, *shape[:2], self.cells) or mask.centred or mask.eps is not None:
                raise ValueError(f"{mask} is centred, counted, or not for {self.samples} samples of shape {shape}")
        norms = [link for link in links if isinstance(link, Normalise)]
        if len(norms) > 1 or any(norm.groups is not None and shape[1] % norm.groups for norm in norms):
            raise ValueError(f"a chain has at most one norm, whose groups divide {shape[1]} channels, got {norms}")

    @property
    def input(self) -> Operand:
        return Operand(self.dtype, not self.fans_out, True, True)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.samples * self.shape[0], *self.shape[1:]

    @property
    def cells(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def masks(self) -> list[Mask]:
        return [link for link in self.links if isinstance(link, Mask)]

    @property
    def results(self) -> list[torch.dtype]:
        return [link.dtype for link in self.links if isinstance(link, Store)]

    @property
    def norm(self) -> Normalise | None:
        return next((link for link in self.links if isinstance(link, Normalise)), None)


@dataclass(frozen=True)
class ChainedConv:
    """The chain `after`, of the convolution of x or, if there is a chain `before`, of that one's only result."""

    x: TensorType
    weight: TensorType
    geometry: Geometry
    after: Chain
    before: Chain | None = None
    needed_rows: Mask | None = None  # a layer mask: the fused route may take the product for 0 in rows that it drops

    def __post_init__(self) -> None:
        x, weight, geometry, before, rows = self.x, self.weight, self.geometry, self.before, self.needed_rows
        shape = x.shape if before is None else before.result_shape
        channels = weight.shape[0] if geometry.transposed else weight.shape[1] * geometry.groups
        fits = 3 <= len(shape) == len(weight.shape) <= 5 and shape[1] == channels and not self.after.fans_out
        if not fits or geometry.output_shape(shape, weight.shape) != self.after.result_shape:
            raise ValueError(f"input {shape}, weight {weight.shape} and {geometry} do not give {self.after.shape}")
        if {x[2:], weight[2:]} != {(self.after.dtype, self.after.device)}:
            raise ValueError(f"input, weight and product must agree in dtype and device, got {x} and {weight}")
        if before is not None and (
            self.prologue is None or before.input.shape(before.samples, before.shape) != x.shape
        ):
            raise ValueError(f"{before.links} are no prologue for input of shape {x.shape}")
        if rows is not None and (rows != rows.over() or rows[:2] != (self.after.samples, self.after.shape[0])):
            raise ValueError(f"needed_rows must be layer dropout of the result's rows, got {rows}")

    @functools.cached_property
    def prologue(self) -> Prologue | None:
        """`before` as the masked convolution takes it."""
        if self.before is None or self.before.results != [self.x.dtype] or len(self.before.masks) != 1:
            return None
        *head, mask, _ = self.before.links
        found = prologue_of(head) if isinstance(mask, Mask) and len(self.x.shape) == 4 else None
        return found and Prologue(*found, self.before.masks[0])

    def masked(self) -> Conv:
        """The same product as a masked convolution, given a prologue."""
        assert self.prologue is not None
        (sy, sx), (py, px), (dy, dx), _, _, groups = self.geometry
        geometry = ConvGeometry((sy, sx), (py, px), (dy, dx), groups)
        return Conv(self.x, self.weight, geometry, self.prologue, Epilogue(row_mask=self.needed_rows))

    @property
    def masks(self) -> list[Mask]:
        return [*(self.before.masks if self.before else ()), *self.after.masks, *filter(None, [self.needed_rows])]

    @property
    def depthwise(self) -> bool:
        return self.geometry.groups == self.x.shape[1] == self.weight.shape[0] > 1 and not self.geometry.transposed


def prologue_of(links: Sequence[object]) -> tuple[Norm, Activation] | None:
    """The norm and the activation, if these links are what a masked convolution can apply before its mask."""
    norm = Norm.BATCH if tuple(links[:2]) == _FOLDED_NORM else Norm.NONE
    for activation in (Activation.NONE, Activation.RELU, Activation.SILU):
        if list(links[2 * bool(norm) :]) == [Activate(activation)] * bool(activation):
            return norm, activation
    return None
