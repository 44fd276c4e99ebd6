"""Networks with structured dropout built in."""

from ._preact_resnet import preact_resnet

__all__ = ["preact_resnet"]
