"""Turns nodes into prepared launches, for one number of samples. Every decision about a kernel is made here, once."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence

from torch import Tensor

from .. import _kernels
from .._kernels import Conv, Drop, Epilogue, Mask, Norm, Operands, Prologue, TensorType
from .._keys import Key
from .._tree import Tree
from .batch import batched, bind
from .capture.opaque import launch_opaque
from .graph import Guard, Node, Opaque, Site, Value
from .lower_chains import Chains
from .lower_layers import lower_layers
from .passes.fuse import Fused
from .passes.layers import Native
from .program import Program, Run, Step
from .traits import trait_of


class GuardFailed(Exception):
    """Python would have read another value than when the graph was recorded."""


def lower(nodes: Sequence[Node], kept: Collection[Value], sampled: set[Value], key: Key, count: int) -> Program:
    """Of `key`, only the kind of masks counts."""
    steps, chains = [], Chains(nodes, sampled, key, count)
    for native, group in itertools.groupby(_views_out_of_pipelines(nodes), lambda node: isinstance(node.op, Native)):
        run = list(group)
        if native:
            read = {*kept, *[value for node in set(nodes) - set(run) for value in node.inputs]}
            steps.append(lower_layers(run, read, sampled, key, count))
        else:
            steps += [chains.step(node) or _step(node, sampled, key, count) for node in run]
    return Program(steps, kept)


def _views_out_of_pipelines(nodes: Sequence[Node]) -> list[Node]:
    """Moves each view from between CPU layers to before or after their run, where it does not cut that in two."""
    done: list[Node] = []
    layers: list[Node] = []
    late: list[Node] = []
    for node in nodes:
        native, waits = isinstance(node.op, Native), any(x in view.outputs for view in late for x in node.inputs)
        if layers and not native and trait_of(node.op).free:
            (late if waits or any(x in layer.outputs for layer in layers for x in node.inputs) else done).append(node)
            continue
        if waits or not native:
            done, layers, late = done + layers + late, [], []
        (layers if native else done).append(node)
    return done + layers + late


def _step(node: Node, sampled: set[Value], key: Key, count: int) -> Step:
    varies = [value in sampled for value in node.inputs]
    if isinstance(node.op, Fused):
        return _Kernel(node, sampled, key, count).step()
    if isinstance(node.op, Opaque):
        return Step(node, launch_opaque(node, varies), node.op.cause.reason)
    return _guard(node) if isinstance(node.op, Guard) else Step(node, batched(node, varies, count))


def _guard(node: Node) -> Step:
    read = bind(dataclasses.replace(node, op=node.op.read))

    def launch(run: Run, *tensors: Tensor) -> None:
        if run.first_pass is None and repr(read(*tensors)) != node.op.expected:
            raise GuardFailed

    return Step(node, launch)


def _channels_last(like: TensorType, rows: int) -> TensorType:
    _, channels, *space = like.shape
    steps = [math.prod(space[axis + 1 :]) * channels for axis in range(len(space))]
    return like._replace(shape=(rows, channels, *space), strides=(math.prod(like.shape[1:]), 1, *steps))


class _Kernel:
    def __init__(self, node: Node, sampled: set[Value], key: Key, count: int) -> None:
        self._node, self._sampled, self._key, self._count = node, sampled, key, count
        self._rows = (count, node.outputs[0].shape[0]) if node.outputs[0] in sampled else None

    def step(self) -> Step:
        op, (x, norm, *_) = self._node.op, self._node.args
        prologue = Prologue(Norm.BATCH if norm else Norm.NONE, op.activation, self._mask(op.mask, x))
        return self._drop(prologue) if op.geometry is None else self._conv(prologue)

    def _mask(self, site: Site | None, of: Value) -> Mask | None:
        return site and site.mask(of.shape, self._key, self._count)

    def _type(self, value: Value) -> TensorType:
        return _channels_last(value.type, value.shape[0] * (self._count if value in self._sampled else 1))

    def _drop(self, prologue: Prologue) -> Step:
        x, rows = self._node.args[0], self._rows
        drop = Drop(self._type(x), prologue)
        kernel, shape, varies = _kernels.prepare(drop), drop.shape, x in self._sampled

        def launch(run: Run, x: Tensor, *norm: Tensor) -> Tensor:
            x = x.flatten(0, 1) if varies else x
            out = run.workspace.empty(shape, x, not x.is_contiguous() and x.stride(1) == 1)
            kernel(x, out, prologue.mask and run.state(x.device), *norm)
            return out if rows is None else out.unflatten(0, rows)

        return Step(self._node, launch, kernel.note, kernel.fused)

    def _conv(self, prologue: Prologue) -> Step:
        node, op, rows = self._node, self._node.op, self._rows
        (x, _, _, weight, scale, shift, residual), (y,) = node.args, node.outputs
        ends = self._mask(op.row_mask, y), residual and self._type(residual), op.last_activation
        epilogue, needed = Epilogue(scale is not None, shift is not None, *ends), self._mask(op.needed_rows, y)
        kernel = _kernels.prepare(Conv(self._type(x), weight.type, op.geometry, prologue, epilogue, needed))
        masked, varies, adds_samples = bool(op.sites or needed), x in self._sampled, residual in self._sampled
        count = iter(range(len(node.inputs)))
        places = [None if value is None else next(count) for value in node.args]

        def launch(run: Run, *tensors: Tree) -> Tensor:
            given: Tree = [None if at is None else tensors[at] for at in places]
            x, in_scale, in_shift, weight, scale, shift, residual = given
            state = run.state(x.device) if masked else None
            operands = Operands(
                state, in_scale, in_shift, scale, shift, residual.flatten(0, 1) if adds_samples else residual
            )
            y = kernel(x.flatten(0, 1) if varies else x, weight, operands, run.workspace)
            return y if rows is None else y.unflatten(0, rows)

        return Step(node, launch, kernel.note, kernel.fused)
