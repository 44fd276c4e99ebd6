"""torch.library registration: schemas, fake kernels and derivatives."""

from . import fused  # noqa: F401
from .conv import drop_conv2d, unmasked_conv2d
from .masks import drop, is_eager, rate_tensor

__all__ = ["drop", "drop_conv2d", "is_eager", "rate_tensor", "unmasked_conv2d"]
