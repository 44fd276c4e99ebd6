"""The kind of a mask and its options: all that is known before a rate, a key and a shape."""

import math
import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import check_choice, check_int
from .key import Draw, Key

KINDS = ("element", "channel", "block", "layer")
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class MaskSpec(NamedTuple):
    kind: str  # one of KINDS, or "attention" for the masks of `_ops.drop_attention`
    dims: int = 0  # spatial axes of the input; 0 takes any rank
    block_size: int = 1
    exact_rate: bool = False
    count_kept: bool = False  # scale by the counted kept fraction and not the expected one
    eps: float = 0.0
    couple_channels: bool = False
    whole_batch: bool = False  # one mask for all rows
    centred: bool = False  # timm's DropBlock: a block is centred on any cell, and cut off at the edges
    rescale: bool = True  # whether kept values are scaled up

    @staticmethod
    def block(
        dims: int, block_size: int, eps: float, exact_rate: bool, normalize: str, couple_channels: bool
    ) -> "MaskSpec":
        block_size = check_int("block_size", block_size, 1, 2**63 - 1)
        counted = check_choice("normalize", normalize, ("expected", "batch")) == "batch"
        if not isinstance(eps, (float, int, numbers.Real)) or not 0 <= eps < math.inf:
            raise ValueError(f"eps must be a finite number of at least 0, got {eps!r}")
        return MaskSpec("block", dims, block_size, bool(exact_rate), counted, float(eps), bool(couple_channels))

    @staticmethod
    def layer(mode: str) -> "MaskSpec":
        whole_batch = check_choice("mode", mode, ("row", "batch")) == "batch"
        return MaskSpec("layer", couple_channels=True, whole_batch=whole_batch)

    @staticmethod
    def of_conv(dims: int, kind: str, block_size: int) -> "MaskSpec":
        if check_choice("kind", kind, KINDS) == "block":
            return MaskSpec.block(dims, block_size, 0.0, False, "expected", False)
        return MaskSpec(kind, dims, couple_channels=kind == "layer")

    def draw(self, x: Tensor, key: Key | None) -> Draw:
        """Check `x`, and return the draw of `key` for its rows."""
        self.check_input(x)
        return Draw.of(key, self.rows(x), x.device)

    def check_input(self, x: Tensor) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"input must be a tensor, got {type(x).__name__}")
        if x.dtype not in DTYPES:
            raise TypeError(f"input must be float32, float64, float16 or bfloat16, got {x.dtype}")
        if x.is_nested or x.layout != torch.strided:
            raise TypeError(f"input must be a dense tensor, got {'a nested one' if x.is_nested else x.layout}")
        if self.dims and x.dim() - self.dims not in (1, 2):
            raise ValueError(
                f"input of {self.dims}d {self.kind} dropout must have {self.dims + 2} dimensions, "
                f"or {self.dims + 1} without a batch, got shape {tuple(x.shape)}"
            )

    def as_batch(self, x: Tensor) -> Tensor:
        """View `x` as (rows, channels, *space)."""
        if x.dim() == 0 or (self.dims and x.dim() == self.dims + 1):
            x = x.unsqueeze(0)
        return x.unsqueeze(1) if x.dim() == 1 else x

    def rows(self, x: Tensor) -> int:
        return 1 if x.dim() == 0 or (self.dims and x.dim() == self.dims + 1) else x.shape[0]
