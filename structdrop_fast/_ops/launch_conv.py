"""The checked way into the masked convolution: the fused kernel where it pays, else the mask kernel and PyTorch."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _backends
from .._backends import triton as triton_backend
from .._backends.cpu import conv as cpu_conv
from .._backends.cpu import conv_plan as cpu_plan
from .._backends.triton import conv_plan, kept_plan
from .._keys import NO_ACTIVATION, Activation, ConvGeometry, Epilogue, Mask
from ..reference import _conv
from . import launch, routes, trials
from .pins import FUSED, UNFUSED, pinned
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
    return geometry if all(n > 0 for n in geometry.output_shape(x, weight)[2:]) else None


def _pair(value: Any, least: int) -> tuple[int, int] | None:
    if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is int:  # as most are
        return value if least <= min(value) and max(value) < 2**31 else None
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) in (1, 2) and all(isinstance(v, int) and least <= v < 2**31 for v in values):
        return values[0], values[-1]
    return None


def why_not_fused(conv: Conv) -> str | None:
    """Why the convolution goes to PyTorch, or None if it goes to a fused kernel. On a GPU this may run a trial."""
    device, pin = conv.x.device, pinned()
    if pin == UNFUSED:
        return "the route is pinned to unfused"
    if on_gpu_backend(device):
        dtype = _product_dtype(conv)
        if reason := why_not_triton(conv, dtype):
            return reason
        packs = _packing_pays(conv)
        choice = routes.choose(device, trials.kind_of("convolution", conv, dtype, packs), lambda: _trial(conv, packs))
        return None if choice.route == FUSED else choice.reason
    reason = why_not_cpu(conv)
    if reason or pin == FUSED:
        return reason
    return cpu_plan.unprofitable(conv.weight, conv.geometry, conv.shape)


def why_not_cpu(conv: Conv, input_gradient: bool = False) -> str | None:
    """Why the C++ kernels cannot compute this convolution, or None if they can."""
    if (backend := _backends.choose(conv.x.device).NAME) != "cpu":
        return f"the backend is {backend}"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if conv.x.dtype != conv.weight.dtype:
        return "its input and weight differ in dtype"
    return cpu_plan.unsupported(conv.weight, conv.geometry, input_gradient)


def on_gpu_backend(device: torch.device) -> bool:
    """Whether a GPU backend masks tensors on `device`, as Triton's interpreter does those on the CPU."""
    return _backends.choose(device).NAME in ("triton", "cuda")


def why_not_triton(conv: Conv, dtype: torch.dtype) -> str | None:
    """Why the Triton kernels cannot compute this convolution's product in `dtype`, or None if they can."""
    x, weight, geometry, mask, _, (_, _, row_mask, residual, _) = conv
    if not on_gpu_backend(x.device):
        return f"the backend is {_backends.choose(x.device).NAME}"
    if x.dtype != dtype and not torch.is_autocast_enabled(x.device.type):
        return "its input and weight differ in dtype"
    if residual is not None and residual.dtype not in conv_plan.DTYPES:
        return f"it is {residual.dtype}"
    if mask is not None and row_mask is not None and mask.samples != row_mask.samples:
        return "its two masks differ in their number of samples"
    return triton_backend.missing() or conv_plan.unsupported(x, weight, geometry, conv.shape[0])


def skips_channels(conv: Conv) -> bool:
    """Whether the fused route leaves dropped channels out of its products."""
    if on_gpu_backend(conv.x.device):
        return _packing_pays(conv)
    return cpu_plan.skips_channels(conv.weight, conv.geometry, conv.shape, conv.mask)


def _packing_pays(conv: Conv) -> bool:
    return kept_plan.pays(conv.x, conv.weight, conv.geometry, conv.mask, conv.epilogue.row_mask, _product_dtype(conv))


def stays_contiguous(conv: Conv) -> bool:
    """Whether a GPU call whose result need not be channels-last is best left in PyTorch's default layout.

    The fused kernels would cost it a transposition on either side.
    """
    return memory_format(conv.x, conv.weight) == torch.contiguous_format and pinned() != FUSED


