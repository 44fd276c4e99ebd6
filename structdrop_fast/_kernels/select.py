"""The one place that picks the backend of a device and the algorithm of a convolution, for layers and plans alike."""

import contextlib
import contextvars
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar, cast

import torch

from .._cache import LRUCache
from .._ir.cores import Conv, TensorType, WeightGradient
from .._ir.ops import FusedOp, Pipeline
from .._keys import Mask, check_choice
from . import autotune, checks, self_check, unfused
from .fallback import with_fallback
from .target import ALGORITHMS, FUSED, UNFUSED, Kernel, Reference, Schedule, Target, capturing

Launch = TypeVar("Launch")
Value = TypeVar("Value")
BACKENDS = ("reference", "cpu", "triton", "cuda")
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

_backend: contextvars.ContextVar[str | None] = contextvars.ContextVar("structdrop_backend", default=None)
_algorithm: contextvars.ContextVar[str | None] = contextvars.ContextVar("structdrop_algorithm", default=None)
_fastest: dict[torch.device, Target] = {}
_launches = LRUCache[Hashable, object](4096)


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Run every op in this context on one backend: "reference", "cpu", "triton" or "cuda".

        with sd.use_backend("reference"):
            expected = layer(x)

    A backend that is missing, or that cannot take a tensor's device, raises; nothing falls back.
    """
    if (reason := load(check_choice("backend", name, BACKENDS)).missing()) is not None:
        raise RuntimeError(f"the {name} backend is not available: {reason}")
    return _setting(_backend, name)


def use_route(name: str) -> contextlib.AbstractContextManager[None]:
    """Run every masked convolution in this context, and later its backward pass, by one algorithm.

        with sd.use_route("fused"):
            loss = conv(images).sum()

    "fused" is the package's own convolution, wherever it supports the call. "unfused" is the mask kernel followed by
    PyTorch's convolution. This overrides the variable STRUCTDROP_ROUTE, the CPU's rule and a GPU's autotuning, also for
    compiled models and without a recompile. A CUDA graph keeps the algorithm that it was captured with.
    """
    return _setting(_algorithm, check_choice("route", name, ALGORITHMS))


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def forced_backend() -> str | None:
    return _backend.get()


def forced_algorithm() -> str | None:
    name = _algorithm.get() or os.environ.get("STRUCTDROP_ROUTE") or None
    return name and check_choice("STRUCTDROP_ROUTE", name, ALGORITHMS)


def as_in_forward(backend: str | None) -> contextlib.AbstractContextManager[None]:
    """Restores a forward pass's `forced_backend()` for its backward pass, which on a GPU runs in another thread."""
    return contextlib.nullcontext() if backend is None else use_backend(backend)


@functools.cache
def load(name: str) -> Target:
    if name == "reference":
        return Reference()
    module = name if name == "cpu" else f"gpu.{name}.target"
    return cast(Target, importlib.import_module(f"{__package__}.{module}").TARGET)


def target_of(device: torch.device) -> Target:
    """The backend for tensors on `device`: the one that `use_backend` names, or else the fastest."""
    if (name := _backend.get()) is None:
        return _fastest.get(device) or _find_fastest(device)
    target = load(name)
    if not target.runs_on(device):
        raise RuntimeError(f"the {name} backend cannot run on {device.type} tensors ({target.describe()})")
    return target


def _find_fastest(device: torch.device) -> Target:
    """A GPU backend must first pass its self-check. That waits for the device, so a graph capture postpones it."""
    postponed, reasons = capturing(device), []
    for target in map(load, _PREFERRED.get(device.type, ())):
        reason = target.missing()
        if reason is None and not target.runs_on(device):
            reason = f"the {target.name} backend does not support {device}"
        if reason is None and device.type == "cuda" and not postponed:
            reason = self_check.failure(target, device)
        if reason is None:
            break
        reasons.append(reason)
    else:
        why = "; ".join(reasons) or "there are no kernels for this device"
        warnings.warn(f"structdrop_fast runs on the slow reference for {device.type} tensors: {why}", stacklevel=2)
        target = load("reference")
    if not postponed:
        _fastest[device] = target
    return target


