"""Makes a DataLoader yield all of its examples, in the data's order."""

import copy
import numbers
from collections.abc import Iterable, Iterator, Sized
from typing import Any, cast

import numpy
from torch import Tensor
from torch.utils import data

from ... import _tree
from ..._warn import warn
from .ranks import Ranks

_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_SHUFFLED = (
    "the loader shuffles the examples ({}), so results could not be matched with them; use shuffle=False, and a Subset "
    "for a part of the data, or pass iter(loader) for results in the sampler's order"
)


def in_data_order(loader: data.DataLoader, ranks: Ranks) -> data.DataLoader:
    """A copy without `drop_last` and, if the data is sharded here, without a DistributedSampler."""
    if loader.num_workers > 1 and not loader.in_order:
        raise ValueError("the loader has in_order=False, so results could not be matched with examples")
    indices = _undone(loader.sampler if loader.batch_sampler is None else loader.batch_sampler, ranks)
    sampler: object = indices
    padded = False
    while sampler is not None:
        name, distributed = type(sampler).__name__, isinstance(sampler, data.DistributedSampler)
        if ranks.shard and getattr(sampler, "num_replicas", 1) != 1:
            raise ValueError(
                f"the loader's {name} yields one rank's part, and predict cannot undo it here; "
                "leave the sampler out, or pass shard=False for this rank's part alone"
            )
        if isinstance(sampler, _SHUFFLERS) or getattr(sampler, "shuffle", None) is True:
            raise ValueError(_SHUFFLED.format(name))
        if getattr(sampler, "drop_last", False) and not distributed:
            raise ValueError(f"the loader's {name} leaves out the last examples; give it drop_last=False")
        padded |= distributed  # it may end on example 0 again, to give all ranks as many
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return with_indices(loader, indices if padded else _Rising(indices))


def with_indices(loader: data.DataLoader, indices: Iterable[object]) -> data.DataLoader:
    """A copy that loads a batch for each item of `indices`. A subclass's constructor may take any arguments."""
    loader, name = copy.copy(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(loader).update({name: indices}, drop_last=False, persistent_workers=False)
    return loader


def _undone(sampler: Iterable[Any], ranks: Ranks) -> Iterable[Any]:
    if type(sampler) is data.DistributedSampler and ranks.shard and (ranks.joined or sampler.num_replicas == 1):
        return range(len(cast(Sized, sampler.dataset)))
    if type(sampler) is not data.BatchSampler:
        return sampler
    if sampler.drop_last:
        warn("the loader's drop_last=True is ignored, so that every example gets a prediction")
    return data.BatchSampler(_undone(sampler.sampler, ranks), sampler.batch_size, drop_last=False)


class _Rising:
    """A sampler whose indices are checked as they are used: a trial run could use it up, or move its generator."""

    def __init__(self, sampler: Iterable[object]) -> None:
        self._sampler = sampler

    def __getattr__(self, name: str) -> object:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(cast(Sized, self._sampler))

    def __iter__(self) -> Iterator[object]:
        seen = [0]
        for batch in self._sampler:
            parts = [x for x in _tree.leaves(batch) if isinstance(x, (numbers.Integral, range, Tensor, numpy.ndarray))]
            seen = seen[-1:] + [index for part in parts for index in numpy.asarray(part).ravel().tolist()]
            if seen != sorted(seen):
                raise ValueError(_SHUFFLED.format("its indices do not rise"))
            yield batch
