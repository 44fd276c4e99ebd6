"""Drop-in layers. Import them from the top of the package."""

from ._add_dropout import add_dropout, remove_dropout
from ._composite import DropConv1d, DropConv2d, DropConv3d, DropLayer
from ._convert import convert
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
from ._scheduler import DropoutScheduler

Dropout1d, Dropout2d, Dropout3d = DropChannel1d, DropChannel2d, DropChannel3d

__all__ = [
    "DropBlock1d",
    "DropBlock2d",
    "DropBlock3d",
    "DropChannel1d",
    "DropChannel2d",
    "DropChannel3d",
    "DropConv1d",
    "DropConv2d",
    "DropConv3d",
    "DropLayer",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "DropoutScheduler",
    "StochasticDepth",
    "add_dropout",
    "convert",
    "remove_dropout",
    "sampling",
]
