"""The one place that picks the backend and the route of a call, for layers and plans alike."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import overload

import torch
from torch import Tensor

from .._keys.fusion import ConvGeometry, Operands, Prologue, TensorType
from ..reference import _masks
from . import backends, cpu, pins, reference, routes, timing, trials, triton
from .cpu import conv_plan as cpu_plan
from .descriptions import OUTPUT, Backend, Conv, Drop, Kernel
from .launches import ConvLaunch, DropLaunch, Route
from .pins import FUSED, UNFUSED
from .triton.conv import kept_plan
from .workspace import Workspace

MOST_CACHED = 4096
_GPU_BACKENDS = ("triton", "cuda")
_launches: dict[Hashable, DropLaunch | ConvLaunch] = {}


@overload
def prepare(description: Drop) -> DropLaunch: ...
@overload
def prepare(description: Conv) -> ConvLaunch: ...
def prepare(description: Drop | Conv) -> DropLaunch | ConvLaunch:
    """The launch for a call, under the `modes` that hold now. It decides nothing again, and threads may share it.

    On a GPU this may run a trial. During a graph capture it cannot, and the launch may be slower than a later one.
    """
    backend = backends.choose(description.x.device)
    return _drop(backend, description) if isinstance(description, Drop) else _conv(backend, description)


def modes(device: torch.device) -> tuple[Hashable, ...]:
    """All that `prepare` reads for this device, besides the description."""
    forced = backends.forced()
    on_gpu = device.type == "cuda" or forced in _GPU_BACKENDS
    return forced, pins.named(), _autocast(device), on_gpu and (timing.deterministic(), *trials.flags(device))


def cached(describe: Callable[..., Drop | Conv], x: TensorType, *arguments: Hashable) -> Callable[..., Tensor]:
    """`prepare(describe(x, *arguments))`, remembered. Hashing the arguments costs less than describing the call."""
    key = (describe, x, arguments, modes(x.device))
    if (launch := _launches.get(key)) is None:
        launch = prepare(describe(x, *arguments))
        if len(_launches) >= MOST_CACHED:
            _launches.clear()
        if not backends.capturing(x.device):
            _launches[key] = launch
    return launch


def takes_chains() -> bool:
    """Whether a plan's float32 work on the CPU goes to `cpu.chain`."""
    return (
        backends.forced() in (None, "cpu") and backends.choose(torch.device("cpu")) is cpu and pins.pinned() != UNFUSED
    )


def on_gpu_backend(device: torch.device) -> bool:
    """Whether a GPU backend masks tensors on `device`, as Triton's interpreter does those on the CPU."""
    return backends.choose(device).NAME in _GPU_BACKENDS


@functools.lru_cache(maxsize=MOST_CACHED)
def cpu_gains(x: TensorType, weight: TensorType, geometry: ConvGeometry) -> bool:
    """Whether the C++ convolution would beat PyTorch's, whatever is pinned or forced."""
    conv = Conv(x, weight, geometry)
    return not (cpu.missing() or cpu.supports(conv) or cpu_plan.unprofitable(conv))


