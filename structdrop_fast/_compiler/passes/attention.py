"""Finds attention: `scaled_dot_product_attention`, or its products, softmax and dropout written out."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._ir.cores import Attention, Heads
from ..._ir.ops import FusedOp, Input
from ..._ir.steps import Store
from .. import functions
from ..graph import Node, Site, Value
from ..traits import Axes, aten, given_axes, trait_of
from .builder import Builder, Candidate, NoMatch, require
from .strided import Strided

_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)


class _Operand(NamedTuple):
    heads: Heads
    value: Value
    scale: float = 1.0  # the number that the model multiplies it by


def attention(b: Builder, node: Node) -> Candidate:
    """For the last node of the pattern. The op's result is (examples, queries, heads * width). Raises `NoMatch`."""
    if node.op is not functions.attention:
        return _written_out(b, node)
    q, k, v, bias, causal, scale = node.args
    require(len(q.shape) == 4 and q.shape[0] == k.shape[0] == v.shape[0])
    if bias is not None and bias.type.dtype == torch.bool:
        bias = b.emit(node, functions.as_bias, (bias, q.type.dtype, 0.0, -math.inf), bias.shape, q.type.dtype)
    operands = [_operand(b, node, x, x.shape, x is q) for x in (q, k, v)]
    scale, shape = q.shape[-1] ** -0.5 if scale is None else scale, (*q.shape[:3], k.shape[2])
    return _op(b, node, operands, shape, bias, scale, causal=bool(causal), safe=True)


def _written_out(b: Builder, node: Node) -> Candidate:
    """Walks back from the product with V: through the dropout, the softmax, biases and scales, to that of Q and K."""
    dtype = node.outputs[0].type.dtype
    reals = {dtype, torch.promote_types(dtype, torch.float32)}  # a half type's scores may be float32, as a kernel's are
    maker = functools.partial(_maker, b, reals)
    softmax, site, shape = _before_dropout(maker, maker(node.args[0]))
    require(softmax.op in _SOFTMAXES and given_axes(softmax) == [len(softmax.outputs[0].shape) - 1])
    require(len(shape) > 2 and shape[-2:] == node.args[0].shape[1:] and shape[-1] == softmax.outputs[0].shape[-1])
    shape = (shape[0], math.prod(shape[1:-2]), *shape[-2:])

    last, scale, bias, fills, by_head = maker(softmax.args[0]), 1.0, None, False, None
    while last.op is not aten.bmm.default:
        require(last.inputs)
        (scores, *others), result, unscaled = last.inputs, last.outputs[0], scale == 1 and by_head is None
        if last.op is aten.baddbmm.default:
            require(unscaled and not fills and last.kwargs.get("beta", 1) == 1)
            bias, scale = _with_bias(b, last, bias, last.args[0], shape), last.kwargs.get("alpha", 1)
            break
        if (factor := _factor(last)) is not None:
            scale *= factor
        else:
            require(unscaled and not last.kwargs and len(others) == 1)
            other = others[0]
            if last.op is aten.masked_fill.Scalar:
                require(bias is None and last.args[2] != 0)
                dtype, fills = result.type.dtype, True
                bias = b.emit(last, functions.as_bias, (other, dtype, last.args[2], 0.0), other.shape, dtype)
                bias = _with_bias(b, last, None, bias, shape)
            elif last.op is aten.mul.Tensor:  # a learned temperature, as in Swin V2
                require(result.shape == shape and math.prod(other.shape[-2:]) == 1 and other not in b.sampled)
                require(other.type.dtype == result.type.dtype)
                by_head = other
            else:
                require(last.op is aten.add.Tensor and not fills)
                scores, other = (other, scores) if other in b.sampled or scores.shape != result.shape else last.inputs
                bias = _with_bias(b, last, bias, other, shape)
        require(scores.shape == result.shape and {scores.type.dtype, result.type.dtype} <= reals)
        last = maker(scores)
    require(last.outputs[0].shape == node.args[0].shape)
    (q, k), v = last.inputs[-2:], node.args[1]
    queries = (*shape[:3], q.shape[-1])
    if by_head is not None:
        q = b.emit(node, aten.mul.Tensor, (b.emit(node, aten.view.default, (q,), queries), by_head), queries)
    operands = [
        _operand(b, node, q, queries, whole_tokens=True, scaled=True),
        _operand(b, node, k, (*shape[:2], *k.shape[1:]), scaled=True, transposed=True),
        _operand(b, node, v, (*shape[:2], *v.shape[1:])),
    ]
    mask, safe = site and site.op.mask(site.outputs[0].shape, b.key, 1), softmax.op is aten._safe_softmax.default
    return _op(b, node, operands, shape, bias, scale, fills=fills, safe=safe, mask=mask)


