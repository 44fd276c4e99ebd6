"""Gives each op one spelling, which takes any layout, and drops copies and repeated work."""

import dataclasses
from collections.abc import Callable

from torch._ops import OpOverload

from ..._ir.cores import TensorType
from ..._tree import Tree
from .. import functions
from ..graph import Graph, Guard, Node, Opaque, Site, Value, needed
from ..traits import LINEAR, Axes, aten, trait_of


@dataclasses.dataclass(frozen=True)
class AsRecorded:
    """An op of which nothing is known. It gets the layouts that it had in the plain pass."""

    op: Callable[..., Tree]
    operands: tuple[TensorType, ...]


def canonicalize(graph: Graph) -> Graph:
    read = {*graph.outputs, *[value for node in graph.nodes for value in node.inputs]}
    same: dict[Value, Value] = {}
    makers: dict[Value, Node] = {}
    computed: dict[object, Node] = {}
    simple: list[Node] = []
    for recorded in graph.nodes:
        node, trait = recorded.reading(same), trait_of(recorded.op)
        if trait.canonical is not None and read.isdisjoint(node.outputs[1:]):
            node = trait.canonical(node) or node
        if node.op is aten._to_copy.default:
            node = dataclasses.replace(node, kwargs={k: v for k, v in node.kwargs.items() if k != "memory_format"})
        if node.op is aten.cat.default and (parts := [x for x in node.inputs if x.numel]):  # as of an empty cache
            node = dataclasses.replace(node, args=(parts, *node.args[1:])) if _keeps_dtype(node) else node
        if _is_identity(node):
            same[node.outputs[0]] = node.inputs[0]
            continue
        if (first := computed.setdefault(_expression(node), node)) is not node:
            same.update(zip(node.outputs, first.outputs, strict=True))
            continue
        if trait_of(node.op).axes is Axes.RESHAPED:
            node = _instance_norm(node, makers) or node
        makers.update(dict.fromkeys(node.outputs, node))
        if isinstance(node.op, Site):
            simple += _on_batches(node)
        elif trait_of(node.op).axes is Axes.UNKNOWN and not isinstance(node.op, (Guard, Opaque)):
            op = AsRecorded(node.op, tuple(value.type for value in recorded.inputs))
            simple.append(dataclasses.replace(node, op=op))
        else:
            simple.append(node)
    outputs = tuple(same.get(value, value) for value in graph.outputs)
    return Graph(graph.inputs, tuple(needed(simple, outputs)), outputs)


def _is_identity(node: Node) -> bool:
    if isinstance(node.op, Site):
        return not node.inputs[0].numel
    reshapes = trait_of(node.op).axes is Axes.RESHAPED
    if not (trait_of(node.op).identity or reshapes or node.op in _MAY_CHANGE_NOTHING) or not node.inputs:
        return False
    return node.inputs[0].type._replace(strides=()) == node.outputs[0].type._replace(strides=())


_MAY_CHANGE_NOTHING = (
    aten.expand.default, aten.repeat.default, aten.slice.Tensor, aten._to_copy.default, aten.cat.default, *LINEAR,
)  # fmt: skip


def _keeps_dtype(node: Node) -> bool:
    return any(x.numel and x.type.dtype == node.outputs[0].type.dtype for x in node.inputs)


def _expression(node: Node) -> object:
    """Equal for nodes that are sure to give the same values. A view is not worth sharing."""
    trait = trait_of(node.op)
    if not isinstance(node.op, OpOverload) or trait.free or trait.uninitialised or len(node.outputs) != 1:
        return node
    return node.op, *node.inputs, repr(node.fill([...] * len(node.inputs)))


def _on_batches(node: Node) -> list[Node]:
    """A mask of (rows, channels, *space), between reshapes if its input is not that."""
    (x,), (y,), spec = node.inputs, node.outputs, node.op.spec
    shape = (1, *x.shape) if not x.shape or (spec.dims and len(x.shape) == spec.dims + 1) else x.shape
    shape = shape if len(shape) > 1 else (*shape, 1)
    if shape == x.shape:
        return [node]
    before, after = x.resized(shape), y.resized(shape)
    reshape = node.doing(aten.view.default, x, outputs=[before]), node.doing(aten.view.default, after)
    return [reshape[0], node.doing(node.op, before, outputs=[after]), reshape[1]]


def _instance_norm(node: Node, makers: dict[Value, Node]) -> Node | None:
    """ATen spells it as that of one row, which has the channels of all the examples."""
    norm, shape = makers.get(node.inputs[0]), node.outputs[0].shape
    if norm is None or norm.op is not functions.instance_norm or len(shape) < 3:
        return None
    row, weight, bias, eps = norm.args
    if None in (made := [makers.get(value) for value in (row, weight, bias) if value is not None]):
        return None
    view, *repeats = filter(None, made)
    if trait_of(view.op).axes is not Axes.RESHAPED or row.shape != (1, shape[0] * shape[1], *shape[2:]):
        return None
    repeated = all(r.op is aten.repeat.default and r.args[1] == [shape[0]] for r in repeats)
    if view.inputs[0].shape != shape or not repeated:
        return None
    vectors = [None if value is None else makers[value].inputs[0] for value in (weight, bias)]
    return norm.doing(functions.instance_norm, view.inputs[0], *vectors, eps, outputs=node.outputs)
