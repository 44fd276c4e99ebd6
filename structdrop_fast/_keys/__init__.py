"""What a mask is, for every backend: its kind, its key and its place in the random stream."""

from .checks import check_choice, check_int, check_probability
from .key import Draw, Key
from .mask import Mask
from .spec import MaskSpec

__all__ = ["Draw", "Key", "Mask", "MaskSpec", "check_choice", "check_int", "check_probability"]
