"""Gives products their narrow formats, and adds the pass without dropout that centred formats deviate from."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ..._ir.cores import Attention, Conv, MatMul
from ..._ir.formats import EXACT, FORMATS
from ..._ir.ops import FusedOp
from ..._ir.steps import Drop, Step, Store, operand_of
from ..graph import Graph, Node, Site, Value

Layer = tuple[str, tuple[int, ...], int]  # a module, its weight's shape and its channels: the same in all its plans


def layer_of(node: Node) -> Layer | None:
    core = node.op.core if isinstance(node.op, FusedOp) else None
    return (node.call.name, core.weight.shape, node.op.out_channels) if isinstance(core, (Conv, MatMul)) else None


def narrow(graph: Graph, formats: Mapping[Layer, str]) -> Graph:
    """For a graph of sampled nodes. The result's nodes that no mask reaches are the pass without dropout."""
    plain, nodes = _PlainPass(), []
    for node in graph.nodes:
        name = formats.get(layer, EXACT) if (layer := layer_of(node)) else EXACT
        if isinstance(node.op, FusedOp):
            node = replace(node, op=node.op.resized(1, node.outputs[0].shape[0]))
        centre = plain.add(node, FORMATS[name].centred)
        if name != EXACT:
            at = node.op.weight_at + 1
            node = replace(node, op=replace(node.op, compute=name), args=(*node.args[:at], *centre, *node.args[at:]))
        nodes.append(node)
    return graph.with_nodes([*plain.nodes, *nodes])


class _PlainPass:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._values: dict[Value, Value] = {}  # from each sampled value to the same without dropout

    def add(self, sampled: Node, centred: bool) -> tuple[Value, ...]:
        """If `centred`, returns the input and the result of the node's core."""
        node, centre = sampled.reading(self._values), tuple[Value, ...]()
        if isinstance(node.op, Site):
            outputs = node.inputs
        elif not isinstance(node.op, FusedOp):
            outputs = [Value(y.type) for y in node.outputs]
            self.nodes += [replace(node, outputs=tuple(outputs))] * bool(outputs)
        elif not centred:
            outputs = self._fused(node, _without_masks(node.op), node.inputs[: len(node.inputs) - node.op.span])
        else:
            op, arguments = _without_masks(node.op), node.inputs[: len(node.inputs) - node.op.span]
            at, store = op.weight_at, (Store(op.dtype),)
            (x,) = self._fused(node, replace(op, prologue=(), core=None, epilogue=op.prologue + store), arguments[:at])
            inputs = (op.inputs[0]._replace(channels=op.channels, resize=None),)
            (y,) = self._fused(node, replace(op, inputs=inputs, prologue=(), epilogue=store), [x, arguments[at]])
            outputs, centre = self._fused(node, _without_masks(op.tail()), [y, *arguments[at + 1 :]]), (x, y)
        self._values.update(zip(sampled.outputs, outputs, strict=True))
        return centre

    def _fused(self, at: Node, op: FusedOp, arguments: list[Value]) -> list[Value]:
        if op.core is None and op.reads_plainly and op.epilogue == (Store(op.dtype),):
            return arguments[:1]
        like = at.outputs[0].type.resized((op.examples, math.prod(op.out_size), op.out_channels))
        outputs = [Value(like._replace(dtype=dtype)) for dtype in op.results]
        self.nodes.append(replace(at, op=op, args=tuple(arguments), outputs=tuple(outputs)))
        return outputs


def _without_masks(op: FusedOp) -> FusedOp:
    def shared(steps: tuple[Step, ...]) -> tuple[Step, ...]:
        kept = [step for step in steps if not isinstance(step, Drop)]
        return tuple(replace(s, operand=replace(x, samples=False)) if (x := operand_of(s)) else s for s in kept)  # type: ignore[arg-type]

    core, inputs = op.core, tuple(x._replace(sampled=False) for x in op.inputs)
    if isinstance(core, Attention):
        queries, keys, values = (x._replace(sampled=False) for x in (core.queries, core.keys, core.values))
        core = replace(core, queries=queries, keys=keys, values=values, mask=None)
    return FusedOp(inputs, op.size, op.examples, op.device, shared(op.prologue), core, shared(op.epilogue))
