"""A fused op as the C++ kernels take it: its steps in a fixed order, and every size on three axes."""

import enum
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._ir.activations import ACTIVATIONS
from ..._ir.cores import Attention, Conv, MatMul, Mean, Pool, Size, three_axes
from ..._ir.formats import EXACT, FORMATS
from ..._ir.ops import FusedOp, Resize
from ..._ir.steps import Activate, Add, Drop, Multiply, Normalise, Operand, Step, Store, describe, operand_of
from ..._keys import Mask

ONES, ZEROS = (1, 1, 1), (0, 0, 0)


class Unsupported(Exception):
    """The kernels have no such layer. The message says why."""


class Kind(enum.IntEnum):
    """Numbered as in csrc/cpu/layer.h."""

    MAP = 0  # no core
    DIRECT = 1  # a convolution; `algorithms.choose` may make it one of the next three
    WINOGRAD = 2
    SMALL_WINOGRAD = 3
    DEPTHWISE = 4
    AVERAGE = 5
    MAXIMUM = 6
    MEAN = 7  # this and the next have one input, and no steps
    MOMENTS = 8  # for each row, the scale and then the shift by channel that normalise each of its `groups`
    ATTENTION = 9  # it has no steps


class Map(NamedTuple):
    """Some channels of a layer's input, from a map of `size`."""

    tensor: int
    channels: int
    size: Size
    mode: int = 0  # of resizing: nearest, linear, or linear with aligned corners


class Term(NamedTuple):
    """x * operand or x + operand, for a tensor with one value or one for each channel, or else for a number."""

    adds: bool = False
    tensor: int | None = None
    number: float = 0.0


class Steps(NamedTuple):
    terms: tuple[Term, ...] = ()
    activation: str = "identity"
    slope: Term = Term()


NO_STEPS = Steps()


@dataclass(frozen=True)
class Layer:
    """activation(masks(terms(core(x))) + residual), for x = masks(gate * activation(terms(norm(inputs)))).

    It names tensors by their numbers in its pipeline.
    """

    kind: Kind
    rows: int
    inputs: tuple[Map, ...]
    size: Size
    out_size: Size
    out_channels: int
    taps: Size = ONES
    stride: Size = ONES
    dilation: Size = ONES
    padding: Size = ZEROS
    groups: int = 1
    transposed: bool = False
    weight: int | None = None
    in_axis: int = 1  # of the weight
    compute: str = EXACT
    centre: int | None = None
    centre_product: int | None = None
    moments: int | None = None  # the result of a MOMENTS layer
    layer_norm: bool = False
    eps: float = 0.0  # of that, or of this MOMENTS layer
    prologue: Steps = NO_STEPS
    gate: int | None = None  # (rows, channels)
    mask: Mask | None = None
    masks_first: bool = False  # before an activation that maps 0 to 0
    token_mask: Mask | None = None  # this and the next are transposed
    out_token_mask: Mask | None = None
    epilogue: Steps = NO_STEPS
    row_mask: Mask | None = None
    live: Mask | None = None  # the rows that it drops are not written
    residual: int | None = None
    attention: Attention | None = None
    attended: tuple[int, ...] = ()  # its arguments after the queries
    span: int | None = None

    @property
    def in_channels(self) -> int:
        return sum(x.channels for x in self.inputs)

    @property
    def row_floats(self) -> int:
        return math.prod(self.out_size) * self.out_channels

    @property
    def maps(self) -> list[int]:
        """The tensors that it reads by rows."""
        others = self.moments, self.gate, self.residual, *self.attended, self.span, self.centre, self.centre_product
        return [x.tensor for x in self.inputs] + [n for n in others if n is not None]

    @property
    def only_drops_channels(self) -> bool:
        """Whether a kernel can read its input where it lies."""
        bare = self.moments is None and self.gate is None and not self.layer_norm and self.prologue == NO_STEPS
        plain = len(self.inputs) == 1 and self.inputs[0].size == self.size and self.token_mask is None
        return bare and plain and (not self.mask or (self.mask.covers_map and self.mask.eps is None))


def layers_of(op: FusedOp, arguments: Iterable[int], first_result: int) -> list[Layer]:
    """The op's layer, after any that sums for its norm. Their results are numbered from `first_result` on."""
    numbers, size, out_size = iter(arguments), three_axes(op.size), three_axes(op.out_size)
    inputs = tuple(_map(next(numbers), x.channels, x.resize or Resize(op.size)) for x in op.inputs)
    fields: dict[str, Any] = {"kind": Kind.MAP, "live": op.live}
    layers, steps = [], _Parser(op, op.prologue if op.core else op.epilogue, numbers)

    if op.span and getattr(op.core, "groups", 1) > 1:
        raise Unsupported("a grouped convolution has no span")
    if op.reads_plainly and (norm := steps.take(lambda step: isinstance(step, Normalise))):
        if norm.groups is None:
            fields |= {"layer_norm": True, "eps": norm.eps}
        else:
            shapes = (1, 1, math.prod(size)), (1, 1, 2), op.channels
            layers.append(Layer(Kind.MOMENTS, op.rows, inputs, *shapes, groups=norm.groups, eps=norm.eps, live=op.live))
            fields["moments"] = first_result
    terms, early = steps.terms(), steps.mask(size)
    fields["prologue"] = prologue = steps.activation(terms, keeps_zero=early is not None)
    fields["gate"], fields["mask"] = steps.rows(Multiply, cells=False), early or steps.mask(size)
    fields["masks_first"] = early is not None and prologue.activation != "identity"
    fields["token_mask"] = steps.token_mask()
    if fields["gate"] is not None and early and not fields["masks_first"]:
        raise Unsupported("its gate follows its mask")  # where a NaN in the gate would reach dropped values

    terms, late = (), None
    if op.core is not None:
        steps.finish()
        fields |= _core(op, numbers) | {"compute": op.compute}
        if FORMATS[op.compute].centred:
            fields |= {"centre": next(numbers), "centre_product": next(numbers)}
        steps = _Parser(op, op.epilogue, numbers)
        terms, is_linear = steps.terms(), op.is_cellwise and fields.get("groups", 1) == 1
        fields["out_token_mask"] = steps.token_mask() if is_linear else None
        rows = steps.take(lambda step: isinstance(step, Drop) and step.by_row)
        fields["row_mask"] = rows and rows.mask
        if fields.get("transposed") and len(op.epilogue) == 2:  # an input's gradient, masked while it is in the cache
            late = steps.mask(out_size)
    fields["residual"] = steps.rows(Add, cells=True)
    fields["epilogue"] = steps.activation(terms)
    steps.take(lambda step: isinstance(step, Store))
    steps.finish()
    fields["span"] = next(numbers) if op.span else None
    layers.append(
        Layer(rows=op.rows, inputs=inputs, size=size, out_size=out_size, out_channels=op.out_channels, **fields)
    )
    if late is not None:
        product = (Map(first_result + len(layers) - 1, op.out_channels, out_size),)
        layers.append(Layer(Kind.MAP, op.rows, product, out_size, out_size, op.out_channels, mask=late, live=op.live))
    return layers


