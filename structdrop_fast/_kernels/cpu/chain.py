"""The checked launch of a `Chain`, and the structs of csrc/cpu/layer.h that it fills once."""

import contextvars
import ctypes
import dataclasses
import itertools
import math
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from ..._keys import Mask
from ..._keys.fusion import Activation, TensorType
from ..launches import check
from ..structs import MaskStruct, fields
from ..workspace import Workspace
from . import algorithms, library
from .layer import Chain, End, Kind, Layer
from .schedule import schedule

_CPU = torch.device("cpu")
_TENSOR, _ARENA, _GROUP_ARENA = 1, 2, 3

# If set, each launch adds its layers, each with its seconds and the pieces that its work was cut into.
profile: contextvars.ContextVar[list[tuple[Layer, float, int]] | None] = contextvars.ContextVar("profile", default=None)


class _Place(Structure):
    _fields_ = fields(c_int64, "kind at rows")


class _Source(Structure):
    _fields_ = (("place", _Place), ("channels", c_int64), ("repeat", c_int64 * 3))


class _Affine(Structure):
    _fields_ = (*fields(c_int64, "mean variance weight bias"), ("eps", c_double))


class _End(Structure):
    _fields_ = (("affines", POINTER(_Affine)), *fields(c_int64, "count activation slopes"), ("slope", c_double))


class _Layer(Structure):
    _fields_ = (
        *fields(c_int64, "kind rows in_channels out_channels groups transposed"),
        *fields(c_int64 * 3, "size out_size taps stride dilation padding"),
        *fields(c_int64, "weight out_step in_step tap_step"),
        *(("sources", POINTER(_Source)), ("source_count", c_int64), ("moments", _Place), ("layer_norm", c_int64)),
        *(("eps", c_double), ("before", _End), ("gate", _Place), ("mask", POINTER(MaskStruct))),
        *(("masks_first", c_int64), ("counted_eps", c_double), ("after", _End)),
        *fields(POINTER(MaskStruct), "row_mask needed_rows"),
        *fields(_Place, "residual result"),
        ("feeds_next", c_int64),
    )


class _Chain(Structure):
    _fields_ = (
        *fields(c_void_p, "layers segments"),
        *fields(c_int64, "segment_count most_threads"),
        *fields(c_void_p, "tensors state offsets arena group_arenas seconds pieces"),
    )


