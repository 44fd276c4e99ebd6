"""The launcher of a convolution's weight gradient."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._ir.cores import Conv, WeightGradient, three_axes
from ..._ir.ops import FusedOp
from ..._ir.steps import Drop
from ..structs import MaskStruct
from ..target import Context, Kernel
from . import library
from .structs import ConvStruct, MapsStruct


def unsupported(op: FusedOp) -> str | None:
    conv = _conv(op)
    _, height, _ = three_axes(op.size)
    _, down, across = three_axes(conv.window.stride)
    if list(map(type, op.prologue)) != [Drop] or op.samples > 1 or not op.reads_plainly or len(op.epilogue) > 1:
        return "it has other steps than a mask of one sample"
    if op.masks[0].centred or op.masks[0].size != three_axes(op.size) or conv.transposed:
        return "its mask is centred, or it is transposed"
    if conv.groups > 1 or max(conv.window.dilation) > 1:
        return "it has groups" if conv.groups > 1 else "it is dilated"
    one_line = height == three_axes(conv.window.out_size)[1] == 1
    return None if across <= 2 and (down == across or one_line) else f"its stride is {conv.window.stride}"


def bind(op: FusedOp) -> Kernel:
    conv, (mask,) = _conv(op), op.masks
    taps, stride, _, padding, out_size = conv.window
    maps = [
        MapsStruct(None, op.rows, *three_axes(n), c) for n, c in ((op.size, op.channels), (out_size, conv.out_channels))
    ]
    filled = ConvStruct(*maps, taps=three_axes(taps), stride=three_axes(stride), padding=three_axes(padding, 0))
    mask_struct, like = MaskStruct.of(mask), torch.empty_strided(*conv.weight[:2], device="meta")
    strides = torch.empty_like(like).stride()  # the weight's own, unless they overlap or leave gaps
    filled.out_step, filled.in_step, filled.tap_steps = *strides[:2], three_axes(strides[2:], 0)

    def kernel(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        x, upstream = map(context.workspace.contiguous, tensors)
        job, weight, scales = ConvStruct.from_buffer_copy(filled), x.new_empty_strided(conv.weight.shape, strides), None
        if mask.eps is not None:
            counts = torch.empty(1, dtype=torch.int64, device="cpu")
            library.launch("sd_count_dropped", mask_struct.bound(context.state), counts.data_ptr())
            scales = mask.counted_scales(counts)
        job.x.data, job.y.data, job.weights = x.data_ptr(), upstream.data_ptr(), weight.data_ptr()
        job.mask = mask_struct.bound(context.state, scales)
        library.launch("sd_conv_weight_gradient", ctypes.byref(job))
        return [weight]

    return kernel


def _conv(op: FusedOp) -> Conv:
    assert isinstance(op.core, WeightGradient)
    return op.core.conv
