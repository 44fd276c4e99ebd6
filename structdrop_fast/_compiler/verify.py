"""What holds of every graph. It is checked after each pass, so a fault shows in the pass that made it."""

import math

from .._ir.ops import FusedOp
from .graph import Graph, Node


class InvalidGraph(Exception):
    pass


def verify(graph: Graph, after: str) -> Graph:
    known = set(graph.inputs)
    for node in graph.nodes:
        if not all(value in known or value.stored is not None for value in node.inputs):
            fault = "reads a value before it is made"
        elif not known.isdisjoint(node.outputs):
            fault = "makes a value that exists already"
        else:
            fault = _misfit(graph, node) if isinstance(node.op, FusedOp) else ""
        if fault:
            raise InvalidGraph(f"after {after}, {node.op} in {node.call.name} {fault}")
        known.update(node.outputs)
    if not all(value in known or value.stored is not None for value in graph.outputs):
        raise InvalidGraph(f"after {after}, no node makes an output")
    return graph


def _misfit(graph: Graph, node: Node) -> str:
    op: FusedOp = node.op
    given = [(x.numel, x.type.dtype, x in graph.sampled) for x in node.inputs]
    if given != [(math.prod(a.shape), a.dtype, a.sampled) for a in op.arguments]:
        return "has other arguments than its op reads"
    shape = (op.examples, math.prod(op.out_size), op.out_channels)
    fits = [(y.shape, y.type.dtype) for y in node.outputs] == [(shape, dtype) for dtype in op.results]
    return "" if fits else "has other results"
