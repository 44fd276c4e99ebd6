"""The reference as a backend."""

import torch
from torch import Tensor

from .._keys import Mask
from ..reference import _masks
from .descriptions import Conv, Drop, Kernel

NAME = "reference"


def missing() -> str | None:
    return None


def describe() -> str:
    return "plain PyTorch, on any device"


def runs_on(device: torch.device) -> bool:
    return True


def supports(description: Drop | Conv) -> str | None:
    return "the backend is reference" if isinstance(description, Conv) else None


def prepare(description: Drop | Conv) -> Kernel:
    return lambda x, out, channels_last, operands: out.copy_(_masks.drop(x, description.prologue, operands))


def count_dropped(mask: Mask, state: Tensor) -> Tensor:
    return _masks.dropped_cells(mask, state).reshape(mask.samples, -1).sum(1)
