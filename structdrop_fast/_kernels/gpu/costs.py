"""An op's time by count, on a nominal GPU. Only the ratios matter, and none of these rates was measured."""

import math

import torch

from ..._ir.cores import Attention, Conv, MatMul, WeightGradient
from ..._ir.formats import EXACT
from ..._ir.ops import FusedOp
from . import hardware

BYTES, LAUNCH = 1e12, 5e-6  # in a second, and the seconds of one
FLOAT32, TF32, BF16 = 6e12, 5e13, 1e14  # multiply-adds in a second


def products(op: FusedOp) -> int:
    core, cells = op.core.conv if isinstance(op.core, WeightGradient) else op.core, op.rows * math.prod(op.out_size)
    if isinstance(core, Attention):
        return cells * core.key_count * core.queries.number * (core.keys.width + core.values.width)
    return cells * math.prod(core.weight.shape) if isinstance(core, Conv | MatMul) else 0


def moved_bytes(op: FusedOp) -> int:
    read = sum(math.prod(argument.shape) * argument.dtype.itemsize for argument in op.arguments)
    return read + sum(math.prod(op.result_shape) * dtype.itemsize for dtype in op.results)


def can_round(op: FusedOp) -> bool:
    """Whether its products can go to bfloat16's tensor cores."""
    dense = isinstance(op.core, MatMul) or (isinstance(op.core, Conv) and not op.core.depthwise)
    return dense and op.dtype == torch.float32 and hardware.of(op.device).major >= 8


def by_format(op: FusedOp) -> dict[str, float]:
    """Rounding takes a launch for the input and one for the weight, and moves 4 more bytes for each of their values."""
    tf32 = (hardware.allows_tf32 if isinstance(op.core, Conv) else hardware.allows_matmul_tf32)(op.device)
    rest, rate = moved_bytes(op) / BYTES + LAUNCH, BF16 if op.dtype.itemsize == 2 else TF32 if tf32 else FLOAT32
    found = {EXACT: products(op) / rate + rest}
    if isinstance(op.core, Conv | MatMul) and can_round(op):
        rounded = op.rows * math.prod(op.size) * op.channels + math.prod(op.core.weight.shape)
        found["bf16"] = products(op) / BF16 + rest + 4 * rounded / BYTES + 2 * LAUNCH
    return found
