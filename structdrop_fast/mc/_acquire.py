"""Active learning's choice: the examples of a pool that are most worth a label."""

import tempfile
from collections.abc import Callable, Iterable, MappingView, Set
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import data

from .. import _tree
from .._keys import check_choice, check_int
from .._tree import Inputs, Tree
from ._batch_bald import Candidates, sampling_job
from ._dataset.batches import Batches, InputFinder, Selector
from ._dataset.ranks import Ranks
from ._deep_ensemble import DeepEnsemble
from ._monte_carlo import MonteCarlo
from ._prediction import Prediction
from ._predictor import new_seed
from ._reduce.padding import halved

_FIELDS = {
    "entropy": "entropy",
    "bald": "mutual_information",
    "variation_ratio": "variation_ratio",
    "power_bald": "mutual_information",
    "variance": "variance",
}
_IN_MEMORY = 64 << 20  # bytes of BatchBALD's probabilities, beyond which they go to a temporary file


def acquire(
    predictor: MonteCarlo | DeepEnsemble,
    pool: Tensor | numpy.ndarray | data.Dataset | Iterable[object],
    k: int,
    *,
    score: str = "bald",
    exclude: Iterable[int] | None = None,
    seed: int | None = None,
    batch_size: int = 64,
    inputs: Selector = None,
    progress: bool = True,
    shard: bool = True,
) -> Tensor:
    """The places in `pool` of the k examples that score highest, best first, as int64 on the CPU.

        chosen = sd.acquire(mc, pool, 100, exclude=labelled)

    The pool is streamed. Of equal scores the earlier example wins. With a seed, `exclude` changes no other's score.

    Args:
        predictor: a `MonteCarlo` or a `DeepEnsemble` around your model.
        pool: a tensor, an array, a `Dataset`, or a loader as for `predict`; not a list, which could be either.
        k: how many to choose.
        score: "entropy", "bald" (the mutual information), "variation_ratio", "variance", which serves regression too,
            or "random", which runs no model. Pixels or tokens score their mean, without padding. "power_bald" and
            "batch_bald" avoid a batch of near copies; the second draws all the samples, with shared masks.
        exclude: the places of examples that are labelled already, or a boolean mask of them.
        seed: for "random", "power_bald" and "batch_bald". By default the `MonteCarlo`'s, or else a random one.
        batch_size: for a pool that is not a loader.
        inputs, progress, shard: as for `predict`. In a process group every rank makes this call, and gets the result.
    """
    if not isinstance(predictor, (MonteCarlo, DeepEnsemble)):
        raise TypeError(f"predictor must be a MonteCarlo or a DeepEnsemble, got {type(predictor).__name__}")
    check_choice("score", score, (*_FIELDS, "batch_bald", "random"))
    members = predictor.samples
    if score in ("bald", "power_bald", "batch_bald", "variance") and members < 2:
        raise ValueError(f"score={score!r} measures disagreement, so it needs at least 2 samples or models; got 1")
    seed = None if seed is None else check_int("seed", seed, 0, 2**64 - 1)
    loader, size = _as_loader(pool, check_int("batch_size", batch_size, 1))
    best = _Best(check_int("k", k, 1), exclude)
    if size is not None:
        best.check(size)
    model = predictor._module()
    device = next((weight.device for weight in model.parameters()), None)
    ranks, find = Ranks(shard, device), InputFinder(model, inputs)

    drawn = 0
    if score in ("random", "power_bald", "batch_bald"):
        seed = predictor.seed if seed is None else seed
        drawn = ranks.exchange(new_seed() if seed is None else int(seed))[0]

    if score == "batch_bald":
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as file:
            candidates = Candidates(file)
            shared = predictor._subnetworks("score='batch_bald'")
            job = sampling_job(shared, find, lambda p, _, at: candidates.add(*best.free(p, at)))
            job.run(loader, shared._settings, progress, shard)
            best.check(max(ranks.exchange(best.seen)))
            return candidates.choose(int(k), members, drawn, ranks, progress)
    if score == "random":
        with ranks.attempt():
            size = sum(batch.rows for batch in Batches(loader, find, ranks)) if size is None else size
        examples, generator = ranks.exchange(size)[0], torch.Generator().manual_seed(drawn)
        best.add(torch.rand(examples, dtype=torch.float64, generator=generator, device="cpu"), 0)
    else:
        means = _Means(predictor, score, device)

        def keep(output: object, batch: object, first_example: int) -> None:
            scores = means(output, find.latest, find.unpadded(batch))
            best.add(_raced(scores, drawn, first_example) if score == "power_bald" else scores, first_example)

        predictor.predict(loader, inputs=find, callback=keep, progress=progress, shard=shard)
        best.join(ranks)
    best.check(best.seen)
    return best.places


