"""Turns nodes into a program, for one number of samples. Every decision about a kernel is made here, once."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from .._ir.ops import FusedOp, Pipeline
from .._kernels import select
from .._keys import Key
from .graph import Node, Site, Value
from .program import Instruction, Program, last_uses
from .traits import trait_of


def lower(nodes: Sequence[Node], kept: Collection[Value], sampled: Collection[Value], key: Key, count: int) -> Program:
    """`kept` are the values that are wanted afterwards. Of `key`, only the kind of masks counts."""
    groups = _grouped(nodes)
    readers: dict[Value, set[int]] = defaultdict(set, {value: {-1} for value in kept})
    for number, group in enumerate(groups):
        for value in [value for node in group for value in node.inputs]:
            readers[value].add(number)
    calls = [
        _pipeline(group, {y for node in group for y in node.outputs if readers[y] - {number}}, sampled, count)
        if isinstance(group[0].op, FusedOp)
        else group[0]
        for number, group in enumerate(groups)
    ]
    slots: dict[Value, int] = {}
    dead, instructions = last_uses(calls, kept), []
    for node, group in zip(calls, groups, strict=True):
        op = node.op.mask(node.outputs[0].shape, key, count) if isinstance(node.op, Site) else node.op
        constants = [a for a in (*node.args, *node.kwargs.values()) if not _holds_values(a) and a is not None]
        used = node.inputs, node.outputs, dead[node]
        reads, writes, frees = (tuple(slots.setdefault(x, len(slots)) for x in values) for values in used)
        text = f" {constants}" if constants else ""
        instructions.append(Instruction(op, text, reads, writes, frees, node, tuple(group)))
    return Program(count, tuple((value.type, value in sampled) for value in slots), tuple(instructions))


def _holds_values(argument: object) -> bool:
    return type(argument) is Value or (type(argument) is list and any(type(item) is Value for item in argument))


def _grouped(nodes: Sequence[Node]) -> list[list[Node]]:
    """The nodes of each call. Fused ops in a row are one call where the target joins them, and views move aside."""
    groups: list[list[Node]] = []
    joined: list[Node] = []
    late: list[Node] = []  # views of their results
    made: set[Value] = set()  # by either
    viewed: set[Value] = set()
    for node in nodes:
        joins = isinstance(node.op, FusedOp) and select.joins_ops(node.op.device)
        if joined and trait_of(node.op).free:
            if made.isdisjoint(node.inputs):
                groups.append([node])
            else:
                late.append(node)
                made.update(node.outputs)
                viewed.update(node.outputs)
            continue
        if joined and not (joins and viewed.isdisjoint(node.inputs)):
            groups += [joined, *[[view] for view in late]]
            joined, late, made, viewed = [], [], set(), set()
        if joins:
            joined.append(node)
            made.update(node.outputs)
        else:
            groups.append([node])
    return groups + [joined] * bool(joined) + [[view] for view in late]


def _pipeline(nodes: Sequence[Node], wanted: set[Value], sampled: Collection[Value], count: int) -> Node:
    """One node for these fused ops, whose op is their schedule."""
    made = dict.fromkeys(y for node in nodes for y in node.outputs)
    inputs = [x for x in dict.fromkeys(x for node in nodes for x in node.inputs) if x not in made]
    numbers = {value: at for at, value in enumerate([*inputs, *made])}
    outputs = [y for y in made if y in wanted or len(nodes) == 1]
    pipeline = Pipeline(
        tuple(x.type._replace(shape=(count, *x.shape)) if x in sampled else x.type for x in inputs),
        tuple(node.op.resized(count, node.outputs[0].shape[0]) for node in nodes),
        tuple(tuple(numbers[x] for x in node.inputs) for node in nodes),
        tuple(numbers[y] for y in outputs),
    )
    return nodes[0].doing(select.plan(pipeline), *inputs, outputs=outputs)
