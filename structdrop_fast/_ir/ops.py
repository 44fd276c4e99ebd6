"""The fused op: a core with pointwise steps before and after it. `reference/fused.py` defines what it computes.

An op works on *maps* of (rows, cells, channels). Row r is example r % examples of sample r // examples, and the cells
of a row are its pixels, voxels or tokens. Any tensor that holds those values in that order will do, whatever its shape.
"""

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from .._keys import Mask
from .cores import Attention, Conv, Core, MatMul, Mean, Pool, Size, TensorType, WeightGradient
from .formats import EXACT, FORMATS
from .steps import Drop, Normalise, Operand, Step, Store, describe, operand_of


class Resize(NamedTuple):
    """Addressing that resizes a map of `size` as it is read. "nearest" repeats each cell a whole number of times."""

    size: Size
    mode: Literal["nearest", "linear"] = "nearest"
    align_corners: bool = False


class Input(NamedTuple):
    """A map that an op reads. One that is not `sampled` has the rows of one sample, which serve all."""

    channels: int
    dtype: torch.dtype
    sampled: bool = True
    resize: Resize | None = None


class Argument(NamedTuple):
    """A tensor that an op is called with."""

    shape: Size
    dtype: torch.dtype
    sampled: bool = False
    by_example: bool = False


@dataclass(frozen=True)
class FusedOp:
    """epilogue(core(prologue(the inputs, concatenated along their channels))), as a value without tensors.

    `relu(conv(mask(x)) + bias)` has the prologue (Drop,), a `Conv`, and the epilogue (Add, Activate, Store). Without a
    core, all the steps are in the epilogue. Steps compute in float32, or in float64 for a float64 input.
    """

    inputs: tuple[Input, ...]
    size: Size  # of the map that the prologue sees
    examples: int
    device: torch.device
    prologue: tuple[Step, ...] = ()
    core: Core | None = None
    epilogue: tuple[Step, ...] = ()  # it ends in a Store
    samples: int = 1
    live: Mask | None = None  # a later layer mask: nothing reads the results in the rows that it drops
    compute: str = EXACT  # the row of `FORMATS` in which a `Conv` or a `MatMul` multiplies
    span: bool = False  # its last argument says which cells of each example are read: (the first, the last + 1)

    @property
    def rows(self) -> int:
        return self.samples * self.examples

    @property
    def dtype(self) -> torch.dtype:
        return self.inputs[0].dtype

    @property
    def channels(self) -> int:
        return sum(x.channels for x in self.inputs)

    @property
    def out_channels(self) -> int:
        if isinstance(self.core, MatMul):
            return self.core.weight.shape[1]
        if isinstance(self.core, Attention):
            return self.core.queries.number * self.core.values.width
        return self.core.out_channels if isinstance(self.core, Conv) else self.channels

    @property
    def out_size(self) -> Size:
        if isinstance(self.core, (Conv, Pool)):
            return self.core.window.out_size
        return () if isinstance(self.core, Mean) else self.size

    @property
    def result_shape(self) -> Size:
        if isinstance(self.core, WeightGradient):
            return self.core.conv.weight.shape
        return self.rows, *self.out_size, self.out_channels

    @property
    def results(self) -> list[torch.dtype]:
        return [step.dtype for step in self.epilogue if isinstance(step, Store)]

    @property
    def masks(self) -> list[Mask]:
        own = [self.core.mask] if isinstance(self.core, Attention) and self.core.mask else []
        return [step.mask for step in (*self.prologue, *self.epilogue) if isinstance(step, Drop)] + own

    @property
    def is_cellwise(self) -> bool:
        """Whether each cell of its results is computed from the same cell of its maps."""
        if any(isinstance(step, Normalise) and step.groups for step in (*self.prologue, *self.epilogue)):
            return False
        taps = self.core.window if isinstance(self.core, Conv) else None
        single = taps is not None and max(*taps.taps, *taps.stride) == 1 and not any(taps.padding)
        same = isinstance(self.core, MatMul | None) or (single and self.size == self.out_size)
        return same and not any(x.resize for x in self.inputs)

    @property
    def reads_plainly(self) -> bool:
        """Whether it has one input, and no addressing."""
        return len(self.inputs) == 1 and self.inputs[0].resize is None

    @property
    def row_mask(self) -> Mask | None:
        """The layer mask in its epilogue that comes before every result, so that the core may skip dropped rows."""
        first = next(s for s in self.epilogue if isinstance(s, Store) or (isinstance(s, Drop) and s.by_row))
        return first.mask if isinstance(first, Drop) else None

    @functools.cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """Its inputs, the prologue's operands, the core's, the epilogue's, and any span."""

        def of(x: Operand, size: Size, channels: int) -> Argument:
            rows = (self.samples if x.samples else 1) * (self.examples if x.examples else 1)
            shape = rows, math.prod(size) if x.cells else 1, channels if x.channels else 1
            return Argument(shape, x.dtype, x.samples, x.examples)

        def read_by(steps: tuple[Step, ...], size: Size, channels: int) -> list[Argument]:
            return [of(x, size, channels) for x in map(operand_of, steps) if x]

        span = Argument((self.examples, 2), torch.float32, by_example=True)
        sizes = [x.resize.size if x.resize else self.size for x in self.inputs]
        found = [
            of(Operand(x.dtype, x.sampled, True, True), n, x.channels) for x, n in zip(self.inputs, sizes, strict=True)
        ]
        found += read_by(self.prologue, self.size, self.channels)
        match self.core:
            case Conv(weight) | MatMul(weight):
                found.append(Argument(weight.shape, weight.dtype))
                if FORMATS[self.compute].centred:
                    plain = Operand(self.dtype, False, True, True)
                    found += [of(plain, self.size, self.channels), of(plain, self.out_size, self.out_channels)]
            case WeightGradient(conv):
                found.append(of(Operand(self.dtype, True, True, True), conv.window.out_size, conv.out_channels))
            case Attention() as core:
                for x in filter(None, (core.keys, core.values, core.bias)):
                    rows = (self.samples if x.sampled else 1) * (self.examples if x.by_example else 1)
                    dtype = (x is core.bias and core.bias_dtype) or self.dtype
                    found.append(Argument((rows, x.floats), dtype, x.sampled, x.by_example))
                found += [span] * core.key_span
        return *found, *read_by(self.epilogue, self.out_size, self.out_channels), *[span] * self.span

    @property
    def weight_at(self) -> int:
        """The place of the core's weight among the `arguments`."""
        return len(self.inputs) + sum(operand_of(step) is not None for step in self.prologue)

    def tail(self) -> "FusedOp":
        """Its epilogue as an op of its own, on the core's result."""
        product = Input(self.out_channels, self.dtype)
        return FusedOp((product,), self.out_size, self.examples, self.device, (), None, self.epilogue, self.samples)

    def resized(self, samples: int, examples: int) -> "FusedOp":
        """The same op for another chunk of samples, or for fewer examples."""
        if (samples, examples) == (self.samples, self.examples):
            return self

        def fit(steps: tuple[Step, ...]) -> tuple[Step, ...]:
            return tuple(Drop(s.mask.resized(samples, examples), s.transposed) if type(s) is Drop else s for s in steps)

        op = replace(self, samples=samples, examples=examples, prologue=fit(self.prologue), epilogue=fit(self.epilogue))
        core = self.core
        if isinstance(core, Attention) and core.mask:
            core = replace(core, mask=core.mask.resized(samples, examples))
        return replace(op, core=core, live=self.live and self.live.resized(samples, examples))

    def check(self) -> None:
        """Raise ValueError unless its parts fit together. Kernels take that for granted."""
        core = self.core.conv if isinstance(self.core, WeightGradient) else self.core
        sizes = [self.samples, self.examples, *self.size, *self.out_size, *[x.channels for x in self.inputs]]
        _require(bool(self.inputs) and min(sizes) > 0, "a size")
        _require(bool(self.epilogue) and isinstance(self.epilogue[-1], Store), "the last step")
        stores = any(isinstance(step, Store) for step in self.prologue)
        _require(not stores and bool(core or not self.prologue), "the prologue")
        for size, mode, _ in [x.resize for x in self.inputs if x.resize]:
            _require(len(size) == len(self.size) <= 3 and min(size) > 0, "an upsampling")
            _require(mode == "linear" or not any(map(operator.mod, self.size, size)), "an upsampling")
        if isinstance(core, (Conv, Pool)):
            taps, stride, dilation, padding, _ = core.window
            _require(set(map(len, core.window)) == {len(self.size)} <= {1, 2, 3}, "the window")
            _require(min(*taps, *stride, *dilation) > 0 and min(padding) >= 0, "the window")
        if isinstance(core, Conv):
            fits = core.weight.shape[2:] == core.window.taps and core.weight.shape[0] % core.groups == 0
            _require(fits and core.in_channels == self.channels and core.out_channels > 0, "the weight")
        if isinstance(core, MatMul):
            _require(core.weight.shape == (self.channels, self.out_channels) and self.out_channels > 0, "the weight")
        _require(self.compute == EXACT or isinstance(self.core, (Conv, MatMul)), "the format")
        if isinstance(core, Attention):
            self._check_attention(core)
        _require(not self.span or (len(self.size) == 1 and (self.is_cellwise or isinstance(core, Attention))), "a span")
        self._check_steps(self.prologue, math.prod(self.size), self.channels)
        self._check_steps(self.epilogue, math.prod(self.out_size), self.out_channels)
        self._check_steps((Drop(self.live),) if self.live else (), 0, 0)

    def _check_attention(self, core: Attention) -> None:
        heads, queries, keys = core.queries.number, math.prod(self.size), core.key_count
        fits = core.queries.fits(queries) and core.keys.fits(keys) and core.values.fits(keys)
        fits = fits and core.queries.floats == queries * self.channels and core.queries.width == core.keys.width
        grouped = heads % core.keys.number == heads % core.values.number == 0
        _require(fits and grouped and self.reads_plainly, "attention")
        if bias := core.bias:
            _require(bias.fits(queries) and (bias.number, bias.width) == (heads, keys), "a bias")
        if mask := core.mask:
            shape = (mask.samples, mask.examples, mask.channels, math.prod(mask.size), mask.block)
            wanted = (keys, queries * heads) if mask.pitch else (heads, queries * keys)
            _require(shape == (self.samples, self.examples, *wanted, (1, 1, 1)) and not mask.coupled, "a mask")

    def _check_steps(self, steps: tuple[Step, ...], cells: int, channels: int) -> None:
        for step in steps:
            if isinstance(step, Normalise):
                _require(channels % (step.groups or 1) == 0, "a norm's groups")
            elif isinstance(step, Drop):
                mask = step.mask
                whole = mask.channels * math.prod(mask.size) == cells * channels
                fits = step.by_row or (whole and (step.transposed or mask.channels == channels))
                _require(fits and (mask.samples, mask.examples) == (self.samples, self.examples), "a mask")

    def __str__(self) -> str:
        reads = [] if self.reads_plainly else ["concatenate" if len(self.inputs) > 1 else "resize"]
        core = [f"{type(self.core).__name__} in {self.compute}".removesuffix(" in exact")] if self.core else []
        return " > ".join([*reads, *map(describe, self.prologue), *core, *map(describe, self.epilogue)])


