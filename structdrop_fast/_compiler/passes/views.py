"""Follows a tensor through the views that leave it the same map of cells by channels."""

import math
from typing import NamedTuple

from ..graph import Node, Value
from ..traits import Axes, aten, trait_of


class MapView(NamedTuple):
    """A value, and the axis of its channels. Its other axes, in their order, number the rows and the cells.

    (N, C, H, W) with axis 1, its permutation (N, H, W, C) with axis 3, and (N * H * W, C) with axis 1 are one map.
    """

    value: Value
    axis: int

    @property
    def channels(self) -> int:
        return self.value.shape[self.axis]

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(n for axis, n in enumerate(self.value.shape) if axis not in (0, self.axis))


def through(node: Node, view: MapView) -> MapView | None:
    """The same map on the other side of `node`, forwards or backwards, or None if the node is no such view."""
    kind = trait_of(node.op).axes
    if kind not in (Axes.RESHAPED, Axes.PERMUTED):
        return None
    forward, shape = view.value is node.inputs[0], view.value.shape
    other = node.outputs[0] if forward else node.inputs[0]
    if kind is Axes.RESHAPED:
        before = math.prod(shape[: view.axis])
        axes = [a for a, n in enumerate(other.shape) if n == view.channels and math.prod(other.shape[:a]) == before]
        if not axes:
            return None
        return MapView(other, axes[-1] if view.axis == len(shape) - 1 else ([a for a in axes if a] or axes)[0])
    order = [axis % len(shape) for axis in node.args[1]]
    channels = view.axis if forward else order[view.axis]
    cells = [axis for axis in order if axis != channels and node.inputs[0].shape[axis] > 1]
    return MapView(other, order.index(channels) if forward else channels) if cells == sorted(cells) else None


def to_map(view: MapView, examples: int, at: Node) -> list[Node]:
    """Nodes that make (examples, cells, channels) of a view."""
    order = channels_last(view)
    moved = view.value.resized([view.value.shape[axis] for axis in order])
    result = moved.resized((examples, moved.numel // (examples * view.channels), view.channels))
    return [view_node(at, view.value, moved, order), view_node(at, moved, result)]


def from_map(source: Value, view: MapView, at: Node) -> list[Node]:
    """Nodes that make the view's value of (examples, cells, channels)."""
    order = channels_last(view)
    moved = source.resized([view.value.shape[axis] for axis in order])
    return [view_node(at, source, moved), view_node(at, moved, view.value, [order.index(a) for a in range(len(order))])]


def from_heads(source: Value, heads: int, at: Node) -> list[Node]:
    """Nodes that make attention's own result, by heads and then queries, of (examples, queries, heads * width)."""
    examples, queries, channels = source.shape
    split = source.resized((examples, queries, heads, channels // heads))
    moved = source.resized((examples, heads, queries, channels // heads))
    return [
        view_node(at, source, split),
        view_node(at, split, moved, [0, 2, 1, 3]),
        view_node(at, moved, at.outputs[0]),
    ]


def view_node(at: Node, x: Value, y: Value, order: list[int] | None = None) -> Node:
    return Node(aten.view.default if order is None else aten.permute.default, (x, order), {}, (y,), at.call, at.time)


def channels_last(view: MapView) -> list[int]:
    return [*[axis for axis in range(len(view.value.shape)) if axis != view.axis], view.axis]
