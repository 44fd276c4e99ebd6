"""A lowered program as plain data, which prints and compares, and the state of one run of it."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from .._ir.cores import TensorType
from .._ir.ops import FusedOp
from .._kernels.target import Context, Schedule
from .._kernels.workspace import PackedWeights, Workspace
from .._keys import Draw, Key, Mask
from .._tree import Inputs, Tree
from .capture.sandbox import Sandbox
from .graph import Call, Graph, Node, Value, name_of

Results = Tensor | Sequence[Tensor] | None
Launch = Callable[..., Results]  # from the run and a node's inputs to its outputs


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One call. Its tensors are numbered slots; a sampled one is (samples, *shape)."""

    op: object  # a `Schedule` of fused ops, a `Mask` for the mask kernel, or else the node's own op
    constants: str  # the node's other arguments
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    frees: tuple[int, ...]
    node: Node = dataclasses.field(compare=False, repr=False)
    members: tuple[Node, ...] = dataclasses.field(compare=False, repr=False)  # the nodes of a schedule, or the one

    def __str__(self) -> str:
        writes, reads = (", ".join(f"%{slot}" for slot in slots) for slots in (self.writes, self.reads))
        if isinstance(self.op, Schedule):
            ops = "".join(f"\n    {op}  [{note}]" for op, note in zip(self.op.pipeline.ops, self.op.notes, strict=True))
            return f"{writes} = {self.op.target}({reads}){ops}"
        return f"{writes} = {'mask' if isinstance(self.op, Mask) else name_of(self.op)}({reads}){self.constants}"


@dataclasses.dataclass(frozen=True)
class Program:
    """The instructions for a chunk of so many samples."""

    samples: int
    slots: tuple[tuple[TensorType, bool], ...]  # each one's type in one sample, and whether it is sampled
    instructions: tuple[Instruction, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.instructions))


@dataclasses.dataclass
class Run:
    """The values computed so far. A call starts with the shared ones, and `chunk` branches off from those."""

    values: dict[Value, Tensor]
    key: Key
    workspace: Workspace
    inputs: Inputs
    first: int = 0
    count: int = 1
    rows: Tensor | None = None  # if set, the run has only these examples of the batch
    graph: Graph | None = None  # the sampled nodes for those examples
    resizes: Sequence[FusedOp | None] = ()  # for each output, what `graph` leaves undone
    states: dict[torch.device, Tensor] = dataclasses.field(default_factory=dict)
    contexts: dict[torch.device, Context] = dataclasses.field(default_factory=dict)  # for the kernels of one program
    fixed_state: Tensor | None = None  # if set, it stands for the key and the first sample, and may be rewritten
    first_pass: dict[Call, Tree] | None = None  # set if this very call was recorded
    packed: PackedWeights | None = None  # if the call has several chunks
    sandbox: Sandbox | None = None
    before_sample: Callable[[], object] | None = None
    outputs: list[Tree] = dataclasses.field(default_factory=list)  # by sample, if the model's own Python makes them

    def chunk(self, first: int, count: int) -> "Run":
        run = copy.copy(self)
        run.values, run.first, run.count, run.states, run.outputs = dict(self.values), first, count, {}, []
        return run

    def state(self, device: torch.device) -> Tensor:
        """What kernels read the key from."""
        if self.fixed_state is not None:
            return self.fixed_state
        if device not in self.states:
            key = Key(self.key.seed, sample=self.first, first_example=self.key.first_example)
            state = Draw.of(key, 0, device).state
            self.states[device] = state if self.rows is None else torch.cat([state, self.rows.to(device)])
        return self.states[device]


def last_uses(nodes: Sequence[Node], kept: Collection[Value]) -> dict[Node, list[Value]]:
    """For each node, the values that these nodes make and that nothing needs after it."""
    last = {value: node for node in nodes for value in node.outputs if value not in kept}
    last.update({value: node for node in nodes for value in node.inputs if value in last})
    dead: dict[Node, list[Value]] = {node: [] for node in nodes}
    for value, node in last.items():
        dead[node].append(value)
    return dead
