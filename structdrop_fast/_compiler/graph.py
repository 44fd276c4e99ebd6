"""What recording writes down: a graph in which no node changes a tensor, and the calls that it came from."""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._ir.cores import TensorType
from .._ir.ops import FusedOp
from .._keys import Key, Mask, MaskSpec
from .._keys.strata import check_strata
from .._tree import Inputs, Kwargs, Tree
from .capture.metadata import Metadata


@dataclasses.dataclass(eq=False, slots=True)
class Lifetime:
    """Of a storage. Times count the nodes, and the starts and ends of calls."""

    born: int
    written: int = -1
    dead: float = math.inf  # when it was first seen to be freed


class Value:
    """One sample of a tensor at one time. Its strides are those of the plain pass; a program picks its own."""

    __slots__ = ("life", "metadata", "stored", "type")  # not a dataclass, which a tree would open

    def __init__(self, of: TensorType, life: Lifetime | None = None, stored: Tensor | None = None) -> None:
        self.type, self.life = of, life or Lifetime(0)
        self.stored = stored  # a weight or a constant, which each run reads where it lies
        self.metadata: Metadata | None = None  # what a call was given or gave with it

    @staticmethod
    def of(stored: Tensor) -> "Value":
        return Value(TensorType.of(stored), stored=stored)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def numel(self) -> int:
        return math.prod(self.type.shape)

    @property
    def bytes(self) -> int:
        return self.numel * self.type.dtype.itemsize

    def resized(self, shape: Sequence[int]) -> "Value":
        return Value(self.type.resized(shape))


class Site(NamedTuple):
    """The op of a mask: one call of a stochastic layer."""

    spec: MaskSpec
    p: float
    word: int

    def mask(self, shape: tuple[int, ...], key: Key, count: int) -> Mask:
        """For `count` samples of this shape. Of `key`, only the kind of masks counts."""
        stream = key.masks == "shared", check_strata(key.stratified, key.samples)
        return Mask.of(self.spec, self.p, shape, count, self.word, *stream)


class Guard(NamedTuple):
    """The op of a value that Python read. The graph holds only while `read` gives the same."""

    read: Callable[..., object]
    expected: str  # its repr, which tells NaN and -0.0 apart as Python code might
    continuous: bool  # so another input is sure to change it


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """One call of the model, a module, a hook or an op: what a plan can run as it is, for each sample."""

    target: Callable[..., Tree]
    kind: str  # "model", "module", "hook" or "op"
    name: str
    parent: "Call | None"
    start: int
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # where it is on
    stop: int = 0
    children: list["Call"] = dataclasses.field(default_factory=list)
    arguments: Tree = ()  # (args, kwargs), with values for tensors
    overwritten: dict[Value, Value] = dataclasses.field(default_factory=dict)  # from an argument to what it became
    result: Tree = None
    separable: bool = True  # nothing but plain tensors and constants goes in and out
    has_effects: bool = False  # a hook runs in it, or it draws from a generator

    def holds(self, time: int) -> bool:
        return self.start <= time <= self.stop

    def ancestry(self) -> Iterator["Call"]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    op: Tree  # a function, or a description such as `Site`
    args: tuple[Tree, ...]  # values, constants and lists of them
    kwargs: Kwargs
    outputs: tuple[Value, ...]
    call: Call
    time: int
    work: int = 0  # multiply-adds, or else values written
    writes: tuple[Lifetime, ...] = ()  # what the plain pass overwrote here
    parts: tuple[object, ...] = ()  # for a fused op, the ops that it stands for
    note: str = ""  # why the target left it to PyTorch
    inputs: list[Value] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.inputs = values_in((*self.args, *self.kwargs.values()))

    def doing(self, op: Tree, *args: Tree, outputs: Sequence[Value] | None = None, **kwargs: Tree) -> "Node":
        """A node in this one's place, by default for its first output."""
        return Node(op, args, kwargs, tuple(outputs or self.outputs[:1]), self.call, self.time, self.work)

    def reading(self, others: Mapping[Value, Value]) -> "Node":
        """This node with other values in the places of some of its inputs."""
        if not any(value in others for value in self.inputs):
            return self
        args, kwargs = self.fill([others.get(value, value) for value in self.inputs])
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def fill(self, inputs: Iterable[object]) -> Inputs:
        """The arguments, with `inputs` in the places of the values."""
        take = iter(inputs).__next__
        return tuple(_filled(a, take) for a in self.args), {name: _filled(a, take) for name, a in self.kwargs.items()}


def _filled(a: Tree, take: Callable[[], object]) -> Tree:
    """Not a closure, whose reference to itself would keep a launch's operands alive until a collection."""
    return take() if type(a) is Value else [_filled(item, take) for item in a] if type(a) is list else a


