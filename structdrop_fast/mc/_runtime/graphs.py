"""Replays a plan as CUDA graphs. The key is read from a tensor on the device, so each replay has fresh masks."""

import contextlib
import dataclasses
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ... import _tree
from ..._compiler.plan import Plan
from ..._compiler.program import Run
from ..._kernels import Workspace
from ..._keys import Key
from ..._keys.key import check_examples, write_state
from ..._tree import Tree
from ..._warn import describe

Result = TypeVar("Result")

_MOST_RECORDINGS = 3  # each holds the memory of a chunk
_MOST_SEEN = 64

_capturing = threading.Lock()  # torch allows one capture at a time in a process


class Recorder:
    """Everything here that needs a GPU. Graphs of one recorder share memory, and are replayed in the order made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._idle = torch.cuda.Event()

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()

    def record(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Do `work`. Returns a function that repeats it on the same memory, and the result that this overwrites."""
        with _capturing, torch.cuda.device(self._device), _capturable():
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):  # which a failed capture would leave current
                self._rehearse(work)
                try:
                    graph, result = self._capture(work, self._pool)
                except Exception:
                    with contextlib.suppress(Exception):  # torch's generator stays in capture mode until one ends well
                        self._capture(lambda: None, None)
                    raise
            graph.replay()
        return graph.replay, result

    def _rehearse(self, work: Callable[[], object]) -> None:
        """Warm the stream up, and refuse work that waits for the device: that would fail the capture."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(mode or "warn")  # the mode is global, so "error" would hit other threads
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                self._stream.synchronize()
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            raise RuntimeError("the model waits for the device")

    def _capture(self, work: Callable[[], Result], pool: Tree) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph, inference = torch.cuda.CUDAGraph(), torch.is_inference_mode_enabled()
        # A capture makes tensors for the generator, and later ones could not write to inference tensors.
        with (
            self._own_cublas_workspace(),
            torch.inference_mode(False),
            torch.cuda.graph(graph, pool, self._stream, "thread_local"),
        ):
            torch.zeros(1, device=self._device)  # torch warns of an empty graph
            with torch.inference_mode(inference), torch.no_grad():
                return graph, work()

    @staticmethod
    @contextlib.contextmanager
    def _own_cublas_workspace() -> Iterator[None]:
        """torch caches a workspace for each stream, and `torch.compile` frees them all whenever it captures."""
        torch._C._cuda_clearCublasWorkspaces()  # so the capture allocates one in its pool, which lasts with the graph
        try:
            yield
        finally:
            torch._C._cuda_clearCublasWorkspaces()  # torch reuses streams, and their next user must not get this one

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Orders this use of the graphs' memory after the last one, which may have been on another stream."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._idle)
        try:
            yield
        finally:
            self._idle.record(stream)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self._idle.synchronize()  # before the memory goes to other work


@contextlib.contextmanager
def _capturable() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()  # freeing another graph would fail the capture
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class Recording:
    """The shared nodes as one graph, and a graph for each size of chunk."""

    def __init__(self, plan: Plan, inputs: Tree, key: Key, sizes: list[int], workspace: Workspace) -> None:
        self.lock = threading.Lock()
        self.sizes, self._plan = frozenset(sizes), plan
        self._inputs = [x.as_subclass(Tensor).clone() for x in _tree.leaves(inputs, Tensor)]
        self._state = torch.zeros(3, dtype=torch.int64, device=self._inputs[0].device)
        self._recorder = Recorder(self._state.device)
        self._shared, self._start = self._recorder.record(lambda: plan.start(self._inputs, key, workspace))
        fixed = dataclasses.replace(self._start, fixed_state=self._state)
        self._chunks = {
            size: self._recorder.record(partial(plan.chunks, fixed, 0, size)) for size in dict.fromkeys(sizes)
        }
        with self._recorder.turn():  # the first replay may come from another stream
            pass

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to replay, and to read the results."""
        return self._recorder.turn()

    def start(self, inputs: Tree, key: Key) -> Run:
        """Replay the shared nodes. The result also serves chunks that have no graph."""
        check_examples(key.first_example, self._plan.masked_rows)
        for own, given in zip(self._inputs, _tree.leaves(inputs, Tensor), strict=True):
            own.copy_(given)
        self._shared()
        return dataclasses.replace(self._start, key=key)

    def chunks(self, key: Key, first: int, count: int) -> list[tuple[Tree, int]]:
        """Replay a chunk of one of the `sizes`. The next one overwrites its output."""
        write_state(self._state, Key(key.seed, sample=first, first_example=key.first_example))
        replay, output = self._chunks[count]
        replay()
        return list(output)


class Graphs:
    """The recordings of one predictor. A call is recorded the second time it is seen: the first one warms it up."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: dict[Hashable, list[int]] = {}
        self._recordings: dict[Hashable, Recording] = {}
        self._refusals: weakref.WeakKeyDictionary[Plan, str] = weakref.WeakKeyDictionary()

    def refusal(self, plan: Plan) -> str | None:
        """Why this plan cannot be a graph, or None if it can."""
        devices = plan.devices | {x.device for x in plan.stored.values()} if len(plan.devices) == 1 else plan.devices
        if plan.opaque or plan.guards:
            return "the model's own Python has to run" if plan.opaque else "the model waits for the device"
        if len(devices) != 1 or not all(value.numel for value in plan.trace.inputs):
            return "not every tensor is on one GPU"
        return self._refusals.get(plan)

    def call_of(self, plan: Plan, sizes: Callable[[], list[int]]) -> Hashable | None:
        """All that a graph depends on, or None if this call cannot be one."""
        if not any(map(Recorder.serves, plan.devices)) or self.refusal(plan):
            return None
        flags = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision  # type: ignore[attr-defined]
        # Weights are read where they lie, so only a move to other memory outdates a graph.
        return weakref.ref(plan), tuple(sizes()), flags, tuple(map(Tensor.data_ptr, plan.stored.values()))

    def has(self, call: Hashable) -> bool:
        return call in self._recordings

    @contextlib.contextmanager
    def reserved(
        self, call: Hashable, plan: Plan, inputs: Tree, key: Key, workspace: Workspace
    ) -> Iterator[Recording | None]:
        """The recording for this call, made now if the call has been seen before, unless another thread has it."""
        with self._lock:
            if call in self._seen and call not in self._recordings:
                _trim(self._recordings, _MOST_RECORDINGS - 1)
                try:
                    self._recordings[call] = Recording(plan, inputs, key, self._seen.pop(call), workspace)
                except Exception as error:
                    if not isinstance(error, torch.OutOfMemoryError):
                        self._refusals[plan] = f"capturing failed ({describe(error)})"
                    self.forget()
            recording = self._recordings.get(call)
        if recording is None or not recording.lock.acquire(blocking=False):
            yield None
            return
        try:
            with recording.turn():
                yield recording
        finally:
            recording.lock.release()

    def note(self, call: Hashable, sizes: list[int]) -> None:
        """This call has run chunks of these sizes, so their kernels are compiled and their routes chosen."""
        with self._lock:
            self._seen[call] = sizes
            _trim(self._seen, _MOST_SEEN)

    def forget(self) -> bool:
        """Free the recordings' memory. Returns whether there were any."""
        held = bool(self._recordings)
        self._recordings.clear()
        return held


def _trim(entries: dict[Hashable, Result], most: int) -> None:
    while len(entries) > most:
        del entries[next(iter(entries))]