class _Best:
    """The k highest scores so far, and their places in the pool."""

    def __init__(self, k: int, exclude: object) -> None:
        self._k, self.seen = k, 0
        self._excluded, self._mask_size = _read_exclude(exclude)
        self._scores = torch.empty(0, dtype=torch.float64, device="cpu")
        self.places = torch.empty(0, dtype=torch.int64, device="cpu")

    def add(self, scores: Tensor, first: int) -> None:
        scores, places = self.free(scores, first)
        self._keep(torch.cat([self._scores, scores]), torch.cat([self.places, places]))

    def free(self, scores: Tensor, first: int) -> tuple[Tensor, Tensor]:
        """The rows of a batch that are not excluded, and their places."""
        self.seen = first + len(scores)
        start, stop = self._excluded.searchsorted([first, self.seen])
        free = torch.from_numpy(numpy.delete(numpy.arange(len(scores)), self._excluded[start:stop] - first))
        scores, places = scores[free], free + first
        if scores.isnan().any():
            place = int(places[scores.isnan().nonzero()[0, 0]])
            raise ValueError(f"example {place} of the pool scores NaN: the model's output for it is not finite")
        return scores, places

    def join(self, ranks: Ranks) -> None:
        scores, places, seen = zip(*ranks.exchange((self._scores, self.places, self.seen)), strict=True)
        ascending, order = torch.cat(places).sort()
        self._keep(torch.cat(scores)[order], ascending)
        self.seen = max(seen)

    def check(self, size: int) -> None:
        if self._mask_size not in (None, size):
            raise ValueError(f"exclude is a mask of {self._mask_size} examples, but the pool has {size}")
        if len(self._excluded) and self._excluded[-1] >= size:
            raise ValueError(f"exclude holds {self._excluded[-1]}, but the pool has {size} examples")
        if self._k > size - len(self._excluded):
            raise ValueError(f"k is {self._k}, but the pool has {size - len(self._excluded)} examples to choose from")

    def _keep(self, scores: Tensor, places: Tensor) -> None:
        """Equal scores must come in the order of their places."""
        order = scores.argsort(descending=True, stable=True)[: self._k]
        self._scores, self.places = scores[order], places[order]


def _read_exclude(exclude: object) -> tuple[numpy.ndarray, int | None]:
    """The sorted places and, if they came as a mask, its length."""
    exclude = exclude.numpy(force=True) if isinstance(exclude, Tensor) else () if exclude is None else exclude
    if not isinstance(exclude, Iterable):
        raise TypeError(f"exclude must be a list of places or a boolean mask, got {exclude!r}")
    values = exclude if isinstance(exclude, numpy.ndarray) else numpy.array(list(exclude))
    if values.ndim != 1 or (values.size and values.dtype.kind not in "biu"):
        raise TypeError(f"exclude must hold integers or booleans on one axis, got {values.dtype} of {values.shape}")
    if values.dtype.kind == "b":
        return numpy.flatnonzero(values), len(values)
    if values.size > 2 and values.min() >= 0 and values.max() <= 1:
        raise TypeError(f"exclude holds {values.size} zeros and ones, which could be places or a mask; use booleans")
    if values.size and values.min() < 0:
        raise ValueError(f"exclude must not be negative, got {values.min()}")
    return numpy.unique(values).astype(numpy.int64), None


