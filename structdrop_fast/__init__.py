"""Fast structured dropout and Monte Carlo uncertainty for PyTorch."""

from . import functional, metrics, models, reference
from ._kernels.select import use_backend, use_route
from ._keys import Key
from ._version import __version__
from .mc import DeepEnsemble, MonteCarlo, Prediction, acquire, load_prediction, tune
from .metrics._conformal import Conformal
from .metrics._referral import Referral
from .nn import (
    DropBlock1d,
    DropBlock2d,
    DropBlock3d,
    DropChannel1d,
    DropChannel2d,
    DropChannel3d,
    DropConv1d,
    DropConv2d,
    DropConv3d,
    DropLayer,
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
    DropoutScheduler,
    StochasticDepth,
    add_dropout,
    convert,
    remove_dropout,
    sampling,
)
from .study.report._report import report

__all__ = [
    "Conformal",
    "DeepEnsemble",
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
    "Key",
    "MonteCarlo",
    "Prediction",
    "Referral",
    "StochasticDepth",
    "__version__",
    "acquire",
    "add_dropout",
    "convert",
    "functional",
    "load_prediction",
    "metrics",
    "models",
    "reference",
    "remove_dropout",
    "report",
    "sampling",
    "tune",
    "use_backend",
    "use_route",
]
