"""What a mask is, for every backend: its kind, its key and its place in the random stream."""

from .checks import check_choice, check_int, check_probability
from .fusion import NO_ACTIVATION, Activation, ConvGeometry, Epilogue
from .key import MASK_MODES, Draw, Key
from .mask import Mask
from .spec import MaskSpec

__all__ = [
    "MASK_MODES",
    "NO_ACTIVATION",
    "Activation",
    "ConvGeometry",
    "Draw",
    "Epilogue",
    "Key",
    "Mask",
    "MaskSpec",
    "check_choice",
    "check_int",
    "check_probability",
]
