"""Gathers what lies before and after a CPU layer into its two ends."""

import dataclasses
import math
from collections.abc import Collection

import torch

from ..._kernels import Activation
from ..._kernels.cpu.layer import ONES, Affine, End, Layer, Source
from ..._tree import Tree
from .. import functions
from ..graph import Node, Site, Value
from ..traits import activation_of, aten
from .frames import Frame, Frames

_CHEAP = (Activation.RELU, Activation.RELU6, Activation.PRELU)
_NEAREST = [
    getattr(aten, name.format(d)).default
    for d in (1, 2, 3)
    for name in ("upsample_nearest{}d", "_upsample_nearest_exact{}d")
]
ROW_NORMS = (functions.group_norm, functions.instance_norm)


def is_native(node: Node) -> bool:
    """Whether the CPU's kernels take its tensors."""
    values = (*node.inputs, *node.outputs[:1])
    return all(v.type.dtype == torch.float32 and v.type.device.type == "cpu" and v.numel for v in values)


@dataclasses.dataclass(eq=False)
class Draft:
    """A layer in the making. Its operands are frames, norms whose moments it takes, and vectors."""

    graph: Frames
    sampled: Collection[Value]
    taken: set[Node]  # by epilogues
    core: Node
    end: Frame
    examples: int
    fields: dict[str, Tree] = dataclasses.field(default_factory=dict)
    operands: list[Frame | Node | Value] = dataclasses.field(default_factory=list)
    parts: list[Node] = dataclasses.field(default_factory=list)
    mask: Site | None = None
    row_mask: Site | None = None
    _shares: bool = False  # something else reads what the prologue has come to, so it would be computed twice

    def operand(self, value: Frame | Node | Value | None) -> Tree:
        if value is None:
            return None
        self.operands.append(self.graph.back(value)[0] if isinstance(value, Frame) else value)
        return len(self.operands) - 1

    def layer(self) -> Layer:
        return Layer(**self.fields)

    def epilogue(self, bias: Value | None) -> None:
        """Take what follows and has no other reader. A sampled node would make a shared layer run for each."""
        affines = [] if bias is None else [Affine(bias=self.operand(bias))]

        def following() -> tuple[Frame, Node | None]:
            frame, node = self.graph.onward(self.end)
            fits = node is not None and node not in self.taken and len(node.outputs) == 1 and is_native(node)
            same = node is not None and fits and (node.outputs[0] in self.sampled) == (frame.value in self.sampled)
            return frame, node if node is not None and same and node.outputs[0].shape == frame.value.shape else None

        def take(node: Node, frame: Frame) -> tuple[Frame, Node | None]:
            self.taken.add(node)
            self.parts.append(node)
            self.end = Frame(node.outputs[0], frame.axis)
            return following()

        frame, node = following()
        while node and (found := self._affine(node, frame)) and found[0] is frame.value:
            affines.append(self._numbered(found[1]))
            frame, node = take(node, frame)
        rows = frame.axis > 0 and frame.value.shape[0] == self.examples
        if node and isinstance(node.op, Site) and node.op.spec.kind == "layer" and rows:
            self.row_mask = node.op
            frame, node = take(node, frame)
        if node and is_sum(node):
            self.fields["residual"] = self.operand(Frame(node.args[node.args[0] is frame.value], frame.axis))
            frame, node = take(node, frame)
        after = End(tuple(affines))
        if node and self.activates(node, frame) and node.args[0] is frame.value:  # and not PReLU's slope
            after = self.activated(after, node)
            take(node, frame)
        self.fields["after"] = after

    def prologue(self, frame: Frame, start: Node | None = None) -> None:
        """Take what leads to `frame`, back to its sources. `start` is a node that is taken whoever else reads it."""
        size, before, affines, first = self.fields["size"], End(), list[Affine](), frame.value

        def preceding(value: Value, axis: int) -> tuple[Frame, Node | None]:
            frame, shares = self.graph.back(Frame(value, axis))
            node = self.graph.makers.get(frame.value)
            shared = self.end.value in self.sampled and frame.value not in self.sampled
            self._shares |= (shares or shared) and node is not start
            # What a sum reads is in memory anyway.
            cheap = node is start or (node is not None and isinstance(node.op, Site) and value is first)
            stored = shares and not cheap and any(r is None or is_sum(r) for r in self.graph.readers[frame.value])
            return frame, node if node is not None and node not in self.taken and is_native(
                node
            ) and not stored else None

        def take(node: Node, frame: Frame, value: Value | None = None) -> tuple[Frame, Node | None]:
            self.parts.insert(0, node)
            return preceding(value or node.inputs[0], frame.axis)

        def by_rows(frame: Frame) -> bool:
            return frame.axis > 0 and frame.value.shape[0] == self.examples

        def masks(node: Node | None, frame: Frame) -> bool:
            if node is None or not isinstance(node.op, Site) or node.op.spec.centred or not by_rows(frame):
                return False
            kind = node.op.spec.kind
            fits = kind == "layer" or (frame.axis == 1 and (kind != "block" or frame.size == size))
            return fits and (not self._shares or kind in ("layer", "channel") or frame.value is first)

        frame, node = preceding(*frame)
        if node and masks(node, frame):
            self.mask = node.op
            frame, node = take(node, frame)
        if node and by_rows(frame) and (gated := gate_of(node, frame)):
            self.fields["gate"] = self.operand(Frame(gated[1], frame.axis))
            frame, node = take(node, frame, gated[0])
        if node and self.activates(node, frame) and (not self._shares or activation_of(node)[0] in _CHEAP):
            before = self.activated(before, node)
            frame, node = take(node, frame)
            keeps_zero = before.activation not in (Activation.SIGMOID, Activation.HARDSIGMOID)
            if node and self.mask is None and keeps_zero and masks(node, frame):
                self.mask, self.fields["masks_first"] = node.op, True
                frame, node = take(node, frame)
        while node and (found := self._affine(node, frame)):
            affines.insert(0, self._numbered(found[1]))
            frame, node = take(node, frame, found[0])
        if node and (vectors := self._norm(node, frame)) is not None:
            affines.insert(0, self._numbered((None, None, *vectors, 0.0)))
            if node.op in ROW_NORMS:
                self.fields["moments"] = self.operand(node)
            else:
                self.fields |= {"layer_norm": True, "eps": node.args[4]}
            self.parts.insert(0, node)
            sources = [Source(self.operand(Frame(node.inputs[0], frame.axis)), frame.channels)]
        else:
            sources = self._sources(frame, ONES)
        self.fields |= {"sources": tuple(sources), "before": before._replace(affines=tuple(affines))}

    def _sources(self, frame: Frame, repeat: tuple[int, ...]) -> list[Source]:
        """Concatenation and upsampling are only ways to address them."""
        frame = self.graph.back(frame)[0]
        node = self.graph.makers.get(frame.value)
        if node is not None and is_native(node) and frame.axis > 0 and frame.value.shape[0] == self.examples:
            rank, inner = len(frame.value.shape), Frame(node.inputs[0], frame.axis)
            if node.op is aten.cat.default and node.args[1] % rank == frame.axis:
                self.parts.insert(0, node)
                return [source for part in node.inputs for source in self._sources(Frame(part, frame.axis), repeat)]
            if node.op in _NEAREST and frame.axis == 1 and (factors := _factors(node, inner, frame)):
                total = tuple(a * b for a, b in zip(repeat, factors, strict=True))
                if tuple(n * r for n, r in zip(inner.size, total, strict=True)) == self.fields["size"]:
                    self.parts.insert(0, node)
                    return self._sources(inner, total)
        return [Source(self.operand(frame), frame.channels, repeat)]

    def _is_vector(self, value: object, frame: Frame) -> bool:
        if type(value) is not Value or value in self.sampled:
            return False
        axis = frame.axis - len(frame.value.shape) + len(value.shape)
        return value.numel == 1 or (axis >= 0 and value.numel == value.shape[axis] == frame.channels)

    def _affine(self, node: Node, frame: Frame) -> tuple[Value, tuple[Tree, ...]] | None:
        """The node's map, and its mean, variance, weight, bias and eps."""
        if node.op is functions.batch_norm and frame.axis == 1 and not any(v in self.sampled for v in node.inputs[1:]):
            return node.args[0], node.args[1:]
        if node.op in (aten.mul.Tensor, aten.add.Tensor) and not node.kwargs:
            for x, other in (node.args, node.args[::-1]):
                other = (
                    Value.of(torch.tensor(other, dtype=torch.float32, device="cpu"))
                    if type(other) in (int, float)
                    else other
                )
                if type(x) is Value and x.shape == frame.value.shape and self._is_vector(other, frame):
                    return x, (None, None, other, None, 0.0) if node.op is aten.mul.Tensor else (
                        None,
                        None,
                        None,
                        other,
                        0.0,
                    )
        return None

    def _numbered(self, affine: tuple[Tree, ...]) -> Affine:
        return Affine(*map(self.operand, affine[:4]), affine[4])  # type: ignore[call-arg]

    def _norm(self, node: Node, frame: Frame) -> tuple[Tree, ...] | None:
        """The weight and the bias of a norm that takes its statistics from the map."""
        if any(value in self.sampled for value in node.inputs[1:]) or frame.value is not node.outputs[0]:
            return None
        if node.op in ROW_NORMS:
            return node.args[-3:-1] if frame.axis == 1 and frame.value.shape[0] == self.examples else None
        alone = not self._shares and not any(self.graph.readers[value] for value in node.outputs[1:])
        last = (
            node.op is aten.native_layer_norm.default
            and len(node.args[1]) == 1
            and frame.axis == len(frame.value.shape) - 1
        )
        return node.args[2:4] if last and alone else None

    def activates(self, node: Node, frame: Frame) -> bool:
        activation, slope = activation_of(node)
        return bool(activation) and (type(slope) is not Value or self._is_vector(slope, frame))

    def activated(self, end: End, node: Node) -> End:
        activation, slope = activation_of(node)
        if isinstance(slope, Value):
            return end._replace(activation=activation, slopes=self.operand(slope))
        return end._replace(activation=activation, slope=slope or 0.0)


def is_sum(node: Node) -> bool:
    maps = len(node.inputs) == 2 and node.inputs[0].shape == node.inputs[1].shape
    return node.op is aten.add.Tensor and not node.kwargs and maps


def gate_of(node: Node, frame: Frame) -> tuple[Value, Value] | None:
    """The map and the gate of a product with one factor for each row and channel."""
    shape = frame.value.shape
    wanted = tuple(n if axis in (0, frame.axis) else 1 for axis, n in enumerate(shape))
    for x, gate in (node.inputs, node.inputs[::-1]) if node.op is aten.mul.Tensor and len(node.inputs) == 2 else ():
        if (x.shape, gate.shape) == (shape, wanted) and math.prod(wanted) < x.numel:
            return x, gate
    return None


def _factors(node: Node, small: Frame, large: Frame) -> tuple[int, ...] | None:
    """Of an upsampling by whole numbers."""
    factors = tuple(m // n for m, n in zip(large.size, small.size, strict=True))
    scales = zip(node.args[2:], factors[5 - len(large.value.shape) :], strict=True)
    exact = all(n * f == m for m, n, f in zip(large.size, small.size, factors, strict=True))
    return factors if exact and all(scale in (None, factor) for scale, factor in scales) else None