def _as_loader(pool: Any, batch_size: int) -> tuple[Iterable[object], int | None]:
    """The pool's batches, and its size if that is known without reading it."""
    if isinstance(pool, (Tensor, numpy.ndarray)):
        if not pool.ndim:
            raise ValueError("pool must have its examples on axis 0, got a single number")
        return [pool[first : first + batch_size] for first in range(0, len(pool), batch_size)], len(pool)
    own_iterator = isinstance(pool, Iterable) and not isinstance(pool, data.Dataset)
    container = hasattr(pool, "__getitem__") or isinstance(pool, (MappingView, Set))
    if own_iterator and container:  # examples read as batches would be numbered wrongly, in silence
        raise TypeError(
            f"pool is a {type(pool).__name__}, which may hold examples or batches; "
            "pass DataLoader(pool, batch_size) for examples, or iter(pool) for batches"
        )
    if own_iterator or isinstance(pool, data.IterableDataset):
        return pool if own_iterator else data.DataLoader(pool, batch_size), None
    if not hasattr(pool, "__len__") or not hasattr(pool, "__getitem__"):
        raise TypeError(f"pool must be a tensor, a Dataset with a length, or a loader, got {type(pool).__name__}")
    return data.DataLoader(pool, batch_size), len(pool)


def _raced(scores: Tensor, seed: int, first: int) -> Tensor:
    """Scores over exponential noise: the k largest are a draw without replacement, in proportion to the scores."""
    stream = numpy.random.PCG64(seed).advance(first)  # so that an example's noise depends on its place alone
    return scores / -torch.from_numpy(numpy.random.Generator(stream).random(len(scores))).log()


def _field(output: Tree, score: str) -> Tensor:
    found = _tree.tree_map(
        lambda p: getattr(p, _FIELDS[score], None), output, lambda node: isinstance(node, Prediction)
    )
    fields = _tree.leaves(found, Tensor)
    if not fields:
        raise ValueError(f"score={score!r} needs probabilities, and a regression gives none; use score='variance'")
    if len(fields) > 1:
        raise ValueError(f"the model has {len(fields)} outputs that could be scored; choose one with task=")
    return fields[0].cpu().double()


class _Means:
    """Each example's mean score, without its padding."""

    def __init__(self, predictor: Callable[..., Tree], score: str, device: torch.device | None) -> None:
        self._predictor, self._score, self._device = predictor, score, device
        self._axes: list[int] | None = None  # of the scores, along which the positions lie

    def __call__(self, output: Tree, inputs: Inputs, unpadded: Tensor | None) -> Tensor:
        values = _field(output, self._score)
        counted = torch.ones_like(values, dtype=torch.bool)
        if unpadded is not None and not unpadded.all() and values.dim() > 1:
            length = unpadded.shape[1]
            self._axes = self._position_axes(values, inputs, length) if self._axes is None else self._axes
            for axis in self._axes:
                if (size := values.shape[axis]) != length and size > length / 2 + 1:  # fewer are frames, as of speech
                    raise ValueError(f"cannot tell which of {size} positions are padding from a mask of {length}")
                mask = F.interpolate(unpadded[:, None].float(), size, mode="nearest-exact").bool()
                counted &= mask.view(len(mask), size, *[1] * (values.dim() - 2)).movedim(1, axis)
        totals, counts = (x.unsqueeze(-1).flatten(1).sum(1) for x in (values.where(counted, 0), counted))
        return totals / counts.clamp_min(1)

    def _position_axes(self, values: Tensor, inputs: Inputs, length: int) -> list[int]:
        """Those that shrink with the input. Sizes alone cannot tell: 28 labels may meet a batch of 28 tokens."""
        short = _tree.leaves(halved(inputs, length), Tensor)
        args, kwargs = _tree.replace(inputs, Tensor, [x.to(self._device) for x in short])
        try:
            shape = _field(self._predictor(*args, **kwargs), self._score).shape
        except (RuntimeError, ValueError, AssertionError):  # the model takes one length only
            return [values.shape.index(length, 1)] if length in values.shape[1:] else []
        return [axis for axis in range(1, values.dim()) if shape[axis] != values.shape[axis]]
