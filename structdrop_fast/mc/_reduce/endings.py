"""Reads from a recorded pass what each output holds, such as logits or a softmax, and where its classes lie."""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from ... import _tree
from ..._compiler.functions import OnCopies
from ..._compiler.graph import Node, Site, Trace, Value, name_of
from ..._compiler.traits import named_arguments

# RECTIFIED: logits after a ReLU or a square. POSITIVE: after softplus or exp. MASK: floats made of integers alone.
Kind = enum.Enum("Kind", "LOGITS RECTIFIED INPUT LOG_SOFTMAX LOG_SIGMOID SOFTMAX SIGMOID POSITIVE MASK UNKNOWN")
LOGITS, RECTIFIED, INPUT, LOG_SOFTMAX, LOG_SIGMOID, SOFTMAX, SIGMOID, POSITIVE, MASK, UNKNOWN = Kind
LOGIT_KINDS = frozenset([LOGITS, RECTIFIED, INPUT, LOG_SOFTMAX, LOG_SIGMOID])

# A run of the row-major index, which no reshape changes: axis 1 of (2, 3, 4) is (4, 12).
Span = tuple[int, int]


class Ending(NamedTuple):
    kind: Kind = UNKNOWN
    axes: tuple[int, ...] = ()  # those that the last softmax ran over, or that the last layer wrote its features on
    ranked: bool = False  # its entries were picked by a ranking that varies with the sample, as a detector's boxes are


def _table(**rows: str) -> dict[str, Kind]:
    return {name: Kind[kind] for kind, names in rows.items() for name in names.split()}


# Ops are named as in ATen, without the underscores at their ends.
_RESULTS = _table(
    SOFTMAX="softmax safe_softmax",
    LOG_SOFTMAX="log_softmax",
    SIGMOID="sigmoid hardsigmoid",
    LOG_SIGMOID="log_sigmoid_forward",
    POSITIVE="softplus",
    LOGITS="logit native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm miopen_batch_norm "
    "native_batch_norm_legit_no_training gelu silu mish hardswish leaky_relu prelu_kernel glu",
    UNKNOWN="var std var_mean std_mean linalg_vector_norm",
)
_INVERSES = {("exp", LOG_SOFTMAX): SOFTMAX, ("exp", LOG_SIGMOID): SIGMOID, ("log1p", POSITIVE): POSITIVE}
_INVERSES |= {("log", SOFTMAX): LOG_SOFTMAX, ("log", SIGMOID): LOG_SIGMOID}
_LAYERS = {f"drop_conv{n}d": 1 for n in "123"}
_LAYERS |= {"convolution": 1, "embedding": -1, "linear": -1, "recurrent": -1, "mkldnn_rnn_layer": -1}
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_RESHAPES = ("view", "unsafe_view", "reshape_alias", "squeeze", "unsqueeze")
_JOINS = ("cat", "stack", "where", "scatter", "index_put", "index_add")  # each value comes from one of the operands
_SCALINGS = ("add", "mul", "div", "lerp", "addcmul", "clone", "masked_fill", "nan_to_num", "minimum", "copy")
_RECTIFIERS = ("relu", "abs", "pow", "elu", "celu", "maximum", "clamp", "clamp_min", "clamp_max", "hardtanh")


def endings(trace: Trace) -> tuple[Ending, ...]:
    """For each tensor of the model's output. A pass that could not be recorded gives none."""
    flow, found = _Flow(trace), []
    for y in _tree.leaves(trace.root.result):
        if isinstance(y, Value):
            found.append(Ending(flow.kind(y), tuple(axis for axis in flow.axes(y) if axis), y in flow.ranked))
        elif isinstance(y, Tensor):  # sparse or quantised
            found.append(Ending())
    return tuple(found)


