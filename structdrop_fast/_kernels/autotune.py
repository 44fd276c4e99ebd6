"""Chooses among an op's schedules on a GPU: by a rule at first, and by timing once a shape has run for long enough.

The rule takes what has least to compile: PyTorch's convolution, and the CUDA kernel that interprets its steps. Triton's
specialised kernels run fewer instructions, but each costs about a second first. So a shape earns them when it has run
for as long as they would take to compile, and then no job loses more time to autotuning than it has worked.
"""

import contextlib
import math
import os
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._keys import check_choice
from .._keys.rates import CERTAIN
from .._warn import is_out_of_memory, warn
from . import autotune_cache, autotune_case
from .gpu import hardware, recorder
from .target import Context, Kernel, Schedule, capturing
from .workspace import Workspace

UNTIMED = "this shape has not run for long enough to be autotuned"  # the reason in a schedule's note, until it has
COMPILE_SECONDS, LOAD_SECONDS = 1.2, 0.1  # for each kind of op: without an entry in the cache, and with one
_UNFINISHED, _FASTER = "an earlier autotuning of it did not finish", "it measured faster"

Bind = Callable[[Schedule], Kernel]
Kind = tuple[torch.device, str]

_choices: dict[Kind, tuple[str, str]] = {}  # a schedule's name, and the reason for it


def flags(device: torch.device) -> tuple[bool, ...]:
    """The settings of PyTorch that a choice depends on."""
    cudnn = torch.backends.cudnn
    tf32 = hardware.allows_tf32(device), hardware.allows_matmul_tf32(device)
    return _deterministic(), *tf32, bool(cudnn.enabled), bool(cudnn.benchmark)


def choose(first: Schedule, *rivals: Schedule) -> Schedule:
    """The one that autotuning has chosen. Until it has, the first, which then lists its rivals."""
    if all(_name(rival) == _name(first) for rival in rivals):
        return first
    first = first._replace(rivals=rivals)
    if _deterministic() or _when() == "never":
        name, reason = _name(first), "deterministic mode is on" if _deterministic() else "autotuning is off"
    elif (kind := _kind(first)) in _choices:
        name, reason = _choices[kind]
    else:
        return first
    chosen = _named(first).get(name, first)
    return chosen._replace(notes=tuple(note.replace(UNTIMED, reason) for note in chosen.notes), rivals=())


class Meter:
    """Counts the calls of one shape, each of which launches these schedules."""

    def __init__(self, schedules: Sequence[Schedule]) -> None:
        self._schedules, self._calls = schedules, 0
        self._untimed = [schedule for schedule in schedules if schedule.rivals]
        self._due: float | None = math.inf if not self._untimed else 1 if _when() == "now" else None  # in calls

    def earned(self) -> bool:
        """Count a call. Returns whether the time for `tune` has come."""
        self._calls += 1
        if self._due is None and self._calls > 1:
            kinds = set(map(_kind, self._untimed)) - _choices.keys()
            price = sum(LOAD_SECONDS if autotune_cache.load(*kind) else COMPILE_SECONDS for kind in kinds)
            self._due = price / sum(autotune_case.estimate(op) for each in self._schedules for op in each.pipeline.ops)
        return self._calls >= (math.inf if self._due is None else self._due)

    def tune(self, bind: Bind) -> None:
        """Decide for each op, so that `choose` knows. It waits for the device."""
        from tqdm.auto import tqdm  # it looks for a notebook on import

        self._due = math.inf
        with recorder.lock, torch.no_grad():
            pending = {kind: each for each in self._untimed if (kind := _kind(each)) not in _choices}
            for kind, schedule in list(pending.items()):
                if (name := autotune_cache.load(*kind)) == _UNFINISHED or name in _named(schedule):
                    _choices[kind] = name, _UNFINISHED if name == _UNFINISHED else _FASTER
                    del pending[kind]
            _compile([rival for schedule in pending.values() for rival in schedule.rivals], bind)
            for kind in tqdm(pending, "structdrop_fast: autotuning", leave=False, unit="op", delay=1):
                _choices[kind] = _decide(kind, pending[kind], bind)


