"""A loader as a numbered stream of batches, of which each rank takes its turn."""

import inspect
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.utils import data

from .._warn import warn
from . import _tree
from ._ranks import Ranks, checksum

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Selector = int | str | Callable[[Any], Any] | None

_INPUT_KEYS = ("image", "images", "img", "input", "inputs", "pixel_values", "x")
_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class Batch(NamedTuple):
    rows: int
    mark: int  # the same on ranks that see the same data
    content: Any = None
    inputs: Inputs | None = None  # None when it is another rank's turn


class Batches:
    """Every batch of the unsharded data, in order. Batch i is the turn of rank i % (number of ranks)."""

    def __init__(self, loader: Iterable[Any], model: nn.Module, selector: Selector, ranks: Ranks) -> None:
        _check_loader(loader)
        if isinstance(selector, bool) or not (
            selector is None or isinstance(selector, (int, str)) or callable(selector)
        ):
            raise TypeError(f"inputs must be an index, a key or a function of the batch, got {selector!r}")
        self._loader, self._selector, self._ranks = loader, selector, ranks
        self._parameters = list(inspect.signature(model.forward).parameters.values())
        self._indices = _index_batches(loader) if ranks.joined else None

    def count(self) -> int | None:
        source = self._loader if self._indices is None else self._indices
        try:
            return len(source) if isinstance(source, Sized) else None
        except TypeError:  # a DataLoader over a stream
            return None

    def __iter__(self) -> Iterator[Batch]:
        if isinstance(self._loader, data.DataLoader) and self._indices is not None:
            return self._load_own(self._loader, self._indices)
        return self._load_all()

    def _load_all(self) -> Iterator[Batch]:
        rank, size = self._ranks.rank, self._ranks.size
        for number, content in enumerate(self._loader):
            inputs = self._inputs(content)
            mark = checksum(_tree.leaves(inputs, Tensor)) if size > 1 else 0
            yield Batch(_rows(inputs), mark, content, inputs if number % size == rank else None)

    def _load_own(self, loader: data.DataLoader, indices: Iterable[Any]) -> Iterator[Batch]:
        rank, size = self._ranks.rank, self._ranks.size
        everyone, own = itertools.tee(map(list, indices))
        contents = iter(_with_batches(loader, itertools.islice(own, rank, None, size)))
        for number, members in enumerate(everyone):
            batch = Batch(len(members), zlib.crc32(repr(members).encode()))
            if number % size == rank:
                content = next(contents)
                inputs = self._inputs(content)
                if _rows(inputs) != batch.rows:
                    raise ValueError(
                        f"the loader made {_rows(inputs)} rows of {batch.rows} examples, so other ranks cannot number "
                        "theirs; pass iter(loader), and every rank reads every batch"
                    )
                batch = batch._replace(content=content, inputs=inputs)
            yield batch

    def _inputs(self, batch: Any) -> Inputs:
        selector = self._selector
        if selector is None:
            found = self._guess(batch)
        elif callable(selector):
            found = selector(batch)
        elif isinstance(batch, (Tensor, numpy.ndarray)):
            raise ValueError(f"inputs={selector!r} names a part of the batch, but the batch is one tensor")
        else:
            try:
                found = (batch[selector],)
            except (LookupError, TypeError):
                raise ValueError(f"inputs={selector!r} is not in the batch, which is {_describe(batch)}") from None
        inputs = ((), dict(found)) if isinstance(found, Mapping) else (found if type(found) is tuple else (found,), {})
        return _tree.tree_map(lambda x: torch.tensor(x) if isinstance(x, numpy.ndarray) else x, inputs)

    def _guess(self, batch: Any) -> Any:
        named = [p for p in self._parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = [p for p in named if p.default is p.empty]
        if isinstance(batch, (tuple, list)):
            return tuple(batch[: max(1, sum(p.kind != p.KEYWORD_ONLY for p in required))])
        if not isinstance(batch, Mapping):
            return (batch,)
        keywords = {p.name: batch[p.name] for p in named if p.name in batch}
        if keywords and all(p.name in keywords for p in required or named[:1]):
            return keywords
        keys = [key for key in batch if key in _INPUT_KEYS or len(batch) == 1]
        if len(keys) != 1 or len(required) > 1:
            raise ValueError(
                f"cannot tell the model's input in {_describe(batch)}; pass inputs= a key, or a function of the batch"
            )
        return (batch[keys[0]],)


def _rows(inputs: Inputs) -> int:
    for tensor in _tree.leaves(inputs, Tensor):
        if tensor.dim():
            return len(tensor)
    found = ", ".join(type(value).__name__ for value in (*inputs[0], *inputs[1].values())) or "nothing"
    raise ValueError(f"the model's input in a batch holds no tensor with a batch axis (found {found}); see inputs=")


def _describe(batch: Any) -> str:
    if isinstance(batch, Mapping):
        return f"a dict with the keys {list(batch)}"
    return f"a {type(batch).__name__}" + (f" of {len(batch)} items" if isinstance(batch, Sized) else "")


def _samplers(loader: data.DataLoader) -> Iterator[Any]:
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _check_loader(loader: Any) -> None:
    if isinstance(loader, (Tensor, numpy.ndarray)):
        raise TypeError("loader must yield batches, got one array; pass x.split(batch_size), or call mc(x)")
    if isinstance(loader, (str, Mapping)) or not isinstance(loader, Iterable):
        raise TypeError(f"loader must be a DataLoader or another iterable of batches, got {type(loader).__name__}")
    if not isinstance(loader, data.DataLoader):
        return
    for sampler in _samplers(loader):
        if isinstance(sampler, _SHUFFLERS):
            raise ValueError(
                f"the loader shuffles ({type(sampler).__name__}), so results could not be matched with examples; "
                "use shuffle=False, and a Subset for a part of the data"
            )
    if loader.num_workers > 1 and not loader.in_order:
        raise ValueError("the loader has in_order=False, so results could not be matched with examples")
    if loader.drop_last:
        warn("the loader has drop_last=True, so the examples of an incomplete last batch get no prediction")


def _index_batches(loader: Any) -> Iterable[Any] | None:
    """The indices in each batch of the unsharded data, or None if batches cannot be loaded one by one."""
    if not isinstance(loader, data.DataLoader):
        return None
    batches: Any = loader.batch_sampler
    plain = type(loader).__iter__ is data.DataLoader.__iter__ and batches is not None
    plain = plain and not isinstance(loader.dataset, data.IterableDataset)
    if not any(isinstance(sampler, data.DistributedSampler) for sampler in _samplers(loader)):
        return batches if plain else None
    if not plain or type(batches) is not data.BatchSampler or type(batches.sampler) is not data.DistributedSampler:
        raise ValueError(
            "predict shards the data itself, and cannot undo this loader's DistributedSampler; "
            "leave the sampler out, or pass shard=False for this rank's part alone"
        )
    # That sampler shuffles, and repeats or drops examples to give all ranks as many.
    return data.BatchSampler(range(len(batches.sampler.dataset)), batches.batch_size, batches.drop_last)  # type: ignore[arg-type]


def _with_batches(loader: data.DataLoader, batches: Iterable[Any]) -> data.DataLoader:
    kept = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context generator prefetch_factor"
    return data.DataLoader(loader.dataset, batch_sampler=batches, **{k: getattr(loader, k) for k in kept.split()})
