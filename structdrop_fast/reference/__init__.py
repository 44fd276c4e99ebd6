"""Every op in plain PyTorch. These define the results; `functional` gives the same ones from kernels.

_masks.py defines the masks and _conv.py the masked convolution.
"""

from . import _functions

__all__ = [
    "drop_block1d",
    "drop_block2d",
    "drop_block3d",
    "drop_channel1d",
    "drop_channel2d",
    "drop_channel3d",
    "drop_conv2d",
    "dropout",
    "stochastic_depth",
]

_plain = _functions.Functions()
_spatial = [_functions.SpatialFunctions(_plain, dims) for dims in (1, 2, 3)]

dropout, stochastic_depth, drop_conv2d = _plain.dropout, _plain.stochastic_depth, _plain.drop_conv2d
drop_channel1d, drop_channel2d, drop_channel3d = (functions.drop_channel for functions in _spatial)
drop_block1d, drop_block2d, drop_block3d = (functions.drop_block for functions in _spatial)
