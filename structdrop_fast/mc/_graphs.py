"""Replays a plan as CUDA graphs. The key is read from a tensor on the device, so each replay has fresh masks."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _backends
from .._keys import Key
from .._keys.key import check_examples, write_state
from .._ops.pins import pinned
from .._ops.workspace import Workspace
from . import _tree
from ._capture import describe
from ._plan import Plan
from ._purify import name_of

_MOST_RECORDINGS = 3  # each holds the memory of a chunk
_MOST_SEEN = 64
_WAITS_FOR_DEVICE = ("item", "tolist", "cpu", "numpy", "nonzero", "unique", "masked_select", "equal", "allclose")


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
        """A function that repeats `work` on the same memory, and the result that it will overwrite."""
        graph = torch.cuda.CUDAGraph()
        cached_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a weight cast earlier would be frozen into the graph
        try:
            # The outer context restores the current stream, which a failed capture does not.
            with (
                torch.cuda.device(self._device),
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                result = work()
        finally:
            torch.set_autocast_cache_enabled(cached_casts)
        return graph.replay, result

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


class Recording:
    """The shared steps as one graph, and a graph for each size of chunk."""

    def __init__(self, plan: Plan, inputs: Any, key: Key, sizes: list[int], workspace: Workspace) -> None:
        self.lock = threading.Lock()
        self._sizes = sizes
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

    def replay(self, inputs: Any, key: Key) -> Iterator[Any]:
        """Yield each chunk's output. The next one overwrites it."""
        check_examples(key.first_example, max(self._start.masked_rows, default=0))
        with self._recorder.turn():
            for own, given in zip(self._inputs, _tree.leaves(inputs, Tensor), strict=True):
                own.copy_(given)
            self._shared()
            for first, size in zip(itertools.accumulate(self._sizes, initial=0), self._sizes, strict=False):
                write_state(self._state, Key(key.seed, sample=first, first_example=key.first_example))
                replay, output = self._chunks[size]
                replay()
                yield output


class Graphs:
    """The recordings of one plan. A call is recorded the second time it is seen: the first one warms it up."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._seen: dict[tuple, None] = {}
        self._recordings: dict[tuple, Recording] = {}
        waiting = [name for step in plan.shared + plan.sampled for name in map(name_of, step.nodes)]
        self.refusal = next((f"{name} waits for the device" for name in waiting if name in _WAITS_FOR_DEVICE), None)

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
            _backends.choose(device).NAME,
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
        return tuple((x.shape, x.stride()) for x in tensors), key.masks, tuple(sizes), modes, places

    def find(self, call: tuple) -> Recording | None:
        return self._recordings.get(call)

    def obtain(self, call: tuple, inputs: Any, key: Key, sizes: list[int], workspace: Workspace) -> Recording | None:
        """The recording for this call, made now if the call has been seen before."""
        if call in self._seen and call not in self._recordings:
            del self._seen[call]
            _trim(self._recordings, _MOST_RECORDINGS - 1)
            try:
                self._recordings[call] = Recording(self._plan, inputs, key, sizes, workspace)
            except Exception as error:
                self.refusal = f"capturing failed ({describe(error)})"
                self.forget()
        return self.find(call)

    def note(self, call: tuple) -> None:
        """This call has run to its end, so its kernels are compiled and its routes chosen."""
        self._seen[call] = None
        _trim(self._seen, _MOST_SEEN)

    def forget(self) -> None:
        self._recordings.clear()


def _trim(entries: dict, most: int) -> None:
    while len(entries) > most:
        del entries[next(iter(entries))]
