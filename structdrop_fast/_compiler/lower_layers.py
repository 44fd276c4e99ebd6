"""Lowers each run of CPU layers to one native call."""

import dataclasses
from collections.abc import Collection, Sequence

from torch import Tensor

from .._kernels import Mask
from .._kernels.cpu import algorithms
from .._kernels.cpu.layer import Kind, Layer, Pipeline
from .._kernels.cpu.pipeline import PipelineLaunch
from .._keys import Key
from .graph import Node, Site, Value
from .program import Run, Step


def lower_layers(nodes: Sequence[Node], read: Collection[Value], sampled: set[Value], key: Key, count: int) -> Step:
    """`read` holds the values that are wanted outside the pipeline."""
    made = [node.outputs[0] for node in nodes]
    inputs = [value for value in dict.fromkeys(x for node in nodes for x in node.inputs) if value not in made]
    outputs, numbers = [y for y in made if y in read], {value: at for at, value in enumerate([*inputs, *made])}
    types = tuple(x.type._replace(shape=(count, *x.shape)) if x in sampled else x.type for x in inputs)
    operands = tuple(tuple(numbers[x] for x in node.inputs) for node in nodes)
    pipeline = Pipeline(
        types, tuple(_layer(node, key, count) for node in nodes), operands, tuple(numbers[y] for y in outputs)
    )
    kernel, masked = PipelineLaunch(pipeline), any(node.op.sites or node.op.needed_rows for node in nodes)
    shapes = [(count, *y.shape) if y in sampled else y.shape for y in outputs]

    def launch(run: Run, *tensors: Tensor) -> list[Tensor]:
        results = kernel(tensors, run.state(tensors[0].device) if masked else None, run.workspace)
        return [y.view(shape) for y, shape in zip(results, shapes, strict=True)]

    notes = [_note(layer, at in kernel.schedule.feeders) for at, layer in enumerate(kernel.layers)]
    members = tuple(Step(node, launch, note, True) for node, note in zip(nodes, notes, strict=True))
    return Step(nodes[0].doing(pipeline, *inputs, outputs=outputs), launch, members=members)


def _layer(node: Node, key: Key, count: int) -> Layer:
    op, examples = node.op, node.outputs[0].shape[0]

    def mask(site: Site | None, *shape: int) -> Mask | None:
        return site and site.mask((examples, *shape), key, count)

    ends = {"row_mask": mask(op.row_mask, 1), "needed_rows": mask(op.needed_rows, 1)}
    return dataclasses.replace(
        op.layer, rows=count * examples, mask=mask(op.mask, op.layer.in_channels, *op.layer.size), **ends
    )


def _note(layer: Layer, feeds: bool) -> str:
    if layer.weight is None:
        return "cpu mask kernel" if layer.mask and layer.kind is Kind.MAP else "cpu kernel"
    notes = {
        "skips dropped rows": layer.row_mask or layer.needed_rows,
        "skips dropped channels": algorithms.skips_channels(layer),
        "by Winograd": layer.kind in (Kind.WINOGRAD, Kind.SMALL_WINOGRAD),
        "band by band with the next": feeds,
    }
    return ", ".join(["fused convolution", *[note for note, holds in notes.items() if holds]])
