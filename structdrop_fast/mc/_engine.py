"""Produces a model's samples chunk by chunk, by the plan for its input."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._compiler.capture.cache import PlanCache, Recorded
from .._compiler.capture.check import disagreement
from .._compiler.capture.opaque import Mismatch, ModelError
from .._compiler.explain import lost_speed
from .._compiler.graph import Unplannable
from .._compiler.narrow_plan import NarrowPlan
from .._compiler.plan import Plan
from .._compiler.program import Run
from .._kernels import select
from .._kernels.autotune import Meter
from .._kernels.target import Schedule, capturing
from .._kernels.workspace import BufferPool, PackedWeights, Workspace
from .._keys import Key
from .._keys.key import SAMPLES
from .._tree import Inputs, Tree
from .._warn import is_out_of_memory, is_too_large, warn
from ._runtime.graphs import MOST_CHUNKS, Chunked, Graphs, Reduce, WholeCall, keep_for_other_graph
from ._runtime.precision import Precision, compared
from ._runtime.settings import Options, Settings
from ._runtime.stopping import Stopping


@dataclasses.dataclass
class Request:
    """How far one call has come."""

    inputs: Inputs
    key: Key
    settings: Settings
    stopping: Stopping | None
    plan: Plan
    start: Run | None  # if the shared nodes have run
    recorded: Recorded | None  # if this call was, and until the plan has been checked against that
    done: int = 0  # samples
    latest_chunk: int = 0  # the number of samples in it
    most_samples: int = SAMPLES  # in a chunk
    reduces: bool = False  # its chunks go to `Moments`

    def halve_chunks(self, error: Exception) -> bool:
        """If a chunk has several samples: for this call if memory has run out, and for good if a launch was refused."""
        if self.latest_chunk < 2 or not (is_out_of_memory(error) or is_too_large(error)):
            return False
        self.most_samples, self.latest_chunk = self.latest_chunk // 2, 0
        if is_too_large(error):
            self.plan.most_samples = self.most_samples
        return True


class Engine:
    def __init__(self) -> None:
        self.graphs, self.precision = Graphs(), Precision()
        self.options: tuple[list[object], Options] | None = None  # the predictor's attributes, and what they came to
        self._cache = PlanCache()
        self._workspace = Workspace(BufferPool())
        self._warned = False
        self._meters = weakref.WeakKeyDictionary[Plan, dict[tuple[int, ...], Meter]]()  # by the sizes of the chunks

    def __reduce__(self) -> tuple[object, ...]:
        return Engine, ()  # all that it holds is a cache

    def begin(
        self, model: nn.Module, inputs: Inputs, key: Key, settings: Settings, stopping: Stopping | None
    ) -> Request:
        found = self._cache.find(model, settings.extra_layers, settings.functional, inputs, key, self._workspace)
        call = Request(inputs, key, settings, stopping, *found)
        if any(map(capturing, call.plan.devices)):
            keep_for_other_graph(call.plan)
        elif settings.fast and not call.plan.opaque:
            self._narrow(call)
        return call

    def _narrow(self, call: Request) -> None:
        """Give the call its narrow plan. The exact one is checked first, if it is new."""

        def part(plan: Plan, samples: int) -> Request:
            settings = dataclasses.replace(call.settings, samples=samples, tolerance=None, cuda_graphs=False)
            start = plan.continued(self.start(call)) if isinstance(plan, NarrowPlan) else call.start
            return Request(call.inputs, call.key, settings, None, plan, start, call.recorded)

        def sample(plan: Plan, samples: int) -> list[Tensor]:
            return [torch.cat(stacks) for stacks in zip(*map(compared, self.run(part(plan, samples))), strict=True)]

        if call.recorded is not None:
            list(self.run(first := part(call.plan, 1)))
            call.plan, call.start, call.recorded = first.plan, first.start, None
        plan = self.precision.plan_for(call.plan, call.inputs, call.settings, sample)
        if isinstance(plan, NarrowPlan):
            call.plan, call.start = plan, call.start and plan.continued(call.start)

    def chunks(
        self, model: nn.Module, inputs: Inputs, key: Key, settings: Settings, stopping: Stopping | None = None
    ) -> Iterator[Tree]:
        """Yield the model's output for consecutive chunks of samples, each tensor as (chunk, *shape).

        No chunk spans two rounds. Once examples have stopped, a chunk has `stopping.rows` only, if the model allows.
        """
        call = self.begin(model, inputs, key, settings, stopping)
        yield from self.run(call)
        self._warn_about(call)
        self._autotune(call)

    def reduced(
        self, model: nn.Module, inputs: Inputs, key: Key, settings: Settings, reduce: Reduce, name: str
    ) -> Tree:
        """`reduce` of the chunks. On a GPU all of that is one graph, which serves every reduction of this `name`."""
        call = self.begin(model, inputs, key, settings, None)
        plan, graph, sizes = call.plan, None, functools.cache(lambda: settings.chunks(plan))
        if settings.cuda_graphs and len(settings.rounds) == 1:
            graph = self.graphs.call_of(plan, sizes)

        def chunks(stopping: Stopping | None) -> Iterator[Tree]:
            call.stopping, call.reduces = stopping, True
            return self.run(call)

        def reduce_in_memory() -> Tree:
            while True:
                try:
                    return reduce(chunks)
                except Exception as error:
                    if not call.halve_chunks(error):
                        raise
                    call.done = 0  # the statistics hold a part of the chunk

        if graph is None or len(sizes()) > MOST_CHUNKS:
            result = reduce_in_memory()
        else:
            call.settings = dataclasses.replace(settings, cuda_graphs=False)  # so that its chunks get none of their own
            make = functools.partial(WholeCall, plan, inputs, key, self._workspace, reduce)
            with self.graphs.reserved((graph, name), plan, make) as recording:
                result = reduce_in_memory() if recording is None else recording(inputs, key)
            if recording is None and call.most_samples == SAMPLES:
                self.graphs.note((graph, name), sizes())
        self._warn_about(call)
        self._autotune(call)
        return result

    def _autotune(self, call: Request) -> None:
        """Count a call on a GPU. Once its shape has earned autotuning, later calls get the kernels that it chooses."""
        plan = call.plan
        tunes = any(select.target_of(device).autotunes for device in plan.devices)
        if not tunes or plan.is_plain or call.most_samples < SAMPLES or any(map(capturing, plan.devices)):
            return
        sizes, meters = tuple(call.settings.chunks(plan)), self._meters.setdefault(plan, {})
        if sizes not in meters:
            steps = [s for each in (plan.shared_program, *map(plan.program, sizes)) for s in each.program.instructions]
            meters[sizes] = Meter([step.op for step in steps if isinstance(step.op, Schedule)])
        if meters[sizes].earned():
            meters[sizes].tune(select.bind_unchecked)
            plan.forget_programs()
            self.graphs.outdate(plan)

    def _warn_about(self, call: Request) -> None:
        key, settings = call.key, call.settings
        trace = call.plan.trace
        if not (trace.draws or trace.random):
            hint = "" if settings.functional else " functional=False leaves F.dropout and attention's dropout off."
            alike = "differ only by their flips" if settings.flips > 1 else "are identical"
            warn(f"no stochastic layer with p > 0 ran, so all Monte Carlo samples {alike}.{hint}")
        if key.stratified and trace.random:
            warn("the model draws random numbers of its own, which stratified=True does not stratify.")
        elif (
            (trace.draws or trace.random)
            and call.plan.opaque
            and not self._warned
            and (loss := lost_speed(call.plan, settings.samples))
        ):
            self._warned = True
            warn(f"{loss}. The results are right, but slow; explain() has the details.")

    def run(self, call: Request) -> Iterator[Tree]:
        """The chunks that are left. A plan that does not hold gives way to one that leaves more to the model."""
        first = call.plan
        while True:
            try:
                yield from self._planned(call)
                break
            except ModelError as error:
                raise error.__cause__ or error from None
            except Mismatch as mismatch:
                call.plan = call.plan.widened(mismatch)
            except Exception as error:
                if is_out_of_memory(error) or call.plan.is_plain:
                    raise
                call.plan = call.plan.as_plain_passes(error)
            call.start = None
        if call.plan.fault is not None:
            raise call.plan.fault
        if call.plan is not first:  # only now: had the plain passes raised too, the input would be at fault
            self._cache.replace(first, call.plan)

    def start(self, call: Request) -> Run:
        first_pass = None if call.recorded is None else call.recorded.first_pass
        call.start = call.start or call.plan.start(call.inputs, call.key, self._workspace, first_pass)
        return call.start

    def _planned(self, call: Request) -> Iterator[Tree]:
        plan, settings, stopping, key = call.plan, call.settings, call.stopping, call.key
        graph = self.graphs.call_of(plan, lambda: settings.chunks(plan)) if settings.cuda_graphs else None
        whole_sizes: list[int] = []  # of the chunks with all rows. Only they become graphs: other row counts vary.
        with contextlib.ExitStack() as stack:
            recording = None
            if graph is not None:
                make = functools.partial(Chunked, plan, call.inputs, key, self._workspace)
                recording = stack.enter_context(self.graphs.reserved((graph, None), plan, make))
            run = start = self.start(call) if recording is None else recording.start(call.inputs, key)
            if len(settings.chunks(plan)) > 1 and not plan.opaque:
                start.packed = PackedWeights(settings.budget(plan))
            if call.reduces and stopping is None:
                plan.leave_resizing(start)
            for part in settings.rounds:
                if stopping is not None and stopping.finished:
                    break
                share = 1.0
                if stopping is not None and stopping.rows is not None and not plan.why_whole(stopping.wanted):
                    run = run if run.rows is stopping.rows else plan.with_rows(start, stopping.rows, stopping.wanted)
                    share = len(stopping.rows) / stopping.wanted.examples

                while call.done < part.stop:
                    count = min(settings.chunk(plan, len(part), share), part.stop - call.done, call.most_samples)
                    call.latest_chunk = count
                    try:
                        if recording is not None and run is start and count in recording.sizes:
                            chunks = recording.chunks(key, call.done, count)
                        else:
                            chunks = plan.chunks(run, call.done, count)
                    except Exception as error:
                        if not call.halve_chunks(error):
                            raise
                        graph = None
                        self.graphs.forget()
                        continue
                    if call.recorded is not None:
                        self._check(call, call.recorded, chunks[0][0])
                    call.done += count
                    whole_sizes += [count] if run is start else []
                    while chunks:
                        yield chunks.pop(0)[0]
        if graph is not None and recording is None:
            self.graphs.note((graph, None), whole_sizes)

    def _check(self, call: Request, recorded: Recorded, chunk: Tree) -> None:
        """Only a plan that gives the recorded sample is kept."""
        if not call.plan.is_plain and (
            reason := disagreement(chunk, recorded.output, call.plan, call.inputs, call.key)
        ):
            raise Unplannable(reason)
        self._cache.add(recorded.signature, call.plan)
        call.recorded = None