def for_layer(schedule: Schedule, bind: Bind, bind_final: Bind) -> Kernel:
    """The launch of a single layer, which autotunes itself once that is earned.

    It does so only on the default stream. A graph's warm-up runs on another, and under `reduce-overhead` what it
    allocates comes from the graph's own pool.
    """
    kernel, meter, device = bind_final(schedule), Meter([schedule]), schedule.pipeline.ops[0].device

    def launch(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        nonlocal kernel
        if meter.earned() and _on_default_stream(device):
            meter.tune(bind)
            kernel = bind_final(choose(schedule, *schedule.rivals))
        return kernel(tensors, context)

    return launch


def _on_default_stream(device: torch.device) -> bool:
    own = device.type != "cuda" or torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
    return own and not capturing(device)


def _when() -> str:
    name = "STRUCTDROP_AUTOTUNE"
    return check_choice(name, os.environ.get(name) or "earned", ("earned", "now", "never"))


def _deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic


def _name(schedule: Schedule) -> str:
    return f"{schedule.algorithm} on {schedule.target}"


def _named(schedule: Schedule) -> dict[str, Schedule]:
    return {_name(each): each for each in (schedule, *schedule.rivals)}


def _kind(schedule: Schedule) -> Kind:
    """All that decides which kernels run, as text. Sizes are exact. Rates are in eighths, and factors left out."""
    (op,), inputs = schedule.pipeline.ops, schedule.pipeline.inputs
    rivals = [(name, *each.notes) for name, each in _named(schedule).items()]
    text = re.sub(r"(site_word|scale|operand|index)=[-+\d.e]+", r"\1", f"{op!r}, {[x.strides for x in inputs]}")
    text = re.sub(r"threshold=(\d+)", lambda number: f"eighths={8 * int(number[1]) // CERTAIN}", text)
    return op.device, f"{text} by {rivals} with {flags(op.device)}"


def _compile(schedules: Sequence[Schedule], bind: Bind) -> None:
    """All their Triton kernels at once. Whatever goes wrong here shows again as the schedule is timed."""
    from .gpu.triton.jit import compiling

    for device in {schedule.pipeline.ops[0].device for schedule in schedules}:
        with compiling(device):
            for schedule in [each for each in schedules if each.pipeline.ops[0].device == device]:
                with contextlib.suppress(Exception):
                    context = Context(Workspace(), torch.zeros(3, dtype=torch.int64, device=device))
                    bind(schedule)(list(map(autotune_case.empty, schedule.pipeline.inputs)), context)


def _decide(kind: Kind, schedule: Schedule, bind: Bind) -> tuple[str, str]:
    """The cache notes the attempt first. An illegal access ends CUDA in this process, and must spare the next."""
    (device, _), named, (op,) = kind, _named(schedule), schedule.pipeline.ops
    _wait(device)  # for the errors of earlier work
    autotune_cache.store(*kind, _UNFINISHED, {})
    try:
        seconds, faults = autotune_case.measure(schedule.pipeline, {name: bind(each) for name, each in named.items()})
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        by_count = [name for name, each in named.items() if each.algorithm == schedule.algorithm][-1]
        return by_count, "there was no memory to time ours in"
    finally:
        try:
            _wait(device)
        except RuntimeError as error:
            raise RuntimeError(f"autotuning {op} broke CUDA; the next run will leave that op out") from error
        autotune_cache.remove(*kind)
    best = min(reversed(seconds), key=seconds.__getitem__, default=_name(schedule))
    if not faults:  # a fault may pass, as a missing compiler does, so the next process tries again
        autotune_cache.store(*kind, best, seconds)
    for name, fault in faults.items():
        warn(f"structdrop_fast will not run {op} as {name} on {device}: {fault}")
    return best, "ours failed in autotuning" if faults else _FASTER


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
