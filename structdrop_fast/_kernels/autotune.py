"""Chooses between the fused convolution and PyTorch's, by checking and timing both on the device."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter

import torch
from torch import Tensor

from .._ir.cores import TensorType
from .._ir.ops import Pipeline
from .._ir.steps import Store
from ..reference import _masks
from ..reference.fused import evaluate
from . import autotune_cache, autotune_case, unfused
from .gpu import recorder
from .gpu.precision import allows_tf32
from .target import FUSED, UNFUSED, Context, Target, capturing
from .workspace import Workspace

_ROUNDS = 3
_SLOW_SECONDS = 0.02  # an algorithm that takes longer is timed once
_CALLS = 8  # in a graph
_SLOWER = "the unfused algorithm measured faster"

_reasons: dict[tuple[torch.device, str], str | None] = {}


def flags(device: torch.device) -> tuple[bool, ...]:
    """The settings of PyTorch that a choice depends on."""
    return (
        _deterministic(),
        allows_tf32(device),
        bool(torch.backends.cudnn.enabled),
        bool(torch.backends.cudnn.benchmark),
    )


def why_unfused(target: Target, pipeline: Pipeline) -> str | None:
    """Why PyTorch's convolution serves ops of this kind, or None if ours does. Only the first such op is measured."""
    if _deterministic():
        return "deterministic mode is on"
    (op,), (note,) = pipeline.ops, target.plan(pipeline).notes
    device, kind = op.device, f"{autotune_case.kind_of(op, note)} on {target.name} with {flags(op.device)}"
    with recorder.lock:
        if (device, kind) not in _reasons:
            if (algorithm := autotune_cache.load(device, kind)) is not None:
                _reasons[device, kind] = None if algorithm == FUSED else _SLOWER
            elif capturing(device):
                return "nothing is timed during a graph capture"
            else:
                _decide(target, Pipeline.of(autotune_case.smaller(op, "skips dropped channels" in note)), kind)
        return _reasons[device, kind]


def _deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def _decide(target: Target, pipeline: Pipeline, kind: str) -> None:
    device = pipeline.ops[0].device
    try:
        with torch.no_grad():
            seconds, faults = _measure(target, pipeline)
    except (torch.OutOfMemoryError, MemoryError):
        _reasons[device, kind] = "there was no memory to time the algorithms in"
        return
    # With no algorithm left, PyTorch's convolution is the one whose errors a user can act on.
    best = min(seconds, key=seconds.__getitem__, default=UNFUSED)
    _reasons[device, kind] = f"the fused one {faults[FUSED]}" if FUSED in faults else None if best == FUSED else _SLOWER
    if not faults:  # a fault may pass, as a missing compiler does, so the next process tries again
        autotune_cache.store(device, kind, best, seconds)
    for name, fault in faults.items():
        warnings.warn(
            f"structdrop_fast drops the {name} convolution on {device}: it {fault}. The op: {kind}", stacklevel=2
        )


def _measure(target: Target, pipeline: Pipeline) -> tuple[dict[str, float], dict[str, str]]:
    """The seconds that each right algorithm takes, and what is wrong with the others."""
    (op,) = pipeline.ops
    tensors, state = autotune_case.random_arguments(op), torch.tensor([autotune_case.SEED, 0, 0], device=op.device)
    pipeline = Pipeline.of(op, tuple(map(TensorType.of, tensors)))
    words = target.bind_words([*op.masks, *filter(None, [op.live])], op.device)(state)
    unrounded = tuple(Store(torch.float32) if isinstance(step, Store) else step for step in op.epilogue)
    expected = evaluate(replace(op, epilogue=unrounded), tensors, state)
    live = slice(None) if op.live is None else ~_masks.dropped_cells(op.live, state).flatten()
    bound = max(_tolerance(dtype, op.device) for dtype in (op.dtype, *op.results))
    binders = {
        UNFUSED: lambda: unfused.bind(target, unfused.plan(target, pipeline, "")),
        FUSED: lambda: target.bind(target.plan(pipeline)),
    }
    clocks, seconds, faults = {}, {}, {}
    for name, bind in binders.items():
        try:
            run = functools.partial(bind(), tensors, Context(Workspace(), state, words))
            if fault := _disagreement(run(), expected, op.results, live, bound):  # this call also compiles
                faults[name] = f"disagrees with the reference ({fault})"
            else:
                clocks[name] = _clock(run, op.device)
                seconds[name] = clocks[name]()
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            faults[name] = f"failed to launch ({type(error).__name__}: {' '.join(str(error).split())[-300:]})"
    # The algorithms take turns, so that a device that is still speeding up favours neither.
    for name in [*seconds] * _ROUNDS if len(seconds) > 1 else []:
        if seconds[name] < _SLOW_SECONDS:
            seconds[name] = min(seconds[name], clocks[name]())
    return seconds, faults


def _tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Four roundings of the product's type, as a share of the largest value; for float32, what cuDNN's FFTs need."""
    if dtype == torch.float32:
        return 2.0**-8 if allows_tf32(device) else 2.0**-12  # TF32 has float16's precision
    return 4 * torch.finfo(dtype).eps


def _disagreement(
    results: Sequence[Tensor],
    expected: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
    live: slice | Tensor,
    bound: float,
) -> str | None:
    for ours, exact, dtype in zip(results, expected, dtypes, strict=True):
        if (ours.shape, ours.dtype) != (exact.shape, dtype):
            return f"it gives {ours.dtype} of shape {tuple(ours.shape)}"
        error, largest = float((ours - exact)[live].abs().max()), float(exact[live].abs().max())
        if not error <= bound * largest:  # true of NaN
            return f"by {error:.3g}, among values up to {largest:.3g}"
    return None


def _clock(run: Callable[[], object], device: torch.device) -> Callable[[], float]:
    """A function that measures the device's seconds for one call, by events around the replay of a graph."""
    if device.type != "cuda":
        return functools.partial(_host_seconds, run)

    def calls() -> None:
        for _ in range(_CALLS):
            run()  # whose result is freed at once, so the graph holds the memory of one call

    replay, _ = recorder.Recorder(device, uses_cublas=False).record(calls)

    def clock() -> float:
        stream, start, end = (
            torch.cuda.current_stream(device),
            *(torch.cuda.Event(enable_timing=True) for _ in range(2)),
        )
        with torch.cuda.device(device):
            replay()  # the device is busy with this one while the host launches the next
            start.record(stream)
            replay()
            end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / _CALLS

    return clock


def _host_seconds(run: Callable[[], object]) -> float:
    """For Triton's interpreter."""
    start = perf_counter()
    run()
    return perf_counter() - start
