"""The launch of a pipeline's layers, whose structs it fills once."""

import contextvars
import ctypes
import itertools
import math
from collections.abc import Sequence
from ctypes import c_double, c_int64, c_void_p

import torch
from torch import Tensor

from ..._ir.activations import ACTIVATIONS
from ..._ir.cores import Size, TensorType
from ..._ir.formats import FORMATS
from ..._ir.ops import Pipeline
from ..structs import MaskStruct
from ..target import Context
from ..workspace import PackedWeights, Workspace
from . import library
from .layer import Layer, Steps, Term
from .schedule import Layers
from .structs import (
    AttentionStruct,
    HeadsStruct,
    InputStruct,
    LayerStruct,
    PipelineStruct,
    PlaceStruct,
    SegmentStruct,
    StepsStruct,
    TermStruct,
)

_TENSOR, _ARENA, _GROUP_ARENA = 1, 2, 3

# If set, each launch adds its layers, each with its seconds and the pieces that its work was cut into.
profile: contextvars.ContextVar[list[tuple[Layer, float, int]] | None] = contextvars.ContextVar("profile", default=None)


class PipelineLaunch:
    def __init__(self, pipeline: Pipeline, schedule: Layers) -> None:
        self._inputs, self._schedule, self._layers = pipeline.inputs, schedule, schedule.layers
        self._offsets = dict(schedule.in_groups), dict(schedule.in_arena)
        self._shapes = [pipeline.ops[number - len(pipeline.inputs)].result_shape for number in pipeline.outputs]
        # Each entry of the table of addresses is an input in some layout. The outputs' come before them.
        self._entries: dict[tuple[int, Size, Size], int] = {}
        self._structs = (LayerStruct * len(self._layers))(*map(self._struct, range(len(self._layers))))
        segments = [SegmentStruct(len(s.layers), s.group_rows, s.arena_floats) for s in schedule.segments]
        self._segments = (SegmentStruct * len(segments))(*segments)

    def __call__(self, inputs: Sequence[Tensor], context: Context) -> list[Tensor]:
        workspace, state, threads = context.workspace, context.state, torch.get_num_threads()
        outputs = [workspace.empty(shape, inputs[0], False) for shape in self._shapes]
        tensors = outputs + [_laid_out(inputs[number], shape, strides) for number, shape, strides in self._entries]
        table = (c_void_p * len(tensors))(*map(Tensor.data_ptr, tensors))
        arena = workspace.empty((self._schedule.floats(threads),), inputs[0], False)
        job = PipelineStruct(self._structs, self._segments, len(self._segments), threads, ctypes.addressof(table))
        job.arena, job.group_arenas = arena.data_ptr(), arena.data_ptr() + 4 * self._schedule.arena_floats
        if state is not None:
            job.state, job.offsets = state.data_ptr(), state.data_ptr() + 24 if state.numel() > 3 else None
        if context.packed is not None and (kept := self._packed(job, context.packed, workspace, arena)):
            job.packed, job.is_packed = map(Tensor.data_ptr, kept)
        if (rows := profile.get()) is not None:
            seconds, pieces = (c_double * len(self._layers))(), (c_int64 * len(self._layers))()
            job.seconds, job.pieces = ctypes.addressof(seconds), ctypes.addressof(pieces)
        library.launch("sd_pipeline", ctypes.byref(job))
        if rows is not None:
            rows += zip(self._layers, seconds, pieces, strict=True)
        return outputs

    def _packed(
        self, job: PipelineStruct, packed: PackedWeights, workspace: Workspace, like: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        if self not in packed.by_launch:
            library.launch("sd_packed_floats", ctypes.byref(job), ctypes.byref(floats := c_int64()))
            packed.by_launch[self] = None
            if 0 < 4 * floats.value <= packed.room:
                packed.room -= 4 * floats.value
                packed.by_launch[self] = workspace.empty((floats.value,), like, False), like.new_zeros(1).long()
        return packed.by_launch[self]

    def _entry(self, number: int, shape: Size = (), strides: Size = ()) -> int:
        """For an input that is contiguous, or a vector of this shape, or a weight with these strides."""
        return len(self._shapes) + self._entries.setdefault((number, shape, strides), len(self._entries))

    def _place(self, number: int | None, row_floats: int) -> PlaceStruct:
        if number is not None and number < len(self._inputs):
            return PlaceStruct(_TENSOR, self._entry(number), math.prod(self._inputs[number].shape) // row_floats)
        if number in self._schedule.outputs:
            rows = self._layers[number - len(self._inputs)].rows
            return PlaceStruct(_TENSOR, self._schedule.outputs.index(number), rows)
        for kind, offsets in zip((_GROUP_ARENA, _ARENA), self._offsets, strict=True):
            if number in offsets:
                return PlaceStruct(kind, offsets[number])
        return PlaceStruct()

    def _steps(self, steps: Steps, channels: int) -> StepsStruct:
        def term(of: Term) -> TermStruct:
            return TermStruct(of.adds, -1 if of.tensor is None else self._entry(of.tensor, (channels,)), of.number)

        terms = (TermStruct * len(steps.terms))(*map(term, steps.terms))
        return StepsStruct(terms, len(terms), ACTIVATIONS[steps.activation].number, term(steps.slope))

    def _struct(self, at: int) -> LayerStruct:
        layer = self._layers[at]
        channels = layer.in_channels
        own = "kind rows in_channels out_channels groups transposed size out_size taps stride dilation padding"
        struct = LayerStruct(*[getattr(layer, name) for name in own.split()], weight=-1)
        inputs = [InputStruct(self._place(x.tensor, math.prod(x.size) * x.channels), *x[1:]) for x in layer.inputs]
        struct.inputs, struct.input_count = (InputStruct * len(inputs))(*inputs), len(inputs)
        struct.moments, struct.gate = self._place(layer.moments, 2 * channels), self._place(layer.gate, channels)
        struct.residual = self._place(layer.residual, layer.row_floats)
        struct.result = self._place(len(self._inputs) + at, layer.row_floats)
        struct.prologue = self._steps(layer.prologue, channels)
        struct.epilogue = self._steps(layer.epilogue, layer.out_channels)
        struct.layer_norm, struct.eps, struct.masks_first = layer.layer_norm, layer.eps, layer.masks_first
        struct.counted_eps = -1 if layer.mask is None or layer.mask.eps is None else layer.mask.eps
        struct.feeds_next = at in self._schedule.feeders
        for name in ("mask", "token_mask", "out_token_mask", "row_mask", "live"):
            setattr(struct, name, (mask := getattr(layer, name)) and ctypes.pointer(MaskStruct.of(mask)))
        struct.compute = list(FORMATS).index(layer.compute)
        struct.centre = self._place(layer.centre, math.prod(layer.size) * channels)
        struct.centre_product = self._place(layer.centre_product, layer.row_floats)
        struct.span = self._place(layer.span, 2)
        if core := layer.attention:
            numbers = iter([layer.inputs[0].tensor, *layer.attended])
            parts = core.queries, core.keys, core.values, core.bias
            heads = [
                HeadsStruct(self._place(next(numbers), x.floats), *x[:6]) if x else HeadsStruct(count=1) for x in parts
            ]
            options = core.key_count, core.causal, core.safe, core.fills, core.scale
            struct.attention = ctypes.pointer(AttentionStruct(*heads, *options, self._place(next(numbers, None), 2)))
        if layer.weight is not None:
            weight = _evenly_spaced(self._inputs[layer.weight])
            struct.weight = self._entry(layer.weight, *weight[:2])
            struct.out_step, struct.in_step = weight.strides[1 - layer.in_axis], weight.strides[layer.in_axis]
            struct.tap_step = min((step for _, step in _taps(weight)), default=1)
        return struct


def _taps(weight: TensorType) -> list[tuple[int, int]]:
    return [(n, step) for n, step in zip(weight.shape[2:], weight.strides[2:], strict=True) if n > 1]


def _evenly_spaced(weight: TensorType) -> TensorType:
    """The weight as it is, if its taps lie evenly apart, or else contiguous."""
    even = all(outer[1] == inner[0] * inner[1] for outer, inner in itertools.pairwise(_taps(weight)))
    distinct = all(step or n == 1 for n, step in zip(weight.shape, weight.strides, strict=True))
    return weight if even and distinct else weight.resized(weight.shape)


def _laid_out(x: Tensor, shape: Size, strides: Size) -> Tensor:
    x = x.resolve_neg() if x.is_neg() else x
    if not strides:
        return (x.reshape(1).expand(shape) if shape and x.numel() < shape[0] else x).contiguous()
    same = x.stride() == strides or all(n == 1 or a == b for n, a, b in zip(shape, x.stride(), strides, strict=True))
    return x if same else x.new_empty_strided(shape, strides).copy_(x)
