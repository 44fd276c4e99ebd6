"""Checks and times the schedules of one op, at its real size, so on the very kernels that will run.

The operands are random. The caller's own would not do: zeros, as in a warm-up, let any kernel pass.
"""

import functools
import math
from collections.abc import Callable, Sequence
from time import perf_counter

import torch
from torch import Tensor

from .._ir.cores import Conv, MatMul, TensorType
from .._ir.formats import EXACT
from .._ir.ops import FusedOp, Pipeline
from .._ir.steps import Multiply, operand_of
from .._warn import is_out_of_memory, is_strict, last_words
from ..reference import _masks
from .gpu import costs, hardware, recorder
from .target import Context, Kernel
from .workspace import Workspace

_ROUNDS = 3
_SLOW_SECONDS = 0.02  # a schedule that takes longer is timed once

Run = Callable[[], list[Tensor]]


def estimate(op: FusedOp) -> float:
    """Its seconds by count, whatever its number format."""
    return max(costs.products(op) / costs.TF32, costs.moved_bytes(op) / costs.BYTES, costs.LAUNCH)


def empty(of: TensorType) -> Tensor:
    """Dense, with its axes in the order of the strides. A sampled value has none for its samples, and is contiguous."""
    axes = list(range(len(of.shape)))
    order = sorted(axes, key=lambda axis: -of.strides[axis]) if len(of.strides) == len(axes) else axes
    return torch.empty_permuted(of.shape, order, dtype=of.dtype, device=of.device)


def random_inputs(pipeline: Pipeline) -> list[Tensor]:
    """From a generator of their own, and scaled so that no step hides behind another."""
    (op,), (numbers,) = pipeline.ops, pipeline.arguments
    generator = torch.Generator(op.device).manual_seed(0)
    tensors = [empty(of).normal_(generator=generator) for of in pipeline.inputs]
    readers = [*op.inputs, *filter(operand_of, op.prologue), *filter(None, [op.core]), *filter(operand_of, op.epilogue)]
    for at, reader in zip(numbers, readers, strict=True):
        if isinstance(reader, Conv | MatMul):
            tensors[at] /= math.sqrt(tensors[at].numel() / op.out_channels)
        elif isinstance(reader, Multiply):
            tensors[at].sigmoid_().add_(0.5)
    return tensors


def measure(pipeline: Pipeline, kernels: dict[str, Kernel]) -> tuple[dict[str, float], dict[str, str]]:
    """The seconds of each kernel that agrees with the first, and what is wrong with the others."""
    (op,), tensors = pipeline.ops, random_inputs(pipeline)
    state, expected = _state(op), None
    live = slice(None) if op.live is None else ~_masks.dropped_cells(op.live, state).flatten()
    dtypes = op.dtype if op.compute == EXACT else torch.bfloat16, *op.results
    bound, clock_of = max(tolerance(dtype, op.device) for dtype in dtypes), _clocks(op)
    clocks, seconds, faults = {}, {}, {}
    for name, kernel in kernels.items():

        def run(kernel: Kernel = kernel) -> list[Tensor]:
            return kernel(tensors, Context(Workspace(), state))

        try:
            if expected is None:
                expected = [y[live] for y in run()]
            else:
                _compare([y[live] for y in run()], expected, bound)
            clocks[name] = clock_of(run)
            seconds[name] = clocks[name]()
        except Exception as error:
            if is_strict() or is_out_of_memory(error):
                raise
            faults[name] = last_words(error)
            if expected is None:  # with nothing to compare with, the errors of the first are those a user can act on
                break
    # The kernels take turns, so that a device that is still speeding up favours none.
    for name in [*seconds] * _ROUNDS if len(seconds) > 1 else []:
        if seconds[name] < _SLOW_SECONDS:
            seconds[name] = min(seconds[name], clocks[name]())
    return seconds, faults


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """Four roundings of the product's type, as a share of the largest value; for float32, what cuDNN's FFTs need."""
    if dtype == torch.float32:
        return 2.0**-8 if hardware.allows_tf32(device) else 2.0**-12  # TF32 has float16's precision
    return 4 * torch.finfo(dtype).eps


def _state(op: FusedOp) -> Tensor:
    """One under which layer dropout keeps the first row, if any does."""
    masks = [mask for mask in (*op.masks, op.live) if mask and mask.coupled and mask.covers_map]
    for seed in range(64):
        state = torch.tensor([seed, 0, 0], device="cpu")
        if not any(_masks.dropped_cells(mask.resized(1, 1), state).any() for mask in masks):
            break
    return state.to(op.device)


def _compare(results: Sequence[Tensor], expected: Sequence[Tensor], bound: float) -> None:
    for ours, theirs in zip(results, expected, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise ValueError(f"it disagrees, giving {ours.dtype} of shape {tuple(ours.shape)}")
        error, largest = (float(y.abs().max()) if y.numel() else 0.0 for y in (ours - theirs, theirs))
        if not error <= bound * largest:  # true of NaN
            raise ValueError(f"it disagrees by {error:.3g}, among values up to {largest:.3g}")


def _clocks(op: FusedOp) -> Callable[[Run], Callable[[], float]]:
    """From a call to a function that measures the device's seconds for it, by events around the replay of a graph."""
    if op.device.type != "cuda":
        return lambda run: functools.partial(_host_seconds, run)
    graphs = recorder.Recorder(op.device, uses_cublas=isinstance(op.core, MatMul))
    calls = max(1, min(8, int(1e-3 / estimate(op))))

    def clock(replay: Callable[[], None]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(op.device):
            replay()  # the device is busy with this one while the host launches the next
            start.record()
            replay()
            end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    # Each result is freed at once, so all the graphs hold the memory of one call.
    return lambda run: functools.partial(clock, graphs.record(lambda: [len(run()) for _ in range(calls)])[0])


def _host_seconds(run: Run) -> float:
    """For Triton's interpreter."""
    start = perf_counter()
    run()
    return perf_counter() - start
