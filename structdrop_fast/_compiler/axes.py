"""Follows one axis through a node. Batching follows that of the samples, and early exit that of the examples."""

import math

from .._ir.ops import FusedOp
from .graph import Node, Site, Value, values_in
from .traits import Axes, given_axes, trait_of


class Mixed(Exception):
    """A position of this axis is computed from other positions."""


def sources(node: Node, axis: int) -> list[int | None]:
    """For each input, the axis that becomes this axis of the outputs, or None if it is the same all along that."""
    if isinstance(node.op, FusedOp):
        if axis:
            raise Mixed
        return [0 if argument.by_example else None for argument in node.op.arguments]
    trait, shape = trait_of(node.op), node.outputs[0].shape
    kind, positions = Axes.FIRST if isinstance(node.op, Site) else trait.axes, trait.operands
    rank = len(node.inputs[0].shape)

    def source(value: Value) -> int | None:
        if kind is Axes.ALL or (kind is Axes.FIRST and axis == 0 and len(shape) > trait.inner):
            own = axis - len(shape) + len(value.shape)
            return own if own >= 0 and value.shape[own] == shape[axis] else None
        if kind is Axes.PERMUTED:
            return node.args[1][axis] % rank
        if kind is Axes.BUT_LAST and axis < len(shape) - trait.last(node):
            return axis
        if kind is Axes.BUT_GIVEN and len(value.shape) == rank:
            given = given_axes(node)
            own = axis if len(shape) == rank else [a for a in range(rank) if a not in given][axis]
            if own not in given:
                return own
        if kind is Axes.RESHAPED and shape[axis] > 1:
            for own, size in enumerate(value.shape):
                if size > 1 and math.prod(value.shape[:own]) == math.prod(shape[:axis]):
                    return own
        raise Mixed

    carried = carried_by(node, positions if kind is not Axes.ALL else None)
    return [source(value) if carries else None for value, carries in zip(node.inputs, carried, strict=True)]


def carried_by(node: Node, positions: tuple[int, ...] | None) -> list[bool]:
    """For each input, whether it stands at one of these positions among the arguments. None is all."""
    arguments = enumerate((*node.args, *node.kwargs.values()))
    return [positions is None or at in positions for at, a in arguments for _ in values_in([a])]
