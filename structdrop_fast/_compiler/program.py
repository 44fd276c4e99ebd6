"""A list of prepared launches, and the state of one run of it."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels import Workspace
from .._kernels.chain.launches import Context
from .._keys import Draw, Key
from .._tree import Tree
from .capture.sandbox import Sandbox
from .functions import tensors_in
from .graph import Call, Node, Value

Launch = Callable[..., Tree]  # from the run and a node's inputs to its outputs


@dataclasses.dataclass
class Run:
    """The values computed so far. A call starts with the shared ones, and `chunk` branches off from those."""

    values: dict[Value, Tensor]
    key: Key
    workspace: Workspace
    inputs: Tree
    first: int = 0
    count: int = 1
    rows: Tensor | None = None  # if set, the run has only these examples of the batch
    graph: tuple[list[Node], list[Value]] | None = None  # the sampled nodes and the outputs for those
    states: dict[torch.device, Tensor] = dataclasses.field(default_factory=dict)
    contexts: dict[torch.device, Context] = dataclasses.field(default_factory=dict)  # for the chains of one program
    fixed_state: Tensor | None = None  # if set, it stands for the key and the first sample, and may be rewritten
    first_pass: dict[Call, Tree] | None = None  # set if this very call was recorded
    sandbox: Sandbox | None = None
    before_sample: Callable[[], object] | None = None
    outputs: list[Tree] = dataclasses.field(
        default_factory=list
    )  # of each sample, if the model's own Python makes them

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


class Step(NamedTuple):
    node: Node
    launch: Launch
    note: str = ""  # how it runs
    fused: bool = False  # in a kernel of ours
    members: tuple["Step", ...] = ()  # if it is one call for several nodes


class Program:
    """Frees each value that it makes after its last reader, unless that is to be `kept`."""

    def __init__(self, steps: Sequence[Step], kept: Collection[Value]) -> None:
        self.steps = [member for step in steps for member in step.members or [step]]
        dead = last_uses([step.node for step in steps], kept)
        self._launches = [(step.launch, step.node.inputs, step.node.outputs, dead[step.node]) for step in steps]

    def __call__(self, run: Run) -> None:
        values, run.contexts = run.values, {}
        for launch, inputs, outputs, dead in self._launches:
            result = launch(run, *map(values.__getitem__, inputs))
            if isinstance(result, Tensor):
                values[outputs[0]] = result
            elif outputs:
                values.update(zip(outputs, tensors_in(result), strict=False))
            del result
            for value in dead:
                del values[value]


def last_uses(nodes: Sequence[Node], kept: Collection[Value]) -> dict[Node, list[Value]]:
    last = {value: node for node in nodes for value in node.outputs if value not in kept}
    last.update({value: node for node in nodes for value in node.inputs if value in last})
    dead: dict[Node, list[Value]] = {node: [] for node in nodes}
    for value, node in last.items():
        dead[node].append(value)
    return dead