def _maker(b: Builder, reals: set[torch.dtype], value: Value) -> Node:
    """The node that makes a value which nothing else reads, past any reshapes, and casts among `reals`."""
    maker = b.graph.makers.get(value)
    if maker is None or len(b.graph.readers[value]) != 1:
        raise NoMatch
    of_einsum = maker.op is aten.permute.default and maker.args[1] == [0, 1, 2, 4, 3] and value.shape[4] == 1
    passes = of_einsum or _casts(maker, reals) or trait_of(maker.op).axes is Axes.RESHAPED
    return _maker(b, reals, maker.inputs[0]) if passes else maker


def _casts(node: Node, dtypes: set[torch.dtype]) -> bool:
    types = [x.type for x in (*node.inputs, *node.outputs)]
    return node.op is aten._to_copy.default and all(x.dtype in dtypes and x.device == types[0].device for x in types)


def _before_dropout(maker: Callable[[Value], Node], last: Node) -> tuple[Node, Node | None, tuple[int, ...]]:
    """If `last` ends a dropout of attention's weights: the node before it, its mask's node, and the weights' shape."""
    if last.op is aten.permute.default:  # attention's own stream counts over (examples, keys, queries, heads)
        order, site = [axis % len(last.args[1]) for axis in last.args[1]], maker(last.args[0])
        require(isinstance(site.op, Site) and site.op.spec.kind == "attention")
        first = maker(site.args[0])
        require(first.op is aten.permute.default and order == first.args[1] == [0, *range(len(order) - 1, 0, -1)])
        return maker(first.args[0]), site, first.inputs[0].shape
    if isinstance(last.op, Site):
        require(last.op.spec.kind == "element" and len(last.outputs[0].shape) == 4 and not last.op.spec.count_kept)
        return maker(last.args[0]), last, last.outputs[0].shape
    return last, None, last.outputs[0].shape


