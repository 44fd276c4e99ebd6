"""The table of the ops that have a form as a fused op."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from ..._ir.cores import Conv, MatMul, Mean, Pool, Window
from ..._ir.ops import Resize
from ..._ir.steps import Activate, Add, Drop, Multiply, Normalise, Step
from .. import functions
from ..graph import Node, Site, Value
from ..traits import LINEAR, NEAREST, activation_of, aten, given_axes
from .builder import Builder, Candidate, require
from .fold_norms import fold
from .views import MapView

Pattern = Callable[[Builder, Node, MapView], list[Candidate]]  # from a node and its result to its forms, best first


def _convolution(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    x, weight, bias, stride, padding, dilation, transposed, _, groups = node.args
    require(weight not in b.graph.sampled and 3 <= len(x.shape) == len(weight.shape) <= 5)
    conv = Conv(weight.type, Window.of(weight.shape[2:], stride, dilation, padding, y.size), groups, transposed)
    steps, vectors = b.vectors((Add, bias))
    found = [b.op(node, [MapView(x, 1)], conv, steps, [weight, *vectors])]
    pad = b.graph.makers.get(x)
    if pad and pad.op is aten.constant_pad_nd.default and not transposed:  # as in TensorFlow's "same"
        (inner, amounts, value), dims = pad.args, len(y.size)
        if value == 0 and len(amounts) <= 2 * dims and min(amounts, default=0) >= 0 and inner.numel:
            before = [*amounts[::2], 0, 0, 0][:dims][::-1]
            window = conv.window._replace(padding=tuple(map(sum, zip(conv.window.padding, before, strict=True))))
            found.insert(0, b.op(node, [MapView(inner, 1)], replace(conv, window=window), steps, [weight, *vectors]))
    return found


def _linear(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    *bias, x, weight = node.inputs
    require(not node.kwargs and weight not in b.graph.sampled and all(v.shape == weight.shape[1:] for v in bias))
    steps, vectors = b.vectors(*[(Add, v) for v in bias])
    return [b.op(node, [MapView(x, 1)], MatMul(weight.type), steps, [weight, *vectors])]


def _pool(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    x, taps, stride, padding, *options = node.args
    require(y.axis == 1 and len(x.shape) == (5 if "3d" in node.op.name() else 4))
    if "max" in node.op.name():
        return [b.op(node, [MapView(x, 1)], Pool("max", Window.of(taps, stride or taps, options[0], padding, y.size)))]
    ceil_mode, counts_padding, divisor = options
    require(not ceil_mode and (counts_padding or not any(padding)) and divisor is None)
    return [b.op(node, [MapView(x, 1)], Pool("average", Window.of(taps, stride or taps, [1], padding, y.size)))]


def _mean(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    kept = {*range(1, len(node.inputs[0].shape))} - {*given_axes(node)}
    require(len(kept) == 1 and 0 not in given_axes(node) and y.value.numel == y.value.shape[0] * y.channels)
    x = MapView(node.inputs[0], kept.pop())
    require(x.channels == y.channels and len(x.value.shape) > 2)
    return [b.op(node, [x], Mean())]


def _concatenation(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    rank = len(y.value.shape)
    require(node.args[1] % rank == y.axis and all(len(x.shape) == rank for x in node.inputs))
    return [b.op(node, [MapView(x, y.axis) for x in node.inputs])]


def _nearest(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    x = MapView(node.inputs[0], 1)
    axes = zip(y.size, x.size, node.args[2:], strict=True)
    require(y.axis == 1 and all(n % m == 0 and scale in (None, n // m) for n, m, scale in axes))
    op, arguments = b.op(node, [x])
    return [(replace(op, size=y.size, inputs=(op.inputs[0]._replace(resize=Resize(x.size)),)), arguments)]


def _linear_resize(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    x, corners = MapView(node.inputs[0], 1), bool(node.args[2])
    axes = zip(y.size, x.size, node.args[3:], strict=True)
    require(y.axis == 1 and (corners or all(scale is None or m * scale == n for n, m, scale in axes)))
    op, arguments = b.op(node, [x])
    return [
        (replace(op, size=y.size, inputs=(op.inputs[0]._replace(resize=Resize(x.size, "linear", corners)),)), arguments)
    ]


def _binary(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    """Either operand that has the result's shape can be the input. A sampled one is tried first."""
    require(not node.kwargs)
    sides = [pair for pair in (node.args, node.args[::-1]) if getattr(pair[0], "shape", None) == y.value.shape]
    require(sides)
    x, other = max(sides, key=lambda pair: pair[0] in b.graph.sampled)
    operand, tensors = b.broadcast(node, other, MapView(x, y.axis))
    return [
        b.op(node, [MapView(x, y.axis)], None, [(Add if node.op is aten.add.Tensor else Multiply)(operand)], tensors)
    ]


