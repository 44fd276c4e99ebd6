"""A route as text."""

from typing import Any

from torch import Tensor, nn

from .._kernels import backends
from .._keys import Key
from .._keys.key import CALLS
from ..nn._sites import masking_of, unknown_layers
from . import _tasks, _tree
from ._engine import Engine
from ._plain import PlainPasses
from ._route import Settings, chunk_sizes
from ._steps import Step
from ._stopping import FIRST_TEST, Watched


def explain(engine: Engine, model: nn.Module, inputs: Any, key: Key, settings: Settings, task: _tasks.Task) -> str:
    notes: dict[Any, str] = {}
    route, _ = engine.route(model, inputs, key, settings)
    devices = dict.fromkeys(x.device for x in _tree.leaves(inputs, Tensor))
    lines = [f"backend: {backend.NAME} ({backend.describe()})" for backend in map(backends.choose, devices)]
    if key.stratified:
        lines.append(f"masks: stratified over {key.samples} samples")
    if unknown := unknown_layers(model, settings.extra_layers):
        lines.append(f"not sampled, unless named in extra_layers: {unknown}")
    plan = route.plan
    if plan is None:
        lines.append(f"{settings.samples} plain passes, with nothing shared or fused, because {route.reason}")
        plain = PlainPasses(model, inputs, key, settings.extra_layers)
        plain.chunk(0)
        lines += _stopping(settings, "plain passes take the whole batch")
        lines += _never_called(model, plain.site_words)
        return "\n".join(lines)

    sizes = chunk_sizes(route, inputs, settings)
    start = plan.start(inputs, key, engine.workspace(), notes)
    output = plan.chunk(start, 0, sizes[0])  # routes depend on the rows
    lines.append(f"{settings.samples} samples, {sizes[0]} in each pass")
    verdict = None
    if len(settings.rounds) > 1 and route.narrowings is not None:
        watched, start.notes = Watched.of(_tasks.reducers(task, output)), None
        verdict = route.narrowings.find(start, inputs, watched) if watched.examples > 1 else None
    lines += _stopping(settings, verdict if isinstance(verdict, str) else None)
    if settings.cuda_graphs and route.graphs is not None:
        call = route.graphs.call_of(inputs, key, sizes)
        if call is not None:
            lines.append(f"CUDA graph: {'replayed' if route.graphs.find(call) else 'captured once this shape repeats'}")
        elif any(device.type == "cuda" for device in devices):
            lines.append(f"CUDA graph: none, because {route.graphs.refusal or 'not every tensor is on one GPU'}")
    lines += _section("shared, computed once", plan.shared, notes)
    lines += _section("computed for each sample", plan.sampled, notes)
    if plan.switched_off:
        lines.append(f"not sampled: F.dropout, which is off in eval mode, in {', '.join(plan.switched_off)}")
    lines += _never_called(model, plan.site_words)
    return "\n".join(lines)


def _stopping(settings: Settings, why_all_rows: str | None) -> list[str]:
    if settings.tolerance is None:
        return []
    title, tests = f"tolerance {settings.tolerance:g}", [str(part.stop) for part in settings.rounds[:-1]]
    if not tests:
        return [f"{title}: no effect, since no example stops before {FIRST_TEST} samples"]
    rows = "stopped examples leave the batch"
    if why_all_rows is not None:
        rows = f"all rows run until the last example stops, because {why_all_rows}"
    return [f"{title}: tested after {', '.join(tests)} samples; {rows}"]


def _never_called(model: nn.Module, site_words: set[int]) -> list[str]:
    called = {word // CALLS for word in site_words}
    layers = [(name, masking) for name, module in model.named_modules() if (masking := masking_of(module))]
    names = [name for site, (name, masking) in enumerate(layers) if masking.p and site not in called]
    return [f"not sampled, since the model does not call them in eval mode: {', '.join(names)}"] if names else []


def _section(title: str, steps: list[Step], notes: dict[Any, str]) -> list[str]:
    steps = [step for step in steps if step.result.op != "get_attr"]
    width = max((len(step.place) for step in steps), default=0)
    rows = [
        f"  {step.place:{width}}  {step.label()}" + (f"  [{notes[step]}]" if step in notes else "") for step in steps
    ]
    return [f"{title}:", *(rows or ["  nothing"])]
