"""Reads a node as links of a chain."""

import math
from typing import NamedTuple

import torch

from ..._kernels.chain.descriptions import DTYPES
from ..._keys.chain import Activate, Add, Link, Multiply, Normalise, Operand
from .. import functions
from ..graph import Node, Site, Value
from ..traits import activation_of, aten
from .fuse import fold

Order = tuple[int, ...]  # a value is (examples, channels, *space), permuted like this


class Part(NamedTuple):
    """A node in a chain."""

    node: Node
    order: Order  # of its result
    links: tuple[Link | Site, ...] = ()
    operands: tuple[Value, ...] = ()
    folds: tuple[Node, ...] = ()  # which make those operands

    @property
    def value(self) -> Value:
        return self.node.outputs[0]


def part_of(node: Node, x: Value, order: Order, sampled: set[Value], bias: Value | None = None) -> Part | None:
    """The node as the next part of a chain that has come to `x`, if it can be. BatchNorm folds an earlier `bias` in."""
    op, args, y = node.op, node.args, node.outputs[0]
    if not all(map(fits, [y, *node.inputs])) or any(value.type.device != x.type.device for value in (y, *node.inputs)):
        return None
    if op is aten.permute.default:
        after = tuple(order[axis] for axis in args[1])
        return Part(node, after) if after[0] == 0 else None
    if y.shape != x.shape or node.inputs.count(x) != 1:
        return None
    shape = [x.shape[order.index(axis)] for axis in range(len(order))]
    upright = order == tuple(range(len(order)))

    def with_operands(links: list[Link], *pairs: tuple[type, object], by_channel: bool = False) -> Part | None:
        values = tuple(given for _, given in pairs if isinstance(given, Value))
        for kind, given in pairs:
            if isinstance(given, Value) and by_channel:
                operand = None if given in sampled else Operand(given.type.dtype)
            elif isinstance(given, Value):
                operand = _operand(given, order, shape, given in sampled)
            elif given is None:
                continue
            else:
                operand = float(given) if isinstance(given, (int, float)) else None  # type: ignore[assignment]
            if operand is None:
                return None
            links.append(Activate(activation, operand) if kind is Activate else kind(operand))
        return Part(node, order, tuple(links), values)

    activation, slope = activation_of(node)
    if op in (aten.add.Tensor, aten.mul.Tensor) and not node.kwargs:
        return with_operands([], (Add if op is aten.add.Tensor else Multiply, args[args[0] is x]))
    if args[0] is not x:
        return None
    if activation:
        return with_operands([], (Activate, slope or 0.0))
    if op is aten._to_copy.default:
        return Part(node, order)
    if op is aten.native_layer_norm.default:
        axes, (weight, shift, eps) = order[-len(args[1]) :], args[2:]
        if axes != (1,) and len(axes) != len(order) - 1:
            return None
        return with_operands([Normalise(None if axes == (1,) else 1, eps)], (Multiply, weight), (Add, shift))
    if not upright:
        return None
    if isinstance(op, Site):
        return None if op.spec.centred or op.spec.count_kept else Part(node, order, (op,))
    if op in (functions.group_norm, functions.instance_norm):
        *groups, weight, shift, eps = args[1:]
        norm = Normalise(groups[0] if groups else shape[1], eps)
        return with_operands([norm], (Multiply, weight), (Add, shift), by_channel=True)
    if op is functions.batch_norm and sampled.isdisjoint(node.inputs[1:]):
        folded, vector = fold(node, bias), Operand(torch.float32)
        return Part(node, order, (Multiply(vector), Add(vector)), folded.outputs, (folded,))
    return None


def fits(value: Value) -> bool:
    return value.type.dtype in DTYPES and value.numel > 0


def _operand(value: Value, order: Order, shape: list[int], sampled: bool) -> Operand | None:
    """What it varies along, if it is not broadcast along only some axes of the map."""
    padded = (1,) * (len(order) - len(value.shape)) + value.shape
    rows, channels, *space = (padded[order.index(axis)] for axis in range(len(order)))
    cells = math.prod(space) > 1
    if cells and space != shape[2:]:
        return None
    return Operand(value.type.dtype, sampled, rows == shape[0] and (rows > 1 or cells), cells, channels == shape[1])
