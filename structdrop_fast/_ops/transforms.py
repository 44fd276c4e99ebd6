"""Support for torch.func and forward-mode differentiation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def transforms_active() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def loop_vmap(op: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, int]]:
    """A vmap rule that runs `op` on each slice. With randomness="different" the key is sliced too."""

    def rule(info: Any, dims: tuple, *arguments: Any) -> tuple[Tensor, int]:
        def slices(index: int) -> list[Any]:
            return [a.select(d, index) if isinstance(d, int) else a for a, d in zip(arguments, dims, strict=True)]

        return torch.stack([op(*slices(index)) for index in range(info.batch_size)]), 0

    return rule
