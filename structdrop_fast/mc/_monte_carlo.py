"""The public face of the engine."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .. import _backends
from .._keys import Key, check_int
from .._keys.key import SAMPLES
from ..nn._sampling import check_extra_layers, check_model
from . import _tasks, _tree
from ._batches import Selector
from ._engine import Engine, Settings
from ._explain import explain
from ._predict import Callback, Job


class MonteCarlo:
    """Draws many dropout samples of a model at once, with BatchNorm in eval mode. The model is never changed.

    Args:
        model: any module. Its weights and attributes may change between calls.
        samples: how many samples to draw.
        seed: fixes the masks. None draws a new seed from torch's generator for each call.
        masks: "independent" gives each example its own masks; under "shared" a sample is one subnetwork.
        task: "classification" or "segmentation" for logits with the classes on axis 1, "multilabel" for logits that
            each stand alone, or "regression". For a model with several outputs, also a dict or tuple of these.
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
        task: _tasks.Task = "classification",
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
        return self._reduce(self._moments, (args, kwargs), self.seed, first_example)

    def sample(self, *args: Any, first_example: int = 0, **kwargs: Any) -> Any:
        """The samples of `model(*args, **kwargs)`, each tensor in it as (samples, *shape).

        `first_example` is the number of the batch's first row. With a seed, an example's masks depend on its number.
        """
        return self._reduce(self._stacks, (args, kwargs), self.seed, first_example)

    def predict(
        self,
        loader: Iterable[Any],
        *,
        inputs: Selector = None,
        callback: Callback | None = None,
        directory: str | os.PathLike[str] | None = None,
        progress: bool = True,
        shard: bool = True,
    ) -> Any:
        """The `Prediction` for all the examples in `loader`, in order, on the CPU; None with a callback or directory.

        Args:
            loader: a DataLoader that does not shuffle, or any iterable of batches.
            inputs: where the model's input is in a batch: an index, a key, or a function that returns it, a tuple of
                arguments or a dict of keywords. By default it is found from the signature of the model's `forward`.
            callback: called as `callback(prediction, batch, first_example)` for each batch.
            directory: a new directory to write the results to, for `load_prediction`.
            progress: show a progress bar.
            shard: in a torch.distributed process group, share the batches out. Every rank must then make this call.
        """

        def settings() -> dict[str, Any]:
            samples = self._check().samples
            seed = None if self.seed is None else int(self.seed)
            drawn = self._engine.new_seed() if seed is None else seed
            return {"samples": samples, "seed": seed, "drawn_seed": drawn, "masks": self.masks, "task": str(self.task)}

        check_model(self.model)
        job = Job(_unwrap(self.model), functools.partial(self._reduce, self._moments), inputs, callback, directory)
        return job.run(loader, settings, progress, shard)

    @torch.no_grad()
    def explain(self, *args: Any, **kwargs: Any) -> str:
        """The plan for this input: what is shared, fused and skipped, on which backend, and why not."""
        return explain(self._engine, _unwrap(self.model), (args, kwargs), Key(0, masks=self.masks), self._check())

    def __repr__(self) -> str:
        return (
            f"MonteCarlo({type(self.model).__name__}, samples={self.samples}, seed={self.seed}, masks={self.masks!r})"
        )

    def _check(self) -> Settings:
        check_model(self.model)
        Key(0 if self.seed is None else self.seed, masks=self.masks)
        _tasks.check_task(self.task)
        return Settings(
            check_int("samples", self.samples, 1, SAMPLES),
            None if self.chunk_size is None else check_int("chunk_size", self.chunk_size, 1),
            None if self.memory_budget is None else check_int("memory_budget", self.memory_budget, 1),
            check_extra_layers(self.extra_layers),
            bool(self.cuda_graphs),
        )

    def _moments(self, chunk: Any) -> Sequence["_Reducer | None"]:
        return _tasks.reducers(self.task, chunk)

    def _stacks(self, chunk: Any) -> Sequence["_Reducer"]:
        return [_Stack(tensor, self.samples) for tensor in _tree.leaves(chunk, Tensor)]

    @torch.no_grad()
    def _reduce(
        self, make: Callable[[Any], Sequence["_Reducer | None"]], inputs: Any, seed: int | None, first_example: int
    ) -> Any:
        settings = self._check()
        if seed is None and any(x.is_cuda and _backends.capturing(x.device) for x in _tree.leaves(inputs, Tensor)):
            raise RuntimeError("seed=None would be frozen into this CUDA graph; MonteCarlo captures graphs of its own")
        key = Key(self._engine.new_seed() if seed is None else seed, first_example=first_example, masks=self.masks)
        try:
            return self._reduce_chunks(make, inputs, key, settings)
        except torch.OutOfMemoryError:
            if not self._engine.release_graphs():
                raise
        return self._reduce_chunks(make, inputs, key, settings)

    def _reduce_chunks(
        self, make: Callable[[Any], Sequence["_Reducer | None"]], inputs: Any, key: Key, settings: Settings
    ) -> Any:
        reducers: Sequence[_Reducer | None] = []
        structure, shapes = None, []
        for chunk in self._engine.chunks(_unwrap(self.model), inputs, key, settings):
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
                if tensor.shape[1:] != shape:
                    both = f"{shape} and {tuple(tensor.shape[1:])}"
                    raise ValueError(f"the model's output has different shapes in different samples: {both}")
                reducer.add(tensor)
            del chunk, tensors, tensor  # the next chunk reuses their memory
        return _tree.replace(structure, Tensor, [reducer and reducer.result() for reducer in reducers])


def _unwrap(model: nn.Module) -> nn.Module:
    """The model inside data-parallel and compiled wrappers. DistributedDataParallel would wait for other ranks."""
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return _unwrap(model.module)
    inner = vars(model).get("_modules", {}).get("_orig_mod")
    return model if inner is None else _unwrap(inner)


class _Reducer(Protocol):
    def add(self, chunk: Tensor, /) -> None: ...

    def result(self) -> Any: ...


class _Stack:
    def __init__(self, chunk: Tensor, samples: int) -> None:
        self._all = chunk.new_empty(samples, *chunk.shape[1:])
        self._count = 0

    def add(self, chunk: Tensor) -> None:
        self._all[self._count : self._count + len(chunk)] = chunk
        self._count += len(chunk)

    def result(self) -> Tensor:
        return self._all
