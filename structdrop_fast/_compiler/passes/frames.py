"""Sees a value as a matrix of cells by channels, which many views leave as it is."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..graph import Node, Value
from ..traits import Axes, aten, trait_of


class Frame(NamedTuple):
    """A value, and the axis of its channels. Its other axes, in their order, number the cells."""

    value: Value
    axis: int

    @property
    def channels(self) -> int:
        return self.value.shape[self.axis]

    @property
    def size(self) -> tuple[int, ...]:
        """Of one row, on three axes."""
        space = [n for axis, n in enumerate(self.value.shape) if axis not in (0, self.axis)]
        return (1, 1, math.prod(space)) if len(space) > 3 else (1, 1, 1, *space)[-3:]


class Frames:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
        self.makers = {value: node for node in nodes for value in node.outputs}
        self.readers: dict[Value, list[Node | None]] = defaultdict(list)
        for node, values in [*[(node, node.inputs) for node in nodes], (None, outputs)]:
            for value in values:
                self.readers[value].append(node)

    def back(self, frame: Frame) -> tuple[Frame, bool]:
        """The frame before all views, and whether anything else reads it or one of those."""
        alone = len(self.readers[frame.value]) <= 1
        while (node := self.makers.get(frame.value)) is not None and (earlier := through(node, frame)) is not None:
            frame, alone = earlier, alone and len(self.readers[earlier.value]) == 1
        return frame, not alone

    def onward(self, frame: Frame) -> tuple[Frame, Node | None]:
        """The frame after all views, and its reader if there is only one on the way."""
        while len(self.readers[frame.value]) == 1 and (node := self.readers[frame.value][0]) is not None:
            if (later := through(node, frame)) is None:
                return frame, node
            frame = later
        return frame, None


def through(node: Node, frame: Frame) -> Frame | None:
    """The frame on the other side of a view, if that is the same matrix."""
    kind = trait_of(node.op).axes
    if kind not in (Axes.RESHAPED, Axes.PERMUTED):
        return None
    forward, shape = frame.value is node.inputs[0], frame.value.shape
    other = node.outputs[0] if forward else node.inputs[0]
    if kind is Axes.RESHAPED:
        before = math.prod(shape[: frame.axis])
        axes = [a for a, n in enumerate(other.shape) if n == frame.channels and math.prod(other.shape[:a]) == before]
        return (
            Frame(other, axes[-1] if frame.axis == len(shape) - 1 else ([a for a in axes if a] or axes)[0])
            if axes
            else None
        )
    order = [axis % len(shape) for axis in node.args[1]]
    channels = frame.axis if forward else order[frame.axis]
    cells = [axis for axis in order if axis != channels and node.inputs[0].shape[axis] > 1]
    return Frame(other, order.index(channels) if forward else channels) if cells == sorted(cells) else None


def to_matrix(frame: Frame, examples: int, at: Node) -> list[Node]:
    """Nodes that make (examples, cells, channels) of a frame."""
    order = _channels_last(frame)
    moved = frame.value.resized([frame.value.shape[axis] for axis in order])
    matrix = moved.resized((examples, moved.numel // (examples * frame.channels), frame.channels))
    return [
        _view(at, aten.permute.default, frame.value, order, moved),
        _view(at, aten.view.default, moved, None, matrix),
    ]


def from_matrix(matrix: Value, frame: Frame, at: Node) -> list[Node]:
    order = _channels_last(frame)
    moved, back = (
        matrix.resized([frame.value.shape[axis] for axis in order]),
        [order.index(a) for a in range(len(order))],
    )
    return [
        _view(at, aten.view.default, matrix, None, moved),
        _view(at, aten.permute.default, moved, back, frame.value),
    ]


def _channels_last(frame: Frame) -> list[int]:
    return [*[axis for axis in range(len(frame.value.shape)) if axis != frame.axis], frame.axis]


def _view(at: Node, op: object, x: Value, order: list[int] | None, y: Value) -> Node:
    return Node(op, (x, order), {}, (y,), at.call, at.time)
