"""Cuts a pipeline into segments that take a few rows at a time through all their layers, and plans its memory."""

import dataclasses
import itertools
from collections import defaultdict
from typing import NamedTuple

from ..._ir.formats import EXACT
from ..._ir.ops import Pipeline
from .algorithms import choose, packed_floats, skips_channels, tiling
from .layer import ONES, ZEROS, Kind, Layer, layers_of

_MOST_PACKED = 3 << 20  # floats of weights in a segment: they stay in the last cache, as in csrc/cpu/weights.h
_SMALL_WEIGHTS = 128 << 10
_LARGE_MAPS = 1 << 20


class Segment(NamedTuple):
    layers: range
    group_rows: int
    arena_floats: int = 0  # for each row of a group


class Layers(NamedTuple):
    """A pipeline's schedule. Tensors are numbered: first the inputs, and then each layer's result."""

    layers: tuple[Layer, ...]
    cores: tuple[int, ...]  # for each op, the layer with its core
    outputs: tuple[int, ...]
    segments: tuple[Segment, ...]
    feeders: frozenset[int]  # layers that the next one computes, band by band
    in_groups: tuple[tuple[int, int], ...]  # tensors that stay in one segment, with their offsets for each row
    in_arena: tuple[tuple[int, int], ...]
    arena_floats: int

    def floats(self, threads: int) -> int:
        """The arena, and the arenas of the groups that so many threads work on."""
        rows = [min(self.layers[s.layers[0]].rows, threads * s.group_rows) for s in self.segments]
        return self.arena_floats + max(n * s.arena_floats for n, s in zip(rows, self.segments, strict=True))

    def notes(self) -> tuple[str, ...]:
        return tuple(_note(self.layers[at], at in self.feeders) for at in self.cores)


def schedule(pipeline: Pipeline) -> Layers:
    first, (layers, cores, outputs) = len(pipeline.inputs), _layers(pipeline)
    readers: dict[int, list[int]] = defaultdict(list)
    for at, layer in enumerate(layers):
        for tensor in layer.maps:
            readers[tensor].append(at)
    feeders = {
        at
        for at, (layer, reader) in enumerate(itertools.pairwise(layers))
        if readers[first + at] == [at + 1] and reader.inputs[0].tensor == first + at and first + at not in outputs
        if _can_feed(layer, reader)
    }
    segments = _segments(layers, feeders)
    home = {at: number for number, segment in enumerate(segments) for at in segment.layers}
    within: list[dict[int, tuple[int, int, int]]] = [{} for _ in segments]
    between = {}
    for at, layer in enumerate(layers):
        if at not in feeders and first + at not in outputs:
            last = max([at, *[reader + (reader in feeders) for reader in readers[first + at]]])
            if home[last] == home[at]:
                within[home[at]][first + at] = at, last, layer.row_floats
            else:
                between[first + at] = home[at], home[last], layer.rows * layer.row_floats
    placed, (in_arena, arena_floats) = list(map(_first_fit, within)), _first_fit(between)
    sized = tuple(segment._replace(arena_floats=floats) for segment, (_, floats) in zip(segments, placed, strict=True))
    in_groups = tuple(pair for offsets, _ in placed for pair in offsets.items())
    return Layers(layers, cores, outputs, sized, frozenset(feeders), in_groups, tuple(in_arena.items()), arena_floats)


def _layers(pipeline: Pipeline) -> tuple[tuple[Layer, ...], tuple[int, ...], tuple[int, ...]]:
    """The layers with their algorithms, each op's main one, and the outputs. Ops with the same norm share its sums."""
    first, cores = len(pipeline.inputs), []
    numbers, layers = list(range(first)), list[Layer]()
    for op, arguments in zip(pipeline.ops, pipeline.arguments, strict=True):
        own = layers_of(op, [numbers[at] for at in arguments], first + len(layers))
        if own[0].kind is Kind.MOMENTS and own[0] in layers[-4:] and len(own) == 2:
            own = [dataclasses.replace(own[1], moments=first + layers.index(own[0]))]
        cores.append(len(layers) + (own[0].kind is Kind.MOMENTS))
        layers += map(choose, own)
        numbers.append(first + len(layers) - 1)
    return tuple(layers), tuple(cores), tuple(numbers[at] for at in pipeline.outputs)


