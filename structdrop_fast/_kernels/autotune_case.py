"""Which convolutions autotuning takes for one kind, and the random call on which it checks and times a kind.

The caller's own values would not do: zeros, as in a warm-up, or a mask that drops everything let any kernel pass.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._ir.cores import Conv, WeightGradient
from .._ir.ops import FusedOp
from .._ir.steps import Add, Drop, Multiply, Step, operand_of
from .._keys import Mask
from .._keys.rates import CERTAIN

SATURATING_VALUES = 1 << 25  # a batch with more in one map is timed with fewer rows: time grows in step from here
SATURATING_PIXELS = 1 << 14
SEED = 42  # under which the first row outlives layer dropout at every rate up to a half


def kind_of(op: FusedOp, note: str) -> str:
    """All that may decide which algorithm is faster. Sizes and rates are coarse, and seldom make a new kind."""
    conv, cells = _conv(op), math.prod(op.out_size)

    def coarse(step: Step) -> object:
        if isinstance(step, Drop):
            boxes = "map" if step.mask.covers_map else "cell" if max(step.mask.block) == 1 else "block"
            return boxes, step.by_row, step.mask.shared, "skips" in note and min(7, 8 * step.mask.threshold // CERTAIN)
        return type(step).__name__ if isinstance(step, (Add, Multiply)) and not operand_of(step) else step

    kind = {
        "weight": (conv.weight.shape, conv.weight.dtype, conv.weight.channels_last),
        "geometry": (*conv.window[1:4], conv.groups, conv.transposed),
        "log4 of cells and pixels": (_log4(cells), _log4(min(op.rows, _most_rows(op)) * cells)),
        "steps": [
            list(map(coarse, steps)) for steps in (op.prologue, op.epilogue, (Drop(op.live),) if op.live else ())
        ],
        "fans out": not op.inputs[0].sampled and op.samples > 1,
    }
    return f"{type(op.core).__name__}, {note}, {kind}"


def smaller(op: FusedOp, skips_channels: bool) -> FusedOp:
    """An op of the same kind with no more rows than a measurement needs, whose masks drop some and keep some."""
    most = _most_rows(op)
    # A sample's examples share the cost of packing its weights, so such an op gives up samples before it does them.
    examples = min(op.examples, most if skips_channels else -(-most // op.samples))
    op = op.resized(min(op.samples, max(2, -(-most // examples))), examples)

    def moderate(mask: Mask, eighths: int = 4) -> Mask:
        cover = 1 if mask.covers_map else math.prod(mask.block)
        threshold = min(max(mask.threshold, CERTAIN // (16 * cover)), CERTAIN * eighths // (8 * cover))
        return mask._replace(threshold=threshold, scale=1.25, site_word=0 if mask.coupled else mask.site_word, strata=0)

    def step(of: Step, eighths: int = 4) -> Step:
        if isinstance(of, Drop):
            return replace(of, mask=moderate(of.mask, eighths))
        return type(of)(0.75) if isinstance(of, (Add, Multiply)) and not operand_of(of) else of

    prologue = tuple(step(of, 7 if skips_channels else 4) for of in op.prologue)
    return replace(op, prologue=prologue, epilogue=tuple(map(step, op.epilogue)), live=op.live and moderate(op.live))


def random_arguments(op: FusedOp) -> list[Tensor]:
    """From a generator of their own, and scaled so that no step hides behind another."""
    generator, conv = torch.Generator(op.device).manual_seed(SEED), _conv(op)
    tensors = [torch.randn(a.shape, generator=generator, dtype=a.dtype, device=op.device) for a in op.arguments]
    readers = [*op.inputs, *filter(operand_of, op.prologue), op.core, *filter(operand_of, op.epilogue)]
    for at, reader in enumerate(readers):
        if isinstance(reader, Conv):
            weight = tensors[at] / math.sqrt(tensors[at].numel() / conv.out_channels)
            tensors[at] = weight.movedim(1, -1).contiguous().movedim(-1, 1) if conv.weight.channels_last else weight
        elif isinstance(reader, Multiply):
            tensors[at].sigmoid_().add_(0.5)
    return tensors


def _conv(op: FusedOp) -> Conv:
    conv = op.core.conv if isinstance(op.core, WeightGradient) else op.core
    assert isinstance(conv, Conv)
    return conv


def _most_rows(op: FusedOp) -> int:
    cells = math.prod(_conv(op).window.out_size)
    values = max(math.prod(op.size) * op.channels, cells * _conv(op).out_channels)
    return max(-(-SATURATING_VALUES // values), -(-SATURATING_PIXELS // cells))


def _log4(count: int) -> int:
    return (count.bit_length() - 1) // 2
