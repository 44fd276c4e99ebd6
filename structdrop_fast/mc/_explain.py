"""`MonteCarlo.explain`: the plan's description, with the backends, chunks, stopping and CUDA graph of one call."""

from torch import Tensor

from .. import _tree
from .._compiler import explain as account
from .._compiler.capture.sandbox import autocast_state
from .._compiler.executable import timings
from .._compiler.graph import Node
from .._kernels import select
from .._tree import Inputs
from ._reduce import tasks
from ._runtime.read import ResolvingEngine
from ._runtime.settings import Options, Settings
from ._runtime.stopping import Stopping


def explain(engine: ResolvingEngine, options: Options, inputs: Inputs) -> str:
    model, key, settings, task = options
    call = engine.begin(model, inputs, key, settings, None)
    size = settings.chunks(call.plan)[0]
    call.settings = Settings(1 if call.plan.is_plain else size, size, None, cuda_graphs=False)
    seconds: dict[Node, float] = {}
    token = timings.set(seconds)
    try:
        output, *_ = engine.run(call)  # which shows whether the plan holds
        if call.start is not None and not call.plan.opaque:  # again, now that it is warm. No hook may see a pass twice.
            call.plan.chunks(call.plan.start(inputs, key, call.start.workspace), 0, size)
    finally:
        timings.reset(token)
    plan = call.plan
    lines = account.summary(plan, call.settings.samples, settings.samples, seconds)
    devices = dict.fromkeys(x.device for x in _tree.leaves(inputs, Tensor))
    lines += [f"backend: {backend.name} ({backend.describe()})" for backend in map(select.target_of, devices)]
    lines += ["autocast is on, and its casts are part of the plan"] if autocast_state() else []
    lines += [f"masks: stratified over {key.samples} samples"] if key.stratified else []
    lines += [engine.precision.describe(plan)] if settings.fast else []
    if plan.is_plain:
        lines.append(f"{settings.samples} plain passes, with nothing shared or fused")
    else:
        lines.append(f"{settings.samples} samples, {size} in each pass")
    if settings.tolerance is not None:
        stopping = Stopping(settings.samples, settings.tolerance)
        if stopping.tests:
            stopping.reducers(tasks.reducers(engine.heads(task, inputs, output), output, 1))
        why_whole = plan.why_whole(stopping.wanted) if stopping.wanted.examples > 1 else None
        lines.append(f"tolerance {settings.tolerance:g}: {_stopping(stopping.tests, why_whole)}")
    if settings.cuda_graphs and (graph := engine.graphs.call_of(plan, lambda: settings.chunks(plan))) is not None:
        lines.append(f"CUDA graph: {'replayed' if engine.graphs.has(graph) else 'captured once this shape repeats'}")
    elif settings.cuda_graphs and any(device.type == "cuda" for device in devices):
        lines.append(f"CUDA graph: none, because {engine.graphs.refusal(plan) or 'one is being captured already'}")
    return "\n".join([*lines, *account.steps(plan, size), *account.not_sampled(plan)])


def _stopping(tests: list[int], why_whole: str | None) -> str:
    if not tests:
        return "no effect, since probabilities take at least 3 / tolerance samples, and a regression 64"
    rows = "stopped examples leave the batch"
    if why_whole is not None:
        rows = f"all rows run until the last example stops, because {why_whole}"
    return f"tested after {', '.join(map(str, tests))} samples; {rows}"
