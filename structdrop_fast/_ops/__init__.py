"""torch.library registration: schemas, fake kernels and derivatives."""

from .conv import CONVOLUTIONS, drop_conv, unmasked_conv
from .masks import drop, drop_attention, is_eager, rate_tensor

__all__ = ["CONVOLUTIONS", "drop", "drop_attention", "drop_conv", "is_eager", "rate_tensor", "unmasked_conv"]
