"""Finds what is the same in every sample, and so is computed once."""

from collections.abc import Sequence

from ..graph import Node, Opaque, Site, Value


def reached(nodes: Sequence[Node], sources: Sequence[Value] = ()) -> set[Value]:
    """The values that follow from `sources`, a mask or an opaque part."""
    found = set(sources)
    for node in nodes:
        if isinstance(node.op, (Site, Opaque)) or getattr(node.op, "sites", None) or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def share(nodes: Sequence[Node], sampled: set[Value]) -> tuple[list[Node], list[Node]]:
    """The shared nodes, and the sampled ones."""
    parts: tuple[list[Node], list[Node]] = [], []
    for node in nodes:
        parts[isinstance(node.op, Opaque) or not sampled.isdisjoint((*node.inputs, *node.outputs))].append(node)
    return parts