class _Flow:
    """Follows the kind of each value, and its axes of features, from the inputs through every node."""

    def __init__(self, trace: Trace) -> None:
        self._kinds = dict.fromkeys(trace.inputs, INPUT)
        self._spans: dict[Value, set[Span]] = {}
        self._producers: dict[Value, Node] = {}
        self._data = set(trace.inputs)  # the values that depend on an input, as weights do not
        self._sampled: set[Value] = set()  # those that depend on a mask
        self.ranked: set[Value] = set()  # indices from a ranking of sampled values, and the entries that they pick
        for node in trace.nodes:
            data = [x for x in node.inputs if x in self._data]
            # Weights and padding masks leave a kind as it is: `0.3 * softmax * mask` is still a softmax.
            operands = [x for x in data if self.kind(x) is not MASK] or data or node.inputs
            name = name_of(node.op).strip("_")
            if name == "copy" or (name == "scatter" and node.inputs[1].numel == node.inputs[0].numel):
                operands = node.inputs[1:2]  # the first input is overwritten whole
            for y in node.outputs if operands else ():
                self._kinds[y], self._spans[y] = self._follow(node, name, operands, y)
                self._producers[y] = node
                self.ranked.update([y] if self._is_ranked(node, name, operands, y) else ())
            if isinstance(node.op, Site) or not self._sampled.isdisjoint(node.inputs):
                self._sampled.update(node.outputs)
            self._data.update(node.outputs if data else ())

    def kind(self, x: Value) -> Kind:
        if not x.type.dtype.is_floating_point:
            return MASK
        return self._kinds.get(x, LOGITS if isinstance(x.stored, nn.Parameter) else UNKNOWN)

    def axes(self, x: Value) -> list[int]:
        """The axes that hold features alone. An axis of size 1 counts only for a layer with one feature."""
        return [
            axis
            for axis, (low, high) in enumerate(_span(x, axis) for axis in range(len(x.shape)))
            if any(low % a == b % high == 0 and (low == high) == (a == b) for a, b in self._spans.get(x, ()))
        ]

    def _follow(self, node: Node, name: str, operands: list[Value], y: Value) -> tuple[Kind, set[Span]]:
        x = operands[0]
        if isinstance(node.op, OpOverload) and node.op.namespace not in ("aten", "structdrop"):
            return UNKNOWN, set()
        if name in _LAYERS or name in _PRODUCTS:
            return self._layer(node, name, x, y)
        if name in ("softmax", "safe_softmax", "log_softmax"):
            return _RESULTS[name], {_span(y, node.args[1])}
        if name == "cat" and self._are_complements(node.inputs):
            return SOFTMAX, {_span(y, node.args[1])}
        if name == "div" and (total := self._source(operands[-1], "sum")) and total.inputs == [x] != operands:
            return SOFTMAX, {_span(y, axis) for axis in total.args[1] or ()} if total.args[1:] else set()
        pointwise = torch.Tag.pointwise in getattr(node.op.op if isinstance(node.op, OnCopies) else node.op, "tags", ())
        operands = operands if pointwise or name in _JOINS else operands[:1]
        kind = self._kind(node, name, operands, pointwise)
        spans = [self._moved(node, name, x, y, pointwise or name == "expand") for x in operands]
        deciding = [own for x, own in zip(operands, spans, strict=True) if self.kind(x) is kind and own]
        return kind, set().union(*(deciding or spans))

    def _layer(self, node: Node, name: str, x: Value, y: Value) -> tuple[Kind, set[Span]]:
        # Without a bias, a layer on probabilities may be a blur or a map of classes, and so give probabilities.
        kind = UNKNOWN if self.kind(x) in (SOFTMAX, SIGMOID) and len(node.inputs) == 2 else LOGITS
        if name in _LAYERS or len(node.inputs) < 2:
            return kind, {_span(y, _LAYERS.get(name, -1))}
        left, right = node.inputs[-2:]
        sides = {-2: left, -1: right}  # the axis of the result that each operand gives
        if left in self._data and right in self._data:
            kept = [axis for axis, side in sides.items() if axis % len(side.shape) in self.axes(side)]
            kinds = {self.kind(left), self.kind(right)}
            return _merged(kinds) if kinds & {SOFTMAX, SIGMOID} else LOGITS, {_span(y, axis) for axis in kept}
        axis, x, inner = (-2, right, -2) if right in self._data else (-1, left, -1)
        resizes = self.kind(sides[axis]) is UNKNOWN and self._spans.get(x) and inner % len(x.shape) not in self.axes(x)
        return kind, set() if resizes else {_span(y, axis)}  # a fixed matrix across space, not across features

    def _kind(self, node: Node, name: str, operands: list[Value], pointwise: bool) -> Kind:
        kind = _merged(map(self.kind, operands), name in _JOINS)
        numbers = [a for a in node.args[1:] if isinstance(a, (int, float))]
        if name in _RESULTS or (name, kind) in _INVERSES:
            return _RESULTS.get(name) or _INVERSES[name, kind]
        if name == "exp":  # exp(0.5 * log_variance) is a standard deviation
            halves = [self._source(operands[0], op, number) for op, number in (("mul", 0.5), ("div", 2))]
            return UNKNOWN if any(halves) else POSITIVE
        if kind is MASK:
            return kind
        if name == "div" and operands[-1] is node.args[1] and operands[-1] in self._data:
            return UNKNOWN
        if name in _RECTIFIERS or (name == "mul" and node.args[0] is node.args[1]):
            if kind not in LOGIT_KINDS:
                return UNKNOWN if name == "pow" and numbers != [2] else kind
            if name == "clamp_max" or (name in ("clamp", "hardtanh") and node.args[2] is not None):
                return UNKNOWN if not numbers or min(numbers) >= 0 else kind  # as in clamp(0, 1)
            return kind if min(numbers, default=0) < 0 else RECTIFIED
        if name in ("sub", "rsub", "neg"):
            complement = name == "rsub" and numbers[:1] == [1] and kind in (SOFTMAX, SIGMOID)
            return SIGMOID if complement else kind if kind in (LOGITS, RECTIFIED, INPUT) else UNKNOWN
        if (
            kind is POSITIVE
            and pointwise
            and (min(numbers, default=0) < 0 or (name == "add" and len(operands) < len(node.inputs)))
        ):
            return UNKNOWN  # `low + softplus(y - low)` bounds a log-variance
        return UNKNOWN if pointwise and name not in (*_SCALINGS, *_JOINS) else kind

    def _moved(self, node: Node, name: str, x: Value, y: Value, broadcasts: bool) -> set[Span]:
        """Where the features of `x` lie in `y`. A softmax that has lost or gained classes is no distribution."""
        turns = name in ("permute", "transpose", "t", "window", "scatter")
        if name in _RESHAPES or (x.shape == y.shape and not turns):
            return self._spans.get(x, set())
        places = _places(node, name, x, y)
        whole = broadcasts or self.kind(x) is SOFTMAX
        moved = [(axis, places[axis]) for axis in self.axes(x) if axis in places]
        return {_span(y, new) for old, new in moved if not whole or x.shape[old] == y.shape[new]}

    def _is_ranked(self, node: Node, name: str, operands: list[Value], y: Value) -> bool:
        """A layer, a sum or a product with other values ends it, so a mixture of the best experts is not ranked."""
        if name in ("topk", "sort", "nms") and self.kind(y) is MASK and not self._sampled.isdisjoint(node.inputs):
            return name == "nms" or (
                node.args[1] > 1 if name == "topk" else True in (*node.args[2:], node.kwargs.get("descending"))
            )
        if self.kind(y) is MASK or name in ("gather", "index", "index_select", "cat"):
            return not self.ranked.isdisjoint(node.inputs)
        return self.ranked.issuperset(operands) and name not in (*_LAYERS, *_PRODUCTS, "sum", "mean", "amax", "max")

    def _source(self, x: Value, name: str, *numbers: float) -> Node | None:
        """The node that made `x`, if it is this op with these numbers after its first argument."""
        node = self._producers.get(x)
        fits = node is not None and name_of(node.op).strip("_") == name
        return node if node and fits and node.args[1 : 1 + len(numbers)] == numbers else None

    def _are_complements(self, parts: list[Value]) -> bool:
        """As in `cat([1 - p, p], 1)`."""
        pairs = (parts, parts[::-1]) if len(parts) == 2 else ()
        return any(self.kind(q) is SIGMOID and (n := self._source(q, "rsub", 1)) and n.inputs == [p] for q, p in pairs)


