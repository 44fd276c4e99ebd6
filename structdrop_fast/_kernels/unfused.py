"""The unfused algorithm: PyTorch's convolution or matrix product, and at most one kernel of ours on either side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._ir.cores import Conv, MatMul, WeightGradient
from .._ir.formats import EXACT
from .._ir.ops import FusedOp, Input, Pipeline
from .._ir.steps import Add, Drop, Operand, Store
from ..reference.fused import convolve
from .checks import mask_launch
from .target import UNFUSED, Context, Kernel, Schedule, Target


class Parts(NamedTuple):
    """The ops around the core, where there is work to do."""

    before: FusedOp | None
    after: FusedOp | None
    has_bias: bool  # which the core adds itself
    stores_product: bool  # the core's own result is the first one
    keeps_layout: bool


def split(op: FusedOp, alone: bool = False) -> Parts:
    """From bfloat16 operands both libraries sum in float32. cuBLAS can store that sum, and cuDNN rounds it."""
    linear, operand = isinstance(op.core, MatMul), Store(_operand_dtype(op))
    product = Store(op.dtype) if linear else operand
    before = replace(op, prologue=(), core=None, epilogue=(*op.prologue, operand), live=None, compute=EXACT)
    has_bias = op.epilogue[0] == Add(Operand(operand.dtype)) and op.compute == EXACT
    has_bias &= linear or (alone and op.epilogue[1:] == (product,))
    stores_product = op.epilogue[has_bias] == product
    steps = op.epilogue[has_bias + stores_product :]
    after = replace(op.tail(), inputs=(Input(op.out_channels, product.dtype),), epilogue=steps)
    plain = not op.prologue and op.reads_plainly and (op.inputs[0].sampled or op.samples == 1)
    return Parts(None if plain else before, after if steps else None, has_bias, stores_product, alone)


def format_note(op: FusedOp) -> str:
    return "" if op.compute == EXACT else f" in {op.compute}"


def plan(target: Target, pipeline: Pipeline, reason: str, alone: bool = False) -> Schedule:
    op = pipeline.ops[0]
    note = f"PyTorch's {'matrix product' if isinstance(op.core, MatMul) else 'convolution'}{format_note(op)}: {reason}"
    return Schedule(target.name, pipeline, (note,), split(op, alone), UNFUSED)


def bind_operands(target: Target, op: FusedOp, parts: Parts) -> Kernel:
    """From the op's tensors to the core's input and weight, as it multiplies them, and the epilogue's operands."""
    before, dtype = parts.before and _bind_steps(target, parts.before, parts.keeps_layout), _operand_dtype(op)
    first = op.weight_at

    def kernel(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        operands = before(tensors[:first], context)[0] if before else tensors[0], tensors[first]
        return [*(operands if op.compute == EXACT else [x.to(dtype) for x in operands]), *tensors[first + 1 :]]

    return kernel


def bind(target: Target, schedule: Schedule) -> Kernel:
    (op,), parts = schedule.pipeline.ops, schedule.details
    assert isinstance(parts, Parts)
    operands = bind_operands(target, op, parts)
    after = parts.after and _bind_steps(target, parts.after, parts.keeps_layout)

    def convolved(x: Tensor, weight: Tensor, bias: Tensor | None, context: Context) -> Tensor:
        def dense(x: Tensor) -> Tensor:
            return x if parts.keeps_layout else context.workspace.contiguous(x)

        x = dense(x).reshape(op.rows, *op.size, op.channels).movedim(-1, 1)
        if isinstance(op.core, WeightGradient):
            return _weight_gradient(op.core.conv, x, weight)
        assert isinstance(op.core, Conv)
        return dense(convolve(op.core, x, weight, bias).movedim(1, -1))

    def kernel(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        x, weight, *others = operands(tensors, context)
        bias = others.pop(0) if parts.has_bias else None
        with torch._C._DisableAutocast():
            y = _linear(op, x, weight, bias) if isinstance(op.core, MatMul) else convolved(x, weight, bias, context)
        return [y] * parts.stores_product + (after([y, *others], context) if after else [])

    return kernel


def _operand_dtype(op: FusedOp) -> torch.dtype:
    return {EXACT: op.dtype, "bf16": torch.bfloat16}[op.compute]


def _linear(op: FusedOp, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x = x.reshape(-1, op.channels)
    if x.dtype == op.dtype:
        y = torch.mm(x, weight) if bias is None else torch.addmm(bias.reshape(-1), x, weight)
    else:  # only CUDA has a product with a wider result
        y = torch.mm(x, weight, out_dtype=op.dtype) if x.is_cuda else torch.mm(x.to(op.dtype), weight.to(op.dtype))
    return y.view(op.result_shape)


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
