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
from ..._cache import LRUCache
from ..._compiler.capture.guards import is_plain
from ..._compiler.executable import Executable
from ..._compiler.plan import Plan
from ..._compiler.program import Run
from ..._kernels.gpu.recorder import Recorder, WaitsForDevice
from ..._kernels.workspace import Workspace
from ..._keys import Key
from ..._keys.key import check_examples, state_of, write_state
from ..._tree import Tree
from ..._warn import describe, is_out_of_memory, is_strict

Result = TypeVar("Result")
Kind = TypeVar("Kind", bound="Recording")
Reduce = Callable[[Callable[[Tree], Iterator[Tree]]], Tree]  # from a function that starts the chunks to the result

Name = tuple[Hashable, str | None]  # a call, and the reduction in its graph

_MOST_RECORDINGS = 16  # as many as a predictor has plans
_MOST_SEEN = 64
_MOST_FAILURES = 3  # of one plan's captures; another thread can spoil one, by waiting for the whole device
# A capture costs about three calls. After the first few, there is at most one for so many calls.
_FIRST_CAPTURES, _CALLS_FOR_CAPTURE = 4, 64
MOST_CHUNKS = 64  # in one graph

_read_by_other_graphs: dict[int, object] = {}  # by id


class Recording:
    """Graphs for one kind of input, and the copy of it that they read."""

    name: Name
    programs: list[Executable]  # a plan forgets old ones, and a graph has only the addresses of their tables

    def __init__(self, plan: Plan, inputs: Tree, recorder: Recorder) -> None:
        self.plan, self.recorder = plan, recorder
        self._inputs = [x.as_subclass(Tensor).clone() for x in _tree.leaves(inputs, Tensor)]
        self._device = self._inputs[0].device

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.recorder.wait()  # before the memory goes to other work

    def _take(self, inputs: Tree, key: Key) -> None:
        check_examples(key.first_example, self.plan.masked_rows)
        for own, given in zip(self._inputs, _tree.leaves(inputs, Tensor), strict=True):
            own.copy_(given)


