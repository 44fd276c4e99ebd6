"""What is known of a model on one kind of input, and the sizes of chunk that follow from it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from . import _tree
from ._graphs import Graphs
from ._narrowing import Narrowings
from ._plan import Plan
from ._stopping import rounds


@dataclasses.dataclass
class Route:
    """How the model runs on one kind of input."""

    signature: list[Any]
    plan: Plan | None = None
    reason: str = ""  # why there is no plan
    checked: bool = False
    sample_bytes: dict[tuple, int] = dataclasses.field(default_factory=dict)  # by the input's shapes
    most_samples: dict[tuple, int] = dataclasses.field(default_factory=dict)  # where memory has run out
    graphs: Graphs | None = None
    narrowings: Narrowings | None = None


@dataclasses.dataclass(frozen=True)
class Settings:
    samples: int
    chunk_size: int | None
    memory_budget: int | None
    extra_layers: tuple[Any, ...] = ()
    cuda_graphs: bool = True
    tolerance: float | None = None

    @property
    def rounds(self) -> list[range]:
        return rounds(self.samples, self.tolerance)


def chunk_size(route: Route, inputs: Any, settings: Settings, samples: int, share: float = 1.0) -> int:
    """The samples in one pass, in a round of `samples` on that share of the batch's rows."""
    shapes, size = shapes_of(inputs), settings.chunk_size
    if size is None:
        budget = settings.memory_budget or _default_budget(_tree.leaves(inputs, Tensor))
        chunks = -(-samples // max(1, int(budget / (share * route.sample_bytes.get(shapes, budget)))))
        size = -(-samples // chunks)
    return min(size, samples, route.most_samples.get(shapes, size))


def chunk_sizes(route: Route, inputs: Any, settings: Settings) -> list[int]:
    """All the chunks of a call in which no example stops."""
    sizes = [(part, chunk_size(route, inputs, settings, len(part))) for part in settings.rounds]
    return [min(size, part.stop - first) for part, size in sizes for first in part[::size]]


def shapes_of(inputs: Any) -> tuple:
    return tuple(x.shape for x in _tree.leaves(inputs, Tensor))


def _default_budget(tensors: list[Tensor]) -> int:
    # A share of the whole memory and not of the free, so that chunks are the same from call to call.
    totals = [torch.cuda.get_device_properties(x.device).total_memory for x in tensors if x.is_cuda]
    return totals[0] // 8 if totals else 256 << 20
