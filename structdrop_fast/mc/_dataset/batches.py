"""A loader as a numbered stream of batches, of which each rank takes its turn."""

import inspect
import itertools
import numbers
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.utils import data

from ... import _tree
from ..._tree import Tree
from ..._warn import warn
from .ranks import Ranks, checksum

Inputs = tuple[tuple[object, ...], dict[str, object]]
Selector = int | str | Callable[[Tree], object] | None

_INPUT_KEYS = ("image", "images", "img", "input", "inputs", "pixel_values", "x")
_OTHER_KEYS = ("label", "labels", "target", "targets", "y", "id", "idx", "index")
_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_SHUFFLED = (
    "the loader's sampler shuffles the examples, so results are in its order and not in the data set's; "
    "leave the sampler out, or give it shuffle=False"
)


class Batch(NamedTuple):
    rows: int
    mark: int  # the same on ranks that see the same data
    content: object = None
    inputs: Inputs | None = None  # None when it is another rank's turn


class Batches:
    """Every batch of the unsharded data, in order. Batch i is the turn of rank i % (number of ranks)."""

    def __init__(self, loader: Iterable[object], model: nn.Module, selector: Selector, ranks: Ranks) -> None:
        _check_loader(loader, ranks)
        if isinstance(selector, bool) or not (
            selector is None or isinstance(selector, (int, str)) or callable(selector)
        ):
            raise TypeError(f"inputs must be an index, a key or a function of the batch, got {selector!r}")
        self._loader, self._selector, self._ranks = loader, selector, ranks
        self._parameters = list(inspect.signature(model.forward).parameters.values())
        self._indices = _index_batches(loader) if ranks.joined else None
        self._warned = False

    def count(self) -> int | None:
        source = self._loader if self._indices is None else self._indices
        try:
            return len(source) if isinstance(source, Sized) else None
        except TypeError:  # a DataLoader over a stream
            return None

    def __iter__(self) -> Iterator[Batch]:
        if isinstance(self._loader, data.DataLoader) and self._indices is not None:
            return self._load_own(self._loader, _in_order(self._indices))
        return self._load_all()

    def _load_all(self) -> Iterator[Batch]:
        rank, size = self._ranks.rank, self._ranks.size
        loader = self._loader
        if self._ranks.shard and isinstance(loader, data.DataLoader) and _is_plain(loader):
            samplers = list(_samplers(loader))
            if any(type(sampler) not in (data.BatchSampler, data.SequentialSampler) for sampler in samplers):
                loader = _with_batches(loader, _in_order(samplers[0]))
        for number, content in enumerate(loader):
            inputs = self._inputs(content)
            mark = checksum(_tree.leaves(inputs, Tensor)) if size > 1 else 0
            yield Batch(_rows(inputs), mark, content, inputs if number % size == rank else None)

    def _load_own(self, loader: data.DataLoader, indices: Iterable[Tree]) -> Iterator[Batch]:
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

    def _inputs(self, batch: Tree) -> Inputs:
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

    def _guess(self, batch: object) -> object:
        kinds = {p.kind for p in self._parameters}
        named = [p for p in self._parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = [p for p in named if p.default is p.empty]
        if isinstance(batch, (tuple, list)):
            count = max(1, sum(p.kind != p.KEYWORD_ONLY for p in required))
            # The last item is taken to be the target.
            self._warn_left_out(
                [p.name for p in named[count : len(batch) - 1] if p.default is None and p.name not in _OTHER_KEYS]
            )
            return tuple(batch[:count])
        if not isinstance(batch, Mapping):
            return (batch,)
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        keywords = {p.name: batch[p.name] for p in named if p.name in batch}
        keys = [key for key in batch if key in _INPUT_KEYS or len(batch) == 1]
        found: object
        if keywords and all(p.name in keywords for p in required or named[:1]):
            found, keys = keywords, list(keywords)
        elif takes_any and not named and (len(keys) != 1 or len(kinds) == 1):
            return batch
        elif len(keys) == 1 and len(required) <= 1:
            found = (batch[keys[0]],)
        else:
            raise ValueError(
                f"cannot tell the model's input in {_describe(batch)}; pass inputs= a key, or a function of the batch"
            )
        others = [key for key in (batch if takes_any else keywords) if key not in (*keys, *_OTHER_KEYS)]
        self._warn_left_out([key for key in others if isinstance(batch[key], (Tensor, numpy.ndarray))])
        return found

    def _warn_left_out(self, names: list[str]) -> None:
        if names and not self._warned:
            self._warned = True
            warn(f"the model may take {names} from the batch, but is not given them; say what it takes with inputs=")


def _rows(inputs: Inputs) -> int:
    for tensor in _tree.leaves(inputs, Tensor):
        if tensor.dim():
            return len(tensor)
    found = ", ".join(type(value).__name__ for value in (*inputs[0], *inputs[1].values())) or "nothing"
    raise ValueError(f"the model's input in a batch holds no tensor with a batch axis (found {found}); see inputs=")


def _describe(batch: object) -> str:
    if isinstance(batch, Mapping):
        return f"a dict with the keys {list(batch)}"
    return f"a {type(batch).__name__}" + (f" of {len(batch)} items" if isinstance(batch, Sized) else "")


def _samplers(loader: data.DataLoader) -> Iterator[Tree]:
    sampler: object = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _check_loader(loader: object, ranks: Ranks) -> None:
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
    samplers = list(_samplers(loader))
    batchers = [sampler for sampler in samplers if not isinstance(sampler, data.DistributedSampler)]
    if any(getattr(part, "drop_last", False) for part in (loader, *batchers)):
        warn("the loader has drop_last=True, so the examples of an incomplete last batch get no prediction")
    if ranks.shard and not ranks.joined:
        if any(getattr(sampler, "num_replicas", 1) != 1 for sampler in samplers):
            warn("there is no process group, so only the sampler's part of the data is predicted; see shard=False")
        if not _is_plain(loader) and any(getattr(sampler, "shuffle", None) is True for sampler in samplers):
            warn(_SHUFFLED)


def _is_plain(loader: data.DataLoader) -> bool:
    """Whether the loader can be built again around another sampler."""
    return type(loader).__iter__ is data.DataLoader.__iter__ and not isinstance(loader.dataset, data.IterableDataset)


def _in_order(batches: Iterable[Tree]) -> Iterator[Tree]:
    """A sampler's indices, watched as they are used: a trial run could use it up, or move its generator."""
    stream, seen = iter(batches), [0]
    for batch in stream:
        parts = [
            part for part in _tree.leaves(batch) if isinstance(part, (numbers.Integral, range, Tensor, numpy.ndarray))
        ]
        seen = seen[-1:] + [index for part in parts for index in numpy.asarray(part).ravel().tolist()]
        if seen != sorted(seen):
            warn(_SHUFFLED)
            yield from itertools.chain([batch], stream)
            return
        yield batch


def _index_batches(loader: object) -> Iterable[Tree] | None:
    """The indices in each batch of the unsharded data, or None if batches cannot be loaded one by one."""
    if not isinstance(loader, data.DataLoader):
        return None
    batches = loader.batch_sampler
    plain = _is_plain(loader) and batches is not None
    if not any(isinstance(sampler, data.DistributedSampler) for sampler in _samplers(loader)):
        return batches if plain else None
    if not plain or type(batches) is not data.BatchSampler or type(batches.sampler) is not data.DistributedSampler:
        raise ValueError(
            "predict shards the data itself, and cannot undo this loader's DistributedSampler; "
            "leave the sampler out, or pass shard=False for this rank's part alone"
        )
    # That sampler shuffles, and repeats or drops examples to give all ranks as many.
    return data.BatchSampler(range(len(batches.sampler.dataset)), batches.batch_size, batches.drop_last)  # type: ignore[arg-type]


def _with_batches(loader: data.DataLoader, batches: Iterable[Tree]) -> data.DataLoader:
    kept = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context generator prefetch_factor"
    options = {name: getattr(loader, name) for name in kept.split()}
    if loader.batch_sampler is None:
        return data.DataLoader(loader.dataset, None, sampler=batches, **options)
    return data.DataLoader(loader.dataset, batch_sampler=batches, **options)