def _note(layer: Layer, feeds: bool) -> str:
    notes = {
        f"in {layer.compute}": layer.compute != EXACT,
        "skips unread tokens": layer.span is not None,
        "skips dropped rows": layer.weight is not None and (layer.row_mask or layer.live),
        "skips dropped channels": skips_channels(layer),
        "by Winograd": layer.kind in (Kind.WINOGRAD, Kind.SMALL_WINOGRAD),
        "band by band with the next": feeds,
    }
    return ", ".join(
        [
            "cpu kernel" if layer.weight is None else "fused convolution",
            *[note for note, holds in notes.items() if holds],
        ]
    )


def _can_feed(layer: Layer, reader: Layer) -> bool:
    """Whether a depthwise `reader` can compute the 1x1 convolution before it, one band at a time."""
    pointwise = layer.kind is Kind.DIRECT and (layer.taps, layer.stride, layer.padding) == (ONES, ONES, ZEROS)
    plain = layer.groups == 1 and layer.only_drops_channels and layer.residual is None
    plain = plain and layer.row_mask is layer.out_token_mask is layer.span is None and layer.compute == EXACT
    same = (layer.rows, layer.live) == (reader.rows, reader.live) and layer.size == layer.out_size == reader.size
    bands = (
        reader.kind is Kind.DEPTHWISE and reader.dilation == ONES and [x.size for x in reader.inputs] == [reader.size]
    )
    return pointwise and plain and same and bands and not reader.layer_norm and packed_floats(layer) <= _MOST_PACKED


def _rows_wanted(layer: Layer) -> int:
    """The rows, a power of two, that pay for one sweep through the layer's weights."""
    if layer.weight is None or layer.kind is Kind.DEPTHWISE:
        return 0
    products, rows, depth = tiling(layer)
    wanted = (
        192 if layer.kind is Kind.DIRECT else min(120, max(24, packed_floats(layer) // (2 * products * (depth + 64))))
    )
    return 1 << (-(-wanted // rows) - 1).bit_length()


def _segments(layers: tuple[Layer, ...], feeders: set[int]) -> list[Segment]:
    segments: list[Segment] = []
    packed = 0
    for at, layer in enumerate(layers):
        own, wanted = packed_floats(layer), _rows_wanted(layer)
        if at and layer.size == ONES and own < _SMALL_WEIGHTS and segments[-1].group_rows < wanted:
            wanted = 0  # such as a gate between large maps
        rows = segments[-1].group_rows if segments else 0
        differs = wanted > rows or (rows > max(wanted, 1) and rows * layer.row_floats > _LARGE_MAPS)
        if at - 1 not in feeders and (
            not at or differs or packed + own > _MOST_PACKED or layer.rows != layers[at - 1].rows
        ):
            segments.append(Segment(range(at, at), max(wanted, 1)))
            packed = 0
        segments[-1] = segments[-1]._replace(layers=range(segments[-1].layers.start, at + 1))
        packed += own
    for number, segment in enumerate(segments):
        rows, weights = layers[segment.layers[0]].rows, [packed_floats(layers[at]) for at in segment.layers]
        alone = len(weights) == 1 or max(weights) > _MOST_PACKED
        segments[number] = segment._replace(group_rows=rows if alone else min(rows, segment.group_rows))
    return segments


def _first_fit(tensors: dict[int, tuple[int, int, int]]) -> tuple[dict[int, int], int]:
    """Offsets for tensors with a first use, a last use and a size, largest first; and the room that they take."""
    offsets: dict[int, int] = {}
    placed: list[tuple[int, int, int, int]] = []
    for tensor, (first, last, floats) in sorted(tensors.items(), key=lambda item: -item[1][2]):
        offset, floats = 0, -(-floats // 16) * 16
        for start, stop, _, _ in sorted(other for other in placed if other[2] <= last and first <= other[3]):
            offset = offset if start >= offset + floats else max(offset, stop)
        offsets[tensor] = offset
        placed.append((offset, offset + floats, first, last))
    return offsets, max((stop for _, stop, _, _ in placed), default=0)
