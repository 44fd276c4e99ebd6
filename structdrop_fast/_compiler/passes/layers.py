"""Turns float32 work on the CPU into the layers of `_kernels.cpu`, which pass channels-last matrices to one another."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence

from ..._kernels.cpu import algorithms
from ..._kernels.cpu.layer import End, Kind, Layer, Source
from ..._tree import Tree
from .. import functions
from ..graph import Node, Site, Value
from ..traits import aten, given_axes, trait_of
from .ends import Draft, is_native, is_sum
from .frames import Frame, Frames, from_matrix, through, to_matrix
from .share import reached

_POOLS = {
    **dict.fromkeys([aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default], Kind.MAXIMUM),
    **dict.fromkeys([aten.avg_pool2d.default, aten.avg_pool3d.default], Kind.AVERAGE),
}
_LINEAR = (aten.addmm.default, aten.mm.default)


@dataclasses.dataclass(frozen=True)
class Native:
    """The op of one layer. Its node's arguments are the operands, and its maps are (examples, cells, channels)."""

    parts: tuple[object, ...]  # the ops that it stands for
    layer: Layer  # without its rows and masks, which lowering gives it
    mask: Site | None = None
    row_mask: Site | None = None
    needed_rows: Site | None = None
    dims: int = 0

    @property
    def sites(self) -> list[Site]:
        return [site for site in (self.mask, self.row_mask) if site is not None]


def layers(nodes: Sequence[Node], outputs: Sequence[Value], sampled: set[Value]) -> list[Node]:
    return _skipping(_emit(outputs, _Finder(nodes, outputs, sampled).drafts()), outputs)


