"""Joins fused ops, as far as the target takes them: `relu(bn(conv(mask(x))))` becomes one op.

First each core takes the ops after it into its epilogue. Then the ops without a core join one another, and last each
op takes what is left before it into its prologue.
"""

from dataclasses import replace

from ..._ir.activations import ACTIVATIONS
from ..._ir.ops import FusedOp, Input
from ..._ir.steps import Activate, Add, Drop, Multiply, Normalise, Operand, Step, Store, operand_of
from ..._kernels.target import Placement
from .. import functions
from ..graph import Graph, Node, Value
from ..traits import aten, trait_of
from .layout import Targets


def fuse(graph: Graph, targets: Targets) -> Graph:
    fuser = _Fuser(graph, targets)
    for node in reversed(fuser.ops(with_core=True)):  # of two convolutions that are added, the later one takes the sum
        fuser.grow_epilogue(node)
    for node in fuser.ops(with_core=False):
        fuser.grow_epilogue(node)
    for node in [*fuser.ops(with_core=True), *fuser.ops(with_core=False)]:
        fuser.grow_prologue(node)
    return graph.with_nodes(fuser.in_order())


class _Fuser:
    """The graph while it changes. Each node has a place in the order, but a view goes just before its first reader."""

    def __init__(self, graph: Graph, targets: Targets) -> None:
        self._graph, self._targets, self._sampled = graph, targets, graph.sampled
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._makers, self._readers = dict(graph.makers), {value: list(nodes) for value, nodes in graph.readers.items()}

    def ops(self, with_core: bool) -> list[Node]:
        nodes = sorted(self._places, key=self._places.__getitem__)
        return [node for node in nodes if isinstance(node.op, FusedOp) and (node.op.core is not None) == with_core]

    def grow_epilogue(self, node: Node) -> None:
        while node in self._places and not _rounds(node):
            for reader in self._readers.get(node.outputs[-1], ()):
                if reader and _is_pointwise(reader) and (joined := self._with_epilogue(node, reader)):
                    self._replace([node, reader], *joined)
                    node = joined[0]
                    break
            else:
                return

    def grow_prologue(self, node: Node) -> None:
        at = 0
        while node in self._places and at < len(node.op.inputs):
            maker = self._makers.get(node.args[at])
            if maker and _is_pointwise(maker) and (joined := self._with_prologue(node, at, maker)):
                alone = self._readers[maker.outputs[0]] == [node]
                self._replace([node, maker][: 1 + alone], joined, self._places[node])
                node = joined
            else:
                at += 1

    def _with_epilogue(self, node: Node, reader: Node) -> tuple[Node, int] | None:
        """One node for both, and its place. The value between them is stored too, if another node reads it."""
        op, value, target = node.op, node.outputs[-1], self._targets(node.op.device)
        tail, (x, *operands) = _swapped(reader, value) or (reader.op, reader.args)
        if x is not value or value in operands or not tail.reads_plainly:
            return None
        kept = node.outputs[: len(node.outputs) - (len(self._readers[value]) == 1)]
        if (reader.outputs[0] in self._sampled) != (value in self._sampled):
            # The first op would run for each sample. That saves a launch, where steps cannot go to a later prologue.
            fans_out = Placement.PROLOGUE not in target.placement(op, None) and op.core is None and not kept
            if not (fans_out and _is_cheap(op, bound_by_memory=True)):
                return None
        if op.core is not None and Placement.EPILOGUE not in target.placement(tail, self._as_prologue(reader)):
            return None
        if op.core is not None and len(op.epilogue) == 1 and value not in self._sampled and self._fans_out(reader):
            return None  # PyTorch's convolution would need a launch for these steps, and the mask's kernel needs none
        ready = all(self._ready(operand) < self._places[node] for operand in operands)
        if kept and not ready:  # an op can wait for an operand, unless other nodes wait for its results
            return None
        size = op.size if op.core or op.masks or not op.reads_plainly else tail.size
        joined = replace(op, size=size, epilogue=op.epilogue[: None if value in kept else -1] + tail.epilogue)
        if target.rejects(joined):
            return None
        place = self._places[node if ready else reader]
        return _node(joined, (*node.args, *operands), (*kept, *reader.outputs), node, reader), place

    def _with_prologue(self, node: Node, at: int, maker: Node) -> Node | None:
        """`node` with the op that makes its input `at`. That op stays as well if another node reads its result."""
        (value, *more), target = maker.outputs, self._targets(node.op.device)
        if more or (joined := _prepended(node, at, maker)) is None:
            return None
        if len(maker.op.epilogue) > 1:  # addressing alone costs nothing to repeat
            readers = self._readers[value]
            if (value in self._sampled) != (node.outputs[0] in self._sampled):
                return None
            # What a sum or PyTorch reads is in memory anyway.
            repeats = all(r is node or (r and _reads_first(r, value) and not _adds_map(r.op)) for r in readers)
            if len(readers) > 1 and not (repeats and _is_cheap(maker.op)):
                return None
        as_prologue = joined.op if node.op.core and self._readers[value] == [node] else None
        wanted = Placement.PROLOGUE in target.placement(maker.op, as_prologue)
        return joined if wanted and not target.rejects(joined.op) else None

    def _fans_out(self, node: Node | None) -> bool:
        """Whether cheap steps lead from this node to the first mask, which on a GPU takes them all."""
        while node and _is_pointwise(node) and node.outputs[0] not in self._sampled:
            readers, placement = self._readers[node.outputs[0]], self._targets(node.op.device).placement(node.op, None)
            cheap = placement == Placement.EPILOGUE and _is_cheap(node.op, bound_by_memory=True)
            node = readers[0] if cheap and len(readers) == 1 else None
        return bool(node and _is_pointwise(node) and node.op.masks)

    def _as_prologue(self, node: Node) -> FusedOp | None:
        """What the only reader of a mask would become with it, if that reader has a core."""
        reader, *others = self._readers[node.outputs[0]] if node.op.masks else [None]
        if others or not (reader and _reads_first(reader, node.outputs[0]) and reader.op.core):
            return None
        return joined.op if (joined := _prepended(reader, 0, node)) else None

    def _ready(self, value: Value) -> int:
        """The place after which the value can be had."""
        if (maker := self._makers.get(value)) is None:
            return -1
        if maker.op is functions.fold_norms and len(maker.outputs) > 2:  # of all the stored norms
            return -1
        return max(map(self._ready, maker.inputs)) if _floats(maker) else self._places[maker]

    def _replace(self, old: list[Node], new: Node, place: int) -> None:
        for node in old:
            del self._places[node]
            for value in node.inputs:
                self._readers[value].remove(node)
        self._places[new] = place
        self._makers.update(dict.fromkeys(new.outputs, new))
        for value in new.inputs:
            self._readers[value].append(new)

    def in_order(self) -> list[Node]:
        done: dict[Node, None] = {}

        def need(value: Value) -> None:
            if (maker := self._makers.get(value)) is not None and maker not in done:
                add(maker)

        def add(node: Node) -> None:
            for value in node.inputs:
                need(value)
            done[node] = None

        for node in sorted(self._places, key=self._places.__getitem__):
            if not _floats(node):
                add(node)
        for value in self._graph.outputs:
            need(value)
        return list(done)


