"""The public functions' arguments, written once for `reference` and `functional`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._keys import Draw, Key, Mask, MaskSpec, check_choice, check_probability
from .._keys.fusion import Operands, Prologue
from .._keys.spec import KINDS
from ._masks import drop

Pair = int | tuple[int, int]


class Functions:
    """Every op as a function, computed by the reference. `functional` overrides the two private methods."""

    def _drop(self, x: Tensor, spec: MaskSpec, p: float, key: Key | None, inplace: bool) -> Tensor:
        batch = spec.as_batch(x)
        draw = Draw.of(key, len(batch), x.device)
        y = (
            drop(batch, Prologue(mask=Mask.of(spec, p, batch.shape, 1, *draw[1:])), Operands(draw.state)).reshape(
                x.shape
            )
            if x.numel()
            else x
        )
        return (x if inplace else torch.empty_like(x)).copy_(y)

    def _drop_conv2d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple, spec: MaskSpec, p: float, key: Key | None
    ) -> Tensor:
        return F.conv2d(self._drop(x, spec, p, key, False), weight, bias, *options)

    def _mask(self, x: Tensor, spec: MaskSpec, p: float, training: bool, inplace: bool, key: Key | None) -> Tensor:
        p = check_probability(p)
        if not training or p == 0:
            return x
        spec.check_input(x)
        return self._drop(x, spec, p, key, inplace)

    def dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Key | None = None
    ) -> Tensor:
        """Zero each element with probability `p`, and divide the rest by 1 - p."""
        return self._mask(input, MaskSpec("element"), p, training, inplace, key)

    def stochastic_depth(
        self, input: Tensor, p: float, mode: str = "row", training: bool = True, *, key: Key | None = None
    ) -> Tensor:
        """Zero each row (mode "row") or the whole input ("batch") with probability `p`; divide the rest by 1 - p."""
        return self._mask(input, MaskSpec.layer(mode), p, training, False, key)

    def drop_conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        *,
        kind: str,
        p: float,
        block_size: int = 3,
        training: bool = True,
        key: Key | None = None,
    ) -> Tensor:
        """`conv2d` of the input under "element", "channel", "block" or "layer" dropout."""
        if check_choice("kind", kind, KINDS) == "block":
            spec = MaskSpec.block(2, block_size, 0.0, False, "expected", False)
        else:
            spec = MaskSpec.layer("row")._replace(dims=2) if kind == "layer" else MaskSpec(kind, 2)
        p = check_probability(p)
        options: tuple = (stride, padding, dilation, groups)
        if not training or p == 0:
            return F.conv2d(input, weight, bias, *options)
        spec.check_input(input)
        return self._drop_conv2d(input, weight, bias, options, spec, p, key)


class SpatialFunctions:
    """The ops that come in 1d, 2d and 3d. Their input is (N, C, *space), or (C, *space) without a batch."""

    def __init__(self, functions: Functions, dims: int) -> None:
        self._functions = functions
        self._dims = dims

    def drop_channel(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Key | None = None
    ) -> Tensor:
        """Zero each channel of each example with probability `p`, and divide the rest by 1 - p."""
        return self._functions._mask(input, MaskSpec("channel", self._dims), p, training, inplace, key)

    def drop_block(
        self,
        input: Tensor,
        p: float,
        block_size: int,
        inplace: bool = False,
        eps: float = 1e-6,
        training: bool = True,
        *,
        exact_rate: bool = False,
        normalize: str = "expected",
        couple_channels: bool = False,
        key: Key | None = None,
    ) -> Tensor:
        """Zero blocks of `block_size` cells a side. The options are those of `DropBlock2d`."""
        spec = MaskSpec.block(self._dims, block_size, eps, exact_rate, normalize, couple_channels)
        return self._functions._mask(input, spec, p, training, inplace, key)
