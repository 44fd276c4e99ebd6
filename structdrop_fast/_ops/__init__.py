"""torch.library registration, and the checks between Python and the kernels."""

from .conv import drop_conv2d, unmasked_conv2d
from .fused import fused_drop
from .masks import drop, is_eager, rate_tensor

__all__ = ["drop", "drop_conv2d", "fused_drop", "is_eager", "rate_tensor", "unmasked_conv2d"]