class ChainLaunch:
    """`layers` have their algorithms. Raises ValueError if the chain's shapes do not fit together."""

    def __init__(self, chain: Chain, picks: bool = True) -> None:
        self.layers = tuple(map(algorithms.choose, chain.layers)) if picks else chain.layers
        self._chain = chain = dataclasses.replace(chain, layers=self.layers)
        self.schedule = schedule(chain)
        # Each entry of the table of addresses is an input in some layout. The outputs' come before them.
        self._entries: dict[tuple[int, tuple[int, ...], tuple[int, ...]], int] = {}
        self._structs = (_Layer * len(self.layers))(*map(self._struct, range(len(self.layers))))
        numbers = [n for s in self.schedule.segments for n in (len(s.layers), s.group_rows, s.arena_floats)]
        self._segments = (c_int64 * len(numbers))(*numbers)
        self._examples = {m.examples for la in self.layers for m in (la.mask, la.row_mask, la.needed_rows) if m}
        self._results = [self.layers[output - len(chain.inputs)] for output in chain.outputs]

    def __call__(self, inputs: Sequence[Tensor], state: Tensor | None, workspace: Workspace) -> list[Tensor]:
        """The outputs, each as (rows, cells, channels). Any strides will do."""
        like = inputs[0]
        outputs = [
            workspace.empty((la.rows, math.prod(la.out_size), la.out_channels), like, False) for la in self._results
        ]
        self.into(inputs, state, workspace, outputs)
        return outputs

    def into(self, inputs: Sequence[Tensor], state: Tensor | None, workspace: Workspace, outputs: list[Tensor]) -> None:
        """`outputs` are dense, as `__call__` makes them."""
        for x, (shape, *_) in zip(inputs, self._chain.inputs, strict=True):
            check("an operand", x, shape, torch.float32, _CPU)
        tensors = outputs + [_laid_out(inputs[number], shape, strides) for number, shape, strides in self._entries]
        table = (c_void_p * len(tensors))(*map(Tensor.data_ptr, tensors))
        threads, plan = torch.get_num_threads(), self.schedule
        rooms = [min(self.layers[s.layers[0]].rows, threads * s.group_rows) * s.arena_floats for s in plan.segments]
        arena = workspace.empty((plan.arena_floats + max(rooms),), inputs[0], False)
        job = _Chain(
            ctypes.addressof(self._structs),
            ctypes.addressof(self._segments),
            len(plan.segments),
            threads,
            ctypes.addressof(table),
        )
        job.arena, job.group_arenas = arena.data_ptr(), arena.data_ptr() + 4 * plan.arena_floats
        if self._examples:
            listed = state is not None and self._examples == {state.numel() - 3}
            state = check("state", state, (3 + listed * max(self._examples),), torch.int64, _CPU).contiguous()
            job.state, job.offsets = state.data_ptr(), state.data_ptr() + 24 if listed else None
        if (rows := profile.get()) is not None:
            seconds, pieces = (c_double * len(self.layers))(), (c_int64 * len(self.layers))()
            job.seconds, job.pieces = ctypes.addressof(seconds), ctypes.addressof(pieces)
        library.launch("sd_chain", ctypes.byref(job))
        if rows is not None:
            rows += zip(self.layers, seconds, pieces, strict=True)

    def _entry(self, number: int, shape: tuple[int, ...], strides: tuple[int, ...] = ()) -> int:
        """For an input as this shape, contiguous unless it has `strides`."""
        return len(self._chain.outputs) + self._entries.setdefault((number, shape, strides), len(self._entries))

    def _place(self, number: int, layer: Layer, row_floats: int) -> _Place:
        chain, plan, first = self._chain, self.schedule, len(self._chain.inputs)
        if number < first:
            rows, rest = divmod(math.prod(chain.inputs[number].shape), row_floats)
            _require(rows > 0 and not rest and layer.rows % rows == 0, "a map's size")
            return _Place(_TENSOR, self._entry(number, chain.inputs[number].shape), rows)
        maker = self.layers[number - first]
        _require(maker.rows * maker.row_floats == layer.rows * row_floats, "a result's size")
        if number in chain.outputs:
            return _Place(_TENSOR, chain.outputs.index(number), layer.rows)
        if number in plan.in_groups:
            return _Place(_GROUP_ARENA, plan.in_groups[number])
        return _Place(_ARENA, plan.in_arena[number]) if number in plan.in_arena else _Place()

    def _end(self, end: End, operands: tuple[int, ...], channels: int) -> _End:
        def vector(operand: int | None) -> int:
            if operand is None:
                return -1
            _require(math.prod(self._chain.inputs[operands[operand]].shape) in (1, channels), "a vector's length")
            return self._entry(operands[operand], (channels,))

        affines = (_Affine * len(end.affines))(*[_Affine(*map(vector, a[:4]), a.eps) for a in end.affines])
        return _End(affines, len(affines), end.activation, vector(end.slopes), end.slope)

    def _struct(self, at: int) -> _Layer:
        layer, operands, channels = self.layers[at], self._chain.operands[at], self.layers[at].in_channels
        _check(layer)
        places = {operand: self._place(operands[operand], layer, floats) for operand, floats in layer.maps.items()}
        own = "kind rows in_channels out_channels groups transposed size out_size taps stride dilation padding"
        struct = _Layer(
            *[getattr(layer, name) for name in own.split()], weight=-1, feeds_next=at in self.schedule.feeders
        )
        struct.sources = (_Source * len(layer.sources))(*[_Source(places[s.operand], *s[1:]) for s in layer.sources])
        struct.source_count, struct.layer_norm, struct.eps = len(layer.sources), layer.layer_norm, layer.eps
        struct.before, struct.after = (
            self._end(layer.before, operands, channels),
            self._end(layer.after, operands, layer.out_channels),
        )
        struct.result = self._place(len(self._chain.inputs) + at, layer, layer.row_floats)
        struct.masks_first = layer.masks_first
        struct.counted_eps = -1 if layer.mask is None or layer.mask.eps is None else layer.mask.eps
        for name in ("moments", "gate", "residual"):
            setattr(struct, name, places.get(getattr(layer, name), _Place()))
        for name in ("mask", "row_mask", "needed_rows"):
            setattr(struct, name, (mask := getattr(layer, name)) and ctypes.pointer(MaskStruct.of(mask)))
        if layer.weight is not None:
            weight = self._chain.inputs[operands[layer.weight]]
            sides = (
                [layer.out_channels // layer.groups, channels]
                if layer.in_axis == 0
                else [layer.out_channels, channels // layer.groups]
            )
            fits = [weight.shape[1 - layer.in_axis], weight.shape[layer.in_axis]] == sides and (
                layer.groups == 1 or layer.transposed == (layer.in_axis == 0)
            )
            _require(fits and math.prod(weight.shape[2:]) == math.prod(layer.taps), "the weight's shape")
            strides = _weight_strides(weight)
            struct.weight = self._entry(operands[layer.weight], weight.shape, strides)
            struct.out_step, struct.in_step = strides[1 - layer.in_axis], strides[layer.in_axis]
            struct.tap_step = min(
                (step for n, step in zip(weight.shape[2:], strides[2:], strict=True) if n > 1), default=1
            )
        return struct


def _check(layer: Layer) -> None:
    """What the kernels take for granted."""
    numbers = (*layer.size, *layer.out_size, *layer.taps, *layer.stride, *layer.dilation, layer.rows, layer.groups)
    _require(
        min(*numbers, layer.out_channels, *[s.channels for s in layer.sources]) > 0 and min(layer.padding) >= 0,
        "a size",
    )
    _require(all(n % r == 0 for s in layer.sources for n, r in zip(layer.size, s.repeat, strict=True)), "an upsampling")
    convolves = Kind.DIRECT <= layer.kind <= Kind.DEPTHWISE
    _require(convolves == (layer.weight is not None) and layer.in_channels % layer.groups == 0, "the weight")
    if layer.kind in (Kind.WINOGRAD, Kind.SMALL_WINOGRAD):
        _require(layer.kind in algorithms.winograd_kinds(layer), "the algorithm")
    elif layer.kind is Kind.DIRECT:
        _require(layer.out_channels % layer.groups == 0, "the groups")
    else:
        size = {Kind.MAP: layer.size, Kind.MEAN: (1, 1, 1), Kind.MOMENTS: (1, 1, 2)}.get(layer.kind, layer.out_size)
        _require(
            (layer.out_channels, layer.out_size) == (layer.in_channels, size) and not layer.transposed, "the result"
        )
    _require(len(layer.sources) == 1 or not (layer.layer_norm or layer.kind >= Kind.MEAN), "the sources")
    if (mask := layer.mask) is not None:
        cells = mask.block == mask.size or mask.size == layer.size
        _require(
            cells and not mask.centred and (mask.rows, mask.channels) == (layer.rows, layer.in_channels), "the mask"
        )
    rows: list[Mask] = list(filter(None, (layer.row_mask, layer.needed_rows)))
    _require(all(m.rows == layer.rows and m.coupled and m.block == m.size for m in rows), "a row mask")
    _require(
        not (layer.masks_first and layer.before.activation in (Activation.SIGMOID, Activation.HARDSIGMOID)), "the order"
    )


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} does not fit its layer")


def _weight_strides(weight: TensorType) -> tuple[int, ...]:
    """Its own, if its taps lie evenly apart, or else the contiguous ones."""
    taps = [(n, step) for n, step in zip(weight.shape[2:], weight.strides[2:], strict=True) if n > 1]
    even = all(outer[1] == inner[0] * inner[1] for outer, inner in itertools.pairwise(taps))
    if even and all(step or n == 1 for n, step in zip(weight.shape, weight.strides, strict=True)):
        return weight.strides
    return tuple(math.prod(weight.shape[axis + 1 :]) for axis in range(len(weight.shape)))


def _laid_out(x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    x = x.resolve_neg() if x.is_neg() else x
    if strides:
        same = x.stride() == strides or all(
            n == 1 or a == b for n, a, b in zip(shape, x.stride(), strides, strict=True)
        )
        return x if same else x.new_empty_strided(shape, strides).copy_(x)
    return (x.reshape(1).expand(shape) if len(shape) == 1 and x.numel() < shape[0] else x).contiguous()
