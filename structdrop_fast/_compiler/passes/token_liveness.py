"""Tells each fused op the tokens that are read: a classifier's last layer computes one, and no layer the padding."""

import dataclasses
from collections import defaultdict

import torch

from ..._ir.cores import Attention, TensorType
from ..._ir.ops import FusedOp
from .. import functions
from ..graph import Graph, Node, Value
from .layout import Targets
from .strided import Strided, follow

# The first cell and the one after the last, as numbers or as a value of (examples, 2). None stands for all cells.
Span = tuple[int, int] | Value | None


def token_liveness(graph: Graph, targets: Targets) -> Graph:
    """For a graph whose shared nodes come first."""
    views: dict[Value, Strided] = {}
    for node in graph.nodes:
        follow(views, node)
    spans, nodes = _Spans(), []
    read: dict[Value, set[Span]] = defaultdict(set)  # of each fused op's result
    for y in filter(views.__contains__, graph.outputs):
        read[views[y].root].add(_cells(views[y]))
    sampled = list(filter(graph.runs_for_each_sample, graph.nodes))
    for node in reversed(sampled):
        own: list[Span] = [None] * len(node.inputs)
        if isinstance(node.op, FusedOp):
            node, own = _limited(node, set().union(*[read[y] for y in node.outputs]), spans, targets)
        if isinstance(node.op, FusedOp) or not (node.outputs and all(y in views for y in node.outputs)):
            for x, span in zip(node.inputs, own, strict=False):
                if x in views:
                    read[views[x].root].add(span if span and views[x].root is x else _cells(views[x]))
        nodes.append(node)
    return graph.with_nodes([*graph.nodes[: len(graph.nodes) - len(sampled)], *spans.nodes, *nodes[::-1]])


def _limited(node: Node, wanted: set[Span], spans: "_Spans", targets: Targets) -> tuple[Node, list[Span]]:
    """The node for the `wanted` cells of its results, and what it then reads of each argument."""
    op, core, arguments, span, keys = node.op, node.op.core, node.args, None, None
    if isinstance(core, Attention) and core.bias and not (core.bias.head_step or core.causal):
        keys = spans.shared(node, functions.visible_keys, arguments[3], core.bias, op.examples, op.size[0])
        op, arguments = dataclasses.replace(op, core=dataclasses.replace(core, key_span=True)), (*arguments, keys)
    if wanted and None not in wanted and len(op.size) == 1 and (op.is_cellwise or isinstance(core, Attention)):
        op = dataclasses.replace(op, span=True)
    if op is node.op or targets(op.device).rejects(op):
        return node, [None] * len(node.inputs)
    if op.span:
        arguments = (*arguments, span := spans.hull(node, wanted))
    own: list[Span] = [
        span if x.shape[:2] == (op.examples, *op.size) and a.by_example else None
        for x, a in zip(arguments, op.arguments, strict=True)
    ]
    if isinstance(core, Attention):
        operands = zip(arguments, (core.queries, core.keys, core.values), (span, keys, keys), strict=False)
        own = [
            s if x.shape[2:] == (h.token_step,) and h._replace(floats=h.token_step).fits(1) else None
            for x, h, s in operands
        ]
        own += [None] * (len(arguments) - 3)
    return dataclasses.replace(node, op=op, args=arguments), own


def _cells(view: Strided) -> Span:
    """The cells that a view of a map has, in any of its rows."""
    _, cells, channels = view.root.shape
    first = view.offset % (row := cells * channels)
    last = first + sum((size - 1) * stride for axis in view.axes for size, stride in axis if stride % row)
    start, stop = first // channels, last // channels + 1
    return None if last >= row or stop - start == cells else (start, stop)


class _Spans:
    """The shared nodes that compute spans, each one once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._made: dict[object, Value] = {}

    def shared(self, at: Node, function: object, *args: object) -> Value:
        key = (function, *[frozenset(a) if isinstance(a, list) else a for a in args])
        if key not in self._made:
            self._made[key] = y = Value(TensorType((at.op.examples, 2), (2, 1), torch.float32, at.op.device))
            self.nodes.append(Node(function, args, {}, (y,), at.call, at.time))
        return self._made[key]

    def hull(self, at: Node, spans: set[Span]) -> Value:
        for span in spans:
            if isinstance(span, tuple) and (span, at.op.examples) not in self._made:
                ends = torch.tensor([span] * at.op.examples, dtype=torch.float32, device=at.op.device)
                self._made[span, at.op.examples] = Value.of(ends)
        values = [span if isinstance(span, Value) else self._made[span, at.op.examples] for span in spans]
        return values[0] if len(values) == 1 else self.shared(at, functions.hull, values)
