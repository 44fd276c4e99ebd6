"""Drop-in layers. Import them from the top of the package."""

from ._composite import DropConv2d, DropLayer
from ._masks import (
    DropBlock1d,
    DropBlock2d,
    DropBlock3d,
    DropChannel1d,
    DropChannel2d,
    DropChannel3d,
    Dropout,
    StochasticDepth,
)
from ._sampling import sampling

Dropout1d, Dropout2d, Dropout3d = DropChannel1d, DropChannel2d, DropChannel3d

__all__ = [
    "DropBlock1d",
    "DropBlock2d",
    "DropBlock3d",
    "DropChannel1d",
    "DropChannel2d",
    "DropChannel3d",
    "DropConv2d",
    "DropLayer",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "StochasticDepth",
    "sampling",
]
