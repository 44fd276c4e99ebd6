"""Picks each value's axis of channels, and makes a fused op of each node that the target takes.

Those ops pass maps to one another, so the reshapes and permutations between two of them go. A value gets the model's
own shape back only for a reader that is left to PyTorch. `fuse` then joins the ops.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import torch

from ..._ir.cores import Attention
from ..._kernels.target import Target
from ..._keys import Key
from .. import functions
from ..graph import Graph, Node, Site, Value
from ..traits import trait_of
from .attention import attention
from .builder import Builder, Candidate, NoMatch
from .fold_norms import fold_together
from .pack_weights import pack_weights
from .patterns import axis_of, pattern_of
from .views import MapView, from_heads, from_map, through

Targets = Callable[[torch.device], Target]


def layout(graph: Graph, targets: Targets, key: Key) -> Graph:
    """Of `key`, only the kind of masks counts."""
    axes, builder = _channel_axes(graph), Builder(graph, key)
    sites = {node.op.word: node.op for node in graph.nodes if isinstance(node.op, Site)}
    for node in graph.nodes:
        built = _build(builder, node, axes, targets)
        if isinstance(built, str):
            builder.add(dataclasses.replace(node, note=built) if built else node)
            continue
        (op, arguments), y = built, node.outputs[0]
        result = y.resized((op.examples, y.numel // (op.examples * op.out_channels), op.out_channels))
        if isinstance(core := op.core, Attention):
            parts = (functions.attention, *[sites[mask.site_word] for mask in op.masks])
            work = op.examples * op.size[0] * core.key_count * (op.out_channels + core.queries.number * core.keys.width)
            views = from_heads(result, core.queries.number, node)
        else:
            parts, work, views = (node.op,), node.work, from_map(result, MapView(y, axes[y]), node)
        builder.add(Node(op, arguments, {}, (result,), node.call, node.time, work, parts=parts), *views)
    return pack_weights(fold_together(graph.with_nodes(builder.nodes)), targets)


def _build(builder: Builder, node: Node, axes: dict[Value, int], targets: Targets) -> Candidate | str:
    """The first of the node's forms that the target takes, or else any reason that the target gave."""
    y, attends = (*node.outputs, None)[0], node.op in (functions.attention, torch.ops.aten.bmm.default)
    pattern = pattern_of(node) if y and axes.get(y) else None
    if y is None or not (pattern or attends):
        return ""
    device, reason = y.type.device, ""
    fits = device.type != "meta" and all(x.numel and x.type.device == device for x in (y, *node.inputs))
    if fits and not any(builder.graph.readers[other] for other in node.outputs[1:]):
        with contextlib.suppress(NoMatch):
            for op, arguments in pattern(builder, node, MapView(y, axes[y])) if pattern else [attention(builder, node)]:
                if not (reason := targets(device).rejects(op) or ""):
                    return op, arguments
    return reason


def _channel_axes(graph: Graph) -> dict[Value, int]:
    """A core fixes the axis of its result, and other ops pass it on. Where none has, a later core's input decides."""
    axes: dict[Value, int] = {}
    wanted: list[MapView] = []

    def follow(node: Node, view: MapView, other: Value) -> None:
        if (same := through(node, view)) is not None:
            axes.setdefault(other, same.axis)
        elif len(other.shape) == len(view.value.shape) and not trait_of(node.op).free:
            axes.setdefault(other, view.axis)

    for node in graph.nodes:
        if (fixed := axis_of(node, axes)) is not None:
            axes[node.outputs[0]] = fixed[1]
            wanted.append(fixed[0])
        for x in node.inputs if node.outputs else ():
            if x in axes:
                follow(node, MapView(x, axes[x]), node.outputs[0])
    for view in wanted:
        axes.setdefault(*view)
    for node in reversed(graph.nodes):
        y = node.outputs[0] if node.inputs and node.outputs else None
        if y is not None and y in axes and (pattern_of(node) or trait_of(node.op).free):
            for x in node.inputs:
                if x.numel == y.numel or node.op is torch.ops.aten.cat.default:
                    follow(node, MapView(y, axes[y]), x)
    return axes
