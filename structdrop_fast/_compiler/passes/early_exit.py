"""Rewrites the sampled nodes for some of the examples, if each op is known to keep them apart."""

import contextlib
import dataclasses
from typing import NamedTuple

import torch

from ..._ir.ops import FusedOp
from .. import functions
from ..axes import Mixed, sources
from ..graph import Graph, Node, Site, Value, masks_in, name_of, needed

_NOTHING = Value.of(torch.empty(0, device="cpu"))  # in the place of an output that is not wanted
ROWS_ARE_NOT_EXAMPLES = "a mask's rows are not the examples"


class Wanted(NamedTuple):
    """The part of the model's output that is wanted."""

    examples: int
    tensors: tuple[bool, ...]


class Whole(Exception):
    """All the examples have to run together. The message says why."""


class EarlyExit:
    """Knows which axis of each sampled value holds the examples, one after another. Raises `Whole`."""

    def __init__(self, graph: Graph, wanted: Wanted) -> None:
        nodes, sampled = list(filter(graph.runs_for_each_sample, graph.nodes)), graph.sampled
        outputs = [y if used else _NOTHING for y, used in zip(graph.outputs, wanted.tensors, strict=True)]
        self._outputs = outputs
        self._nodes, self._sampled, self._examples = needed(nodes, outputs), sampled, wanted.examples
        self._axes: dict[Value, int] = {}
        self._sources = {node: self._follow(node) for node in self._nodes}
        if any(value in sampled and self._axes[value] != 0 for value in outputs):
            raise Whole(ROWS_ARE_NOT_EXAMPLES)

    def rewrite(self, rows: Value) -> tuple[list[Node], Graph]:
        """For the examples in `rows`: the nodes that take those from the shared values, and the sampled nodes."""
        parts: dict[tuple[Value, int | None], Value] = {}
        takes, nodes = [], []

        def part(value: Value, axis: int) -> Value:
            shape = list(value.shape)
            shape[axis] = shape[axis] // self._examples * rows.shape[0]
            return parts.setdefault((value, axis), value.resized(shape))

        for node in self._nodes:
            pairs = list(zip(node.inputs, self._sources[node], strict=True))
            for value, axis in pairs:
                if axis is not None and (value, axis) not in parts:
                    each = value.shape[axis] // self._examples
                    takes.append(node.doing(functions.take_rows, value, rows, axis, each, outputs=[part(value, axis)]))
            args, kwargs = node.fill([parts.get(pair, pair[0]) for pair in pairs])
            outputs = tuple(part(value, self._axes[value]) for value in node.outputs)
            nodes.append(dataclasses.replace(node, args=args, kwargs=kwargs, outputs=outputs))
        results = tuple(parts[value, 0] if value in self._sampled else value for value in self._outputs)
        return takes, Graph((), tuple(nodes), results)

    def _follow(self, node: Node) -> list[int | None]:
        if not node.outputs:
            raise Whole(f"{node.call.name} takes the whole batch")
        counts = isinstance(node.op, FusedOp) and any(mask.eps is not None for mask in node.op.masks)
        counts = counts or (isinstance(node.op, Site) and node.op.spec.count_kept)
        if counts or name_of(node.op).endswith("_batch_norm"):
            raise Whole(f"{node.call.name} normalises over the batch")
        shape = node.outputs[0].shape
        by_example = shape[0] == self._examples and all(self._axes.get(value, 0) == 0 for value in node.inputs)
        if masks_in(node) and not by_example:
            raise Whole(ROWS_ARE_NOT_EXAMPLES)
        for axis in [axis for axis, size in enumerate(shape) if size and size % self._examples == 0]:
            with contextlib.suppress(Mixed):
                found = sources(node, axis)
                pairs = zip(node.inputs, found, strict=True)
                if all(self._axes[value] == source for value, source in pairs if value in self._sampled):
                    self._axes.update(dict.fromkeys(node.outputs, axis))
                    return found
        raise Whole(f"{name_of((*node.parts, node.op)[0])} in {node.call.name} may compute an example from others")