def _autocast(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(kind := device.type) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def _drop(backend: Backend, drop: Drop) -> DropLaunch:
    if reason := backend.supports(drop):
        return DropLaunch(drop, reference.prepare(drop), False, f"reference mask kernel: {reason}")
    mask, note = drop.prologue.mask, f"{backend.NAME} mask kernel"
    if mask is None or not mask.centred:
        return DropLaunch(drop, _counting(backend, drop, backend.prepare(drop)), backend is not reference, note)
    wide = mask.widened()
    shape = (wide.rows, wide.channels, *wide.size)
    draw = _drop(backend, Drop(drop.x._replace(shape=shape), Prologue(mask=wide)))

    def centred(x: Tensor, out: Tensor, channels_last: bool, operands: Operands) -> None:
        kept = x.new_ones(shape)
        out.copy_(_masks.drop(x, drop.prologue, operands, mask.middle(draw(kept, kept, operands.state)) == 0))

    return DropLaunch(drop, centred, False, note)


def _counting(backend: Backend, call: Drop | Conv, kernel: Kernel) -> Kernel:
    """`kernel`, after a count of the dropped cells if its mask is scaled by that."""
    if (mask := call.prologue.mask) is None or mask.eps is None:
        return kernel

    def counted(x: Tensor, second: Tensor, third: Tensor | bool, operands: Operands) -> None:
        assert operands.state is not None
        scales = mask.counted_scales(backend.count_dropped(mask, operands.state))
        kernel(x, second, third, operands._replace(mask_scales=scales))

    return counted


def _conv(backend: Backend, conv: Conv) -> ConvLaunch:
    autocast = _autocast(conv.x.device) if conv.job == OUTPUT else None
    conv = skipping = conv if autocast == conv.autocast else replace(conv, autocast=autocast)
    if conv.needed_rows is not None and conv.epilogue.row_mask is None:
        skipping = replace(conv, epilogue=replace(conv.epilogue, row_mask=conv.needed_rows._replace(scale=1.0)))
    on_gpu, pin = backend.NAME in _GPU_BACKENDS, pins.pinned()
    if on_gpu and pin != FUSED and conv.any_layout and not (conv.x.channels_last or conv.weight.channels_last):
        note = "PyTorch's convolution: the fused one would transpose its input and its output"
        return ConvLaunch(conv, routes.unfused(conv, functools.partial(_drop, backend), False), False, note)

    reason = "the route is pinned to unfused" if pin == UNFUSED else (triton if on_gpu else backend).supports(skipping)
    if reason is None:
        if (pays := (kept_plan.pays if on_gpu else cpu_plan.skips_channels)(skipping)) != conv.skips_channels:
            skipping = replace(skipping, skips_channels=pays)
        if on_gpu:
            kind, trial = trials.kind_of(skipping, backend.NAME), functools.partial(_trial, backend, skipping)
            choice = timing.choose(conv.x.device, kind, trial)
            reason = None if choice.route == FUSED else choice.reason
        elif pin != FUSED:
            reason = cpu_plan.unprofitable(conv)
    if reason is not None:
        return ConvLaunch(conv, _unfused(backend, conv), False, f"PyTorch's convolution: {reason}")
    skips = ", skips dropped rows" * bool(skipping.epilogue.row_mask)
    skips += ", skips dropped channels" * skipping.skips_channels
    return ConvLaunch(skipping, _fused(backend, skipping), True, f"fused convolution{skips}")


def _fused(backend: Backend, conv: Conv) -> Route:
    kernels = triton if backend.NAME in _GPU_BACKENDS else backend  # the CUDA backend has no convolution of its own
    return routes.fused(conv, _counting(backend, conv, kernels.prepare(conv)))


def _unfused(backend: Backend, conv: Conv) -> Route:
    return routes.unfused(conv, functools.partial(_drop, backend), True)


def _trial(backend: Backend, like: Conv) -> timing.Trial:
    """Both routes on a made-up call. The right result is PyTorch's in float32, under the reference's masks."""
    conv, x, weight, operands = trials.made_up(like)
    x32, weight32, gradient32 = x.float(), weight.float(), None if conv.job == OUTPUT else operands.gradient
    exact = replace(conv, x=TensorType.of(x32), weight=TensorType.of(weight32), autocast=None)
    operands32 = operands._replace(gradient=None if gradient32 is None else gradient32.float())
    expected = _unfused(reference, exact)(x32, weight32, operands32, Workspace())
    both = {UNFUSED: _unfused(backend, conv), FUSED: _fused(backend, conv)}
    runs = {name: functools.partial(route, x, weight, operands, Workspace()) for name, route in both.items()}
    return timing.Trial(runs, expected, conv.dtype, trials.tolerance(conv.product_dtype, conv.x.device))
