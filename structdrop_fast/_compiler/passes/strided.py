"""Follows where each value of a view lies in the tensor that it is a view of."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._ir.ops import FusedOp
from ..graph import Node, Value
from ..traits import Axes, aten, trait_of

Axis = tuple[tuple[int, int], ...]  # sizes and strides, outermost first; none for an axis of length 1


class Strided(NamedTuple):
    """A view of `root`, taken as contiguous. A reshape may merge axes that are no neighbours, so an axis has parts."""

    root: Value
    axes: tuple[Axis, ...]
    offset: int = 0

    @staticmethod
    def of(root: Value) -> "Strided":
        shape = root.shape
        return Strided(root, tuple(((n, math.prod(shape[a + 1 :])),) * (n != 1) for a, n in enumerate(shape)))

    @property
    def is_whole(self) -> bool:
        """Whether it has all of the root's values, in their order."""
        return _merged(sum(self.axes, ())) == ((self.root.numel, 1),) * (self.root.numel > 1)

    def permuted(self, order: Sequence[int]) -> "Strided":
        return self._replace(axes=tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Sequence[int]) -> "Strided | None":
        parts, axes = list(_merged(sum(self.axes, ()))), []
        for wanted in shape:
            axis = []
            while wanted > 1:
                size, stride = parts.pop(0)
                taken = min(size, wanted)
                if max(size, wanted) % taken:
                    return None
                parts[:0] = [(size // taken, stride)] * (size > taken)
                axis.append((taken, size // taken * stride))
                wanted //= taken
            axes.append(tuple(axis))
        return self._replace(axes=tuple(axes))

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> "Strided | None":
        if len(self.axes[axis]) > 1:
            return None
        stride, axes = sum(stride for _, stride in self.axes[axis]), list(self.axes)
        axes[axis] = ((size, stride * step),) * (size > 1)
        return Strided(self.root, tuple(axes), self.offset + start * stride)

    def through(self, node: Node, y: Value) -> "Strided | None":
        """`y`, an output of a node that reads this view, or None if that is no view or cannot be followed."""
        kind, shape = trait_of(node.op).axes, node.inputs[0].shape
        if not (y.numel and trait_of(node.op).free):
            return None
        if kind is Axes.RESHAPED:
            return self.reshaped(y.shape)
        if kind is Axes.PERMUTED:
            return self.permuted(node.args[1])
        if node.op is aten.expand.default:
            axes = zip(y.shape, ((),) * (len(y.shape) - len(shape)) + self.axes, strict=True)
            return self._replace(axes=tuple(own or ((n, 0),) * (n > 1) for n, own in axes))
        if kind is not Axes.BUT_GIVEN:
            return None
        axis, rank = node.args[trait_of(node.op).at], len(shape)
        if node.op is aten.slice.Tensor:
            start, _, step = slice(*node.args[2:]).indices(shape[axis])
            return self.sliced(axis, start, y.shape[axis], step)
        start = sum(other.shape[axis] if len(y.shape) == rank else 1 for other in node.outputs[: node.outputs.index(y)])
        start = node.args[2] % shape[axis] if node.op is aten.select.int else start
        part = self.sliced(axis, start, y.shape[axis] if len(y.shape) == rank else 1)
        return part and part.permuted([a for a in range(rank) if len(y.shape) == rank or a != axis % rank])


def follow(views: dict[Value, Strided], node: Node) -> None:
    """Add the node's outputs to `views`, if it is a fused op or they are views of one's result."""
    if isinstance(node.op, FusedOp):
        views.update({y: Strided.of(y) for y in node.outputs})
    elif node.inputs and (source := views.get(node.inputs[0])):
        views.update({y: view for y in node.outputs if (view := source.through(node, y))})


def _merged(parts: Axis) -> Axis:
    merged: list[tuple[int, int]] = []
    for size, stride in parts:
        outer = merged.pop()[0] if merged and merged[-1][1] == size * stride else 1
        merged.append((outer * size, stride))
    return tuple(merged)