def _is_pointwise(node: Node) -> bool:
    return isinstance(node.op, FusedOp) and node.op.core is None


def _reads_first(node: Node, value: Value) -> bool:
    return isinstance(node.op, FusedOp) and node.args[0] is value


def _floats(node: Node) -> bool:
    """Views, and casts and folds of vectors, run wherever they are first needed."""
    casts_vector = node.op is aten._to_copy.default and len(node.outputs[0].shape) == 1
    return bool(node.inputs) and (trait_of(node.op).free or casts_vector or node.op is functions.fold_norms)


def _rounds(node: Node) -> bool:
    """An op rounds only as it stores, so it ends with a cast that loses bits."""
    return node.parts[-1] is aten._to_copy.default and node.outputs[-1].type.dtype.itemsize < 4


def _adds_map(op: FusedOp) -> bool:
    return op.core is None and any(isinstance(s, Add) and (x := operand_of(s)) and x.cells for s in op.epilogue)


def _is_cheap(op: FusedOp, bound_by_memory: bool = False) -> bool:
    """Whether computing its steps twice costs less than storing their result. The sums of a group norm are shared."""

    def cheap(step: Step) -> bool:
        if isinstance(step, Activate):
            return bound_by_memory or ACTIVATIONS[step.name].cheap
        if isinstance(step, Normalise):
            return step.groups is not None
        return not isinstance(step, Drop) or step.mask.covers_map

    return all(map(cheap, op.epilogue))


def _swapped(node: Node, value: Value) -> tuple[FusedOp, tuple[Value, ...]] | None:
    """`x + value` as `value + x`, so that the op can follow the one that makes `value`."""
    op, step = node.op, node.op.epilogue[0]
    if node.args[1:2] != (value,) or not (op.reads_plainly and isinstance(step, (Add, Multiply))):
        return None
    if (x := node.args[0]).shape != value.shape or not isinstance(step.operand, Operand):
        return None
    first = type(step)(Operand(x.type.dtype, op.inputs[0].sampled, True, x.shape[1] > 1))
    inputs = (Input(op.channels, step.operand.dtype, step.operand.samples),)
    return replace(op, inputs=inputs, epilogue=(first, *op.epilogue[1:])), (value, x, *node.args[2:])


def _prepended(node: Node, at: int, maker: Node) -> Node | None:
    """One node that computes its input `at` as `maker` does, or None if no fused op can say that."""
    op, head, count = node.op, maker.op, len(maker.op.inputs)
    steps, outer = head.epilogue[:-1], op.inputs[at].resize
    if any(isinstance(step, Store) for step in steps) or {x.dtype for x in head.inputs} != {op.inputs[at].dtype}:
        return None
    resizes = [x.resize for x in head.inputs if x.resize]
    if (steps and not op.reads_plainly) or (resizes and head.size != (outer.size if outer else op.size)):
        return None
    if outer and any("linear" in (inner.mode, outer.mode) for inner in resizes):  # only repeats of repeats are one
        return None
    inputs = (*op.inputs[:at], *[x._replace(resize=x.resize or outer) for x in head.inputs], *op.inputs[at + 1 :])
    if op.core is None:
        joined = replace(op, inputs=inputs, epilogue=(*steps, *op.epilogue))
    else:
        joined = replace(op, inputs=inputs, prologue=(*steps, *op.prologue))
    maps = (*node.args[:at], *maker.args[:count], *node.args[at + 1 : len(op.inputs)])
    return _node(joined, (*maps, *maker.args[count:], *node.args[len(op.inputs) :]), node.outputs, maker, node)


def _node(op: FusedOp, arguments: tuple[Value, ...], outputs: tuple[Value, ...], first: Node, second: Node) -> Node:
    """It is named for its core's module, or else for its last step's."""
    named, parts = first if first.op.core else second, first.parts + second.parts
    return Node(op, arguments, {}, outputs, named.call, named.time, first.work + second.work, parts=parts)
