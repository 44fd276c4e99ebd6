"""Chooses between the fused convolution and the mask kernel followed by cuDNN, by measuring both on the device."""

import functools
import warnings
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from .._tree import Tree
from . import recorder, route_cache
from .backends import capturing
from .pins import FUSED, UNFUSED, pinned

_ROUNDS = 3
_SLOW_SECONDS = 0.02  # a route that takes longer is timed once
_CALLS = 8  # in a graph


class Choice(NamedTuple):
    route: str
    reason: str


class Trial(NamedTuple):
    """One job, as each route computes it, and its right result."""

    routes: Mapping[str, Callable[[], Tree]]
    expected: Tensor
    dtype: torch.dtype
    tolerance: float  # for every value, as a share of the largest
    joined: Callable[[Tree], Tensor] = lambda result: result  # a route's results in the form of `expected`


_choices: dict[tuple[torch.device, str], Choice] = {}


def deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def choose(device: torch.device, kind: str, make_trial: Callable[[], Trial]) -> Choice:
    """The route for calls of this kind. Only the first such call can run a trial."""
    if (route := pinned()) is not None:
        return Choice(route, f"the route is pinned to {route}")
    if deterministic():
        return Choice(UNFUSED, "deterministic mode is on")
    with recorder.lock:
        if (device, kind) not in _choices:
            if (route := route_cache.load(device, kind)) is not None:
                _choices[device, kind] = Choice(route, f"the {route} route measured faster")
            elif capturing(device):
                return Choice(UNFUSED, "routes are not measured during a graph capture")
            else:
                _decide(device, kind, make_trial)
        return _choices[device, kind]


def _decide(device: torch.device, kind: str, make_trial: Callable[[], Trial]) -> None:
    try:
        with torch.no_grad():
            seconds, faults = _measure(make_trial(), device)
    except (torch.OutOfMemoryError, MemoryError):
        _choices[device, kind] = Choice(UNFUSED, "there was no memory to measure the routes in")
        return
    # With no route left, PyTorch's convolution is the one whose errors a user can act on.
    route = min(seconds, key=seconds.__getitem__, default=UNFUSED)
    reason = f"the fused route {faults[FUSED]}" if FUSED in faults else f"the {route} route measured faster"
    _choices[device, kind] = Choice(route, reason)
    if not faults:  # a fault may pass, as a missing compiler does, so the next process tries again
        route_cache.store(device, kind, route, seconds)
    for name, fault in faults.items():
        warnings.warn(f"structdrop_fast drops the {name} route on {device}: it {fault}. The call: {kind}", stacklevel=2)


def _measure(trial: Trial, device: torch.device) -> tuple[dict[str, float], dict[str, str]]:
    """The seconds that each right route takes, and what is wrong with the others."""
    clocks, seconds, faults = {}, {}, {}
    for name, run in trial.routes.items():
        try:
            if (fault := _disagreement(trial.joined(run()), trial)) is None:  # this call also compiles
                clocks[name] = _clock(run, device)
                seconds[name] = clocks[name]()
            else:
                faults[name] = fault
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            faults[name] = f"failed to launch ({type(error).__name__}: {' '.join(str(error).split())[-300:]})"
    # The routes take turns, so that a device that is still speeding up favours neither.
    for name in [*seconds] * _ROUNDS if len(seconds) > 1 else []:
        if seconds[name] < _SLOW_SECONDS:
            seconds[name] = min(seconds[name], clocks[name]())
    return seconds, faults


def _disagreement(result: Tensor, trial: Trial) -> str | None:
    if (result.shape, result.dtype) != (trial.expected.shape, trial.dtype):
        return f"disagrees with the reference (it gives {result.dtype} of shape {tuple(result.shape)})"
    error, largest = float((result - trial.expected).abs_().max()), float(trial.expected.abs().max())
    if error <= trial.tolerance * largest:  # never true of NaN
        return None
    return f"disagrees with the reference (by {error:.3g}, among values up to {largest:.3g})"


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
