"""The checked way into the gradients of conv2d(mask(x), weight)."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from .._backends.cpu import conv as cpu_conv
from .._backends.cpu import conv_plan as cpu_plan
from ..reference import _masks
from . import launch, launch_conv, routes, trials
from .launch_conv import Conv
from .pins import FUSED, UNFUSED, pinned
from .workspace import Workspace

INPUT, WEIGHT = "input gradient", "weight gradient"


def gradient_of(job: str, conv: Conv, upstream: Tensor) -> Tensor:
    """The INPUT or WEIGHT gradient by the faster route. `conv` has a mask of one sample, and nothing else fused."""
    launch_conv.check(conv)
    x = conv.x
    if (upstream.shape, upstream.dtype, upstream.device) != (conv.shape, x.dtype, x.device):
        raise ValueError(f"a gradient of {upstream.dtype} and shape {tuple(upstream.shape)} does not fit {conv.shape}")
    launch.check_storage("gradient", upstream)
    return (fused if _route(job, conv) == FUSED else unfused)(job, conv, upstream)


def _route(job: str, conv: Conv) -> str:
    x, weight, geometry, *_ = conv
    if not launch_conv.on_gpu_backend(x.device):
        if launch_conv.why_not_cpu(conv, input_gradient=job == INPUT):
            return UNFUSED
        return pinned() or (UNFUSED if cpu_plan.unprofitable(weight, geometry, conv.shape, job == WEIGHT) else FUSED)
    if launch_conv.why_not_triton(conv, weight.dtype) or launch_conv.stays_contiguous(conv):
        return UNFUSED
    return routes.choose(x.device, trials.kind_of(job, conv, x.dtype), lambda: _trial(job, conv)).route


def _kernels(job: str, conv: Conv) -> ModuleType:
    if launch_conv.on_gpu_backend(conv.x.device):
        from .._backends.triton import conv as triton_conv

        return triton_conv
    if reason := launch_conv.why_not_cpu(conv, input_gradient=job == INPUT):
        raise ValueError(f"the fused CPU {job} cannot take this call: {reason}")
    return cpu_conv


def fused(job: str, conv: Conv, upstream: Tensor) -> Tensor:
    x, weight, geometry, mask, *_ = conv
    assert mask is not None
    kernels, workspace, scales = _kernels(job, conv), Workspace(), launch.counted_scales(mask)
    upstream = launch_conv.as_channels_last(upstream, workspace)
    if job == INPUT:
        out = workspace.empty(x.shape, x, channels_last=True)
        kernels.input_gradient(upstream, weight.resolve_neg(), out, geometry, mask, scales)
    else:
        out = torch.empty_like(weight)
        kernels.weight_gradient(upstream, launch_conv.as_channels_last(x, workspace), out, geometry, mask, scales)
    return out


def unfused(job: str, conv: Conv, upstream: Tensor) -> Tensor:
    if job == WEIGHT:
        conv = conv._replace(x=launch.drop(conv.x, torch.empty_like(conv.x), conv.mask))
    gradient = _unmasked(job, conv, upstream)
    return gradient if job == WEIGHT else launch.drop(gradient, gradient, conv.mask)


def _unmasked(job: str, conv: Conv, upstream: Tensor) -> Tensor:
    stride, padding, dilation, groups = conv.geometry
    needs = [job == INPUT, job == WEIGHT, False]
    return torch.ops.aten.convolution_backward(
        upstream, conv.x, conv.weight, None, stride, padding, dilation, False, [0, 0], groups, needs
    )[job == WEIGHT]


def _trial(job: str, like: Conv) -> routes.Trial:
    maker, dtype = trials.Maker(like.x.device), like.x.dtype
    conv = maker.conv(like)
    upstream = maker.normal(conv.shape, dtype, channels_last=True)
    exact = conv._replace(x=conv.x.float(), weight=conv.weight.float())
    if job == WEIGHT:
        expected = _unmasked(job, exact._replace(x=_masks.drop(exact.x, conv.mask)), upstream.float())
    else:
        expected = _masks.drop(_unmasked(job, exact, upstream.float()), conv.mask)
    runs = {
        UNFUSED: functools.partial(unfused, job, conv, upstream),
        FUSED: functools.partial(fused, job, conv, upstream),
    }
    return routes.Trial(runs, expected, dtype, trials.tolerance(dtype, like.x.device))
