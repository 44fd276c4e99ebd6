"""A whole data set, streamed. In each round every rank takes one batch, and then they all meet."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import os
import pickle
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy
from torch import Tensor, nn

from ... import _tree
from ..._tree import Inputs, Tree
from .._reduce.tasks import Heads, heads_as_json
from .._runtime.read import Reading
from .batches import Batch, Batches, InputFinder, Selector
from .ranks import Ranks
from .stores import DiskStore, Store
from .upload import Uploader

Callback = Callable[[Tree, Tree, int], object]
Settings = dict[str, object]


@dataclasses.dataclass
class Job:
    """One call of `MonteCarlo.predict`."""

    model: nn.Module
    reduce: Callable[[Inputs, int, int, Reading], Tree]  # of the inputs, the seed and the first example
    selector: Selector
    callback: Callback | None
    directory: str | os.PathLike[str] | None
    resolved: Callable[[], Heads]  # the options of the model's outputs, once this rank has reduced a batch

    _NAME, _UNIT = "predict", "batch"
    _UNLIKE = (
        "the ranks' loaders differ, from example {} on. predict shards the data itself, so each rank "
        "needs all of it, in one order; pass shard=False for a loader that yields this rank's part"
    )

    def __post_init__(self) -> None:
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        self._device = next((tensor.device for tensor in tensors), None)
        self._returns = self.callback is None and self.directory is None
        self._keeps = self._returns or self.directory is not None
        self.heads: Heads = []  # rank 0's, from the first batch on, if the results are kept

    def run(self, loader: Any, /, settings: Callable[[], Settings], progress: bool, shard: bool) -> Tree:
        """`settings` checks the options, and gives those that results depend on."""
        from tqdm.auto import tqdm  # it looks for a notebook on import

        ranks, own, store = Ranks(shard, self._device), Settings(), None
        with contextlib.ExitStack() as stack:
            with ranks.attempt():
                own = settings()
                if self.callback is not None and not callable(self.callback):
                    raise TypeError(f"callback must be a function, got {self.callback!r}")
                batches = self._batches(loader, ranks, own)
            agreed = self._agree(ranks, own)
            stack.enter_context(ranks.one_model(self.model))
            with ranks.attempt():
                if self._returns or (self.directory is not None and ranks.rank == 0):
                    store = self._store(agreed)
                    stack.callback(store.close)
                total, hidden = operator.length_hint(batches) or None, not progress or ranks.rank > 0
                bar = stack.enter_context(tqdm(total=total, desc=self._NAME, unit=self._UNIT, disable=hidden))
            ranks.exchange(None)
            self._stream(ranks, batches, cast(int, agreed["seed"]), store, bar.update)
            agreed |= heads_as_json(self.heads)
            with ranks.attempt():
                result = None if store is None else store.finish()
            ranks.exchange(None)
        return result

    def _batches(self, loader: Any, ranks: Ranks, settings: Settings, /) -> Iterable[Batch]:
        """A subclass may add to the `settings` that the ranks must agree on."""
        find = self.selector if isinstance(self.selector, InputFinder) else InputFinder(self.model, self.selector)
        self._find = find
        return Batches(loader, find, ranks)

    def _reading(self, batch: Batch, number: int, /) -> Reading:
        return Reading(self._keeps, unpadded=self._find.unpadded(batch.content, batch.inputs))

    def _store(self, settings: Settings, /) -> Store:
        return Store() if self.directory is None else DiskStore(self.directory, settings)

    def _agree(self, ranks: Ranks, settings: Settings) -> Settings:
        """Rank 0's settings and seed, once the others are known to match."""
        reports = ranks.exchange((settings, (self._returns, self.directory is None)))
        first, destination = reports[0]
        for rank, (theirs, their_destination) in enumerate(reports):
            for name in theirs | first:
                ours, value = (options.get(name, "the default") for options in (first, theirs))
                if value != ours and name != "drawn_seed":
                    raise ValueError(f"ranks must agree on {name}: rank 0 has {ours!r}, rank {rank} {value!r}")
            if their_destination != destination:
                raise ValueError(f"ranks 0 and {rank} disagree on where results go: check callback= and directory=")
        first["seed"] = first.pop("drawn_seed")
        return first

    def _stream(
        self, ranks: Ranks, batches: Iterable[Batch], seed: int, store: Store | None, advance: Callable[[int], object]
    ) -> None:
        stream, done = Uploader(batches, self._device), 0
        # A callback gets the batch, which a loader may overwrite as it makes the next.
        ahead = functools.partial(stream.run_ahead, ranks.size if self.callback is None else 0)
        while True:
            seen, start, kept = [], done, cast(Tree, None)
            with ranks.attempt():
                for batch in itertools.islice(stream, 0 if ranks.failed else ranks.size):
                    if batch.inputs is not None:
                        kept = self._predict(batch, batch.inputs, seed, done, ahead)
                        # Here, since a class that cannot be pickled would otherwise fail in the middle of an exchange.
                        kept = pickle.dumps(kept) if ranks.size > 1 else kept
                    seen.append((batch.rows, batch.checksum))
                    done += batch.rows
                    del batch
            if any(theirs != seen for theirs in ranks.exchange(seen)):
                raise ValueError(self._UNLIKE.format(start))
            if not seen:
                break
            if self._keeps and not self.heads:
                self._after_first_round(ranks)
            results = ranks.gather(kept, everywhere=self._returns)[: len(seen)] if self._keeps else []
            with ranks.attempt():
                while store is not None and results:
                    store.append(pickle.loads(results.pop(0)) if ranks.size > 1 else results.pop(0))
                advance(len(seen))
        if not done:
            raise ValueError("the loader gave no examples; is it empty, or an iterator that has been used up?")

    def _after_first_round(self, ranks: Ranks) -> None:
        self.heads = ranks.exchange(self.resolved() if ranks.rank == 0 else [])[0]

    def _predict(self, batch: Batch, inputs: Inputs, seed: int, first_example: int, ahead: Callable[[], None]) -> Tree:
        """Predict a batch and pass it to the callback. If results are kept, return them as arrays."""

        def array(x: Tensor) -> numpy.ndarray:
            if x.shape[:1] != (batch.rows,):
                raise ValueError(
                    f"a batch of {batch.rows} examples gave an output of shape {tuple(x.shape)}, but predict joins "
                    "outputs along axis 0; leave that output out with task=, or use a callback"
                )
            return (
                x.as_subclass(Tensor).to("cpu", copy=self.callback is not None).numpy()
            )  # a callback may change its argument

        prediction = self.reduce(inputs, seed, first_example, self._reading(batch, first_example))
        ahead()
        arrays = _tree.tree_map(lambda x: array(x) if self._keeps and isinstance(x, Tensor) else None, prediction)
        if self.callback is not None:
            self.callback(prediction, batch.content, first_example)
        return arrays
