"""Tells each fused op the rows that a later layer mask discards on every way from it: no dropped branch is run."""

import dataclasses
from collections import defaultdict

from ..._ir.ops import FusedOp
from ..._ir.steps import Drop
from ..._keys import Mask
from ..graph import Graph, Value


def liveness(graph: Graph) -> Graph:
    # For each value, the mask that limits what each of its readers needs; None for one that needs all the rows.
    needs: dict[Value, set[Mask | None]] = defaultdict(set, {value: {None} for value in graph.outputs})
    nodes = []
    for node in reversed(graph.nodes):
        needed: list[Mask | None] = [None] * len(node.inputs)
        if isinstance(node.op, FusedOp) and node.outputs[0] in graph.sampled:  # each sample discards other rows
            live, *others = set().union(*[needs[value] for value in node.outputs]) or {None}
            if live is not None and not others:
                node = dataclasses.replace(node, op=dataclasses.replace(node.op, live=live))
            needed = _needed(node.op)
        for value, mask in zip(node.inputs, needed, strict=True):
            needs[value].add(mask)
        nodes.append(node)
    return Graph(graph.inputs, tuple(nodes[::-1]), graph.outputs)


def _needed(op: FusedOp) -> list[Mask | None]:
    """For each argument, the mask whose dropped rows the op can do without. A residual comes after the row mask."""
    first = op.row_mask or next((s.mask for s in op.prologue if isinstance(s, Drop) and s.by_row), None)
    masks = [first or op.live] * len(op.inputs) + [op.live] * (len(op.arguments) - len(op.inputs))
    return [mask if a.by_example or op.examples == 1 else None for mask, a in zip(masks, op.arguments, strict=True)]
