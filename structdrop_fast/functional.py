"""The ops as functions, on the fastest backend. `key=Key(...)` fixes the mask; without it torch's generator does.

`MonteCarlo` samples layers, and not these functions.
"""

from torch import Tensor

from . import _ops
from ._compat import Kernels as _Kernels  # noqa: F401
from ._keys import Key, MaskSpec, check_probability
from .reference import __all__, _Sizes  # noqa: F401


def dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Key | None = None
) -> Tensor:
    """Zero each element with probability `p`, and divide the rest by 1 - p.

    Args:
        input: a floating-point tensor of any shape.
        p: the probability of dropping, from 0 to 1.
        training: if False, return the input.
        inplace: overwrite the input.
        key: fixes the mask. Without one it is drawn from torch's generator.
    """
    return _drop(input, MaskSpec("element"), p, training, inplace, key)


def drop_channel1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Key | None = None
) -> Tensor:
    """`drop_channel2d` for (N, C, L) or (C, L)."""
    return _drop(input, MaskSpec("channel", 1), p, training, inplace, key)


def drop_channel2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Key | None = None
) -> Tensor:
    """Zero each channel of (N, C, H, W) or (C, H, W) with probability `p`, and divide the rest by 1 - p.

    The arguments are those of `dropout`.
    """
    return _drop(input, MaskSpec("channel", 2), p, training, inplace, key)


def drop_channel3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, key: Key | None = None
) -> Tensor:
    """`drop_channel2d` for (N, C, D, H, W) or (C, D, H, W)."""
    return _drop(input, MaskSpec("channel", 3), p, training, inplace, key)


def drop_block1d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6, training: bool = True,
    *, exact_rate: bool = False, normalize: str = "expected", couple_channels: bool = False, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`drop_block2d` for (N, C, L) or (C, L)."""
    spec = MaskSpec.block(1, block_size, eps, exact_rate, normalize, couple_channels)
    return _drop(input, spec, p, training, inplace, key)


def drop_block2d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6, training: bool = True,
    *, exact_rate: bool = False, normalize: str = "expected", couple_channels: bool = False, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """Zero square blocks of each channel, and scale up the rest: DropBlock (Ghiasi, Lin and Le, 2018).

    Args:
        input: (N, C, H, W), or (C, H, W) without a batch. The result has its shape, dtype and memory format.
        p: the nominal dropped fraction. Blocks overlap, so somewhat less is dropped.
        block_size: the side of a block, odd or even. It is clipped to the map on each axis.
        inplace: overwrite the input.
        eps: added to the count of kept cells under normalize="batch".
        training: if False, return the input.
        exact_rate: place as many blocks as it takes to drop the fraction `p` on average.
        normalize: divide by the "expected" kept fraction, or by that of this "batch", as torchvision does.
        couple_channels: drop the same blocks in every channel.
        key: fixes the mask. Without one it is drawn from torch's generator.

    Example:
        >>> y = drop_block2d(torch.randn(8, 64, 32, 32), p=0.1, block_size=3)
    """
    spec = MaskSpec.block(2, block_size, eps, exact_rate, normalize, couple_channels)
    return _drop(input, spec, p, training, inplace, key)


def drop_block3d(
    input: Tensor, p: float, block_size: int, inplace: bool = False, eps: float = 1e-6, training: bool = True,
    *, exact_rate: bool = False, normalize: str = "expected", couple_channels: bool = False, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`drop_block2d` for (N, C, D, H, W) or (C, D, H, W)."""
    spec = MaskSpec.block(3, block_size, eps, exact_rate, normalize, couple_channels)
    return _drop(input, spec, p, training, inplace, key)


def stochastic_depth(
    input: Tensor, p: float, mode: str = "row", training: bool = True, *, key: Key | None = None
) -> Tensor:
    """Zero each row (mode "row") or the whole input ("batch") with probability `p`; divide the rest by 1 - p.

    The other arguments are those of `dropout`.
    """
    return _drop(input, MaskSpec.layer(mode), p, training, False, key)


def drop_conv1d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: _Sizes = 1, padding: _Sizes | str = 0, dilation: _Sizes = 1, groups: int = 1,
    *, kind: str, p: float, block_size: int = 3, training: bool = True, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`drop_conv2d` for `torch.nn.functional.conv1d`."""
    return _drop_conv(1, input, weight, bias, (stride, padding, dilation, groups), kind, p, block_size, training, key)


def drop_conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: _Sizes = 1, padding: _Sizes | str = 0, dilation: _Sizes = 1, groups: int = 1,
    *, kind: str, p: float, block_size: int = 3, training: bool = True, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv2d` of the masked input, with the same first seven arguments.

    Args:
        kind: "element", "channel", "block" or "layer" dropout.
        p: the probability of dropping; for blocks, the nominal dropped fraction.
        block_size: the side of a block, for kind="block".
        training: if False, nothing is dropped.
        key: fixes the mask. Without one it is drawn from torch's generator.
    """
    return _drop_conv(2, input, weight, bias, (stride, padding, dilation, groups), kind, p, block_size, training, key)


def drop_conv3d(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: _Sizes = 1, padding: _Sizes | str = 0, dilation: _Sizes = 1, groups: int = 1,
    *, kind: str, p: float, block_size: int = 3, training: bool = True, key: Key | None = None,
) -> Tensor:  # fmt: skip
    """`drop_conv2d` for `torch.nn.functional.conv3d`."""
    return _drop_conv(3, input, weight, bias, (stride, padding, dilation, groups), kind, p, block_size, training, key)


def _drop_conv(
    dims: int, x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple,
    kind: str, p: float, block_size: int, training: bool, key: Key | None,
) -> Tensor:  # fmt: skip
    spec = MaskSpec.of_conv(dims, kind, block_size)
    if (p := check_probability(p)) == 0 or not training:
        return _ops.CONVOLUTIONS[dims](x, weight, bias, *options)
    return _ops.drop_conv(dims, x, weight, bias, options, spec, _ops.rate_tensor(p), spec.draw(x, key))


def _drop(x: Tensor, spec: MaskSpec, p: float, training: bool, inplace: bool, key: Key | None) -> Tensor:
    if (p := check_probability(p)) == 0 or not training:
        return x
    return _ops.drop(x, spec, _ops.rate_tensor(p), spec.draw(x, key), inplace)
