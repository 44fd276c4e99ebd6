"""A table of rewrites: products move before upsamplings, transpositions out of the way, and activations are one op."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from ..graph import Graph, Node, Site, Value, name_of, needed
from ..traits import LINEAR, NEAREST, Axes, aten, trait_of, work_of

_LEAST_SAVED = 64  # input channels for each part of a concatenation, to pay for adding the parts' products


def reorder(graph: Graph) -> Graph:
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        rewriter.add(node)
    outputs = tuple(rewriter.same.get(value, value) for value in graph.outputs)
    return Graph(graph.inputs, tuple(needed(rewriter.nodes, outputs)), outputs)


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.readers = graph.readers  # of the values that the graph had before
        self.nodes: list[Node] = []
        self.same: dict[Value, Value] = {}
        self.makers: dict[Value, Node] = {}

    def add(self, node: Node) -> None:
        node = node.reading(self.same)
        rule = _RULES.get(node.op) if callable(node.op) else None
        rule = _undone if trait_of(node.op).axes is Axes.RESHAPED else rule
        if rule and (y := rule(self, node)):
            self.same[node.outputs[0]] = y
        else:
            self.nodes.append(node)
            self.makers.update(dict.fromkeys(node.outputs, node))

    def emit(self, at: Node, op: object, args: Sequence[object], shape: Sequence[int]) -> Value:
        y = at.outputs[0].resized(shape)
        self.add(Node(op, tuple(args), {}, (y,), at.call, at.time, work_of(op, args, [y])))
        return self.same.get(y, y)

    def permute(self, at: Node, x: Value, order: Sequence[int]) -> Value:
        return self.emit(at, aten.permute.default, (x, list(order)), [x.shape[axis] for axis in order])

    def maker(self, value: object, *kinds: object) -> Node | None:
        """The node that makes a value, if its op or its `Axes` are among the kinds."""
        node = self.makers.get(value) if isinstance(value, Value) else None
        return node if node and (node.op in kinds or trait_of(node.op).axes in kinds) else None

    def upsampling(self, value: Value) -> tuple[Node | None, Node | None]:
        """The upsampling that makes a value, and any mask of whole channels after that."""
        node = self.makers.get(value)
        mask = node if node and isinstance(node.op, Site) and node.op.spec.kind in ("channel", "layer") else None
        found = self.maker(mask.args[0] if mask else value, *LINEAR, *NEAREST)
        return found if found and found.inputs[0].numel < value.numel else None, mask


def _undone(r: _Rewriter, node: Node) -> Value | None:
    first = r.maker(node.args[0], Axes.RESHAPED)
    return first.inputs[0] if first and first.inputs[0].shape == node.outputs[0].shape else None


def _one_permutation(r: _Rewriter, node: Node) -> Value | None:
    if (first := r.maker(node.args[0], Axes.PERMUTED)) is None:
        return None
    order = [first.args[1][axis] % len(node.args[1]) for axis in node.args[1]]
    return first.args[0] if order == sorted(order) else r.permute(node, first.args[0], order)


def _examples_first(r: _Rewriter, node: Node) -> Value | None:
    """`nn.MultiheadAttention` multiplies (tokens, examples, channels). Multiply first, and transpose afterwards."""
    flat, (rows, width) = r.maker(node.inputs[-2], Axes.RESHAPED), node.outputs[0].shape
    moved = flat and r.maker(flat.args[0], Axes.PERMUTED)
    if not moved or node.kwargs or moved.args[1][1:2] != [0] or math.prod(moved.outputs[0].shape[:2]) != rows:
        return None
    if any(len(bias.shape) != 1 for bias in node.inputs[:-2]) or not node.inputs[-2].numel:
        return None
    (tokens, examples, *rest), depth = moved.outputs[0].shape, node.inputs[-2].shape[1]
    x = r.permute(node, moved.outputs[0], [1, 0, *range(2, 2 + len(rest))])
    for shape in ((examples, tokens, depth), (rows, depth)):
        x = r.emit(node, aten.view.default, (x, None), shape)
    y = r.emit(node, node.op, (*node.args[:-2], x, node.args[-1]), (rows, width))
    y = r.permute(node, r.emit(node, aten.view.default, (y, None), (examples, tokens, width)), [1, 0, 2])
    return r.emit(node, aten.view.default, (y, None), (rows, width))


def _bias_first(r: _Rewriter, node: Node) -> Value | None:
    """PyTorch adds a linear layer's bias last if its input is not contiguous. Move the bias into the product."""
    x, bias = node.args
    if node.kwargs or not (isinstance(x, Value) and isinstance(bias, Value)) or bias.stored is None:
        return None
    if len(x.shape) < 3 or (bias.shape, bias.type.dtype) != (x.shape[-1:], x.type.dtype):
        return None
    if (moved := r.maker(x, Axes.PERMUTED)) and moved.args[1] == [1, 0, 2]:
        return r.permute(node, r.emit(node, node.op, (moved.args[0], bias), moved.args[0].shape), [1, 0, 2])
    product = (view := r.maker(x, Axes.RESHAPED)) and r.maker(view.args[0], aten.mm.default)
    if not product or product.outputs[0].shape[1:] != bias.shape or len(r.readers.get(x, ())) > 1:
        return None
    y = r.emit(product, aten.addmm.default, (bias, *product.args), product.outputs[0].shape)
    return r.emit(node, aten.view.default, (y, None), x.shape)


