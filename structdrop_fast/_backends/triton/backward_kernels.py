"""The gradients of the kernel that activates, masks, scales and fans out a tensor."""

import triton
import triton.language as tl

from .apply_kernels import narrow, widen
from .stream import locate


@triton.jit(do_not_specialize=["scales", "samples", "examples", "fan_out"])
def backward_kernel(
    gradient: tl.tensor,
    x: tl.tensor,
    to_x: tl.tensor,
    affine: tl.tuple,
    parts: tl.tensor,
    scale: tl.float64,
    scales: tl.tensor,
    words: tl.tensor,
    steps: tl.tuple,
    samples: tl.int32,
    examples: tl.int64,
    fan_out: tl.int32,
    channels: tl.tensor,
    cells: tl.tensor,
    RELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`x` has `samples` samples, each of which went to `fan_out` of the gradient's. One of the two numbers is 1.

    A program takes a tile of one group of 32 channels, and writes its own part of the sums for BatchNorm's vectors.
    """
    COMPUTE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    VECTOR: tl.constexpr = TILE.vector
    PIXELS: tl.constexpr = TILE.pixels
    LANES: tl.constexpr = TILE.lanes
    channels = tl.cast(channels, tl.int64)
    cells = tl.cast(cells, tl.int64)
    if TILE.channels_last:  # dividing and multiplying shows the compiler that vectors are whole
        channels = channels // VECTOR * VECTOR
    else:
        cells = cells // VECTOR * VECTOR
    groups = ((channels + 31) // 32).to(tl.int32)
    group = (tl.program_id(0) % groups).to(tl.int64)
    part = tl.program_id(0) // groups
    sample = (part % samples).to(tl.int64)
    first = (part // samples).to(tl.int64) * PIXELS

    offset = tl.arange(0, PIXELS)
    lane = tl.arange(0, LANES)
    channel = 32 * group + lane
    pixels = examples.to(tl.int64) * cells
    example, cell = locate(first, offset, cells, TILE.wide)
    cell = cell.to(tl.int64)
    exists = first + offset < pixels
    inside = exists[:, None] & (channel < channels)[None, :]
    if TILE.channels_last:
        place = ((first + offset) * channels)[:, None] + channel[None, :]
    else:
        pixel = tl.max_contiguous(tl.multiple_of(example * channels * cells + cell, VECTOR), VECTOR)
        place = pixel[:, None] + (channel * cells)[None, :]
    per_sample = pixels * channels

    # g = the sum over samples of (dropped ? 0 : gradient * gain)
    g = tl.zeros((PIXELS, LANES), COMPUTE)
    source = sample
    while source < sample + fan_out:
        gain = (tl.full((), scale, tl.float64) if scales is None else tl.load(scales + source)).to(COMPUTE)
        term = widen(tl.load(gradient + source * per_sample + place, mask=inside, other=0)) * gain
        if words is not None:
            at = example * steps.example + cell * steps.cell
            word = tl.load(words + source * steps.sample + group * steps.group + at, mask=exists, other=0)
            term = tl.where(word[:, None] & (1 << (lane * steps.bit))[None, :] != 0, 0.0, term)
        g += term
        source += 1

    if RELU or affine is not None:
        inputs = widen(tl.load(x + sample * per_sample + place, mask=inside, other=0))
        y = inputs
        if affine is not None:
            factor = tl.load(affine[0] + channel, mask=channel < channels, other=0)[None, :]
            y = inputs * factor + tl.load(affine[1] + channel, mask=channel < channels, other=0)[None, :]
        if RELU:
            g = tl.where(y <= 0, 0.0, g)
        if affine is not None:
            sums = parts + part.to(tl.int64) * 2 * channels + channel
            tl.store(sums, tl.sum(g * inputs, 0), mask=channel < channels)
            tl.store(sums + channels, tl.sum(g, 0), mask=channel < channels)
            g *= factor
    tl.store(to_x + sample * per_sample + place, narrow(g, to_x.dtype.element_ty), mask=inside)
