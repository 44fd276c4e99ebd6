"""The public face of the engine."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._keys import Key, check_choice, check_int
from .._keys.key import SAMPLES
from ..nn._sampling import check_extra_layers, check_model
from . import _tree
from ._engine import Engine, Settings
from ._explain import explain
from ._prediction import Moments


class MonteCarlo:
    """Draws many dropout samples of a model at once, with BatchNorm in eval mode. The model is never changed.

    Args:
        model: any module. Its weights and attributes may change between calls.
        samples: how many samples to draw.
        seed: fixes the masks. None draws a new seed from torch's generator for each call.
        masks: "independent" gives each example its own masks; under "shared" a sample is one subnetwork.
        task: "classification": the model returns logits, with the classes on axis 1.
        chunk_size: samples in one pass. By default, as many as `memory_budget` allows.
        memory_budget: bytes for a chunk's activations; a chunk has at least one sample. By default 256 MiB on the
            CPU, and an eighth of a GPU's memory.
        extra_layers: other stochastic layers, as classes or modules. They run in training mode, so they draw from
            torch's generator and not from `seed`.
        cuda_graphs: replay a CUDA graph when a shape repeats.
    """

    def __init__(
        self,
        model: nn.Module,
        samples: int = 30,
        *,
        seed: int | None = None,
        masks: str = "independent",
        task: str = "classification",
        chunk_size: int | None = None,
        memory_budget: int | None = None,
        extra_layers: Iterable[type[nn.Module] | nn.Module] = (),
        cuda_graphs: bool = True,
    ) -> None:
        self.model = model
        self.samples = samples
        self.seed = seed
        self.masks = masks
        self.task = task
        self.chunk_size = chunk_size
        self.memory_budget = memory_budget
        self.extra_layers = check_extra_layers(extra_layers)
        self.cuda_graphs = cuda_graphs
        self._engine = Engine()
        self._check()

    def __call__(self, *args: Any, first_example: int = 0, **kwargs: Any) -> Any:
        """The `Prediction` for `model(*args, **kwargs)`; if the model returns several tensors, one in each place."""
        return self._reduce(Moments, (args, kwargs), first_example)

    def sample(self, *args: Any, first_example: int = 0, **kwargs: Any) -> Any:
        """The samples of `model(*args, **kwargs)`, each tensor in it as (samples, *shape).

        `first_example` is the number of the batch's first row. With a seed, an example's masks depend on its number.
        """
        return self._reduce(lambda chunk: _Stack(chunk, self.samples), (args, kwargs), first_example)

    @torch.no_grad()
    def explain(self, *args: Any, **kwargs: Any) -> str:
        """The plan for this input: what is shared, fused and skipped, on which backend, and why not."""
        return explain(self._engine, self.model, (args, kwargs), Key(0, masks=self.masks), self._check())

    def __repr__(self) -> str:
        return (
            f"MonteCarlo({type(self.model).__name__}, samples={self.samples}, seed={self.seed}, masks={self.masks!r})"
        )

    def _check(self) -> Settings:
        check_model(self.model)
        Key(0 if self.seed is None else self.seed, masks=self.masks)
        check_choice("task", self.task, ("classification",))
        return Settings(
            check_int("samples", self.samples, 1, SAMPLES),
            None if self.chunk_size is None else check_int("chunk_size", self.chunk_size, 1),
            None if self.memory_budget is None else check_int("memory_budget", self.memory_budget, 1),
            check_extra_layers(self.extra_layers),
            bool(self.cuda_graphs),
        )

    @torch.no_grad()
    def _reduce(self, make: Callable[[Tensor], "_Reducer"], inputs: Any, first_example: int) -> Any:
        settings = self._check()
        seed = self._engine.new_seed() if self.seed is None else self.seed
        key = Key(seed, first_example=first_example, masks=self.masks)
        reducers: list[_Reducer] = []
        structure = None
        for chunk in self._engine.chunks(self.model, inputs, key, settings):
            tensors = _tree.leaves(chunk, Tensor)
            if not tensors:
                raise TypeError(
                    f"the model must return tensors, or tuples, lists, dicts or dataclasses of them, got {type(chunk)}"
                )
            if not reducers:
                reducers = [make(tensor) for tensor in tensors]
                structure = _tree.replace(chunk, Tensor, [torch.empty(0)] * len(tensors))
            for reducer, tensor in zip(reducers, tensors, strict=True):
                reducer.add(tensor)
            del chunk, tensors, tensor  # the next chunk reuses their memory
        return _tree.replace(structure, Tensor, [reducer.result() for reducer in reducers])


class _Reducer(Protocol):
    def add(self, chunk: Tensor, /) -> None: ...

    def result(self) -> Any: ...


class _Stack:
    def __init__(self, chunk: Tensor, samples: int) -> None:
        self._all = chunk.new_empty(samples, *chunk.shape[1:])
        self._count = 0

    def add(self, chunk: Tensor) -> None:
        if chunk.shape[1:] != self._all.shape[1:]:
            shapes = f"{tuple(self._all.shape[1:])} and {tuple(chunk.shape[1:])}"
            raise ValueError(f"the model's output has different shapes in different samples: {shapes}")
        self._all[self._count : self._count + len(chunk)] = chunk
        self._count += len(chunk)

    def result(self) -> Tensor:
        return self._all
