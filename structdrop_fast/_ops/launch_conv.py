"""The checked way into the masked convolution: the fused kernel where it pays, else the mask kernel and PyTorch."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _backends
from .._backends.cpu import conv as cpu_conv
from .._keys import NO_ACTIVATION, Activation, ConvGeometry, Epilogue, Mask
from . import launch
from .workspace import Workspace


class Conv(NamedTuple):
    """The arguments of `reference._conv.drop_conv2d`."""

    x: Tensor
    weight: Tensor
    geometry: ConvGeometry
    mask: Mask | None = None
    activation: Activation = NO_ACTIVATION
    epilogue: Epilogue = Epilogue()

    @property
    def shape(self) -> tuple[int, int, int, int]:
        rows, channels, height, width = self.geometry.output_shape(self.x, self.weight)
        return rows if self.mask is None else self.mask.rows, channels, height, width


def geometry_of(
    x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: Any
) -> ConvGeometry | None:
    """conv2d's options as pairs, or None for a call to leave to PyTorch: an odd one, an empty one or a wrong one."""
    if x.dim() != 4 or weight.dim() != 4 or x.numel() == 0 or weight.numel() == 0 or x.device != weight.device:
        return None
    stride, dilation = _pair(stride, 1), _pair(dilation, 1)
    if padding == "same" and stride == (1, 1) and dilation and weight.shape[2] % 2 and weight.shape[3] % 2:
        padding = (dilation[0] * (weight.shape[2] // 2), dilation[1] * (weight.shape[3] // 2))
    padding = _pair(0 if padding == "valid" else padding, 0)
    if not (stride and padding and dilation and isinstance(groups, int)) or x.shape[1] != weight.shape[1] * groups:
        return None
    geometry = ConvGeometry(stride, padding, dilation, groups)
    return geometry if min(geometry.output_shape(x, weight)) > 0 else None


def _pair(value: Any, least: int) -> tuple[int, int] | None:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) in (1, 2) and all(isinstance(v, int) and least <= v < 2**31 for v in values):
        return values[0], values[-1]
    return None


def why_not_fused(conv: Conv, weights_kept: bool) -> str | None:
    """Why the convolution goes to PyTorch, or None if it goes to the fused kernel."""
    backend = _backends.choose(conv.x.device).NAME
    if backend != "cpu":
        return f"the backend is {backend}"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if conv.x.dtype != conv.weight.dtype:
        return "its input and weight differ in dtype"
    return cpu_conv.unsupported(conv.weight, conv.geometry) or cpu_conv.unprofitable(
        conv.weight, conv.geometry, conv.shape, weights_kept
    )


def conv2d(conv: Conv, workspace: Workspace, name: Hashable = None) -> Tensor:
    """Compute the convolution by the faster route. The result is channels-last; `name` identifies the weight."""
    route = unfused if why_not_fused(conv, workspace.keeps_weights) else fused
    return route(conv, workspace, name)


def fused(conv: Conv, workspace: Workspace, name: Hashable = None) -> Tensor:
    x, weight, geometry, mask, activation, epilogue = conv
    _check(conv)
    reason = cpu_conv.unsupported(weight, geometry)
    if reason or not x.is_cpu or x.dtype != torch.float32:
        raise ValueError(f"the fused CPU convolution cannot take this call: {reason or 'it is not float32 on the CPU'}")
    x = _channels_last(x, workspace)
    if epilogue.residual is not None:
        epilogue = epilogue._replace(residual=_channels_last(epilogue.residual, workspace))
    packed = workspace.packed(name, weight.resolve_neg(), geometry.stride[0])
    out = workspace.empty(conv.shape, x, channels_last=True)
    scales, gains = launch.counted_scales(mask), row_gains(epilogue.row_mask, x)
    cpu_conv.conv2d(x, packed, out, weight.shape[2], geometry, mask, activation, epilogue, scales, gains)
    return out


def unfused(conv: Conv, workspace: Workspace, name: Hashable = None) -> Tensor:
    x, weight, geometry, mask, activation, (scale, shift, row_mask, residual, relu) = conv
    _check(conv)
    if mask is not None or activation.scale is not None or activation.relu:
        x = launch.drop(x, workspace.empty((conv.shape[0], *x.shape[1:]), x, channels_last=True), mask, activation)
    bias = shift.to(weight.dtype) if scale is None and shift is not None else None
    y = F.conv2d(_channels_last(x, workspace), weight, bias, *geometry)

    finish = Activation(relu=relu and residual is None)  # a row mask commutes with ReLU
    if scale is not None:
        finish = Activation(scale, torch.zeros_like(scale) if shift is None else shift, finish.relu)
    if row_mask is not None or finish.scale is not None or finish.relu:
        launch.drop(y, y, row_mask, finish)
    if residual is None:
        return y
    y = y.to(torch.promote_types(y.dtype, residual.dtype))  # they differ under autocast
    y.unflatten(0, (-1, len(residual))).add_(residual)
    return y.relu_() if relu else y


def row_gains(row_mask: Mask | None, like: Tensor) -> Tensor | None:
    """Layer dropout as one float32 factor for each row."""
    if row_mask is None:
        return None
    ones = like.new_ones(row_mask.rows, 1, dtype=torch.float32)
    return launch.drop(ones, ones, row_mask._replace(channels=1, size=(1, 1, 1), block=(1, 1, 1)))


def _channels_last(x: Tensor, workspace: Workspace) -> Tensor:
    if launch.is_channels_last(x) and not x.is_neg():
        return x
    return workspace.empty(x.shape, x, channels_last=True).copy_(x)


def _check(conv: Conv) -> None:
    x, weight, geometry, mask, activation, epilogue = conv
    launch.check_operands(x, mask, activation)
    if geometry_of(x, weight, *geometry) != geometry or (mask is not None and mask.size != (1, *x.shape[2:])):
        raise ValueError(f"input {tuple(x.shape)}, weight {tuple(weight.shape)} and {geometry} do not fit together")
    launch.check_storage("weight", weight)
    rows, channels, *size = conv.shape
    for vector in (epilogue.scale, epilogue.shift):
        if vector is not None:
            launch.check_vector("bias", vector, channels, torch.promote_types(x.dtype, torch.float32), x.device)
    if epilogue.row_mask is not None and epilogue.row_mask.rows != rows:
        raise ValueError(f"the row mask has {epilogue.row_mask.rows} rows, the output {rows}")
    residual = epilogue.residual
    if residual is not None:
        fits = residual.shape[1:] == (channels, *size) and len(residual) and rows % len(residual) == 0
        typed = residual.dtype == x.dtype or torch.is_autocast_enabled(x.device.type)
        if not (fits and typed and residual.device == x.device):
            raise ValueError(f"a residual of shape {tuple(residual.shape)} does not fit an output of {conv.shape}")
        launch.check_storage("residual", residual)
