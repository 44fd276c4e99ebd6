"""Builds fused ops, and the views that turn a graph's values into their maps."""

import math
from collections.abc import Sequence

import torch

from ..._ir.cores import Core
from ..._ir.ops import FusedOp, Input
from ..._ir.steps import Add, Multiply, Operand, Step, Store
from ..._keys import Key
from ..graph import Graph, Node, Value
from .strided import Strided, follow
from .views import MapView, channels_last, through, to_map, view_node

Candidate = tuple[FusedOp, tuple[Value, ...]]  # an op and its arguments


class NoMatch(Exception):
    """This call of the op has no form as a fused op."""


def require(holds: object) -> None:
    if not holds:
        raise NoMatch


class Builder:
    """The nodes so far, and the maps that they make. Views that end up unused are pruned."""

    def __init__(self, graph: Graph, key: Key) -> None:
        self.graph, self.key, self.nodes, self.sampled = graph, key, list[Node](), set(graph.sampled)
        self.views: dict[Value, Strided] = {}  # the results of fused ops, and the views of those
        self.makers = dict(graph.makers)
        self._viewed: dict[tuple[MapView, int], Value] = {}

    def add(self, *nodes: Node) -> None:
        for node in nodes:
            self.nodes.append(node)
            follow(self.views, node)

    def emit(self, at: Node, op: object, args: tuple, shape: Sequence[int], dtype: torch.dtype | None = None) -> Value:
        """The result of one more node. It is sampled if an argument is."""
        y = Value(args[0].type.resized(shape)._replace(dtype=dtype or args[0].type.dtype))
        self.add(Node(op, args, {}, (y,), at.call, at.time))
        self.makers[y] = self.nodes[-1]
        self.sampled.update([y] * (not self.sampled.isdisjoint(self.nodes[-1].inputs)))
        return y

    def result_of(self, view: MapView) -> Value | None:
        """The result of a fused op that is this map."""
        found = self.views.get(view.value)
        whole = found and found.root.shape[2] == view.channels and found.permuted(channels_last(view)).is_whole
        return found.root if found and whole else None

    def source(self, view: MapView) -> MapView:
        """The same map before all views."""
        while (node := self.graph.makers.get(view.value)) is not None and (earlier := through(node, view)):
            view = earlier
        return view

    def examples_of(self, view: MapView) -> int:
        """Axis 0, unless that is a flattened (examples * cells), as the input of a linear layer has it."""
        if len(view.value.shape) > 2:
            return view.value.shape[0]
        source = self.source(view)
        return (self.result_of(view) or (source.value if source.axis else view.value)).shape[0]

    def map_of(self, view: MapView, examples: int, at: Node) -> Value:
        source = self.source(view)
        if (result := self.result_of(view)) and result.shape[0] == examples:
            return result
        if (source, examples) not in self._viewed:
            self.add(*to_map(source, examples, at))
            self._viewed[source, examples] = self.nodes[-1].outputs[0]
        return self._viewed[source, examples]

    def op(
        self, node: Node, inputs: Sequence[MapView], core: Core | None = None, steps: Sequence[Step] = (),
        operands: Sequence[Value] = (), examples: int | None = None,
    ) -> Candidate:  # fmt: skip
        x, examples = inputs[0], examples or self.examples_of(inputs[0])
        size = x.size if examples == x.value.shape[0] else (x.value.shape[0] // examples,)
        read = tuple(Input(x.channels, x.value.type.dtype, x.value in self.graph.sampled) for x in inputs)
        op = FusedOp(read, size, examples, x.value.type.device, (), core, (*steps, Store(node.outputs[0].type.dtype)))
        return op, (*[self.map_of(x, examples, node) for x in inputs], *operands)

    def vectors(self, *pairs: tuple[type[Add] | type[Multiply], Value | None]) -> tuple[list[Step], list[Value]]:
        """Steps for those vectors by channel that are given."""
        given = [(kind, value) for kind, value in pairs if value is not None]
        require(self.graph.sampled.isdisjoint(value for _, value in given))
        return [kind(Operand(value.type.dtype)) for kind, value in given], [value for _, value in given]

    def broadcast(self, node: Node, value: object, x: MapView) -> tuple[Operand | float, list[Value]]:
        """The other operand of an op on `x`, by PyTorch's broadcasting. It has all of a map's cells, or one."""
        if not isinstance(value, Value):
            require(isinstance(value, (int, float)))
            return float(value), []  # type: ignore[arg-type]
        shape, examples, sampled = x.value.shape, self.examples_of(x), value in self.graph.sampled
        view = MapView(value, x.axis)
        if len(value.shape) < len(shape):
            view = MapView(value.resized((1,) * (len(shape) - len(value.shape)) + value.shape), x.axis)
        rows = view.value.shape[0]
        cells = math.prod(view.size) > 1 or (rows > 1 and examples != shape[0])
        require(not cells or view.size == x.size)
        by_example = rows == shape[0] and (rows > 1 or cells or sampled or self.result_of(view) is not None)
        operand = Operand(value.type.dtype, sampled, by_example, cells, view.channels == x.channels)
        if not (by_example or cells):
            return operand, [value]
        self.add(*[view_node(node, value, view.value)] * (view.value is not value))
        return operand, [self.map_of(view, examples if by_example else 1, node)]
