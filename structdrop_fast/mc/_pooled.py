"""Common operations on large CPU tensors, written into the workspace. Fresh memory would cost more than they do."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._kernels import Conv, ConvGeometry, Epilogue, Operands, TensorType, prepare
from .._kernels.workspace import LEAST_POOLED, Workspace, is_channels_last
from ._samples import Samples, broadcasts, one

_aten = torch.ops.aten
_WITH_OUT: dict[Any, Callable[..., Tensor]] = {
    operator.add: torch.add,
    operator.mul: torch.mul,
    torch.sigmoid: torch.sigmoid,
    torch.relu: lambda x, out: torch.clamp(x, min=0, out=out),
    F.gelu: _aten.gelu.out,
    F.silu: _aten.silu.out,
    F.hardswish: _aten.hardswish.out,
    F.hardtanh: _aten.hardtanh.out,
    F.leaky_relu: _aten.leaky_relu.out,
}


def call(function: Any, args: tuple, kwargs: dict[str, Any], workspace: Workspace) -> Samples | None:
    """`_samples.call` for the cases that this module knows, else None."""
    if type(function) is nn.Linear:
        function, args = F.linear, (*args, function.weight, function.bias)
    elif type(function) is nn.GELU:
        function, kwargs = F.gelu, {**kwargs, "approximate": function.approximate}
    if not args or torch.is_autocast_enabled("cpu"):
        return None
    if function is F.linear:
        return None if kwargs else _linear(workspace, *args)
    if function is torch.cat:
        return _cat(workspace, *args, **kwargs) if set(kwargs) <= {"dim"} else None
    if function in _WITH_OUT:
        return _elementwise(workspace, _WITH_OUT[function], args, {k: v for k, v in kwargs.items() if k != "inplace"})
    return None


def _is_large(value: Any) -> bool:
    if not isinstance(value, Samples):
        return False
    x = value.stack
    return type(x) is Tensor and x.is_cpu and x.is_floating_point() and x.nbytes >= LEAST_POOLED


def _elementwise(workspace: Workspace, with_out: Callable[..., Tensor], args: tuple, kwargs: dict) -> Samples | None:
    operands = [a.stack if isinstance(a, Samples) else a for a in args]
    like = max((a.stack for a in args if _is_large(a)), key=Tensor.numel, default=None)
    if like is None or not broadcasts(like.dim() - 1, args):
        return None
    tensors = [x for x in operands if isinstance(x, Tensor)]
    alike = all(x.dtype == like.dtype and x.is_cpu for x in tensors) and isinstance(operands[0], Tensor)
    if not alike or torch.broadcast_shapes(*[x.shape for x in tensors]) != like.shape:
        return None
    return Samples(with_out(*operands, **kwargs, out=workspace.empty_like(like)))


def _cat(workspace: Workspace, parts: Any, dim: Any = 0) -> Samples | None:
    """Concatenation of channels. Parts that are shared go to every sample."""
    like = next((part for part in parts if _is_large(part)), None) if isinstance(parts, (list, tuple)) else None
    if like is None or dim != 1 or like.stack.dim() < 3:
        return None
    count, examples, _, *space = like.stack.shape
    singles = [one(part) for part in parts]
    wanted = (like.stack.dim() - 1, (examples, *space), like.stack.dtype, True)
    if any((x.dim(), x.shape[:1] + x.shape[2:], x.dtype, x.is_cpu) != wanted for x in singles):
        return None
    widths = [x.shape[1] for x in singles]
    rows = workspace.empty((count * examples, sum(widths), *space), like.stack, is_channels_last(one(like)))
    out = Samples.of_rows(rows, count)
    for place, part in zip(out.stack.split(widths, 2), parts, strict=True):
        place.copy_(part.stack if isinstance(part, Samples) else part)
    return out


def _linear(workspace: Workspace, x: Any, weight: Any, bias: Any = None) -> Samples | None:
    """A linear layer is a 1x1 convolution of one line of pixels."""
    if not (_is_large(x) and x.stack.dim() > 1 and x.stack.is_contiguous() and _is_matrix(weight, x.stack.shape[-1])):
        return None
    *leading, features = x.stack.shape
    if bias is not None and not (
        isinstance(bias, Tensor) and _is_matrix(bias[None], len(weight)) and bias.is_contiguous()
    ):
        return None
    line = x.stack.view(1, 1, math.prod(leading), features).movedim(3, 1)
    filters, epilogue = weight[:, :, None, None], Epilogue(shift=bias is not None)
    launch = prepare(Conv(TensorType.of(line), TensorType.of(filters), ConvGeometry(), epilogue=epilogue))
    if not launch.fused:
        return None
    return Samples(launch(line, filters, Operands(shift=bias), workspace).movedim(1, 3).view(*leading, len(weight)))


def _is_matrix(x: Any, columns: int) -> bool:
    plain = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout == torch.strided and x.dtype == torch.float32
    return plain and x.dim() == 2 and x.shape[1] == columns and x.numel() > 0