@dataclass(frozen=True)
class Pipeline:
    """Fused ops that run as one call. Tensors are numbered: first the inputs, and then each op's results."""

    inputs: tuple[TensorType, ...]
    ops: tuple[FusedOp, ...]
    arguments: tuple[tuple[int, ...], ...]  # of each op
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        tensors = [(math.prod(x.shape), x.dtype, x.device) for x in self.inputs]
        for op, numbers in zip(self.ops, self.arguments, strict=True):
            op.check()
            wanted = [(math.prod(a.shape), a.dtype, op.device) for a in op.arguments]
            _require(max(numbers) < len(tensors) and [tensors[at] for at in numbers] == wanted, "an argument")
            tensors += [(math.prod(op.result_shape), dtype, op.device) for dtype in op.results]

    @staticmethod
    def of(op: FusedOp, inputs: tuple[TensorType, ...] | None = None) -> "Pipeline":
        """One op, by default on contiguous maps and the weight that its core names."""
        if inputs is None:
            weight = getattr(op.core, "weight", None)
            dense = [TensorType((), (), a.dtype, op.device).resized(a.shape) for a in op.arguments]
            inputs = tuple(weight if weight and n == op.weight_at else x for n, x in enumerate(dense))
        count = len(inputs)
        return Pipeline(inputs, (op,), (tuple(range(count)),), tuple(range(count, count + len(op.results))))


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} does not fit its op")
