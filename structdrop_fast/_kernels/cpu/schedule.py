"""Cuts a chain into segments that take a few rows at a time through all their layers, and plans its memory."""

import dataclasses
from collections import defaultdict

from .algorithms import packed_floats, tiling
from .layer import ONES, ZEROS, Chain, Kind, Layer

_MOST_PACKED = 3 << 20  # floats of weights in a segment: they stay in the last cache, as in csrc/cpu/weights.h
_SMALL_WEIGHTS = 128 << 10
_LARGE_MAPS = 1 << 20


@dataclasses.dataclass
class Segment:
    layers: list[int]
    group_rows: int
    arena_floats: int = 0  # for each row of a group


@dataclasses.dataclass
class Schedule:
    segments: list[Segment]
    feeders: set[int]  # layers that the next one computes, band by band
    in_groups: dict[int, int]  # tensors that stay in one segment: their offsets for each row of a group
    in_arena: dict[int, int]
    arena_floats: int


def schedule(chain: Chain) -> Schedule:
    first, layers = len(chain.inputs), chain.layers
    readers: dict[int, list[int]] = defaultdict(list)
    for at, operands in enumerate(chain.operands):
        for operand in operands:
            readers[operand].append(at)
    feeders = {
        at
        for at in range(len(layers) - 1)
        if readers[first + at] == [at + 1] and first + at not in chain.outputs and _can_feed(layers[at], layers[at + 1])
        if chain.operands[at + 1][layers[at + 1].sources[0].operand] == first + at
    }
    segments = _segments(layers, feeders)
    home = {at: number for number, segment in enumerate(segments) for at in segment.layers}

    within: list[dict[int, tuple[int, int, int]]] = [{} for _ in segments]
    between = {}
    for at, layer in enumerate(layers):
        if at not in feeders and first + at not in chain.outputs:
            last = max([at, *[reader + (reader in feeders) for reader in readers[first + at]]])
            if home[last] == home[at]:
                within[home[at]][first + at] = at, last, layer.row_floats
            else:
                between[first + at] = home[at], home[last], layer.rows * layer.row_floats
    in_groups: dict[int, int] = {}
    for segment, tensors in zip(segments, within, strict=True):
        offsets, segment.arena_floats = _first_fit(tensors)
        in_groups |= offsets
    return Schedule(segments, feeders, in_groups, *_first_fit(between))


def _can_feed(layer: Layer, reader: Layer) -> bool:
    pointwise = (layer.kind, layer.taps, layer.stride, layer.padding, layer.groups) == (
        Kind.DIRECT,
        ONES,
        ONES,
        ZEROS,
        1,
    )
    ends = layer.only_drops_channels and layer.residual is None and layer.row_mask is None
    same = (layer.rows, layer.size, layer.out_size, layer.needed_rows) == (
        reader.rows,
        reader.size,
        reader.size,
        reader.needed_rows,
    )
    bands = (
        reader.kind is Kind.DEPTHWISE and reader.dilation == ONES and len(reader.sources) == 1 and not reader.layer_norm
    )
    return pointwise and ends and same and bands and packed_floats(layer) <= _MOST_PACKED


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
            segments.append(Segment([], max(wanted, 1)))
            packed = 0
        segments[-1].layers.append(at)
        packed += own
    for segment in segments:
        rows, weights = layers[segment.layers[0]].rows, [packed_floats(layers[at]) for at in segment.layers]
        alone = len(weights) == 1 or max(weights) > _MOST_PACKED
        segment.group_rows = rows if alone else min(rows, segment.group_rows)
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