def _op(
    b: Builder,
    node: Node,
    operands: list[_Operand],
    shape: tuple[int, ...],
    bias: Value | None,
    scale: float,
    **options: Any,
) -> Candidate:
    """`shape` is that of the scores: (examples, heads, queries, keys)."""
    (examples, _, queries, keys), (q, k, v), like = shape, operands, node.outputs[0].type
    if bias is not None:
        require(bias not in b.sampled)
        operands = [*operands, _operand(b, node, b.emit(node, aten.expand.default, (bias,), shape), shape)]
        options |= {"bias": operands[3].heads, "bias_dtype": operands[3].value.type.dtype}
        require(operands[3].heads.number == shape[1])
    require(all(x.value.type[2:] == like[2:] for x in (q, k, v)) and operands[-1].value.type.device == like.device)
    core = Attention(q.heads, k.heads, v.heads, keys, scale * q.scale * k.scale, **options)
    source = Input(q.heads.floats // queries, like.dtype, q.heads.sampled)
    op = FusedOp((source,), (queries,), examples, like.device, (), core, (Store(like.dtype),))
    return op, tuple(x.value for x in operands)


def _factor(node: Node) -> float | None:
    """The number that a node multiplies by."""
    number = node.args[1] if len(node.args) == 2 and isinstance(node.args[1], (int, float)) and not node.kwargs else 0
    if number and node.op in (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar):
        return 1 / number if "div" in node.op.name() else number
    return None


def _with_bias(b: Builder, at: Node, bias: Value | None, more: Value, shape: tuple[int, ...]) -> Value:
    """`bias + more`, to broadcast over (examples, heads, queries, keys). `more` does so over the result of `at`."""
    require(more not in b.sampled and more.type.dtype.is_floating_point)
    require(bias is None or bias.type.dtype == more.type.dtype == at.outputs[0].type.dtype)
    if at.outputs[0].shape != shape:
        more = b.emit(at, aten.view.default, (b.emit(at, aten.expand.default, (more,), at.outputs[0].shape),), shape)
    if bias is None:
        return more
    return b.emit(at, aten.add.Tensor, (bias, more), torch.broadcast_shapes(bias.shape, more.shape))


def _operand(
    b: Builder, at: Node, value: Value, shape: tuple[int, ...], whole_tokens: bool = False, scaled: bool = False,
    transposed: bool = False,
) -> _Operand:  # fmt: skip
    """A value as (examples, heads, tokens, width), or those last two `transposed`: where it lies, or else a copy."""
    order = [0, 1, 3, 2] if transposed else [0, 1, 2, 3]
    source, scale = _source(b, value, scaled, at.outputs[0].type.dtype)
    view, sizes = source.reshaped(shape), [shape[axis] for axis in order]
    heads = view and _heads(view.permuted(order), sizes)
    if not heads or (whole_tokens and (heads.floats % sizes[2] or heads.number != sizes[1] or not heads.by_example)):
        dense = b.emit(at, aten.permute.default, (b.emit(at, aten.view.default, (value,), shape), order), sizes)
        source, scale, heads = Strided.of(dense), 1.0, _heads(Strided.of(dense), sizes)
    assert heads is not None
    root, sampled = source.root, value in b.sampled
    require(heads.by_example or not sampled)
    if heads.by_example and root.shape[:1] != shape[:1]:
        root = b.emit(at, aten.view.default, (root,), (shape[0], heads.floats))
    return _Operand(heads._replace(sampled=sampled), root, scale)


def _source(b: Builder, value: Value, scaled: bool, dtype: torch.dtype) -> tuple[Strided, float]:
    """Back through views, casts up from `dtype` and, if `scaled`, products with numbers, which the op's scale takes."""
    maker = b.makers.get(value)
    if maker and value.type.dtype.itemsize > dtype.itemsize and _casts(maker, {dtype, torch.float32}):
        return _source(b, maker.inputs[0], scaled, dtype)
    if maker and scaled and (factor := _factor(maker)) and maker.inputs[0].type.dtype == value.type.dtype:
        view, scale = _source(b, maker.inputs[0], scaled, dtype)
        return view, scale * factor
    if maker and maker.inputs and trait_of(maker.op).free:
        view, scale = _source(b, maker.inputs[0], scaled, dtype)
        if (own := view.through(maker, value)) is not None:
            return own, scale
    return b.views.get(value) or Strided.of(value), 1.0


def _heads(view: Strided, shape: list[int]) -> Heads | None:
    examples, heads, tokens, width = view.axes
    by_example = examples != ((shape[0], 0),)
    floats = view.root.numel // (shape[0] if by_example else 1)
    heads = heads[:1] if len(heads) == 2 and not heads[1][1] else heads  # each serves several heads of the queries
    rows_fit = not by_example or (examples in ((), ((shape[0], floats),)) and floats * shape[0] == view.root.numel)
    if not rows_fit or len(heads) > 1 or len(tokens) > 1 or width not in ((), ((shape[3], 1),)):
        return None
    (count, head_step), (_, token_step) = (*heads, (1, 0))[0], (*tokens, (1, 0))[0]
    found = Heads(floats, view.offset, count, head_step, token_step, shape[3], by_example=by_example)
    return found if found.fits(shape[2]) else None
