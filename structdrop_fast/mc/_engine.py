"""Produces a model's samples chunk by chunk: by a plan that has passed its check, or else as plain passes."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from .._kernels.workspace import BufferPool, Workspace
from .._keys import Key
from .._warn import warn
from ..nn._checks import check_dropout, check_gathered
from ..nn._sites import is_named, unknown_layers
from ..nn._structure import fingerprint
from . import _tree
from ._capture import Unplannable, describe
from ._graphs import Graphs, Recording
from ._narrowing import Narrowing, Narrowings
from ._plain import PlainPasses, disagreement, generator_states, with_variety
from ._plan import Plan
from ._route import Route, Settings, chunk_size, chunk_sizes, shapes_of
from ._run import Run
from ._stopping import Stopping

_MOST_ROUTES = 8
_MOST_SHAPES = 256
_OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


class Engine:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._fingerprint: list[Any] = []
        self._routes: list[Route] = []
        self._pool = BufferPool()

    def __reduce__(self) -> tuple:
        return Engine, ()  # all that it holds is a cache

    def new_seed(self) -> int:
        with self._lock:  # not while another thread watches the generator
            return int(torch.randint(2**63 - 1, (), device="cpu"))

    def chunks(
        self, model: nn.Module, inputs: Any, key: Key, settings: Settings, stopping: Stopping | None = None
    ) -> Iterator[Any]:
        """Yield the model's output for consecutive chunks of samples, each tensor as (chunk, *shape).

        No chunk spans two rounds. Once examples have stopped, a chunk has `stopping.rows` only, if the model allows.
        """
        route, start = self.route(model, inputs, key, settings)
        done, failure = 0, None
        if route.plan is not None:
            try:
                for output, count in self._planned(route, route.plan, start, inputs, key, settings, stopping):
                    yield output
                    del output
                    done += count
            except _OUT_OF_MEMORY:
                raise
            except Exception as error:
                failure = error
            else:
                if not route.plan.sampled:
                    _warn_identical(route.plan.switched_off)
                return

        del start
        before = generator_states(inputs)
        plain = PlainPasses(model, inputs, key, settings.extra_layers)
        for sample in range(done, settings.samples):
            yield plain.chunk(sample)
            if stopping is not None and stopping.finished:
                break
        if failure is not None:  # only now: had the plain passes raised too, the input would be at fault
            _give_up(route, failure)
        if not plain.site_words and generator_states(inputs) == before:
            _warn_identical([])
        if key.stratified and generator_states(inputs) != before:
            warn("the model draws random numbers of its own, which stratified=True does not stratify.")

    def release_graphs(self) -> bool:
        with self._lock:
            return sum(route.graphs.forget() for route in self._routes if route.graphs is not None) > 0

    def workspace(self) -> Workspace:
        return Workspace(self._pool)

    def _planned(
        self,
        route: Route,
        plan: Plan,
        start: Run | None,
        inputs: Any,
        key: Key,
        settings: Settings,
        stopping: Stopping | None,
    ) -> Iterator[tuple[Any, int]]:
        """Yield each chunk's output and size."""
        graphs, narrowings = route.graphs if settings.cuda_graphs else None, route.narrowings
        call = None if graphs is None else graphs.call_of(inputs, key, chunk_sizes(route, inputs, settings))
        whole_sizes: list[int] = []  # of the chunks with all rows. Only they become graphs: other row counts vary.
        with self._recording(graphs, call, inputs, key) as recording:
            if recording is not None:
                start = recording.start(inputs, key, self.workspace())
            run = start = start or plan.start(inputs, key, self.workspace())
            narrowing: Narrowing | str | None = None
            share = 1.0
            for part in settings.rounds:
                if stopping is not None and stopping.finished:
                    break
                if stopping is not None and narrowings is not None and stopping.rows is not None:
                    narrowing = narrowing or narrowings.find(start, inputs, stopping.watched)
                    if isinstance(narrowing, Narrowing) and stopping.rows is not run.offsets:
                        run = narrowing.apply(start, stopping.rows, stopping.watched.examples)
                        share = len(stopping.rows) / stopping.watched.examples

                done, size = part.start, chunk_size(route, inputs, settings, len(part), share)
                while done < part.stop:
                    count = min(size, part.stop - done)
                    try:
                        if recording is not None and run is start and count in recording.sizes:
                            output = recording.chunk(key, done, count)
                        else:
                            output = plan.chunk(run, done, count)
                    except _OUT_OF_MEMORY:
                        if count == 1:
                            raise
                        size, call = count // 2, None
                        route.most_samples[shapes_of(inputs)] = size
                        self.release_graphs()
                        continue
                    yield output, count
                    del output
                    done += count
                    if run is start:
                        whole_sizes.append(count)
        if graphs is not None and call is not None and recording is None:
            with self._lock:
                graphs.note(call, whole_sizes)

    @contextlib.contextmanager
    def _recording(
        self, graphs: Graphs | None, call: tuple | None, inputs: Any, key: Key
    ) -> Iterator[Recording | None]:
        """The graphs for this call, reserved for it, or None."""
        recording = None
        if graphs is not None and call is not None:
            with self._lock:
                recording = graphs.obtain(call, inputs, key, self.workspace())
        if recording is None or not recording.lock.acquire(blocking=False):  # another thread is replaying
            yield None
            return
        try:
            with recording.turn():
                yield recording
        finally:
            recording.lock.release()

    def route(self, model: nn.Module, inputs: Any, key: Key, settings: Settings) -> tuple[Route, Run | None]:
        """The route for these inputs, and the shared steps if they had to be run to try it."""
        with self._lock:
            route = self._find_route(model, inputs, settings.extra_layers)
            if route.plan is None or (route.checked and shapes_of(inputs) in route.sample_bytes):
                return route, None
            return route, self._try(route, route.plan, model, inputs, key)

    def _find_route(self, model: nn.Module, inputs: Any, extra_layers: tuple[Any, ...]) -> Route:
        marks = [fingerprint(model), extra_layers]
        if marks != self._fingerprint:
            _check_layers(model, extra_layers)  # it may upgrade an old pickle
            self._fingerprint, self._routes = [fingerprint(model), extra_layers], []
        signature = _signature(inputs)
        for route in self._routes:
            if route.signature == signature:
                return route

        route = Route(signature)
        before = generator_states(inputs)
        try:
            if extra_layers:
                raise Unplannable("its extra_layers draw from torch's generator")
            route.plan = Plan(model, inputs)
            route.graphs, route.narrowings = Graphs(route.plan), Narrowings(route.plan)
            _refuse_randomness(before, inputs)
        except Exception as error:
            _give_up(route, error)
        self._routes = [route, *self._routes[: _MOST_ROUTES - 1]]
        return route

    def _try(self, route: Route, plan: Plan, model: nn.Module, inputs: Any, key: Key) -> Run | None:
        """Run one sample, to measure its memory and, the first time, to compare it with a plain pass.

        Tracing can go wrong in silence (`isinstance` on a tensor, say), so no plan is trusted unchecked.
        """
        live_bytes: list[int] = []
        before = generator_states(inputs)
        try:
            start = plan.start(inputs, key, self.workspace())
            output = plan.chunk(start, 0, 1, live_bytes)
            _refuse_randomness(before, inputs)
        except _OUT_OF_MEMORY:
            raise
        except Exception as error:
            PlainPasses(model, inputs, key).chunk(0)  # if this raises too, the input is at fault and not the plan
            _give_up(route, error)
            return None

        tensors = _tree.leaves(output, Tensor)
        if not route.checked and all(y.numel() and not y.isnan().any() for y in tensors):
            reason = self._check(plan, model, inputs, key, output)
            if reason is not None:
                _give_up(route, Unplannable(reason))
                return None
            route.checked = True
        if len(route.sample_bytes) >= _MOST_SHAPES:
            oldest = next(iter(route.sample_bytes))
            del route.sample_bytes[oldest]
            route.most_samples.pop(oldest, None)
        # Reducing an output takes a few copies of it, in up to float64.
        route.sample_bytes[shapes_of(inputs)] = max([1, 24 * sum(y.numel() for y in tensors), *live_bytes])
        return start

    def _check(self, plan: Plan, model: nn.Module, inputs: Any, key: Key, output: Any) -> str | None:
        varied = with_variety(inputs)
        if varied is not inputs:
            output = plan.chunk(plan.start(varied, key, self.workspace()), 0, 1)
        plain = PlainPasses(model, varied, key, traced=True)
        expected = plain.chunk(0)
        if plain.site_words != plan.site_words:
            return "its traced graph has other masks than a plain pass"
        return disagreement(output, expected)


