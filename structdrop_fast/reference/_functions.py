"""The first release's functions were bound methods, and its pickles name these classes."""

import sys
from collections.abc import Callable

from torch import Tensor


class Functions:
    _module = "structdrop_fast.reference"

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        return getattr(sys.modules[self._module], name)


class SpatialFunctions:
    drop_channel = property(lambda self: getattr(self._functions, f"drop_channel{self._dims}d"))
    drop_block = property(lambda self: getattr(self._functions, f"drop_block{self._dims}d"))