class _Finder:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value], sampled: set[Value]) -> None:
        self._nodes, self._outputs, self._sampled = nodes, outputs, sampled
        self._graph, self._taken = Frames(nodes, outputs), set[Node]()
        self._axes: dict[Value, int] = {}  # of the channels, for values that a layer would leave channels-last

    def drafts(self) -> dict[Node, Draft | None]:
        """The nodes that are still needed, last first, each with the layer that ends in it."""
        cores = [core for node in self._nodes if is_native(node) for core in [self._core(node)] if core is not None]
        self._taken.update(draft.core for draft, _, _ in cores)
        for core, _, bias in reversed(cores):  # of two layers that are added, the later one takes the sum
            if core.fields["kind"] is not Kind.MEAN:
                core.epilogue(bias)
        ends = {draft.end.value: (draft, x) for draft, x, _ in cores}
        wanted, drafts = set(self._outputs), dict[Node, Draft | None]()
        for node in reversed(self._nodes):
            if node.outputs and wanted.isdisjoint(node.outputs) and not getattr(node.op, "has_effects", False):
                continue
            draft = None
            if node.outputs and node.outputs[0] in ends:
                draft, frame = ends[node.outputs[0]]
                if draft.fields["kind"] is not Kind.MEAN:
                    draft.prologue(frame)
            elif node.outputs and node.outputs[0] in self._axes and node not in self._taken and is_native(node):
                draft = self._map(node)
            drafts[node] = draft
            for x in node.inputs if draft is None else draft.operands:
                wanted.add(
                    x.value if isinstance(x, Frame) else _normalised(self._graph, x).value if isinstance(x, Node) else x
                )
        return drafts

    def _draft(self, node: Node, end: Frame, examples: int, kind: Kind, size: tuple[int, ...], **fields: Tree) -> Draft:
        fields = {"kind": kind, "size": size, "out_size": end.size, "out_channels": end.channels} | fields
        return Draft(self._graph, self._sampled, self._taken, node, end, examples, fields, parts=[node])

    def _core(self, node: Node) -> tuple[Draft, Frame, Value | None] | None:
        """A convolution, a linear layer, a pooling or a mean, with its input and bias. Others pass the axis on."""
        x = node.inputs[0] if node.inputs else None
        core = None
        if node.op is aten.convolution.default and self._sampled.isdisjoint(node.inputs[1:]):
            core = self._convolution(node)
        elif node.op in _LINEAR and not node.kwargs:
            core = self._linear(node)
        elif node.op in _POOLS and x is not None and self._axes.get(x) == 1:
            core = self._pooling(node)
        elif node.op is aten.mean.dim and x is not None and self._axes.get(x):
            core = self._mean(node, Frame(x, self._axes[x]))
        if core is not None:
            self._axes[node.outputs[0]] = core[0].end.axis
        for x in [value for value in node.inputs if value in self._axes and node.outputs and core is None]:
            y, later = node.outputs[0], through(node, Frame(x, self._axes[x]))
            if later is not None or (len(y.shape) == len(x.shape) and not trait_of(node.op).free):
                self._axes.setdefault(y, self._axes[x] if later is None else later.axis)
        return core

    def _windowed(self, node: Node, kind: Kind, **fields: Tree) -> tuple[Draft, Frame] | None:
        x, y, dims = Frame(node.inputs[0], 1), Frame(node.outputs[0], 1), len(node.outputs[0].shape) - 2
        for name in ("taps", "stride", "dilation", "padding"):
            given = list(fields[name]) * (dims if len(fields[name]) == 1 else 1)
            fields[name] = (*[int(name != "padding")] * (3 - dims), *given)
        pad = self._graph.makers.get(x.value)
        draft = self._draft(node, y, x.value.shape[0], kind, x.size, **fields)
        if pad and pad.op is aten.constant_pad_nd.default and kind is Kind.DIRECT and not fields["transposed"]:
            amounts = [*pad.args[1], 0, 0, 0, 0, 0, 0][:6]
            if pad.args[2] == 0 and len(pad.args[1]) <= 2 * dims and min(amounts) >= 0:  # as in TensorFlow's "same"
                x, padding = (
                    Frame(pad.inputs[0], 1),
                    tuple(map(sum, zip(fields["padding"], amounts[4::-2], strict=True))),
                )
                draft.fields |= {"size": x.size, "padding": padding}
        if not x.value.numel or algorithms.unsupported(Layer(sources=(Source(0, x.channels),), **draft.fields)):
            return None
        return draft, x

    def _convolution(self, node: Node) -> tuple[Draft, Frame, Value | None] | None:
        _, weight, bias, stride, padding, dilation, transposed, _, groups = node.args
        window = {"taps": weight.shape[2:], "stride": stride, "dilation": dilation, "padding": padding}
        if len(weight.shape) > 5 or not (
            found := self._windowed(node, Kind.DIRECT, transposed=transposed, groups=groups, **window)
        ):
            return None
        found[0].fields |= {"weight": found[0].operand(weight), "in_axis": int(not transposed)}
        return *found, bias

    def _pooling(self, node: Node) -> tuple[Draft, Frame, None] | None:
        x, taps, stride, padding, *options = node.args
        kind, (dilation, even) = _POOLS[node.op], (options[0], True)
        if kind is Kind.AVERAGE:
            dilation, even = [1], not options[0] and (options[1] or not any(padding)) and options[2] is None
        batched = len(x.shape) == (5 if "3d" in node.op.name() else 4)
        if not (even and batched) or any(self._graph.readers[value] for value in node.outputs[1:]):
            return None
        found = self._windowed(node, kind, taps=taps, stride=stride or taps, dilation=dilation, padding=padding)
        return found and (*found, None)

    def _linear(self, node: Node) -> tuple[Draft, Frame, Value | None] | None:
        *bias, x, weight = node.inputs
        if not self._sampled.isdisjoint([weight, *bias]) or any(b.shape != weight.shape[1:] for b in bias):
            return None
        if (
            x not in self._sampled and x.shape[0] < 16 and weight.numel > 1 << 16
        ):  # packing would cost more than the product
            return None
        whole = self._graph.back(Frame(x, 1))[0]
        examples = whole.value.shape[0] if whole.axis else x.shape[0]
        size = (1, 1, x.shape[0] // examples)
        draft = self._draft(node, Frame(node.outputs[0], 1), examples, Kind.DIRECT, size, out_size=size, in_axis=0)
        draft.fields["weight"] = draft.operand(weight)
        return draft, Frame(x, 1), bias[0] if bias else None

    def _mean(self, node: Node, x: Frame) -> tuple[Draft, Frame, None] | None:
        if {*given_axes(node)} != {*range(1, len(x.value.shape))} - {x.axis}:
            return None
        draft = self._draft(
            node, Frame(node.outputs[0], x.axis if node.args[2] else 1), x.value.shape[0], Kind.MEAN, x.size
        )
        draft.fields["sources"] = (Source(draft.operand(x), x.channels),)
        return draft, x, None

    def _map(self, node: Node) -> Draft | None:
        """A prologue, or a sum after one, that no other layer takes."""
        y = Frame(node.outputs[0], self._axes[node.outputs[0]])
        if y.axis == 0 or trait_of(node.op).free:
            return None
        draft = self._draft(node, y, y.value.shape[0], Kind.MAP, y.size)
        x, draft.parts, made = y, [], self._graph.makers.get(node.inputs[0])
        if (
            made
            and is_sum(made)
            and made not in self._taken
            and self._graph.readers[made.outputs[0]] == [node]
            and draft.activates(node, y)
        ):
            draft.fields["after"], draft.parts, node = draft.activated(End(), node), [node], made
        if is_sum(node):  # the prologue goes to the side that only this sum reads
            first, second = sorted(
                node.inputs, key=lambda v: (len(self._graph.readers[v]), self._graph.makers.get(v) in self._taken)
            )
            x, draft.fields["residual"] = Frame(first, y.axis), draft.operand(Frame(second, y.axis))
            draft.parts.insert(0, node)
        draft.prologue(x, node)
        return draft if draft.parts else None


def _normalised(graph: Frames, norm: Node) -> Frame:
    return graph.back(Frame(norm.inputs[0], 1))[0]


def _emit(outputs: Sequence[Value], drafts: dict[Node, Draft | None]) -> list[Node]:
    """A layer's result becomes a tensor of the model's shape only where something else needs that."""
    emitted: list[Node] = []
    matrices: dict[object, Value] = {}
    pending: dict[Value, list[Node]] = {}

    def need(values: Sequence[Value]) -> None:
        for value in values:
            emitted.extend(pending.pop(value, ()))

    def operand(x: Frame | Node | Value, draft: Draft) -> Value:
        if isinstance(x, Value):
            need([x])
            return x
        if (x, draft.examples) not in matrices and isinstance(x, Frame):
            need([x.value])
            emitted.extend(to_matrix(x, draft.examples, draft.core))
            matrices[x, draft.examples] = emitted[-1].outputs[0]
        elif (x, draft.examples) not in matrices and isinstance(x, Node):
            source = operand(_normalised(draft.graph, x), draft)
            (examples, cells, channels), eps = source.shape, x.args[-1]
            groups = x.args[1] if x.op is functions.group_norm else channels
            layer = Layer(
                Kind.MOMENTS, (Source(0, channels),), (1, 1, cells), (1, 1, 2), channels, groups=groups, eps=eps
            )
            matrices[x, examples] = source.resized((examples, 2, channels))
            emitted.append(x.doing(Native((aten.var_mean.correction,), layer), source, outputs=[matrices[x, examples]]))
        return matrices[x, draft.examples]

    for node, draft in reversed(drafts.items()):
        if draft is None:
            need(node.inputs)
            emitted.append(node)
            continue
        operands, layer = [operand(x, draft) for x in draft.operands], draft.layer()
        matrix = draft.end.value.resized((draft.examples, math.prod(layer.out_size), layer.out_channels))
        op = Native(
            tuple(part.op for part in draft.parts),
            layer,
            draft.mask,
            draft.row_mask,
            dims=len(draft.core.outputs[0].shape) - 2,
        )
        emitted.append(
            Node(op, tuple(operands), {}, (matrix,), draft.core.call, node.time, sum(p.work for p in draft.parts))
        )
        matrices[draft.end, draft.examples], pending[draft.end.value] = (
            matrix,
            from_matrix(matrix, draft.end, draft.core),
        )
    need(outputs)
    return emitted


def _skipping(nodes: list[Node], outputs: Sequence[Value]) -> list[Node]:
    """A layer need not compute the rows that a layer mask discards on every way from it.

    A shared layer computes them all, since each sample discards other ones.
    """
    wishes: dict[Value, set[Site | None]] = defaultdict(set, {value: {None} for value in outputs})
    result, sampled = [], reached(nodes)
    for node in reversed(nodes):
        site, residual = None, None
        if isinstance(node.op, Native) and node.outputs[0] in sampled:
            rows = wishes[node.outputs[0]]
            node = dataclasses.replace(
                node, op=dataclasses.replace(node.op, needed_rows=next(iter(rows)) if len(rows) == 1 else None)
            )
            site, residual = node.op.row_mask or node.op.needed_rows, node.op.layer.residual
        for at, value in enumerate(node.inputs):
            wishes[value].add(node.op.needed_rows if at == residual else site)
        result.append(node)
    return result[::-1]
