"""The launcher of the fused mask kernel's gradients."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._keys import Activation, Mask
from . import plan
from .backward_kernels import backward_kernel
from .plan import NARROW_CELLS, VECTOR_BYTES
from .words import dropped_words

WARPS = 4


@dataclass(frozen=True)
class Tile(plan.Tile):
    wide: bool  # a cell's number needs 64 bits

    @staticmethod
    def of(channels: int, cells: int, itemsize: int, channels_last: bool, aligned: bool) -> "Tile":
        if 1 in (channels, cells):  # the two layouts are the same, so run along the longer axis
            channels_last = channels > 1
        vector = math.gcd(channels if channels_last else cells, VECTOR_BYTES // itemsize) if aligned else 1
        lanes = min(32, 1 << (channels - 1).bit_length())
        values = min(max(4 * vector, 8), 4 * max(lanes, vector // 2))  # for each thread
        return Tile(32 * WARPS * values // lanes, lanes, vector, channels_last, cells >= NARROW_CELLS)


class Steps(NamedTuple):
    """From one mask word to the next along each axis, and from one channel's bit to the next: 0 if nothing varies."""

    sample: int
    example: int
    cell: int
    group: int
    bit: int

    @staticmethod
    def of(words: Tensor, coupled: bool) -> "Steps":
        _, examples, cells, groups = words.shape
        example, cell = cells * groups if examples > 1 else 0, groups if cells > 1 else 0
        return Steps(examples * cells * groups, example, cell, int(not coupled), int(not coupled))


def drop_backward(
    gradient: Tensor,
    x: Tensor,
    to_x: Tensor,
    channels_last: bool,
    mask: Mask | None,
    activation: Activation,
    scales: Tensor | None,
) -> Tensor | None:
    """See `_backends.gradients.drop_backward`."""
    channels, cells = x.shape[1], math.prod(x.shape[2:])
    examples, scale = (len(x), 1.0) if mask is None else (mask.examples, mask.scale)
    aligned = all(tensor.data_ptr() % VECTOR_BYTES == 0 for tensor in (gradient, x, to_x))
    tile = Tile.of(channels, cells, x.element_size(), channels_last, aligned)
    samples = len(x) // examples
    count = samples * -(-examples * cells // tile.pixels)

    words, steps, affine, parts = None, None, None, None
    if mask is not None:
        words = dropped_words(mask)
        steps = Steps.of(words, mask.coupled)
    if activation.scale is not None:
        affine, parts = (activation.scale, activation.shift), activation.scale.new_empty((count, 2, channels))
    with torch.cuda.device_of(x):
        backward_kernel[(count * -(-channels // 32),)](
            *(gradient, x, to_x, affine, parts, scale, scales, words, steps),
            *(samples, examples, len(gradient) // len(x), channels, cells),
            RELU=activation.relu,
            TILE=tile,
            num_warps=WARPS,
            enable_fp_fusion=False,  # ReLU must see the very value that the forward pass saw
        )
    return None if parts is None else parts.sum(0)
