"""Reads the engine's chunks, and gives each tensor of the model's output to its reducer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ... import _tree
from ..._keys import Key
from ..._tree import Inputs, Tree
from ..._undo import interruptible
from .._dataset.batches import without_cache
from .._engine import Engine, Request
from .._reduce import tasks
from .._reduce.gaussian import join_pairs
from .._reduce.moments import Moments
from .._reduce.padding import Padding
from .._reduce.resolve import Resolver
from .._reduce.tasks import Heads, Task
from .._reduce.volumes import Volumes, Weights
from .settings import Settings
from .stopping import Stopping

# Starts the engine. Only the loop holds the result, so an error frees the engine's graph, whoever keeps the traceback.
Chunks = Callable[[Stopping | None], Iterator[Tree]]

_UNLIKE = "which cannot be averaged or stacked; iter_samples() yields each sample's output"


class ResolvingEngine(Engine):
    """Reads the open options of the model's output from the plan that this thread last began."""

    def __init__(self) -> None:
        super().__init__()
        self.resolver, self._thread = Resolver(), threading.local()

    def begin(
        self, model: nn.Module, inputs: Inputs, key: Key, settings: Settings, stopping: Stopping | None
    ) -> Request:
        request = super().begin(model, without_cache(model, inputs), key, settings, stopping)
        self._thread.trace = request.plan.trace
        return request

    def heads(self, task: Task, inputs: Inputs, chunk: Tree) -> Heads:
        return self.resolver.heads(task, self._thread.trace, inputs, chunk)


class Reading(NamedTuple):
    """What one call makes of its samples."""

    joined: bool = False  # results are joined by example: a loss is left out, and padding gets zeros
    raw: bool = False  # all the samples, in place of a `Prediction`
    unpadded: Tensor | None = None  # booleans (examples, length), False at padding
    weights: Weights | None = None  # asks for volumes

    @property
    def repeats(self) -> bool:
        """Whether the same ops reduce any later input of this shape."""
        return self.unpadded is None and self.weights is None

    def reducers(
        self, heads: Heads, chunk: Tree, task: Task, model: nn.Module, inputs: Inputs, resolver: Resolver
    ) -> list[Moments | None]:
        found = tasks.reducers(heads, chunk, task.temperature)
        if self.weights is not None:
            parts = zip(found, heads, strict=True)
            return [Volumes(m, head, self.weights) if m and head and not head.is_noise else m for m, head in parts]
        if self.unpadded is not None and not self.unpadded.all():
            return Padding(self.unpadded, model, inputs, self.joined, resolver.positions).applied(found, heads, chunk)
        return found


class Reducer(Protocol):
    def add(self, chunk: Tensor, /) -> None: ...

    def result(self) -> object: ...


@interruptible
@torch.no_grad()  # on a generator, it holds only between one yield and the next
def one_by_one(chunks: Chunks, samples: int) -> Iterator[Tree]:
    """Each sample's output, in memory of its own."""
    for chunk in chunks(None):
        tensors = _tree.leaves(chunk, Tensor)
        count = len(tensors[0]) if tensors else 1
        samples -= count
        yield from [_tree.replace(chunk, Tensor, [y[t].clone() for y in tensors]) for t in range(count)]
    yield from [chunk] * samples  # a longer chunk with no tensor to show its length is the same in all samples


def stacks(chunks: Chunks, samples: int) -> Tree:
    """The model's output, with all the samples of each tensor."""
    return _reduce(chunks, lambda chunk: [_Stack(tensor, samples) for tensor in _tree.leaves(chunk, Tensor)])


def predictions(chunks: Chunks, settings: Settings, reducers: Callable[[Tree], list[Moments | None]]) -> Tree:
    """The model's output, with a `Prediction` for each tensor that has a task. `reducers` gets the first chunk."""
    if settings.tolerance is None or len(settings.rounds) == 1:
        return join_pairs(_reduce(chunks, reducers))
    stopping = Stopping(settings.samples, settings.tolerance)
    return join_pairs(_reduce(chunks, lambda chunk: stopping.reducers(reducers(chunk)), stopping))


def _reduce(chunks: Chunks, make: Callable[[Tree], Sequence[Reducer | None]], stopping: Stopping | None = None) -> Tree:
    reducers: Sequence[Reducer | None] = []
    structure, shapes = None, []
    for chunk in chunks(stopping):
        tensors = _tree.leaves(chunk, Tensor)
        if not tensors and not reducers:
            raise TypeError(
                f"the model must return tensors, or tuples, lists, dicts or dataclasses of them, got {type(chunk)}; "
                "iter_samples() takes any output"
            )
        if not reducers:
            reducers, shapes = make(chunk), [tuple(tensor.shape[1:]) for tensor in tensors]
            structure = _tree.replace(chunk, Tensor, [torch.empty(0)] * len(tensors))
        if len(tensors) != len(shapes):
            raise ValueError(
                f"the model returned {len(shapes)} tensors in one sample and {len(tensors)} in another, {_UNLIKE}"
            )
        for reducer, shape, tensor in zip(reducers, shapes, tensors, strict=True):
            if reducer is None:
                continue
            narrowed = shape if stopping is None or stopping.rows is None else (len(stopping.rows), *shape[1:])
            if tensor.shape[1:] not in (shape, narrowed):
                both = f"{shape} and {tuple(tensor.shape[1:])}"
                raise ValueError(f"the model's output has different shapes in different samples, {both}, {_UNLIKE}")
            reducer.add(tensor)
        del chunk, tensors, tensor  # the next chunk reuses their memory
        if stopping is not None:
            stopping.advance()
    return _tree.replace(structure, Tensor, [reducer and reducer.result() for reducer in reducers])


class _Stack:
    def __init__(self, chunk: Tensor, samples: int) -> None:
        self._all = chunk.new_empty(samples, *chunk.shape[1:])
        self._count = 0

    def add(self, chunk: Tensor) -> None:
        self._all[self._count : self._count + len(chunk)] = chunk
        self._count += len(chunk)

    def result(self) -> Tensor:
        return self._all
