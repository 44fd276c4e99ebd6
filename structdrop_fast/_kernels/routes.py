"""The two routes of a `Conv`: one kernel of this package, or mask kernels around PyTorch's convolution."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._keys.fusion import Activation, Norm, Operands, Prologue
from .descriptions import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT, Conv, Drop, Kernel
from .launches import DropLaunch, Route, as_vector
from .workspace import Workspace


def fused(conv: Conv, kernel: Kernel) -> Route:
    dtype = conv.dtype

    def output(x: Tensor, weight: Tensor, operands: Operands, workspace: Workspace) -> Tensor:
        x, y = workspace.channels_last(x), workspace.empty(conv.shape, x, True, dtype)
        kernel(x, weight.resolve_neg(), y, _dense(operands, x.dtype, workspace))
        return y

    def gradient(x: Tensor, weight: Tensor, operands: Operands, workspace: Workspace) -> Tensor:
        assert operands.gradient is not None
        if conv.job == INPUT_GRADIENT:
            out = x = workspace.empty(x.shape, x, channels_last=True)
        else:
            out = weight = torch.empty_like(weight)
        kernel(workspace.channels_last(x), weight.resolve_neg(), workspace.channels_last(operands.gradient), operands)
        return out

    return output if conv.job == OUTPUT else gradient


def _dense(operands: Operands, dtype: torch.dtype, workspace: Workspace) -> Operands:
    residual = None if operands.residual is None else workspace.channels_last(operands.residual)
    return Operands(*operands[:3], as_vector(operands.scale, dtype), as_vector(operands.shift, dtype), residual)


def unfused(conv: Conv, prepare: Callable[[Drop], DropLaunch], channels_last: bool) -> Route:
    x_type, epilogue, dtype = conv.x, conv.epilogue, conv.dtype
    before = None if conv.prologue == Prologue() else prepare(Drop(x_type, conv.prologue))
    shape = (conv.shape[0], *x_type.shape[1:])
    transposes_first = shape != x_type.shape and x_type.device.type != "cpu"  # before the fan-out, while it is small

    def on_output(prologue: Prologue, dtype: torch.dtype) -> DropLaunch | None:
        y_type = x_type._replace(shape=conv.shape, dtype=dtype)
        return None if prologue == Prologue() else prepare(Drop(y_type, prologue))

    # The mask kernel activates first, and only ReLU commutes with a mask's scale.
    early = epilogue.residual is None and (epilogue.row_mask is None or epilogue.activation == Activation.RELU)
    first, last = (epilogue.activation, Activation.NONE) if early else (Activation.NONE, epilogue.activation)
    row_mask = epilogue.row_mask and epilogue.row_mask.over(*conv.shape[1:])
    after = on_output(Prologue(Norm.BATCH if epilogue.scale else Norm.NONE, first, row_mask), conv.product_dtype)
    activate = on_output(Prologue(activation=last), dtype)

    def output(x: Tensor, weight: Tensor, operands: Operands, workspace: Workspace) -> Tensor:
        state, in_scale, in_shift, scale, shift, residual, *_ = operands
        if before is not None:
            x = workspace.channels_last(x) if transposes_first else x
            x = before(x, workspace.empty(shape, x, channels_last), state, in_scale, in_shift)
        x = workspace.channels_last(x) if channels_last else x
        if conv.autocast is not None:
            x, weight = (t if t.dtype == torch.float64 else t.to(conv.autocast) for t in (x, weight))
        bias = None if epilogue.scale or shift is None else shift.to(weight.dtype)
        with torch._C._DisableAutocast():
            y = F.conv2d(x, weight, bias, *conv.geometry)
        y = workspace.channels_last(y) if channels_last else y
        if after is not None:
            after(y, y, state, scale, torch.zeros_like(scale) if scale is not None and shift is None else shift)
        if residual is not None:
            y = y.to(dtype)
            y.unflatten(0, (-1, len(residual))).add_(residual)
        return y if activate is None else activate(y, y, None)

    def gradient(x: Tensor, weight: Tensor, operands: Operands, workspace: Workspace) -> Tensor:
        assert before is not None
        stride, padding, dilation, groups = conv.geometry
        of_weight = conv.job == WEIGHT_GRADIENT
        x = before(x, torch.empty_like(x), operands.state) if of_weight else x
        options = (None, stride, padding, dilation, False, [0, 0], groups, [not of_weight, of_weight, False])
        to_x, to_weight, _ = torch.ops.aten.convolution_backward(operands.gradient, x, weight, *options)
        return to_weight if of_weight else before(to_x, to_x, operands.state)

    return output if conv.job == OUTPUT else gradient
