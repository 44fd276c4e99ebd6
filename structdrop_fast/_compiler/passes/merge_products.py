"""Multiplies the weights of two linear layers in a row, where one product then costs much less than the two."""

import math
from dataclasses import replace

from ..._ir.cores import MatMul
from ..._ir.ops import FusedOp
from ..._ir.steps import Add, Operand, Store
from ..._kernels.target import USUAL_SAMPLES
from .. import functions
from ..graph import Graph, Node
from .layout import Targets


def merge_products(graph: Graph, targets: Targets) -> Graph:
    """For a graph in which each fused op still stands for one of ATen's."""
    nodes, changed = [], set[Node]()
    for node in graph.nodes:
        first = graph.makers.get(node.args[0]) if _is_linear(node) and node.args[0] in graph.sampled else None
        if first and first not in changed and _is_linear(first) and graph.readers[node.args[0]] == [node]:
            a, b, c = first.op.channels, node.op.channels, node.op.out_channels
            cells = USUAL_SAMPLES * node.op.examples * math.prod(node.op.size)
            weight, bias = node.args[1].resized((a, c)), node.args[1].resized((c,))
            steps = Add(Operand(node.op.dtype)), Store(node.op.dtype)
            op = replace(node.op, inputs=first.op.inputs, core=MatMul(weight.type), epilogue=steps)
            if 2 * a * c * (cells + b) < (a + c) * b * cells and not targets(op.device).rejects(op):
                given = (*first.args[1:], None)[:2] + (*node.args[1:], None)[:2]
                nodes.append(Node(functions.merged, given, {}, (weight, bias), node.call, node.time, a * b * c))
                changed.add(node)
                args, parts = (first.args[0], weight, bias), first.parts + node.parts
                node = replace(node, op=op, args=args, parts=parts, work=node.work * a // b)
        nodes.append(node)
    return graph.with_nodes(nodes) if changed else graph


def _is_linear(node: Node) -> bool:
    op = node.op
    dense = isinstance(op, FusedOp) and op.core and op.is_cellwise and getattr(op.core, "groups", 1) == 1
    return bool(dense) and not getattr(op.core, "transposed", False)