def _convolve_first(r: _Rewriter, node: Node) -> Value | None:
    """A 1x1 convolution of an upsampled map, or of a concatenation with such maps, is cheaper on the small ones."""
    x, weight, bias, stride, padding, _, transposed, _, groups = node.args
    shape = node.outputs[0].shape
    if transposed or max(*weight.shape[2:], *stride, groups) > 1 or any(padding):
        return None
    resize, mask = r.upsampling(x)
    if resize is not None:
        small = resize.args[0]
        small = r.emit(mask, mask.op, (small,), small.shape) if mask else small
        y = r.emit(node, node.op, (small, *node.args[1:]), (*shape[:2], *small.shape[2:]))
        return r.emit(resize, resize.op, (y, *resize.args[1:]), shape)
    joined = r.maker(x, aten.cat.default)
    if not joined or joined.args[1] % len(shape) != 1:
        return None
    if any(part.type.dtype != x.type.dtype or len(part.shape) != len(shape) for part in joined.inputs):
        return None
    upsampled = [(part, up) for part in joined.inputs if (up := r.upsampling(part)[0])]
    saved = sum(part.shape[1] * (1 - up.inputs[0].numel / part.numel) for part, up in upsampled)
    if saved < _LEAST_SAVED * len(joined.inputs):
        return None
    total = None
    for part, stop in zip(joined.inputs, itertools.accumulate(part.shape[1] for part in joined.inputs), strict=True):
        own = Value(weight.type._replace(shape=(shape[1], part.shape[1], *weight.shape[2:])))
        sliced = node.doing(aten.slice.Tensor, weight, 1, stop - part.shape[1], stop, 1, outputs=[own])
        r.add(dataclasses.replace(sliced, work=0))
        y = r.emit(node, node.op, (part, own, None if total else bias, *node.args[3:]), shape)
        total = r.emit(node, aten.add.Tensor, (y, total), shape) if total else y
    return total


# Activations that libraries write out as a product, by ATen's names. `...` is the input.
_CUBIC = ("add", ..., ("mul", ("pow", ..., 3), 0.044715))
_WRITTEN_OUT: dict[tuple, tuple[object, dict]] = {
    ("mul", ..., ("sigmoid", ...)): (aten.silu.default, {}),
    ("mul", ("mul", ..., 0.5), ("add", ("tanh", ("mul", _CUBIC, math.sqrt(2 / math.pi))), 1)): (
        aten.gelu.default,
        {"approximate": "tanh"},
    ),
}


def _activation(r: _Rewriter, node: Node) -> Value | None:
    def matches(pattern: object, given: object, inputs: set[object]) -> bool:
        if not isinstance(pattern, tuple):
            inputs.update([given] * (pattern is ...))
            return pattern is ... or pattern == given
        maker = node if given is node.outputs[0] else r.makers.get(given) if isinstance(given, Value) else None
        if not maker or maker.kwargs or (name_of(maker.op), len(maker.args)) != (pattern[0], len(pattern) - 1):
            return False
        return all(matches(part, argument, inputs) for part, argument in zip(pattern[1:], maker.args, strict=True))

    for pattern, (op, options) in _WRITTEN_OUT.items():
        if matches(pattern, y := node.outputs[0], inputs := set[object]()) and len(inputs) == 1:
            (x,) = inputs
            if isinstance(x, Value) and x.type.dtype == y.type.dtype:
                r.add(node.doing(op, x, **options))
                return y
    return None


_RULES: dict[object, Callable[[_Rewriter, Node], Value | None]] = {
    aten.permute.default: _one_permutation,
    aten.mm.default: _examples_first,
    aten.addmm.default: _examples_first,
    aten.add.Tensor: _bias_first,
    aten.mul.Tensor: _activation,
    aten.convolution.default: _convolve_first,
}
