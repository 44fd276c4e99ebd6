"""Picks each value's axis of channels, and makes a fused op of each node that the target takes.

Those ops pass maps to one another, so the reshapes and permutations between two of them go. A value gets the model's
own shape back only for a reader that is left to PyTorch. `fuse` then joins the ops.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import torch

from ..._kernels.target import Target
from ..._keys import Key
from ..graph import Graph, Node, Value
from ..traits import trait_of
from .fold_norms import fold_together
from .pack_weights import pack_weights
from .patterns import Builder, Candidate, NoMatch, axis_of, pattern_of
from .views import MapView, from_map, through

Targets = Callable[[torch.device], Target]


def layout(graph: Graph, targets: Targets, key: Key) -> Graph:
    """Of `key`, only the kind of masks counts."""
    axes, builder = _channel_axes(graph), Builder(graph, key)
    for node in graph.nodes:
        built = _build(builder, node, axes, targets)
        if isinstance(built, str):
            builder.nodes.append(dataclasses.replace(node, note=built) if built else node)
            continue
        (op, arguments), view = built, MapView(y := node.outputs[0], axes[y])
        result = builder.maps[view] = y.resized((op.examples, y.numel // (op.examples * view.channels), view.channels))
        builder.nodes += [Node(op, arguments, {}, (result,), node.call, node.time, node.work, parts=(node.op,))]
        builder.nodes += from_map(result, view, node)
    return pack_weights(fold_together(graph.with_nodes(builder.nodes)), targets)


def _build(builder: Builder, node: Node, axes: dict[Value, int], targets: Targets) -> Candidate | str:
    """The first of the node's forms that the target takes, or else any reason that the target gave."""
    if not node.outputs or not axes.get(y := node.outputs[0]) or (pattern := pattern_of(node)) is None:
        return ""
    device, reason = y.type.device, ""
    fits = device.type != "meta" and all(x.numel and x.type.device == device for x in (y, *node.inputs))
    if fits and not any(builder.graph.readers[other] for other in node.outputs[1:]):
        with contextlib.suppress(NoMatch):
            for op, arguments in pattern(builder, node, MapView(y, axes[y])):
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
        if (
            node.inputs
            and node.outputs
            and (y := node.outputs[0]) in axes
            and (pattern_of(node) or trait_of(node.op).free)
        ):
            for x in node.inputs:
                if x.numel == y.numel or node.op is torch.ops.aten.cat.default:
                    follow(node, MapView(y, axes[y]), x)
    return axes
