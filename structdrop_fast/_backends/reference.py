"""The reference behind the launchers' signatures."""

import torch
from torch import Tensor

from .._keys import Activation, Mask
from ..reference import _masks

NAME = "reference"


def missing() -> str | None:
    return None


def describe() -> str:
    return "plain PyTorch, on any device"


def runs_on(device: torch.device) -> bool:
    return True


def drop(
    x: Tensor, out: Tensor, channels_last: bool, mask: Mask | None, activation: Activation, scales: Tensor | None
) -> None:
    out.copy_(_masks.drop(x, mask, activation))


def count_dropped(mask: Mask) -> Tensor:
    return _masks.dropped_cells(mask).reshape(mask.samples, -1).sum(1)
