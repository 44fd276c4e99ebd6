"""torch.library registration: schemas, fake kernels and derivatives."""

from . import fused  # noqa: F401
from .conv import CONVOLUTIONS, drop_conv, unmasked_conv2d
from .masks import drop, is_eager, rate_tensor

__all__ = ["CONVOLUTIONS", "drop", "drop_conv", "is_eager", "rate_tensor", "unmasked_conv2d"]
