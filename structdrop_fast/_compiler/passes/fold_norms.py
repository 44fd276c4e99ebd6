"""Turns BatchNorms into a scale and a shift by channel, all of a model's in one node."""

import functools
from collections import defaultdict

import torch

from .. import functions
from ..graph import Graph, Node, Value


def fold(norm: Node) -> Node:
    """The node that makes one BatchNorm's scale and shift."""
    x, mean, variance, weight, bias, eps = norm.args
    like = x.shape[1], x.type.device
    zeros = _constant(0.0, *like)
    arguments = [mean, variance, weight or _constant(1.0, *like), bias or zeros], _constant(eps, *like), [x.shape[1]]
    return Node(functions.fold_norms, arguments, {}, (Value(zeros.type), Value(zeros.type)), norm.call, norm.time)


@functools.lru_cache(maxsize=256)
def _constant(value: float, size: int, device: torch.device) -> Value:
    with torch.inference_mode(False):
        return Value.of(torch.full((size,), value, dtype=torch.float32, device=device))


def fold_together(graph: Graph) -> Graph:
    """One node, at the start, for all the norms on a device whose vectors are stored."""
    groups: dict[torch.device, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op is functions.fold_norms and all(value.stored is not None for value in node.inputs):
            groups[node.args[1].type.device].append(node)
    merged = []
    for folds in groups.values():
        vectors = [one.args[0][kind] for kind in range(4) for one in folds]
        eps, sizes = Value.of(torch.cat([one.args[1].stored for one in folds])), [one.args[2][0] for one in folds]
        outputs = [one.outputs[kind] for kind in range(2) for one in folds]
        merged.append(folds[0].doing(functions.fold_norms, vectors, eps, sizes, outputs=outputs))
    gone = {one for folds in groups.values() for one in folds}
    return graph.with_nodes([*merged, *[node for node in graph.nodes if node not in gone]]) if merged else graph
