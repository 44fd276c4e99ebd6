"""Reads the engine's chunks, and gives each tensor of the model's output to its reducer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._keys import Key
from . import _tasks, _tree
from ._engine import Engine
from ._route import Settings
from ._stopping import Stopping


class Reducer(Protocol):
    def add(self, chunk: Tensor, /) -> None: ...

    def result(self) -> Any: ...


def stacks(engine: Engine, model: nn.Module, inputs: Any, key: Key, settings: Settings) -> Any:
    """The model's output, with all the samples of each tensor."""
    return _reduce(
        lambda: engine.chunks(model, inputs, key, settings),
        lambda chunk: [_Stack(tensor, settings.samples) for tensor in _tree.leaves(chunk, Tensor)],
    )


def predictions(engine: Engine, model: nn.Module, inputs: Any, key: Key, settings: Settings, task: _tasks.Task) -> Any:
    """The model's output, with a `Prediction` for each tensor that has a task."""
    stopping = None
    if settings.tolerance is not None and len(settings.rounds) > 1:
        stopping = Stopping(settings.samples, settings.tolerance)

    def make(chunk: Any) -> Sequence[Reducer | None]:
        moments = _tasks.reducers(task, chunk)
        return moments if stopping is None else stopping.watch(moments)

    return _reduce(lambda: engine.chunks(model, inputs, key, settings, stopping), make, stopping)


def _reduce(
    chunks: Callable[[], Iterator[Any]],
    make: Callable[[Any], Sequence[Reducer | None]],
    stopping: Stopping | None = None,
) -> Any:
    """Only the loop holds `chunks()`, so an error frees the engine's graph at once, whoever keeps the traceback."""
    reducers: Sequence[Reducer | None] = []
    structure, shapes = None, []
    for chunk in chunks():
        tensors = _tree.leaves(chunk, Tensor)
        if not tensors:
            raise TypeError(
                f"the model must return tensors, or tuples, lists, dicts or dataclasses of them, got {type(chunk)}"
            )
        if not reducers:
            reducers, shapes = make(chunk), [tuple(tensor.shape[1:]) for tensor in tensors]
            structure = _tree.replace(chunk, Tensor, [torch.empty(0)] * len(tensors))
        if len(tensors) != len(shapes):
            raise ValueError(f"the model returned {len(shapes)} tensors in one sample, {len(tensors)} in another")
        for reducer, shape, tensor in zip(reducers, shapes, tensors, strict=True):
            if reducer is None:
                continue
            narrowed = shape if stopping is None or stopping.rows is None else (len(stopping.rows), *shape[1:])
            if tensor.shape[1:] not in (shape, narrowed):
                both = f"{shape} and {tuple(tensor.shape[1:])}"
                raise ValueError(f"the model's output has different shapes in different samples: {both}")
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
