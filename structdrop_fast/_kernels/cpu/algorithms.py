"""Picks each convolution's algorithm, by a count of cycles."""

import dataclasses
import math

from ..._ir.cores import Conv, WeightGradient
from ..._ir.formats import EXACT, FORMATS
from ..._ir.ops import FusedOp
from ..._keys.rates import CERTAIN
from . import library
from .layer import ONES, Kind, Layer

_MOST_STAGED = 4 << 20  # floats that a single output may take from the input


def unsupported(layer: Layer) -> str | None:
    """Why this convolution or pooling is best left to PyTorch, or None."""
    split = [s == 1 and not layer.transposed for s in layer.stride]
    reach = [(k - 1) * (1 if splits else d) + 1 for k, d, splits in zip(layer.taps, layer.dilation, split, strict=True)]
    if math.prod(reach) * layer.in_channels > _MOST_STAGED or math.prod(layer.stride) > 4096:
        return "its taps reach too far"
    if (
        layer.kind is Kind.DIRECT
        and layer.groups > 1
        and not _is_depthwise(layer)
        and layer.out_channels < 4 * layer.groups
    ):
        return "its groups have too few channels to fill a vector"
    if layer.compute != EXACT and (layer.groups > 1 or layer.in_channels % 4 or tiling(layer)[2] > 1 << 16):
        return "a narrow format takes channels in fours, no groups, and sums of under 2**16 products"
    return None


def choose(layer: Layer) -> Layer:
    if layer.kind is not Kind.DIRECT:
        return layer
    if _is_depthwise(layer):
        return dataclasses.replace(layer, kind=Kind.DEPTHWISE)
    return min([dataclasses.replace(layer, kind=kind) for kind in (Kind.DIRECT, *winograd_kinds(layer))], key=_cycles)


def cost(layer: Layer) -> float:
    """Roughly, the cycles of a layer by its best algorithm."""
    if layer.kind is Kind.DIRECT and not _is_depthwise(layer):
        return layer.rows * _cycles(choose(layer))
    return layer.rows * layer.row_floats * (math.prod(layer.taps) + 8) / library.current().sd_lanes()


def format_cost(name: str) -> float:
    """The time of a format's products over float32's, or 0 if this processor lacks the instructions."""
    return float(library.current().sd_format_cost(list(FORMATS).index(name)))


def winograd_kinds(layer: Layer) -> list[Kind]:
    """Those that csrc/cpu/winograd.cpp can compute."""
    (depth, *taps), (_, *stride), (_, *padding) = layer.taps, layer.stride, layer.padding
    flat = (depth, layer.stride[0], layer.padding[0], layer.out_size[0]) == (1, 1, 0, layer.size[0])
    reversible = layer.dilation == ONES and (flat or layer.stride == ONES)
    if layer.compute not in (EXACT, "int16"):  # Winograd's transforms amplify rounding
        return []
    if layer.groups > 1 or layer.dilation[0] > 1 or (layer.transposed and not reversible):
        return []
    if stride == [2, 2]:
        return [Kind.WINOGRAD] * (
            taps == [3, 3] and layer.dilation == ONES and (not layer.transposed or padding == [1, 1])
        )
    if stride != [1, 1] or taps[1] < 3 or taps[0] == 2:
        return []
    return [Kind.WINOGRAD, Kind.SMALL_WINOGRAD] if taps == [3, 3] else [Kind.WINOGRAD]


