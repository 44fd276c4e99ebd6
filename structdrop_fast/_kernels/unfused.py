"""The unfused algorithm: PyTorch's convolution, and at most one kernel of ours on either side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._ir.cores import Conv, WeightGradient
from .._ir.ops import FusedOp, Pipeline
from .._ir.steps import Add, Drop, Operand, Store, operand_of
from ..reference.fused import convolve
from .checks import mask_launch
from .target import UNFUSED, Context, Kernel, Schedule, Target


class Parts(NamedTuple):
    """The ops around the convolution, where there is work to do."""

    before: FusedOp | None
    after: FusedOp | None
    has_bias: bool  # which the convolution adds itself
    stores_product: bool  # the convolution's own result is the first one
    keeps_layout: bool


def split(op: FusedOp, alone: bool = False) -> Parts:
    product = Store(op.dtype)
    before = replace(op, prologue=(), core=None, epilogue=(*op.prologue, product), live=None)
    has_bias = alone and op.epilogue == (Add(Operand(op.dtype)), product)
    stores_product = op.epilogue[has_bias] == product
    steps = op.epilogue[has_bias + stores_product :]
    after = replace(op.tail(), epilogue=steps)
    plain = not op.prologue and op.reads_plainly and (op.inputs[0].sampled or op.samples == 1)
    return Parts(None if plain else before, after if steps else None, has_bias, stores_product, alone)


def plan(target: Target, pipeline: Pipeline, reason: str, alone: bool = False) -> Schedule:
    notes = (f"PyTorch's convolution: {reason}",)
    return Schedule(target.name, pipeline, notes, split(pipeline.ops[0], alone), UNFUSED)


def bind(target: Target, schedule: Schedule) -> Kernel:
    (op,), parts = schedule.pipeline.ops, schedule.details
    assert isinstance(parts, Parts)
    before, after = (_bind_steps(target, part, parts.keeps_layout) if part else None for part in parts[:2])
    first = len(op.inputs) + sum(operand_of(step) is not None for step in op.prologue)

    def dense(x: Tensor, context: Context) -> Tensor:
        return x if parts.keeps_layout else context.workspace.contiguous(x)

    def kernel(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        x = dense(tensors[0], context) if before is None else before(tensors[:first], context)[0]
        x, (weight, *others) = x.reshape(op.rows, *op.size, op.channels).movedim(-1, 1), tensors[first:]
        with torch._C._DisableAutocast():
            if isinstance(op.core, WeightGradient):
                return [_weight_gradient(op.core.conv, x, weight)]
            assert isinstance(op.core, Conv)
            y = dense(convolve(op.core, x, weight, others[0] if parts.has_bias else None).movedim(1, -1), context)
        return [y] * parts.stores_product + (after([y, *others], context) if after else [])

    return kernel


def _bind_steps(target: Target, op: FusedOp, keeps_layout: bool) -> Kernel:
    if not (keeps_layout and op.reads_plainly and list(map(type, op.epilogue)) == [Drop, Store]):
        return target.bind(target.plan(Pipeline.of(op)))
    mask = mask_launch(target, op)  # which also takes PyTorch's default layout, and any dtype

    def kernel(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        x = tensors[0].movedim(-1, 1)
        return [mask(x, torch.empty_like(x), context.state).movedim(1, -1)]

    return kernel


def _weight_gradient(conv: Conv, x: Tensor, upstream: Tensor) -> Tensor:
    options = conv.options(x.shape[2:])
    assert options is not None
    weight = x.new_empty_strided(conv.weight.shape, conv.weight.strides)
    upstream = upstream.reshape(len(x), *conv.window.out_size, -1).movedim(-1, 1)
    return torch.ops.aten.convolution_backward(upstream, x, weight, None, *options, [False, True, False])[1]