class WholeCall(Recording):
    """One graph, from the input to the predictions."""

    def __init__(
        self, plan: Plan, inputs: Tree, key: Key, workspace: Workspace, reduce: Reduce, sizes: list[int],
        recorder: Recorder,
    ) -> None:  # fmt: skip
        super().__init__(plan, inputs, recorder)
        firsts, self._first_example = [0, *itertools.accumulate(sizes)], 0
        self._states = torch.tensor([[0, first, 0] for first in firsts[:-1]], device="cpu").to(self._device)

        def chunks(stopping: object) -> Iterator[Tree]:
            start = plan.start(self._inputs, key, workspace)
            for state, first, size in zip(self._states, firsts, sizes, strict=False):
                yield plan.chunks(dataclasses.replace(start, fixed_state=state), first, size)[0][0]

        self._replay, self._result = self.recorder.record(lambda: reduce(chunks))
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

    def __init__(
        self, plan: Plan, inputs: Tree, key: Key, workspace: Workspace, sizes: list[int], recorder: Recorder
    ) -> None:
        super().__init__(plan, inputs, recorder)
        self.sizes, self._state = frozenset(sizes), torch.zeros(3, dtype=torch.int64, device=self._device)
        self._shared, self._start = self._record(lambda: plan.start(self._inputs, key, workspace))
        fixed = dataclasses.replace(self._start, fixed_state=self._state)
        self._chunks = {size: self._record(partial(plan.chunks, fixed, 0, size)) for size in dict.fromkeys(sizes)}

    def _record(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        def never_empty() -> Result:
            torch.zeros(1, device=self._device)
            return work()

        return self.recorder.record(never_empty)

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
    """The recordings of one predictor. A call is recorded the second time it is seen: the first one warms it up.

    The recordings on a device share one pool of memory, so one call at a time uses any of them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen, self._recordings = (
            LRUCache[Name, list[int]](_MOST_SEEN),
            LRUCache[Name, Recording](_MOST_RECORDINGS),
        )
        # torch lets no graph join a pool whose graphs are all gone, so a recorder ends with its last recording.
        self._recorders = weakref.WeakValueDictionary[torch.device, Recorder]()
        self._failures = weakref.WeakKeyDictionary[Plan, list[str]]()
        self._credit, self._pause = _FIRST_CAPTURES * _CALLS_FOR_CAPTURE, _CALLS_FOR_CAPTURE  # in calls

    def refusal(self, plan: Plan) -> str | None:
        """Why this plan cannot be a graph, or None if it can."""
        devices = plan.devices | {x.device for x in plan.stored.values()} if len(plan.devices) == 1 else plan.devices
        if plan.opaque or plan.guards:
            return "the model's own Python has to run" if plan.opaque else "the model waits for the device"
        if len(devices) != 1 or not all(value.numel for value in plan.trace.inputs):
            return "not every tensor is on one GPU"
        failures = self._failures.get(plan, [])
        return failures[-1] if len(failures) >= _MOST_FAILURES else None

    def call_of(self, plan: Plan, sizes: Callable[[], list[int]]) -> Hashable | None:
        """All that a graph depends on, or None if this call cannot be one."""
        if not any(map(Recorder.serves, plan.devices)) or self.refusal(plan):
            return None
        flags = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision  # type: ignore[attr-defined]
        # Weights are read where they lie, so only a move to other memory outdates a graph.
        return weakref.ref(plan), tuple(sizes()), flags, tuple(map(Tensor.data_ptr, plan.stored.values()))

    def has(self, call: Hashable) -> bool:
        return any(call == recording.name[0] for recording in self._recordings.values())

    @contextlib.contextmanager
    def reserved(self, call: Name, plan: Plan, make: Callable[[list[int], Recorder], Kind]) -> Iterator[Kind | None]:
        """The recording for this call, made now if the call has been seen before, unless another call has the pool."""
        self._credit = min(self._credit + 1, _FIRST_CAPTURES * _CALLS_FOR_CAPTURE)
        with contextlib.ExitStack() as stack:
            if self._lock.acquire(blocking=False):
                stack.callback(self._lock.release)
                if self._credit >= _CALLS_FOR_CAPTURE and call not in self._recordings:
                    self._record(call, plan, make)
                if (recording := self._recordings.get(call)) is not None:
                    with recording.recorder.turn():
                        yield cast(Kind, recording)
                    return
        yield None

    def _record(self, call: Name, plan: Plan, make: Callable[[list[int], Recorder], Recording]) -> None:
        if (sizes := self._seen.pop(call)) is None:
            return
        self._credit -= _CALLS_FOR_CAPTURE
        (device,) = plan.devices
        try:
            self._recorders[device] = recorder = self._recorders.get(device) or Recorder(device)
            with recorder.turn():
                recording = make(sizes, recorder)
            recording.name, recording.programs, self._recordings[call] = call, plan.programs(), recording
        except WaitsForDevice:
            self._failures[plan] = ["the model waits for the device"] * _MOST_FAILURES
        except Exception as error:
            self._recorders.clear()
            if is_out_of_memory(error):
                self._give_way()
            elif is_strict():
                raise
            else:
                self._failures.setdefault(plan, []).append(f"capturing failed ({describe(error)})")

    def note(self, call: Name, sizes: list[int]) -> None:
        """This call has run chunks of these sizes, so their kernels are compiled."""
        self._seen[call] = sizes

    def outdate(self, plan: Plan) -> None:
        """The plan has other kernels now, which its next call warms up."""
        self._seen.clear()
        for name in [recording.name for recording in self._recordings.values() if recording.plan is plan]:
            self._recordings.pop(name)

    def forget(self) -> bool:
        """Memory has run out, so free the recordings'. Returns whether there were any."""
        if held := bool(self._recordings):
            self._give_way()
        return held

    def _give_way(self) -> None:
        """Each time, it is twice as long until the next capture."""
        self._recordings.clear()
        self._recorders.clear()
        self._credit, self._pause = _CALLS_FOR_CAPTURE - self._pause, 2 * self._pause


def keep_for_other_graph(plan: Plan) -> None:
    """The caller is capturing a graph, which may outlive the plan. So keep for good what it reads, but for weights."""
    weights = {x.untyped_storage().data_ptr() for x in filter(is_plain, plan.info.guards.tensors)}
    constants = [x for x in plan.stored.values() if x.untyped_storage().data_ptr() not in weights]
    _read_by_other_graphs.update({id(x): x for x in (*constants, *[program.draws for program in plan.programs()])})
