"""The options of one call, and the sizes of chunk that follow from them."""

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import nn

from ..._compiler.plan import Plan
from ..._keys import Key
from ...nn._sites import ExtraLayers
from .._reduce.tasks import Task
from .stopping import rounds


@dataclasses.dataclass(frozen=True)
class Settings:
    samples: int
    chunk_size: int | None
    memory_budget: int | None
    extra_layers: ExtraLayers = ()
    cuda_graphs: bool = True
    tolerance: float | None = None
    functional: int = 0  # the version of functional dropout; 0 leaves it off
    fast: bool = False  # narrow formats may be used
    stratified: bool = False
    flips: int = 1  # that share the call's samples. If there are several, `samples` are those of one.
    total: int = 0  # the samples of all those flips

    @functools.cached_property
    def rounds(self) -> list[range]:
        return rounds(self.samples, self.tolerance)

    def budget(self, plan: Plan) -> int:
        return self.memory_budget or _default_budget(plan)

    def chunk(self, plan: Plan, samples: int, share: float = 1.0) -> int:
        """The samples in one pass, in a round of `samples` on that share of the batch's rows."""
        size = self.chunk_size
        if size is None:
            chunks = -(-samples // max(1, int(self.budget(plan) / (share * plan.sample_bytes))))
            size = -(-samples // chunks)
        return min(size, samples, plan.most_samples)

    def chunks(self, plan: Plan) -> list[int]:
        """All the chunks of a call in which no example stops."""
        sizes = [(part, self.chunk(plan, len(part))) for part in self.rounds]
        return [min(size, part.stop - first) for part, size in sizes for first in part[::size]]


class Options(NamedTuple):
    """A predictor's attributes, checked."""

    model: nn.Module  # out of its wrappers
    key: Key
    settings: Settings
    task: Task


def _default_budget(plan: Plan) -> int:
    # A share of the whole memory and not of the free, so that chunks are the same from call to call.
    totals = [torch.cuda.get_device_properties(device).total_memory for device in plan.devices if device.type == "cuda"]
    return totals[0] // 8 if totals else 256 << 20