def _check_layers(model: nn.Module, extra_layers: tuple[Any, ...]) -> None:
    check_dropout(model)
    check_gathered(model)
    if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise ValueError("the model has lazy parameters that are not initialised yet; run it once first")
    for extra in extra_layers:
        if not any(is_named(module, (extra,)) for module in model.modules()):
            raise ValueError(f"extra_layers names {extra!r}, which is not in the model")
    unknown = unknown_layers(model, extra_layers)
    if unknown:
        warn(f"these layers look stochastic but are not sampled: {unknown}. Name them in extra_layers to sample them.")


def _signature(inputs: Any) -> list[Any]:
    """All that a trace may depend on, but for sizes."""
    kinds = [
        (leaf.dim(), leaf.dtype, leaf.device, torch.is_autocast_enabled(leaf.device.type))
        if isinstance(leaf, Tensor)
        else (type(leaf), fingerprint(leaf))
        for leaf in _tree.leaves(inputs)
    ]
    return [_pytree.tree_structure(inputs), kinds]


def _refuse_randomness(before: list[Any], inputs: Any) -> None:
    if generator_states(inputs) != before:
        raise Unplannable("it draws random numbers of its own")


def _give_up(route: Route, error: Exception) -> None:
    route.plan = route.graphs = route.narrowings = None
    route.reason = str(error) if isinstance(error, Unplannable) else f"its traced graph failed ({describe(error)})"


def _warn_identical(switched_off: list[str]) -> None:
    where = f" (here in {switched_off[0]})" if switched_off else ""
    warn(
        "no stochastic layer with p > 0 ran, so all Monte Carlo samples are identical. Only dropout modules sample; "
        f"F.dropout(training=self.training){where} is off in eval mode."
    )
