"""What a backend tells the compiler and the layers. The defaults here are those of the reference."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._ir.ops import FusedOp, Pipeline
from .._keys import Mask
from ..reference import _masks
from ..reference.fused import evaluate
from .workspace import PackedWeights, Workspace

FUSED, UNFUSED = ALGORITHMS = ("fused", "unfused")
USUAL_SAMPLES = 30  # for what a pass decides before the size of a chunk is known


@dataclasses.dataclass
class Context:
    """What the launches of one chunk share."""

    workspace: Workspace
    state: Tensor | None = None  # a `Draw`'s
    words: Mapping[Mask, Tensor] = dataclasses.field(default_factory=dict)  # of the masks that are drawn already
    zeros: Tensor | None = None  # counters that no kernel has taken yet
    packed: PackedWeights | None = None  # if later chunks will use the same weights


# From a pipeline's inputs, in any strides, to its outputs, each of its op's `result_shape`.
Kernel = Callable[[Sequence[Tensor], Context], list[Tensor]]
# Takes (x, out, channels_last, state, scales). Both maps are dense, as (rows, channels, *space) or channels-last.
# `scales` is None, or for a counted mask each sample's scale in float64.
MaskKernel = Callable[[Tensor, Tensor, bool, Tensor, Tensor | None], None]


class Placement(enum.Flag):
    """Where an op without a core may go: into the op that makes its input, or into the one that reads its result."""

    EPILOGUE = enum.auto()
    PROLOGUE = enum.auto()


class Schedule(NamedTuple):
    """How a pipeline runs, as plain data."""

    target: str
    pipeline: Pipeline
    notes: tuple[str, ...]  # for each op, in words
    details: Hashable = None  # the target's own
    algorithm: str = FUSED
    rivals: tuple["Schedule", ...] = ()  # other ways to run it, until autotuning has timed them


class Target(Protocol):
    """A backend. Its kernels get operands that have been checked, and no empty tensor."""

    name: str = "reference"
    joins_ops: bool = False  # it takes pipelines of several ops
    autotunes: bool = False  # its convolutions are timed against PyTorch's

    def __hash__(self) -> int:
        return hash(self.name)

    def missing(self) -> str | None:
        """Why it cannot run on this machine, or None if it can."""
        return None

    def describe(self) -> str:
        return "plain PyTorch, on any device"

    def runs_on(self, device: torch.device) -> bool:
        return True

    def rejects(self, op: FusedOp) -> str | None:
        """Why it cannot take this op, or None if it can."""
        return "the backend is reference"

    def placement(self, op: FusedOp, as_prologue: FusedOp | None) -> Placement:
        """For an op without a core. `as_prologue` is what its only reader would become, if that has a core."""
        return Placement.EPILOGUE

    def lacks_convolution(self, op: FusedOp) -> str | None:
        """Why an op that it takes has to run PyTorch's convolution between its steps, or None."""
        return None

    def is_slower(self, pipeline: Pipeline) -> str | None:
        """Why PyTorch's convolution is known to be faster for a single layer, or None."""
        return None

    def costs(self, op: FusedOp) -> Mapping[str, float]:
        """The op's estimated time, in any one unit, in "exact" and in each narrow format that the device multiplies."""
        return {}

    def plan(self, pipeline: Pipeline) -> Schedule:
        """For ops that it takes."""
        return Schedule(self.name, pipeline, ("plain PyTorch",))

    def bind(self, schedule: Schedule) -> Kernel:
        (op,) = schedule.pipeline.ops
        return lambda tensors, context: [y.contiguous() for y in evaluate(op, tensors, context.state)]

    def bind_mask(self, op: FusedOp) -> MaskKernel:
        """For an op that only masks. Every backend takes one, in any floating-point type and in both layouts."""
        return lambda x, out, channels_last, state, scales: out.copy_(_masks.drop(x, op.masks[0], state))  # type: ignore[return-value]

    def count_dropped(self, mask: Mask, state: Tensor) -> Tensor:
        """For each sample, in int64, the true cells of `reference._masks.dropped_cells`."""
        return _masks.dropped_cells(mask, state).reshape(mask.samples, -1).sum(1)

    def bind_words(self, masks: Sequence[Mask], device: torch.device) -> Callable[[Tensor], Mapping[Mask, Tensor]]:
        """From a state to `Context.words`, for those of a program's masks that are best drawn together."""
        return lambda state: {}

    def fold_norms(self) -> Callable[..., tuple[Tensor, ...]] | None:
        """A kernel for the compiler's `fold_norms` in float32, if launches are worth saving."""
        return None

    def pack_weights(self) -> Callable[..., tuple[Tensor, ...]] | None:
        """A kernel from convolutions' weights and a dtype to channels-last copies, if its convolutions read those."""
        return None


class Reference(Target):
    pass


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, so that nothing may wait for the device."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