def tiling(layer: Layer) -> tuple[int, int, int]:
    """The matrix products of a convolution: how many, their rows for each row of the map, and their depth."""
    depth, height, width = layer.out_size
    if layer.kind not in (Kind.WINOGRAD, Kind.SMALL_WINOGRAD):
        phases = math.prod(layer.stride) if layer.transposed else 1
        return (
            phases,
            -(-depth * height * width // phases),
            math.prod(layer.taps) * layer.in_channels // layer.groups // phases,
        )
    side, points = (2, 4) if layer.kind is Kind.SMALL_WINOGRAD else (4, 6)
    if layer.stride[2] == 2:
        side, points = 8 if layer.transposed else 4, 9

    def tiles(size: int, dilation: int) -> int:
        return min(size, dilation) * -(-size // (side * dilation))

    parts = layer.taps[0] * -(-layer.taps[1] // 3) * -(-layer.taps[2] // 3)
    down, points = (height, points) if layer.taps[1] == 1 else (tiles(height, layer.dilation[1]), points * points)
    return points, depth * down * tiles(width, layer.dilation[2]), parts * -(-layer.in_channels // 4) * 4


def packed_floats(layer: Layer) -> int:
    (products, _, depth), lanes = tiling(layer), library.current().sd_lanes()
    words = depth // FORMATS[layer.compute].per_word
    return 0 if layer.weight is None else products * words * -(-layer.out_channels // lanes) * lanes


def skips_channels(layer: Layer) -> bool:
    """Whether its products leave out the channels that the mask drops, at the expected rate."""
    if (
        layer.weight is None
        or layer.compute != EXACT
        or (mask := layer.mask) is None
        or mask.coupled
        or not mask.covers_map
    ):
        return False
    if layer.kind is Kind.DIRECT:
        return layer.taps == ONES and layer.groups == 1 and layer.only_drops_channels
    plain = (
        layer.kind is not Kind.DEPTHWISE
        and max(layer.taps[1:]) == 3
        and tiling(layer)[1] * (mask.examples if mask.shared else 1) >= 6
    )
    return plain and mask.channels >= 32 and mask.channels * mask.threshold / CERTAIN >= max(4, mask.channels / 32)


def slower_than_pytorch(op: FusedOp) -> str | None:
    """Why PyTorch runs a single layer or its gradient faster, or None. A plan gains more, by keeping maps in cache."""
    of_weight = isinstance(op.core, WeightGradient)
    conv = op.core.conv if isinstance(op.core, WeightGradient) else op.core
    assert isinstance(conv, Conv)
    (out_channels, in_channels, *taps), strided = conv.weight.shape, max(conv.window.stride) > 1
    if conv.groups > 1 or max(conv.window.dilation) > 1 or max(conv.window.stride) > 2:
        return "it has groups, a dilation or a large stride"
    # However narrow, a strided 1x1 stays here: with fewer channels than a vector holds, oneDNN's backward pass of it
    # overruns a buffer (github.com/uxlfoundation/oneDNN/issues/6035). And PyTorch sizes a single volume up without its
    # last axis, and so picks a convolution several times slower.
    if (max(taps) == 1 and strided) or (len(taps) == 3 and op.rows == 1):
        return None
    if in_channels < 8:
        return "it has few input channels"
    if max(taps) == 1 or len(taps) == 1:
        return None
    if taps[-2:] != [3, 3]:
        return f"its kernel is {'x'.join(map(str, taps))}"
    # Costs are multiplications for each pair of channels. Packing a weight counts as 7 tiles, and PyTorch's reordering
    # of one as 8 pixels. PyTorch also takes longer to start, and reaches less of the peak in the weight gradient.
    *depth, height, width = op.size if conv.transposed else conv.window.out_size
    planes, (fours, twos) = op.rows * math.prod(depth), [-(-height // n) * -(-width // n) for n in (4, 2)]
    points, tiles = (81, fours) if strided else (16, twos) if not of_weight and 16 * twos < 36 * fours else (36, fours)
    ours = points * (1.1 * planes * tiles + 7)
    theirs = 9 * (planes * height * width + 8) * (1.5 if of_weight else 1) + 1e6 / (in_channels * out_channels)
    return None if ours < theirs else "its output is too small for Winograd's tiles and weights to pay"


def _is_depthwise(layer: Layer) -> bool:
    return layer.in_channels == layer.out_channels == layer.groups > 1 and not layer.transposed


def _cycles(layer: Layer) -> float:
    (products, rows, depth), lanes = tiling(layer), library.current().sd_lanes()
    in_vectors, out_vectors = (-(-channels // lanes) for channels in (layer.in_channels, layer.out_channels))
    form, narrow, mask = FORMATS[layer.compute], layer.compute != EXACT, layer.mask
    kept = 1 - mask.threshold / CERTAIN if mask and max(layer.taps) == 1 and skips_channels(layer) else 1
    sums = narrow * (1 if layer.kind is Kind.DIRECT else 3 * layer.taps[0])  # that are scaled, for each output
    multiplying = products * (depth * 0.55 * kept * (format_cost(layer.compute) or 4) + 2 + 3.5 * sums) * out_vectors
    multiplying *= 1.25 if out_vectors == 1 else 1
    packing = packed_floats(layer) * form.per_word / lanes * (9 if narrow else 4) / layer.rows
    # Rounding takes a few passes over each cell. A centre and its product come from memory.
    rounding = narrow * (in_vectors * (5 if form.limits else 4.5) + 25)
    centres = form.centred * 0.4 * (math.prod(layer.size) * layer.in_channels + layer.row_floats)
    long_lines = layer.out_size[2] >= 2 * lanes and (layer.stride[2] == 1 or layer.transposed)
    if layer.kind is Kind.DIRECT and layer.out_channels <= 4 and long_lines and not narrow:  # the lanes are cells
        return rows * (products * (depth * layer.out_channels / (1.75 * lanes) + 6) + 1.5 * layer.in_channels)
    if layer.kind is Kind.DIRECT:
        cells = math.prod(layer.stride) if max(layer.taps) > 1 else 1
        return rows * (multiplying + cells * (4 * in_vectors + rounding)) + packing + centres
    parts = depth // (layer.taps[0] * layer.in_channels)
    reading = products * (in_vectors * (2.5 + 2 * parts) * 1.3 * layer.stride[0] + parts * 0.6 * rounding) + 100
    return rows * (1.1 * multiplying + reading + 3 * products * out_vectors) + packing
