"""The definition of the masked convolution."""

import torch.nn.functional as F
from torch import Tensor

from .._keys import Activation, ConvGeometry, Epilogue, Mask
from ._masks import by_channel, drop


def drop_conv2d(
    x: Tensor, weight: Tensor, geometry: ConvGeometry, mask: Mask | None, activation: Activation, epilogue: Epilogue
) -> Tensor:
    """Activate and mask the input, pad it with zeros, convolve, and finish with the epilogue."""
    y = F.conv2d(drop(x, mask, activation), weight, None, *geometry)
    dtype = y.dtype
    if epilogue.scale is not None:
        y = y * by_channel(epilogue.scale, y)
    if epilogue.shift is not None:
        y = y + by_channel(epilogue.shift, y)
    y = drop(y, epilogue.row_mask)
    if epilogue.residual is not None:
        y = y + epilogue.residual.repeat(len(y) // len(epilogue.residual), 1, 1, 1)
    return (y.relu() if epilogue.relu else y).to(dtype)
