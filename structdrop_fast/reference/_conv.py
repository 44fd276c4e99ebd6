"""The definition of the masked convolution."""

import torch.nn.functional as F
from torch import Tensor

from .._keys.fusion import ConvGeometry, Epilogue, Operands, Prologue
from ._activations import activate
from ._masks import by_channel, drop


def drop_conv2d(
    x: Tensor, weight: Tensor, geometry: ConvGeometry, prologue: Prologue, epilogue: Epilogue, operands: Operands
) -> Tensor:
    """Apply the prologue, pad with zeros, convolve, and finish with the epilogue."""
    y = F.conv2d(drop(x, prologue, operands), weight, None, *geometry)
    dtype = y.dtype
    if epilogue.scale:
        y = y * by_channel(operands.scale, y)
    if epilogue.shift:
        y = y + by_channel(operands.shift, y)
    y = drop(y, Prologue(mask=epilogue.row_mask and epilogue.row_mask.over(*y.shape[1:])), operands)
    if epilogue.residual is not None and operands.residual is not None:
        y = y + operands.residual.repeat(len(y) // len(operands.residual), 1, 1, 1)
    return activate(y, epilogue.activation).to(dtype)