def values_in(arguments: Iterable[object]) -> list[Value]:
    found = []
    for a in arguments:
        if type(a) is Value:
            found.append(a)
        elif type(a) is list:
            found += values_in(a)
    return found


def needed(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that lead to `outputs`, and those that run for their effect: guards, assertions and opaque calls."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not node.outputs or not wanted.isdisjoint(node.outputs) or getattr(node.op, "has_effects", False):
            kept.append(node)
            wanted.update(node.inputs)
    return kept[::-1]


def masks_in(node: Node) -> bool:
    return isinstance(node.op, Site) or (isinstance(node.op, FusedOp) and bool(node.op.masks))


def reached(nodes: Sequence[Node], sources: Sequence[Value] = ()) -> set[Value]:
    """The values that follow from `sources`, a mask or an opaque part."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs) or masks_in(node) or isinstance(node.op, Opaque):
            found.update(node.outputs)
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run. Besides the inputs, they read stored values."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def with_nodes(self, nodes: Sequence[Node]) -> "Graph":
        """The same inputs and outputs, with those of these nodes that are needed."""
        return Graph(self.inputs, tuple(needed(nodes, self.outputs)), self.outputs)

    @functools.cached_property
    def makers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @functools.cached_property
    def readers(self) -> dict[Value, list[Node | None]]:
        """A node stands here as often as it reads the value. None stands for the caller, who reads the outputs."""
        found: dict[Value, list[Node | None]] = defaultdict(list)
        for node, values in [*[(node, node.inputs) for node in self.nodes], (None, self.outputs)]:
            for value in values:
                found[value].append(node)
        return found

    @functools.cached_property
    def sampled(self) -> set[Value]:
        """The values that differ between samples."""
        return reached(self.nodes)

    def runs_for_each_sample(self, node: Node) -> bool:
        return isinstance(node.op, Opaque) or not self.sampled.isdisjoint((*node.inputs, *node.outputs))

    def __str__(self) -> str:
        names = {value: f"x{number}" for number, value in enumerate(self.inputs)}
        lines = []
        for node in self.nodes:
            names |= {value: f"%{len(names) + number}" for number, value in enumerate(node.outputs)}
            made = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
            lines.append(f"{made} = {name_of(node.op)}({', '.join(names.get(value, 'w') for value in node.inputs)})")
        return "\n".join([*lines, f"return {', '.join(names.get(value, 'w') for value in self.outputs)}"])


def name_of(op: object) -> str:
    """An op's short name. A description that wraps one has that one's."""
    if isinstance(op, (FusedOp, Site, Guard, Opaque)):
        return f"[{op}]" if isinstance(op, FusedOp) else "mask" if isinstance(op, Site) else type(op).__name__.lower()
    return str(getattr(op, "__name__", None) or getattr(getattr(op, "op", None), "__name__", "")).partition(".")[0]


class Unplannable(Exception):
    """The model does something that shows only as its plan runs, and that no plan can follow. The message says what."""


class GraphBreak(NamedTuple):
    """Something that a graph cannot hold. It happened in `call`, at `time` or later."""

    call: Call
    time: int
    reason: str


@dataclasses.dataclass(eq=False)
class Opaque:
    """The op of an opaque part. `inputs` and `outputs` are its node's, as the trace names them."""

    call: Call
    cause: GraphBreak  # the first in the call
    precomputed: dict[nn.Module, list[tuple[Call, Counter[int]] | None]]  # by module and call, with its masks
    inputs: list[Value]
    outputs: list[Value]  # the result's tensors, then the overwritten arguments
    calls_before: Counter[int]  # by site
    calls_after: dict[int, int]  # of the sites that are called again later

    @property
    def has_effects(self) -> bool:
        return self.call.kind != "op"


@dataclasses.dataclass(eq=False)
class Trace:
    root: Call
    inputs: list[Value] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    breaks: list[GraphBreak] = dataclasses.field(default_factory=list)
    draws: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # the time and the site of each mask
    writes: bool = False  # to the model's tensors or attributes
    overwritten: dict[Tensor, None] = dataclasses.field(default_factory=dict)  # those tensors, but for buffers
    changed: set[nn.Module] = dataclasses.field(default_factory=set)  # modules whose attributes a pass sets
    # For calls with effects, which sample 0 must not repeat: the result and the overwritten arguments, as tensors.
    first_pass: dict[Call, Tree] = dataclasses.field(default_factory=dict)
    complete: bool = True  # False if the pass could not be recorded
    random: bool = False  # it draws from generators other than ours
