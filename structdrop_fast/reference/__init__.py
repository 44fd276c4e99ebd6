"""Every op in plain PyTorch. These define the results; `functional` gives the same ones from kernels.

_masks.py defines the masks and fused.py all that a kernel does around them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._keys import Key, Mask, MaskSpec, check_probability
from . import _masks

__all__ = ["drop_block1d", "drop_block2d", "drop_block3d", "drop_channel1d", "drop_channel2d", "drop_channel3d"]
__all__ += ["drop_conv1d", "drop_conv2d", "drop_conv3d", "dropout", "stochastic_depth"]

_Sizes = int | tuple[int, ...]


def dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Key | None = None
) -> Tensor:
    """`functional.dropout` in plain PyTorch."""
    return _drop(input, MaskSpec("element"), p, training, inplace, key)


def drop_channel1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Key | None = None
) -> Tensor:
    """`functional.drop_channel1d` in plain PyTorch."""
    return _drop(input, MaskSpec("channel", 1), p, training, inplace, key)


def drop_channel2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Key | None = None
) -> Tensor:
    """`functional.drop_channel2d` in plain PyTorch."""
    return _drop(input, MaskSpec("channel", 2), p, training, inplace, key)


def drop_channel3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Key | None = None
) -> Tensor:
    """`functional.drop_channel3d` in plain PyTorch."""
    return _drop(input, MaskSpec("channel", 3), p, training, inplace, key)


def drop_block1d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6, training: bool = True,
    *, exact_rate: bool = False, normalize: str = "expected", couple_channels: bool = False, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`functional.drop_block1d` in plain PyTorch."""
    spec = MaskSpec.block(1, block_size, eps, exact_rate, normalize, couple_channels)
    return _drop(input, spec, p, training, inplace, key)


def drop_block2d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6, training: bool = True,
    *, exact_rate: bool = False, normalize: str = "expected", couple_channels: bool = False, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`functional.drop_block2d` in plain PyTorch."""
    spec = MaskSpec.block(2, block_size, eps, exact_rate, normalize, couple_channels)
    return _drop(input, spec, p, training, inplace, key)


def drop_block3d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6, training: bool = True,
    *, exact_rate: bool = False, normalize: str = "expected", couple_channels: bool = False, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`functional.drop_block3d` in plain PyTorch."""
    spec = MaskSpec.block(3, block_size, eps, exact_rate, normalize, couple_channels)
    return _drop(input, spec, p, training, inplace, key)


def stochastic_depth(
    input: Tensor, p: float, mode: str = "row", training: bool = True, *, key: Key | None = None
) -> Tensor:
    """`functional.stochastic_depth` in plain PyTorch."""
    return _drop(input, MaskSpec.layer(mode), p, training, False, key)


def drop_conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: _Sizes = 1, padding: _Sizes | str = 0, dilation: _Sizes = 1, groups: int = 1,
    *, kind: str, p: float, block_size: int = 3, training: bool = True, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`functional.drop_conv1d` in plain PyTorch."""
    masked = _drop(input, MaskSpec.of_conv(1, kind, block_size), p, training, False, key)
    return F.conv1d(masked, weight, bias, stride, padding, dilation, groups)


def drop_conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: _Sizes = 1, padding: _Sizes | str = 0, dilation: _Sizes = 1, groups: int = 1,
    *, kind: str, p: float, block_size: int = 3, training: bool = True, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`functional.drop_conv2d` in plain PyTorch."""
    masked = _drop(input, MaskSpec.of_conv(2, kind, block_size), p, training, False, key)
    return F.conv2d(masked, weight, bias, stride, padding, dilation, groups)


def drop_conv3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: _Sizes = 1, padding: _Sizes | str = 0, dilation: _Sizes = 1, groups: int = 1,
    *, kind: str, p: float, block_size: int = 3, training: bool = True, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`functional.drop_conv3d` in plain PyTorch."""
    masked = _drop(input, MaskSpec.of_conv(3, kind, block_size), p, training, False, key)
    return F.conv3d(masked, weight, bias, stride, padding, dilation, groups)


def _drop(x: Tensor, spec: MaskSpec, p: float, training: bool, inplace: bool, key: Key | None) -> Tensor:
    if (p := check_probability(p)) == 0 or not training:
        return x
    draw, y = spec.draw(x, key), spec.as_batch(x)
    if x.numel():
        y = _masks.drop(y, Mask.of(spec, p, y.shape, 1, *draw[1:]), draw.state)
    return (x if inplace else torch.empty_like(x)).copy_(y.reshape(x.shape))
