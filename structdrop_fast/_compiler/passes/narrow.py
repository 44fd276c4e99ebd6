"""Rewrites the sampled nodes for some of the examples, if each op is known to keep them apart."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import functions
from ..graph import Node, Value, needed
from ..traits import name_of
from .axes import Mixed, sources

_NOTHING = Value.of(torch.empty(0, device="cpu"))  # in the place of an output that is not wanted
ROWS_ARE_NOT_EXAMPLES = "a mask's rows are not the examples"


class Watched(NamedTuple):
    """The part of the model's output that is wanted."""

    examples: int
    tensors: tuple[bool, ...]


class Whole(Exception):
    """All the examples have to run together. The message says why."""


class Narrowing:
    """Knows which axis of each sampled value holds the examples, one after another. Raises `Whole`."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value], sampled: set[Value], watched: Watched) -> None:
        self._outputs = outputs = [
            y if wanted else _NOTHING for y, wanted in zip(outputs, watched.tensors, strict=True)
        ]
        self._nodes, self._sampled, self._examples = needed(nodes, outputs), sampled, watched.examples
        self._axes: dict[Value, int] = {}
        self._sources = {node: self._follow(node) for node in self._nodes}
        if any(value in sampled and self._axes[value] != 0 for value in outputs):
            raise Whole(ROWS_ARE_NOT_EXAMPLES)

    def rewrite(self, rows: Value) -> tuple[list[Node], list[Node], list[Value]]:
        """For the examples in `rows`: the nodes that cut the shared values, the sampled nodes, and the outputs."""
        parts: dict[tuple[Value, int | None], Value] = {}
        cuts, nodes = [], []

        def part(value: Value, axis: int) -> Value:
            shape = list(value.shape)
            shape[axis] = shape[axis] // self._examples * rows.shape[0]
            return parts.setdefault((value, axis), value.resized(shape))

        for node in self._nodes:
            pairs = list(zip(node.inputs, self._sources[node], strict=True))
            for value, axis in pairs:
                if axis is not None and (value, axis) not in parts:
                    each = value.shape[axis] // self._examples
                    cuts.append(node.doing(functions.take_rows, value, rows, axis, each, outputs=[part(value, axis)]))
            args, kwargs = node.fill([parts.get(pair, pair[0]) for pair in pairs])
            outputs = tuple(part(value, self._axes[value]) for value in node.outputs)
            nodes.append(dataclasses.replace(node, args=args, kwargs=kwargs, outputs=outputs))
        return cuts, nodes, [parts[value, 0] if value in self._sampled else value for value in self._outputs]

    def _follow(self, node: Node) -> list[int | None]:
        sites = getattr(node.op, "sites", [])
        if not node.outputs:
            raise Whole(f"{node.call.name} takes the whole batch")
        if any(site.spec.count_kept for site in sites) or "batch_norm" in name_of(getattr(node.op, "op", None)):
            raise Whole(f"{node.call.name} normalises over the batch")
        shape = node.outputs[0].shape
        if sites and (shape[0] != self._examples or any(self._axes.get(value, 0) != 0 for value in node.inputs)):
            raise Whole(ROWS_ARE_NOT_EXAMPLES)
        for axis in [axis for axis, size in enumerate(shape) if size and size % self._examples == 0]:
            with contextlib.suppress(Mixed):
                found = sources(node, axis)
                pairs = zip(node.inputs, found, strict=True)
                if all(self._axes[value] == source for value, source in pairs if value in self._sampled):
                    self._axes.update(dict.fromkeys(node.outputs, axis))
                    return found
        raise Whole(f"{name_of(node.op)} in {node.call.name} may compute an example from others")
