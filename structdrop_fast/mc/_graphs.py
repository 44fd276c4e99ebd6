"""Replays a plan as CUDA graphs. The key is read from a tensor on the device, so each replay has fresh masks."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._kernels import backends
from .._kernels.pins import pinned
from .._kernels.workspace import Workspace
from .._keys import Key
from .._keys.key import check_examples, write_state
from . import _tree
from ._capture import describe
from ._plan import Plan
from ._run import Run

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

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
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

    def _rehearse(self, work: Callable[[], Any]) -> None:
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

    def _capture(self, work: Callable[[], Any], pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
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
    cached_casts, collecting = torch.is_autocast_cache_enabled(), gc.isenabled()
    torch.set_autocast_cache_enabled(False)  # a weight cast earlier would be frozen into the graph
    gc.disable()  # freeing another graph would fail the capture
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(cached_casts)
        if collecting:
            gc.enable()


class Recording:
    """The shared steps as one graph, and a graph for each size of chunk."""

    def __init__(self, plan: Plan, inputs: Any, key: Key, sizes: list[int], workspace: Workspace) -> None:
        self.lock = threading.Lock()
        self.sizes = frozenset(sizes)
        self._inputs = [x.clone() for x in _tree.leaves(inputs, Tensor)]
        device = self._inputs[0].device
        self._state = torch.zeros(3, dtype=torch.int64, device=device)
        self._recorder = Recorder(device)
        own = _tree.replace(inputs, Tensor, self._inputs)
        self._shared, self._start = self._recorder.record(lambda: plan.start(own, key, workspace, state=self._state))
        self._chunks = {
            size: self._recorder.record(lambda size=size: plan.chunk(self._start, 0, size))  # type: ignore[misc]
            for size in dict.fromkeys(sizes)
        }
        with self._recorder.turn():  # the first replay may come from another stream
            pass

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to replay, and to read the results."""
        return self._recorder.turn()

    def start(self, inputs: Any, key: Key, workspace: Workspace) -> Run:
        """Replay the shared steps. The result also serves chunks that have no graph."""
        check_examples(key.first_example, max(self._start.masked_rows, default=0))
        for own, given in zip(self._inputs, _tree.leaves(inputs, Tensor), strict=True):
            own.copy_(given)
        self._shared()
        run = Run(self._start.root, key, workspace)
        run.values = self._start.values
        return run

    def chunk(self, key: Key, first: int, count: int) -> Any:
        """Replay a chunk of one of the `sizes`. The next one overwrites its output."""
        write_state(self._state, Key(key.seed, sample=first, first_example=key.first_example))
        replay, output = self._chunks[count]
        replay()
        return output


class Graphs:
    """The recordings of one plan. A call is recorded the second time it is seen: the first one warms it up."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._seen: dict[tuple, list[int]] = {}
        self._recordings: dict[tuple, Recording] = {}
        self.refusal: str | None = None

    def call_of(self, inputs: Any, key: Key, sizes: list[int]) -> tuple | None:
        """All that a graph depends on beyond the plan, or None if this call cannot be a graph."""
        tensors = _tree.leaves(inputs, Tensor)
        devices = {x.device for x in tensors}
        if self.refusal or len(devices) != 1 or not all(x.numel() for x in tensors):
            return None
        (device,) = devices
        stored = self._plan.stored_tensors
        if not Recorder.serves(device) or any(x.device != device for x in stored):
            return None
        modes = (
            backends.choose(device).NAME,
            pinned(),
            torch.get_autocast_dtype(device.type),
            torch.is_inference_mode_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.deterministic,
            torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            torch.backends.cuda.matmul.fp32_precision,
        )
        # Weights are read where they lie, so only a move to other memory outdates a graph.
        places = tuple((x.data_ptr(), x.dtype, x.shape, x.stride()) for x in stored)
        masks = (key.masks, key.stratified, key.samples)
        return tuple((x.shape, x.stride()) for x in tensors), masks, tuple(sizes), modes, places

    def find(self, call: tuple) -> Recording | None:
        return self._recordings.get(call)

    def obtain(self, call: tuple, inputs: Any, key: Key, workspace: Workspace) -> Recording | None:
        """The recording for this call, made now if the call has been seen before."""
        if call in self._seen and call not in self._recordings:
            sizes = self._seen.pop(call)
            _trim(self._recordings, _MOST_RECORDINGS - 1)
            try:
                self._recordings[call] = Recording(self._plan, inputs, key, sizes, workspace)
            except torch.OutOfMemoryError:
                self.forget()
            except Exception as error:
                self.refusal = f"capturing failed ({describe(error)})"
                self.forget()
        return self.find(call)

    def note(self, call: tuple, sizes: list[int]) -> None:
        """This call has run chunks of these sizes, so their kernels are compiled and their routes chosen."""
        self._seen[call] = sizes
        _trim(self._seen, _MOST_SEEN)

    def forget(self) -> bool:
        """Free the recordings' memory. Returns whether there were any."""
        held = bool(self._recordings)
        self._recordings.clear()
        return held


def _trim(entries: dict, most: int) -> None:
    while len(entries) > most:
        del entries[next(iter(entries))]