def _map(tensor: int, channels: int, resize: Resize) -> Map:
    return Map(tensor, channels, three_axes(resize.size), (resize.mode == "linear") + resize.align_corners)


def _core(op: FusedOp, numbers: Iterator[int]) -> dict[str, object]:
    if isinstance(op.core, (Mean, Attention)) and (op.prologue or len(op.epilogue) > 1 or not op.reads_plainly):
        raise Unsupported("its core takes no steps")
    if isinstance(op.core, Mean):
        return {"kind": Kind.MEAN}
    if isinstance(op.core, Attention):
        attended = tuple(next(numbers) for _ in range(2 + bool(op.core.bias) + op.core.key_span))
        return {"kind": Kind.ATTENTION, "attention": op.core, "attended": attended, "mask": op.core.mask}
    if isinstance(op.core, MatMul):
        return {"kind": Kind.DIRECT, "weight": next(numbers), "in_axis": 0}
    assert isinstance(op.core, (Conv, Pool))
    taps, stride, dilation, padding, _ = op.core.window
    centred = all(k % 2 and p == d * (k // 2) for k, d, p in zip(taps, dilation, padding, strict=True))
    if centred and op.size == op.out_size and max(stride) == 1:
        dilation = tuple(map(min, dilation, op.size))  # a tap that lies further off meets only padding too
        padding = tuple(d * (k // 2) for k, d in zip(taps, dilation, strict=True))
    window = {"taps": three_axes(taps), "stride": three_axes(stride), "dilation": three_axes(dilation)}
    window["padding"] = three_axes(padding, 0)
    if isinstance(op.core, Pool):
        return {"kind": Kind.MAXIMUM if op.core.kind == "max" else Kind.AVERAGE, **window}
    weight = {"weight": next(numbers), "in_axis": int(not op.core.transposed), "groups": op.core.groups}
    return {"kind": Kind.DIRECT, "transposed": op.core.transposed, **weight, **window}


class _Parser:
    """Takes steps from the front of a list, each only if it is of the kind that the layer has room for next."""

    def __init__(self, op: FusedOp, steps: Iterable[Step], numbers: Iterator[int]) -> None:
        self._op, self._steps, self._numbers = op, deque(steps), numbers

    def take(self, fits: Callable[[Any], object]) -> Any:
        return self._steps.popleft() if self._steps and fits(self._steps[0]) else None

    def finish(self) -> None:
        if self._steps:
            raise Unsupported(f"a layer has no room for {describe(self._steps[0])} there")

    def terms(self) -> tuple[Term, ...]:
        found = []
        while step := self.take(lambda step: isinstance(step, (Add, Multiply)) and _is_vector(step)):
            found.append(self._term(step))
        return tuple(found)

    def activation(self, terms: tuple[Term, ...], keeps_zero: bool = False) -> Steps:
        names = [name for name, row in ACTIVATIONS.items() if not keeps_zero or row.keeps_zero]
        step = self.take(lambda s: isinstance(s, Activate) and _is_vector(s) and s.name in names)
        return Steps(terms, step.name, self._term(step)) if step else Steps(terms)

    def mask(self, size: Size) -> Mask | None:
        step = self.take(lambda s: isinstance(s, Drop) and not (s.transposed or s.mask.centred) and s.mask.over(size))
        return step and step.mask.over(size)

    def token_mask(self) -> Mask | None:
        step = self.take(lambda s: isinstance(s, Drop) and s.transposed and not s.mask.centred and s.mask.eps is None)
        return step and step.mask

    def rows(self, kind: type, cells: bool) -> int | None:
        """A gate or a residual. Its rows repeat, so it can lack the samples, but only then the examples."""

        def fits(step: Step) -> bool:
            x = operand_of(step) if isinstance(step, kind) else None
            if x is None or (x.samples and not x.examples and self._op.examples > 1):
                return False
            return x.channels and (x.cells == cells or math.prod(self._op.out_size if cells else self._op.size) == 1)

        return next(self._numbers) if self.take(fits) else None

    def _term(self, step: Add | Multiply | Activate) -> Term:
        if isinstance(step.operand, Operand):
            return Term(isinstance(step, Add), next(self._numbers))
        return Term(isinstance(step, Add), None, step.operand)


def _is_vector(step: Step) -> bool:
    return (operand := operand_of(step)) is None or operand.is_vector
