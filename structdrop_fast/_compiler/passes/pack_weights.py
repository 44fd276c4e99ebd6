"""Gives convolutions channels-last weights, where the target wants them: one node for all, with autocast's casts.

The node runs once in each call. A copy kept for longer would miss a change of `weight.data`, which nothing announces.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable

import torch

from ..._ir.cores import Conv, TensorType
from ..._ir.ops import FusedOp
from ..._kernels.target import Target
from ..graph import Graph, Node, Value
from ..traits import aten


def pack_weights(graph: Graph, targets: Callable[[torch.device], Target]) -> Graph:
    """For ops that have no prologue yet."""
    groups: dict[tuple, dict[Value, Value]] = defaultdict(dict)  # from a stored weight to its copy
    nodes = list(graph.nodes)
    for at, node in enumerate(nodes):
        if not (isinstance(op := node.op, FusedOp) and isinstance(op.core, Conv)):
            continue
        source = weight = node.args[len(op.inputs)]
        if (cast := graph.makers.get(weight)) and cast.op is aten._to_copy.default:
            source = cast.inputs[0]
        (outputs, inputs, *taps), pack = weight.shape, targets(op.device).pack_weights()
        suits = source.stored is not None and source.type.dtype.is_floating_point and source.type.device == op.device
        ready = source is weight and (weight.type.channels_last or 1 in (inputs, math.prod(taps)))
        if pack and suits and not ready and weight.numel < 1 << 30:
            *strides, _ = weight.type.resized((outputs, *taps, inputs)).strides
            copy = Value(TensorType(weight.shape, (strides[0], 1, *strides[1:]), *weight.type[2:]))
            copy = groups[pack, weight.type.dtype, source.type[2:]].setdefault(source, copy)
            op = dataclasses.replace(op, core=dataclasses.replace(op.core, weight=copy.type))
            nodes[at], first = dataclasses.replace(node.reading({weight: copy}), op=op), node
    packs = [
        Node(pack, (list(copies), dtype), {}, tuple(copies.values()), list(first.call.ancestry())[-1], first.time)
        for (pack, dtype, _), copies in groups.items()
    ]
    return graph.with_nodes([*packs, *nodes]) if packs else graph
