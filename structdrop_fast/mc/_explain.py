"""A route as text."""

from typing import Any

from torch import Tensor, nn

from .. import _backends
from .._keys import Key
from . import _tree
from ._engine import Engine, Settings, chunk_size
from ._steps import Step


def explain(engine: Engine, model: nn.Module, inputs: Any, key: Key, settings: Settings) -> str:
    notes: dict[Any, str] = {}
    route, start = engine.prepare(model, inputs, key, notes)
    devices = dict.fromkeys(x.device for x in _tree.leaves(inputs, Tensor))
    lines = [f"backend: {backend.NAME} ({backend.describe()})" for backend in map(_backends.choose, devices)]
    plan = route.plan
    if plan is None or start is None:
        reason = route.reason or "its plan fails on this input"
        return "\n".join([*lines, f"{settings.samples} plain passes, with nothing shared or fused, because {reason}"])

    size = chunk_size(route, inputs, settings)
    plan.chunk(start, 0, size)  # a convolution's route depends on its rows
    lines.append(f"{settings.samples} samples, {size} in each pass")
    lines += _section("shared, computed once", plan.shared, notes)
    lines += _section("computed for each sample", plan.sampled, notes)
    if plan.switched_off:
        lines.append(f"not sampled: F.dropout, which is off in eval mode, in {', '.join(plan.switched_off)}")
    return "\n".join(lines)


def _section(title: str, steps: list[Step], notes: dict[Any, str]) -> list[str]:
    steps = [step for step in steps if step.result.op != "get_attr"]
    width = max((len(step.place) for step in steps), default=0)
    rows = [
        f"  {step.place:{width}}  {step.label()}" + (f"  [{notes[step]}]" if step in notes else "") for step in steps
    ]
    return [f"{title}:", *(rows or ["  nothing"])]
