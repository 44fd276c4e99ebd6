"""Captures work as CUDA graphs."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ..._tree import Tree

Result = TypeVar("Result")

lock = threading.RLock()  # torch allows one capture at a time in a process, and autotuning runs would time each other
_WAITED = "called a synchronizing"


class WaitsForDevice(Exception):
    """The work reads a result on the host, so it cannot be a graph."""


class Recorder:
    """Graphs of one recorder share memory, so a replay of one may overwrite the results of any other."""

    def __init__(self, device: torch.device, uses_cublas: bool = True) -> None:
        self._device, self._uses_cublas = device, uses_cublas
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._idle = torch.cuda.Event()

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()

    def record(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Do `work`. Returns a function that repeats it on the same memory, and the result that this overwrites.

        torch warns of work that launches nothing.
        """
        with lock, torch.cuda.device(self._device), _capturable():
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):  # which a failed capture would leave current
                self._rehearse(work)
                try:
                    graph, result = self._capture(work, self._pool)
                except Exception:
                    with contextlib.suppress(Exception):  # torch's generator stays in capture mode until one ends well
                        self._capture(lambda: torch.zeros(1, device=self._device), None)
                    raise
            graph.replay()
        return graph.replay, result

    def _rehearse(self, work: Callable[[], object]) -> None:
        """Warm the stream up, and refuse work that waits for the device: that would fail the capture.

        torch's debug mode and Python's warnings are both global, so only the warnings of this thread count.
        """
        mode, thread, waits, show = torch.cuda.get_sync_debug_mode(), threading.get_ident(), [], warnings.showwarning

        def note(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            if _WAITED not in str(message):
                show(message, *args, **kwargs)
            elif threading.get_ident() == thread:
                waits.append(message)

        with warnings.catch_warnings():
            warnings.filterwarnings("always", f".*{_WAITED}")
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            warnings.showwarning = note
            torch.cuda.set_sync_debug_mode(mode or "warn")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                self._stream.synchronize()
        if waits:
            raise WaitsForDevice

    def _capture(self, work: Callable[[], Result], pool: Tree) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph, inference = torch.cuda.CUDAGraph(), torch.is_inference_mode_enabled()
        # A capture makes tensors for the generator, and later ones could not write to inference tensors.
        with (
            self._own_cublas_workspace() if self._uses_cublas else contextlib.nullcontext(),
            torch.inference_mode(False),
            torch.cuda.graph(graph, pool, self._stream, "thread_local"),
            torch.inference_mode(inference),
            torch.no_grad(),
        ):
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

    def wait(self) -> None:
        """For the last turn to end."""
        self._idle.synchronize()


@contextlib.contextmanager
def _capturable() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()  # freeing another graph would fail the capture
    try:
        yield
    finally:
        if collecting:
            gc.enable()
