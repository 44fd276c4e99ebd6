"""Fast structured dropout and Monte Carlo uncertainty for PyTorch."""

from . import functional, reference
from ._backends import use_backend
from ._keys import Key
from ._version import __version__
from .nn import (
    DropBlock1d,
    DropBlock2d,
    DropBlock3d,
    DropChannel1d,
    DropChannel2d,
    DropChannel3d,
    DropConv2d,
    DropLayer,
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
    StochasticDepth,
    sampling,
)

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
    "Key",
    "StochasticDepth",
    "__version__",
    "functional",
    "reference",
    "sampling",
    "use_backend",
]
