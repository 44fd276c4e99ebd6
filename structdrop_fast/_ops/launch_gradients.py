"""The checked way into the gradients of conv2d(mask(x), weight), where the Triton convolution is a candidate."""

import functools

import torch
from torch import Tensor

from ..reference import _masks
from . import launch, launch_conv, routes, trials
from .launch_conv import Conv
from .pins import FUSED, UNFUSED
from .workspace import Workspace

INPUT, WEIGHT = "input gradient", "weight gradient"


def gradient_of(job: str, conv: Conv, upstream: Tensor) -> Tensor:
    """The INPUT or WEIGHT gradient by the faster route. `conv` has a mask of one sample, and nothing else fused."""
    launch_conv.check(conv)
    x = conv.x
    if (upstream.shape, upstream.dtype, upstream.device) != (conv.shape, x.dtype, x.device):
        raise ValueError(f"a gradient of {upstream.dtype} and shape {tuple(upstream.shape)} does not fit {conv.shape}")
    launch.check_storage("gradient", upstream)
    route = UNFUSED
    if launch_conv.why_not_triton(conv, conv.weight.dtype) is None and not launch_conv.stays_contiguous(conv):
        route = routes.choose(x.device, trials.kind_of(job, conv, x.dtype), lambda: _trial(job, conv)).route
    return (fused if route == FUSED else unfused)(job, conv, upstream)


def fused(job: str, conv: Conv, upstream: Tensor) -> Tensor:
    from .._backends.triton import conv as triton_conv

    x, weight, geometry, mask, *_ = conv
    assert mask is not None
    workspace, scales = Workspace(), launch.counted_scales(mask)
    upstream = launch_conv.as_channels_last(upstream, workspace)
    if job == INPUT:
        out = workspace.empty(x.shape, x, channels_last=True)
        triton_conv.input_gradient(upstream, weight.resolve_neg(), out, geometry, mask, scales)
    else:
        out = torch.empty_like(weight)
        triton_conv.weight_gradient(upstream, launch_conv.as_channels_last(x, workspace), out, geometry, mask, scales)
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