def _activation(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    (name, slope), x = activation_of(node) or ("", 0.0), MapView(node.args[0], y.axis)
    operand, tensors = b.broadcast(node, slope, x)
    return [b.op(node, [x], None, [Activate(name, operand)], tensors)]


def _cast(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    return [b.op(node, [MapView(node.inputs[0], y.axis)])]


def _mask(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    shape, by_row = y.value.shape, node.op.spec.kind == "layer"
    require(by_row or y.axis in (1, len(shape) - 1))
    drop = Drop(node.op.mask((shape[0], 1) if by_row else shape, b.key, 1), y.axis > 1 and not by_row)
    return [b.op(node, [MapView(node.inputs[0], y.axis)], None, [drop], examples=shape[0])]


def _batch_norm(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    require(y.axis == 1 and b.graph.sampled.isdisjoint(node.inputs[1:]) and y.value.type.dtype != torch.float64)
    b.add(fold(node))
    scale, shift = b.nodes[-1].outputs
    return [b.op(node, [MapView(node.args[0], 1)], None, *b.vectors((Multiply, scale), (Add, shift)))]


def _group_norm(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    x, *groups, weight, bias, eps = node.args
    require(y.axis == 1)
    steps, vectors = b.vectors((Multiply, weight), (Add, bias))
    return [b.op(node, [MapView(x, 1)], None, [Normalise([*groups, y.channels][0], eps), *steps], vectors, x.shape[0])]


def _layer_norm(b: Builder, node: Node, y: MapView) -> list[Candidate]:
    (x, normalised, weight, bias, eps), rank = node.args, len(y.value.shape)
    by_cell = len(normalised) == 1 and y.axis == rank - 1
    require(by_cell or len(normalised) == rank - 1)
    steps: list[Step] = [Normalise(None if by_cell else 1, eps)]
    operands: list[Value] = []
    for kind, value in ((Multiply, weight), (Add, bias)):
        if value is not None:
            operand, tensors = b.broadcast(node, value, MapView(x, y.axis))
            steps, operands = [*steps, kind(operand)], operands + tensors
    return [b.op(node, [MapView(x, y.axis)], None, steps, operands)]


def _overloads(names: str) -> list[object]:
    return [getattr(aten, name.format(d)).default for name in names.split() for d in (2, 3)]


_PATTERNS: dict[object, Pattern] = {
    aten.convolution.default: _convolution,
    aten.addmm.default: _linear,
    aten.mm.default: _linear,
    **dict.fromkeys(_overloads("max_pool{}d_with_indices avg_pool{}d"), _pool),
    aten.mean.dim: _mean,
    aten.cat.default: _concatenation,
    **dict.fromkeys(NEAREST, _nearest),
    **dict.fromkeys(LINEAR, _linear_resize),
    aten.add.Tensor: _binary,
    aten.mul.Tensor: _binary,
    aten._to_copy.default: _cast,
    functions.batch_norm: _batch_norm,
    functions.group_norm: _group_norm,
    functions.instance_norm: _group_norm,
    aten.native_layer_norm.default: _layer_norm,
}


def pattern_of(node: Node) -> Pattern | None:
    if isinstance(node.op, Site):
        return _mask
    return (_PATTERNS.get(node.op) or (activation_of(node) and _activation)) if callable(node.op) else None


def axis_of(node: Node, known: Mapping[Value, int]) -> tuple[MapView, int] | None:
    """For an op that decides where the channels are: its input with theirs, and its result's axis."""
    if node.op is aten.convolution.default:
        return MapView(node.inputs[0], 1), 1
    if node.op in (aten.addmm.default, aten.mm.default):
        return MapView(node.inputs[-2], 1), 1
    flattens = node.op is aten.mean.dim and not node.args[2] and len(node.outputs[0].shape) == 2
    if flattens and known.get(x := node.inputs[0]):
        return (MapView(x, known[x]), 1) if known[x] not in given_axes(node) else None
    return None