def memory_format(*operands: Tensor) -> torch.memory_format:
    """As for conv2d, the output is channels-last if either operand is."""
    last = any(1 not in (t.shape[1], t.shape[2] * t.shape[3]) and t.stride(1) < t.stride(3) for t in operands)
    return torch.channels_last if last else torch.contiguous_format


def conv2d(conv: Conv, workspace: Workspace) -> Tensor:
    """Compute the convolution by the faster route. The result is channels-last."""
    route = unfused if why_not_fused(conv) else fused
    return route(conv, workspace)


def fused(conv: Conv, workspace: Workspace) -> Tensor:
    x, weight, geometry, mask, activation, epilogue = conv
    check(conv)
    if on_gpu_backend(x.device):
        return fused_in_triton(conv, workspace, _packing_pays(conv))
    if reason := why_not_cpu(conv):
        raise ValueError(f"the fused CPU convolution cannot take this call: {reason}")
    x = as_channels_last(x, workspace)
    epilogue = _dense(epilogue, workspace)
    out = workspace.empty(conv.shape, x, channels_last=True)
    scales, gains = launch.counted_scales(mask), row_gains(epilogue.row_mask, x)
    cpu_conv.conv2d(x, weight.resolve_neg(), out, geometry, mask, activation, epilogue, scales, gains)
    return out


def fused_in_triton(conv: Conv, workspace: Workspace, packs: bool) -> Tensor:
    """The fused route of a checked call. If it `packs`, its mask drops whole channels, and they are skipped."""
    x, weight, geometry, mask, activation, epilogue = conv
    dtype = _product_dtype(conv)
    if reason := why_not_triton(conv, dtype):
        raise ValueError(f"the fused Triton convolution cannot take this call: {reason}")
    from .._backends.triton import conv as triton_conv

    x = as_channels_last(x, workspace)
    weight = weight.resolve_neg().to(dtype, memory_format=torch.channels_last)
    out = _empty_output(conv, dtype)
    epilogue, scales = _dense(epilogue, workspace), launch.counted_scales(mask)
    if packs and mask is not None:
        triton_conv.conv2d_of_kept(x, weight, out, geometry, mask, activation, epilogue, scales)
    else:
        triton_conv.conv2d(x, weight, out, geometry, mask, activation, epilogue, scales)
    return out


def unfused(conv: Conv, workspace: Workspace) -> Tensor:
    x, weight, geometry, mask, activation, (scale, shift, row_mask, residual, relu) = conv
    check(conv)
    on_gpu = on_gpu_backend(x.device)
    if on_gpu and len(x) < conv.shape[0]:
        x = as_channels_last(x, workspace)  # before it is fanned out, while it is small
    if mask is not None or activation.scale is not None or activation.relu:
        x = launch.drop(x, workspace.empty((conv.shape[0], *x.shape[1:]), x, channels_last=True), mask, activation)
    if on_gpu and _finishes_in_triton(conv):
        return _finish(F.conv2d(as_channels_last(x, workspace), weight, None, *geometry), conv, workspace)
    bias = shift.to(weight.dtype) if scale is None and shift is not None else None
    y = F.conv2d(as_channels_last(x, workspace), weight, bias, *geometry)

    finish = Activation(relu=relu and residual is None)  # a row mask commutes with ReLU
    if scale is not None:
        finish = Activation(scale, torch.zeros_like(scale) if shift is None else shift, finish.relu)
    if row_mask is not None or finish.scale is not None or finish.relu:
        launch.drop(y, y, _over(row_mask, y.shape), finish)
    if residual is None:
        return y
    y = y.to(torch.promote_types(y.dtype, residual.dtype))  # they differ under autocast
    y.unflatten(0, (-1, len(residual))).add_(residual)
    return y.relu_() if relu else y


