"""torch.library registration, and the checks between Python and the kernels."""

from .conv import drop_conv2d
from .masks import drop, rate_tensor

__all__ = ["drop", "drop_conv2d", "rate_tensor"]
