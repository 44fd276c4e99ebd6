"""When the convolution leaves dropped channels out, and with which tiles. This module imports without Triton.

A group is a run of rows with one channel mask: a sample under shared masks, else one row. Gathering a group's kept
channels inside the convolution would cost it its 16-byte loads, once for each tap and tile of outputs. So they are
packed to the front of copies of the input and of the weight, once, and the convolution's sum ends where they do.

That end is read from device memory and the copies have the full size, so shapes are static and a CUDA graph follows new
masks. Gradients skip none. For a 3x3 convolution in bfloat16 with as many outputs as inputs, and 30 samples with shared
masks, `pays` from these rates on (`make gpu-layers ARGS="-k skipping"` times either side of them):

    channels, map    256 images    8 images
    64, 32x32        0.68          0.90
    128, 16x16       0.37          0.67
    256, 8x8         0.21          0.67
    512, 4x4         0.17          0.83
"""

import math
from dataclasses import replace
from typing import NamedTuple

from ....._ir.cores import Conv
from ....._ir.ops import FusedOp
from ....._keys import Mask
from ....._keys.rates import CERTAIN
from .masked_plan import MOST_PIXELS, Tiles, count, plan_gather, skipped_rows, uses_tf32

STEP = 32  # the sum ends at a multiple of this many channels, or of fewer if its tiles are shallower
MOST_CHANNELS = 1 << 12  # one program lists them all

# Assumed, not measured: what the convolution computes while a byte moves. An H100's data sheet gives twice this for
# tensor cores, whose peak a gathered product is far from, and a third more for plain float32.
FLOPS_PER_BYTE = {"half": 150, "tf32": 75, "float32": 15}
LAUNCH_BYTES = 1 << 25  # what could move in the time of three more launches


class Packing(NamedTuple):
    groups: int
    depth: int  # channels in the packed copies: all of them, in whole steps
    tiles: Tiles  # of the convolution

    @staticmethod
    def of(op: FusedOp, mask: Mask) -> "Packing":
        (rows, height, width, out_channels), itemsize = op.result_shape, op.dtype.itemsize
        depth = count(mask.channels, STEP) * STEP
        tiles = plan_gather(rows * height * width, out_channels, depth, itemsize, uses_tf32(op))
        if tiles.k > STEP:  # shallower steps, and more of them in flight
            tiles = replace(tiles, k=STEP, stages=tiles.stages + 1)
        return Packing(mask.samples if mask.shared else mask.rows, depth, tiles)


def plan_pack(depth: int) -> Tiles:
    """Tiles of (lines, packed channels) for the copies."""
    n = STEP if depth % (2 * STEP) else 2 * STEP
    return Tiles(2048 // n, n, 0, 4, 1)


def pays(op: FusedOp) -> bool:
    """Whether the products that packing saves, at the mask's expected rate, outlast the bytes that it moves."""
    if not (op.prologue and isinstance(op.core, Conv)):
        return False
    mask, row_mask, dtype = op.masks[0], skipped_rows(op), op.dtype
    if not mask.covers_map or mask.coupled or mask.channels > MOST_CHANNELS:
        return False
    pixels, lines = mask.rows * math.prod(op.out_size), math.prod(op.core.weight.shape) // mask.channels
    groups, depth, tiles = Packing.of(op, mask)
    if groups * lines > MOST_PIXELS or lines * depth >= 1 << 31:
        return False

    kept = mask.channels * (1 - mask.threshold / CERTAIN) + tiles.k / 2  # the last step is half empty
    tiled = groups * count(pixels // groups, tiles.m) * tiles.m  # no tile spans two groups
    live = 1 if row_mask is None else 1 - row_mask.threshold / CERTAIN
    flops = live * 2 * lines * (pixels * mask.channels - tiled * kept)
    # The input is read and written once more. Each group's weights are written and read, where all shared one copy.
    moved = live * mask.rows * math.prod(op.size) * (mask.channels + kept) * dtype.itemsize
    moved += groups * lines * 2 * kept * dtype.itemsize
    precision = "half" if dtype.itemsize == 2 else "tf32" if uses_tf32(op) else "float32"
    return flops > FLOPS_PER_BYTE[precision] * (moved + LAUNCH_BYTES)