def _finishes_in_triton(conv: Conv) -> bool:
    """Whether one pass of our own replaces PyTorch's one for each part of the epilogue, the bias included."""
    scale, shift, row_mask, residual, relu = conv.epilogue
    passes = (scale is not None or shift is not None) + (row_mask is not None) + (residual is not None) + relu
    typed = all(t is None or t.dtype in conv_plan.DTYPES for t in (conv.x, residual))
    rows, _, height, width = conv.shape
    fits = typed and rows * height * width <= conv_plan.MOST_PIXELS
    return fits and (passes > 1 or scale is not None) and _backends.triton_works(conv.x.device)


def _finish(y: Tensor, conv: Conv, workspace: Workspace) -> Tensor:
    from .._backends.triton import conv as triton_conv

    y = as_channels_last(y, workspace)
    out = y if _output_dtype(conv, y.dtype) == y.dtype else _empty_output(conv, y.dtype)
    triton_conv.finish(y, out, _dense(conv.epilogue, workspace))
    return out


def _trial(like: Conv, packs: bool) -> routes.Trial:
    """The made-up call `packs` if the real one does, whatever the count says of its own size and rate."""
    check(like)
    device, dtype = like.x.device, _product_dtype(like)
    conv = trials.Maker(device).conv(like, packs)
    check(conv)
    epilogue = conv.epilogue._replace(row_mask=_over(conv.epilogue.row_mask, conv.shape))
    with torch.autocast(device.type, enabled=False):
        expected = _conv.drop_conv2d(*conv._replace(x=conv.x.float(), weight=conv.weight.float(), epilogue=epilogue))
    runs = {
        UNFUSED: functools.partial(unfused, conv, Workspace()),
        FUSED: functools.partial(fused_in_triton, conv, Workspace(), packs),
    }
    return routes.Trial(runs, expected, _output_dtype(conv, dtype), trials.tolerance(dtype, device))


def _product_dtype(conv: Conv) -> torch.dtype:
    """The dtype that F.conv2d computes in."""
    device, dtype = conv.x.device.type, conv.weight.dtype
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and dtype != torch.float64 else dtype


def _output_dtype(conv: Conv, product: torch.dtype) -> torch.dtype:
    residual = conv.epilogue.residual
    return product if residual is None else torch.promote_types(product, residual.dtype)  # they differ under autocast


def _empty_output(conv: Conv, product: torch.dtype) -> Tensor:
    rows, channels, *size = conv.shape
    return conv.x.new_empty((rows, *size, channels), dtype=_output_dtype(conv, product)).movedim(-1, 1)


def _dense(epilogue: Epilogue, workspace: Workspace) -> Epilogue:
    residual = epilogue.residual
    return epilogue if residual is None else epilogue._replace(residual=as_channels_last(residual, workspace))


def _over(row_mask: Mask | None, shape: tuple[int, ...]) -> Mask | None:
    """The same layer dropout, for rows of another shape."""
    size = (1, shape[2], shape[3])
    return None if row_mask is None else row_mask._replace(channels=shape[1], size=size, block=size)


def row_gains(row_mask: Mask | None, like: Tensor) -> Tensor | None:
    """Layer dropout as one float32 factor for each row."""
    if row_mask is None:
        return None
    ones = like.new_ones(row_mask.rows, 1, dtype=torch.float32)
    return launch.drop(ones, ones, row_mask._replace(channels=1, size=(1, 1, 1), block=(1, 1, 1)))


def as_channels_last(x: Tensor, workspace: Workspace) -> Tensor:
    if launch.is_channels_last(x) and not x.is_neg():
        return x
    return workspace.empty(x.shape, x, channels_last=True).copy_(x)


def check(conv: Conv) -> None:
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
    if epilogue.row_mask is not None:
        launch.check_state(epilogue.row_mask, x.device)
    residual = epilogue.residual
    if residual is not None:
        fits = residual.shape[1:] == (channels, *size) and len(residual) and rows % len(residual) == 0
        typed = residual.dtype == x.dtype or torch.is_autocast_enabled(x.device.type)
        if not (fits and typed and residual.device == x.device):
            raise ValueError(f"a residual of shape {tuple(residual.shape)} does not fit an output of {conv.shape}")
        launch.check_storage("residual", residual)
