"""Which convolutions the CPU kernels can take, and for which of those they beat PyTorch."""

import math

import torch

from ..descriptions import INPUT_GRADIENT, WEIGHT_GRADIENT, Conv
from . import algorithms
from .conv import layer_of


def unsupported(conv: Conv) -> str | None:
    """Why the kernel cannot compute this convolution, or None if it can."""
    stride, padding, *_ = conv.geometry
    if conv.job == INPUT_GRADIENT and stride != (1, 1) and padding != (conv.weight.shape[2] // 2,) * 2:
        return f"its padding is {padding} at a stride of {stride}"
    return "autocast is on" if conv.autocast is not None else conv.unfusable([torch.float32])


def unprofitable(conv: Conv) -> str | None:
    """Why PyTorch is faster, or None if it is not."""
    out_channels, in_channels, taps, _ = conv.weight.shape
    strided, weight_gradient = conv.geometry.stride != (1, 1), conv.job == WEIGHT_GRADIENT
    # However narrow, a strided 1x1 stays here: with fewer channels than a vector holds, oneDNN's backward pass of it
    # overruns a buffer (github.com/uxlfoundation/oneDNN/issues/6035).
    if in_channels < 8 and not (taps == 1 and strided):
        return "it has few input channels"
    if taps == 1:
        return None
    rows, _, height, width = conv.shape
    points, tiles = _tiling(taps, strided, height, width, small=not weight_gradient)
    # Costs are multiplications for each pair of channels. Packing a weight counts as 7 tiles, and PyTorch's reordering
    # of one as 8 pixels. PyTorch also takes longer to start, and reaches less of the peak in the weight gradient.
    ours = points * (1.1 * rows * tiles + 7)
    theirs = 9 * (rows * height * width + 8) * (1.5 if weight_gradient else 1) + 1e6 / (in_channels * out_channels)
    return None if ours < theirs else "its output is too small for Winograd's tiles and weights to pay"


def skips_channels(conv: Conv) -> bool:
    return algorithms.skips_channels(algorithms.choose(layer_of(conv, mask=conv.prologue.mask)))


def _tiling(taps: int, strided: bool, height: int, width: int, small: bool = True) -> tuple[int, int]:
    """The products in a tile and the tiles in an output, as csrc/cpu/tiles.h has them. `small` allows F(2, 3)."""
    if taps == 1:
        return 1, height * width
    fours, twos = (math.ceil(height / side) * math.ceil(width / side) for side in (4, 2))
    if strided:
        return 81, fours
    return (16, twos) if small and 16 * twos < 36 * fours else (36, fours)
