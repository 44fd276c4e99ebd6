"""The activations that kernels apply. docs/architecture.md says how to add one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    """`spellings` are the ATen calls that mean it: an op's name, and then its arguments after the input."""

    name: str
    definition: Callable[[Tensor], Tensor]
    spellings: tuple[tuple[object, ...], ...] = ()
    cheap: bool = False  # computing it twice costs less than storing its result

    @property
    def number(self) -> int:
        """Native code knows it by its place in the table."""
        return list(ACTIVATIONS).index(self.name)

    @property
    def keeps_zero(self) -> bool:
        return _keeps_zero(self.name)


# In the order of csrc/common/activations.h, which is checked when a native library loads.
_TABLE = (
    Activation("identity", lambda x: x, cheap=True),
    Activation("relu", torch.relu, (("relu",), ("clamp", 0, None), ("clamp_min", 0)), cheap=True),
    Activation("relu6", F.relu6, (("hardtanh", 0, 6), ("clamp", 0, 6)), cheap=True),
    Activation("prelu", torch.relu, cheap=True),  # at a slope of 0. LeakyReLU and PReLU give it theirs.
    Activation("silu", F.silu, (("silu",),)),
    Activation("gelu", F.gelu, (("gelu",), ("gelu", "none"))),
    Activation("gelu_tanh", functools.partial(F.gelu, approximate="tanh"), (("gelu", "tanh"),)),
    Activation("hardswish", F.hardswish, (("hardswish",),)),
    Activation("sigmoid", torch.sigmoid, (("sigmoid",),)),
    Activation("hardsigmoid", F.hardsigmoid, (("hardsigmoid",),)),
)
ACTIVATIONS = {row.name: row for row in _TABLE}
SPELLINGS = {spelling: row.name for row in _TABLE for spelling in row.spellings}


@functools.cache
def _keeps_zero(name: str) -> bool:
    with torch._C._DisableTorchDispatch():
        return not ACTIVATIONS[name].definition(torch.zeros((), device="cpu")).item()