def modes(device: torch.device) -> tuple[Hashable, ...]:
    """All that `plan` reads for this device, besides the pipeline."""
    on_gpu = device.type == "cuda" or _backend.get() in _PREFERRED["cuda"]
    return _backend.get(), _algorithm.get() or os.environ.get("STRUCTDROP_ROUTE"), on_gpu and autotune.flags(device)


def joins_ops(device: torch.device) -> bool:
    """Whether `plan` takes several ops at once."""
    return target_of(device).joins_ops and forced_algorithm() != UNFUSED


def costs(op: FusedOp) -> Mapping[str, float]:
    """`Target.costs` under the `modes` that hold now. On the CPU, only our own kernels have narrow formats."""
    target = target_of(op.device)
    return {} if forced_algorithm() == UNFUSED and not target.autotunes else target.costs(op)


def plan(pipeline: Pipeline, alone: bool = False) -> Schedule:
    """How the pipeline runs under the `modes` that hold now. Nothing is timed here.

    A layer that is `alone`, outside any plan, may be one that the target rejects, and keeps the layout of its input.
    """
    op = pipeline.ops[0]
    target, forced = target_of(op.device), forced_algorithm()
    targets = [target, load("triton")] if target.name == "cuda" and not (alone or _backend.get()) else [target]
    if len(pipeline.ops) > 1 or not isinstance(op.core, (Conv, WeightGradient)):
        return autotune.choose(*[each.plan(pipeline) for each in targets])
    reason = "the route is set to unfused" if forced == UNFUSED else target.rejects(op) or target.lacks_convolution(op)
    if reason is None and forced != FUSED and alone:
        reason = target.is_slower(pipeline)
    if reason is None and (forced == FUSED or not target.autotunes):
        return target.plan(pipeline)
    found = [unfused.plan(each, pipeline, reason or autotune.UNTIMED, alone) for each in targets]
    return autotune.choose(*found, *([] if reason else [targets[-1].plan(pipeline)]))


def bind(schedule: Schedule) -> Kernel:
    """The launch of a schedule. It decides nothing again, and threads may share it."""
    kernel, (op, *_) = bind_unchecked(schedule), schedule.pipeline.ops
    if load(schedule.target).autotunes:
        slower = schedule._replace(target="reference")
        if schedule.algorithm == FUSED and isinstance(op.core, (Conv, WeightGradient)):
            slower = unfused.plan(load(schedule.target), schedule.pipeline, "")
        kernel = with_fallback(kernel, lambda: bind(slower))
    return checks.checked(schedule.pipeline, kernel)


def bind_unchecked(schedule: Schedule) -> Kernel:
    target, numbers = load(schedule.target), schedule.pipeline.arguments[0]
    kernel = unfused.bind(target, schedule) if schedule.algorithm == UNFUSED else target.bind(schedule)
    if (target.joins_ops and schedule.algorithm == FUSED) or numbers == tuple(range(len(numbers))):
        return kernel
    return lambda tensors, context: kernel([tensors[at] for at in numbers], context)  # the op reads one input twice


def bind_layer(pipeline: Pipeline) -> Kernel:
    """The launch of one op outside any plan."""
    schedule = plan(pipeline, alone=True)
    return autotune.for_layer(schedule, bind_unchecked, bind) if schedule.rivals else bind(schedule)


def bind_mask(x: TensorType, mask: Mask) -> checks.MaskLaunch:
    target, op = target_of(x.device), checks.mask_op(x, mask)
    launch = checks.mask_launch(target, op)
    return with_fallback(launch, lambda: checks.mask_launch(load("reference"), op)) if target.autotunes else launch


def cached(prepare: Callable[..., Launch], x: TensorType, *arguments: Hashable) -> Launch:
    """`prepare(x, *arguments)`, remembered. Hashing the arguments costs less than describing the call."""
    key = (prepare, x, arguments, modes(x.device))
    if (launch := _launches.get(key)) is None:
        launch = prepare(x, *arguments)
        if not capturing(x.device):  # which postpones the self-checks, so a later launch may be faster
            _launches[key] = launch
    return cast(Launch, launch)