def _span(x: Value, axis: int) -> Span:
    sizes = [max(1, size) for size in x.shape[axis:]]
    return math.prod(sizes[1:]), math.prod(sizes)


def _merged(kinds: Iterable[Kind], side_by_side: bool = False) -> Kind:
    """Of several operands: a gate times logits is logits, and a gate times a softmax is a softmax."""
    found = set(kinds)
    if len(found) == 1 or found == {SOFTMAX, SIGMOID}:
        return SOFTMAX if SOFTMAX in found else found.pop()
    if found <= LOGIT_KINDS or (found & {LOGITS, RECTIFIED} and not side_by_side):
        return RECTIFIED if RECTIFIED in found and LOGITS not in found else LOGITS
    return UNKNOWN


def _places(node: Node, name: str, x: Value, y: Value) -> dict[int, int]:
    """From axes of the operand `x` to those of the result `y`."""
    rank = len(x.shape)
    order: Sequence[int] = range(rank)  # the axis of `x` that each axis of `y` comes from
    if name == "permute":
        order = [axis % rank for axis in node.args[1]]
    elif name in ("transpose", "t") and rank > 1:
        a, b = (axis % rank for axis in node.args[1:] or (0, 1))
        order = [{a: b, b: a}.get(axis, axis) for axis in order]
    elif name in ("window", "scatter") and not isinstance(node.op, OpOverload):  # views into one storage
        whole, view = node.args[-3:-1]
        old, new = (whole, view) if name == "window" else (whole if x is node.args[0] else view, whole)
        steps = {(step, size > 1): axis for axis, (size, step) in enumerate(zip(old.shape, old.strides, strict=True))}
        order = [steps.get((step, size > 1), -1) for size, step in zip(new.shape, new.strides, strict=True)]
    elif len(y.shape) != rank:
        gone = named_arguments(node.op, node.args, {}).get("dim") if isinstance(node.op, OpOverload) else None
        if gone is None or len(y.shape) > rank:  # broadcasting or indexing, which keep the last axes
            shift = len(y.shape) - rank
            return {axis: axis + shift for axis in order if x.shape[axis:] == y.shape[axis - rank :]}
        order = [axis for axis in order if axis not in [a % rank for a in ([gone] if isinstance(gone, int) else gone)]]
    return {axis: place for place, axis in enumerate(order[: len(y.shape)])}
