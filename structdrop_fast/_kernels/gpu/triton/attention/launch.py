"""The launcher of attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from ....._ir.cores import Attention, Heads
from ....._ir.ops import FusedOp
from ....target import Context, Kernel
from ... import hardware
from ...instructions import words_of
from ..conv.masked_plan import Tiles, count
from ..jit import launch
from .attention_kernels import attention_kernel


@dataclass(frozen=True)
class Form:
    """What is compiled into the kernel. The lengths and the batch are not."""

    heads: int
    depth: int  # of a query or a key
    width: int  # of a value
    padded_depth: int
    padded_width: int
    causal: bool
    fills: bool
    safe: bool
    words_of_keys: bool
    tf32: bool


class Vectors(NamedTuple):
    """An operand from its first value on, its strides, and how many of the queries' heads each of its own serves."""

    first: Tensor
    sample: int
    example: int
    head: int
    token: int
    serves: int


def prepare(op: FusedOp) -> Kernel:
    core, queries = op.core, math.prod(op.size)
    assert isinstance(core, Attention)
    heads, mask, sizes = core.queries.number, core.mask, (core.keys.width, core.values.width)
    depth, width = (max(16, next_power_of_2(size)) for size in sizes)
    tf32 = op.dtype == torch.float32 and hardware.allows_matmul_tf32(op.device)
    form = Form(heads, *sizes, depth, width, core.causal, core.fills, core.safe, bool(mask and mask.pitch), tf32)
    tiles = _tiles(max(depth, width) > 64, op.dtype, bool(core.bias or (mask and not mask.pitch)))
    grid = (op.rows * heads * count(queries, tiles.m),)
    layouts = core.queries._replace(sampled=op.inputs[0].sampled, by_example=True), core.keys, core.values, core.bias

    def vectors(x: Tensor, of: Heads) -> Vectors:
        sample = of.floats * (op.examples if of.by_example else 1) * of.sampled
        steps = sample, of.floats * of.by_example, of.head_step, of.token_step
        return Vectors(x.view(-1)[of.offset :], *steps, heads // of.number)

    def kernel(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        given = [vectors(context.workspace.contiguous(x), of) for x, of in zip(tensors, layouts, strict=False) if of]
        out = torch.empty(op.result_shape, dtype=op.dtype, device=op.device)
        words, shared, gain = (words_of(mask, context), mask.shared, mask.scale) if mask else (None, False, 1)
        launch(
            attention_kernel, grid, out, *(*given, None)[:4], out, words, int(shared), float(core.scale), float(gain),
            op.examples, queries, core.key_count,
            FORM=form, TILES=tiles, num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=255,
        )  # fmt: skip
        return [out]

    return kernel


def _tiles(wide: bool, dtype: torch.dtype, loads_for_each_score: bool) -> Tiles:
    """Of queries by keys. Each of float32, wide heads, and a bias or an element mask takes registers from the tile."""
    if dtype == torch.float32 and wide:
        return Tiles(32, 32, 0, 8, 1)
    loads = (dtype == torch.float32) + wide + loads_for_each_score
    return Tiles(64 if loads < 2 else 32, 64 if loads < 1 else 32, 0, 4, 2)
