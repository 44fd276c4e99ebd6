"""Which convolutions the CPU kernels can take, and for which of those they beat PyTorch."""

import torch
from torch import Tensor

from ..._keys import ConvGeometry


def unsupported(weight: Tensor, geometry: ConvGeometry, input_gradient: bool = False) -> str | None:
    """Why the kernel cannot compute this convolution, or None if it can."""
    if weight.dtype != torch.float32:
        return f"it is {weight.dtype}"
    if input_gradient and geometry.stride != (1, 1) and geometry.padding != (weight.shape[2] // 2,) * 2:
        return f"its padding is {geometry.padding} at a stride of {geometry.stride}"
    return geometry.unfusable(weight)


def unprofitable(
    weight: Tensor, geometry: ConvGeometry, shape: tuple[int, ...], weight_gradient: bool = False
) -> str | None:
    """Why PyTorch is faster for an output of this shape, or None if it is not."""
    out_channels, in_channels, taps, _ = weight.shape
    strided = geometry.stride != (1, 1)
    # However narrow, a strided 1x1 stays here: with fewer channels than a vector holds, oneDNN's backward pass of it
    # overruns a buffer (github.com/uxlfoundation/oneDNN/issues/6035).
    if in_channels < 8 and not (taps == 1 and strided):
        return "it has few input channels"
    if taps == 1:
        return None
    rows, _, height, width = shape
    points, tiles = 81 if strided else 36, rows * -(-height // 4) * -(-width // 4)
    small = rows * -(-height // 2) * -(-width // 2)
    if not (strided or weight_gradient) and 16 * small < points * tiles:
        points, tiles = 16, small
    # Costs are multiplications for each pair of channels. Packing a weight counts as 7 tiles, and PyTorch's reordering
    # of one as 8 pixels. PyTorch also takes longer to start, and reaches less of the peak in the weight gradient.
    ours = points * (1.1 * tiles + 7)
    theirs = 9 * (rows * height * width + 8) * (1.5 if weight_gradient else 1) + 1e6 / (in_channels * out_channels)
    return None if ours < theirs else "its output is too small for Winograd's tiles and weights to pay"
