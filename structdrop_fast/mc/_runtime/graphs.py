"""Replays a call as CUDA graphs. The key is read from a tensor on the device, so each replay has fresh masks."""

import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor

from ... import _tree
from ..._compiler.plan import Plan
from ..._compiler.program import Run
from ..._kernels.gpu.recorder import Recorder
from ..._kernels.workspace import Workspace
from ..._keys import Key
from ..._keys.key import check_examples, state_of, write_state
from ..._tree import Tree
from ..._warn import describe

Result = TypeVar("Result")
Kind = TypeVar("Kind", bound="Recording")
Reduce = Callable[[Callable[[Tree], Iterator[Tree]]], Tree]  # from a function that starts the chunks to the result

Name = tuple[Hashable, str | None]  # a call, and the reduction in its graph

_MOST_RECORDINGS = 3  # each holds the memory of a chunk
_MOST_SEEN = 64
MOST_CHUNKS = 64  # in one graph


class Recording:
    """Graphs for one kind of input, and the copy of it that they read."""

    def __init__(self, plan: Plan, inputs: Tree, sizes: list[int]) -> None:
        self.lock, self._plan = threading.Lock(), plan
        # A plan forgets old programs, and a graph has only the addresses of the tables that they own.
        self._programs = [plan.program(size) for size in dict.fromkeys(sizes)]
        self._inputs = [x.as_subclass(Tensor).clone() for x in _tree.leaves(inputs, Tensor)]
        self._device = self._inputs[0].device
        self._recorder = Recorder(self._device)

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """The context in which to replay, and to read the results."""
        return self._recorder.turn()

    def _take(self, inputs: Tree, key: Key) -> None:
        check_examples(key.first_example, self._plan.masked_rows)
        for own, given in zip(self._inputs, _tree.leaves(inputs, Tensor), strict=True):
            own.copy_(given)


class WholeCall(Recording):
    """One graph, from the input to the predictions."""

    def __init__(
        self, plan: Plan, inputs: Tree, key: Key, workspace: Workspace, reduce: Reduce, sizes: list[int]
    ) -> None:
        super().__init__(plan, inputs, sizes)
        firsts, self._first_example = [0, *itertools.accumulate(sizes)], 0
        self._states = torch.tensor([[0, first, 0] for first in firsts[:-1]], device="cpu").to(self._device)

        def chunks(stopping: object) -> Iterator[Tree]:
            start = plan.start(self._inputs, key, workspace)
            for state, first, size in zip(self._states, firsts, sizes, strict=False):
                yield plan.chunks(dataclasses.replace(start, fixed_state=state), first, size)[0][0]

        self._replay, self._result = self._recorder.record(lambda: reduce(chunks))
        self._tensors = _tree.leaves(self._result, Tensor)

    def __call__(self, inputs: Tree, key: Key) -> Tree:
        """The result is a copy, which the next replay leaves alone."""
        self._take(inputs, key)
        seed, _, first_example = state_of(key)
        self._states[:, 0].fill_(seed)
        if first_example != self._first_example:
            self._states[:, 2].fill_(first_example)
            self._first_example = first_example
        self._replay()
        copies = [torch.empty_like(y) for y in self._tensors]
        for dtype in {y.dtype for y in copies}:  # one launch for each
            targets, sources = ([y for y in side if y.dtype == dtype] for side in (copies, self._tensors))
            torch._foreach_copy_(targets, sources)
        return _tree.replace(self._result, Tensor, copies)


class Chunked(Recording):
    """The shared nodes as one graph, and one for each size of chunk: for calls that read samples as they come."""

    def __init__(self, plan: Plan, inputs: Tree, key: Key, workspace: Workspace, sizes: list[int]) -> None:
        super().__init__(plan, inputs, sizes)
        self.sizes, self._state = frozenset(sizes), torch.zeros(3, dtype=torch.int64, device=self._device)
        self._shared, self._start = self._record(lambda: plan.start(self._inputs, key, workspace))
        fixed = dataclasses.replace(self._start, fixed_state=self._state)
        self._chunks = {size: self._record(partial(plan.chunks, fixed, 0, size)) for size in dict.fromkeys(sizes)}

    def _record(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        def never_empty() -> Result:
            torch.zeros(1, device=self._device)
            return work()

        return self._recorder.record(never_empty)

    def start(self, inputs: Tree, key: Key) -> Run:
        """Replay the shared nodes. The result also serves chunks that have no graph."""
        self._take(inputs, key)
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
        self._seen: dict[Name, list[int]] = {}
        self._recordings: dict[Name, Recording] = {}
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
        return any(call == own for own, _ in list(self._recordings))

    @contextlib.contextmanager
    def reserved(self, call: Name, plan: Plan, make: Callable[[list[int]], Kind]) -> Iterator[Kind | None]:
        """The recording for this call, made now if the call has been seen before, unless another thread has it."""
        with self._lock:
            if call in self._seen and call not in self._recordings:
                _trim(self._recordings, _MOST_RECORDINGS - 1)
                try:
                    self._recordings[call] = make(self._seen.pop(call))
                    with self._recordings[call].turn():  # the first replay may come from another stream
                        pass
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
                yield cast(Kind, recording)
        finally:
            recording.lock.release()

    def note(self, call: Name, sizes: list[int]) -> None:
        """This call has run chunks of these sizes, so their kernels are compiled and their routes chosen."""
        with self._lock:
            self._seen[call] = sizes
            _trim(self._seen, _MOST_SEEN)

    def forget(self) -> bool:
        """Free the recordings' memory. Returns whether there were any."""
        held = bool(self._recordings)
        self._recordings.clear()
        return held


def _trim(entries: dict[Name, Result], most: int) -> None:
    while len(entries) > most:
        del entries[next(iter(entries))]
