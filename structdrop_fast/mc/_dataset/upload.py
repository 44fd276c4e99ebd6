"""Moves batches to the model's device. On a GPU the next one is loaded and copied while this one is worked on."""

import collections
import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from ... import _tree
from ..._tree import Tree
from .batches import Batch


class Uploader:
    """Iterates over batches whose inputs are on `device`."""

    def __init__(self, batches: Iterable[Batch], device: torch.device | None) -> None:
        self._batches, self._device = iter(batches), device
        self._stream = torch.cuda.Stream(device) if device is not None and device.type == "cuda" else None
        self._ready: collections.deque[Batch | Exception] = collections.deque()

    def __iter__(self) -> "Uploader":
        return self

    def __next__(self) -> Batch:
        batch = self._ready.popleft() if self._ready else self._moved(next(self._batches))
        if isinstance(batch, Exception):
            raise batch
        return batch

    def run_ahead(self, batches: int) -> None:
        """Call it while the device is busy. A loader's error waits for its turn, so that earlier results are kept."""
        try:
            wanted = 0 if self._stream is None else max(0, batches - len(self._ready))
            self._ready.extend(map(self._moved, itertools.islice(self._batches, wanted)))
        except Exception as error:
            self._ready.append(error)

    def _moved(self, batch: Batch) -> Batch:
        return batch._replace(inputs=_tree.tree_map(self._move, batch.inputs))

    def _move(self, x: Tree) -> Tree:
        if not isinstance(x, Tensor):
            return x
        if self._stream is None or not x.is_cpu:
            return x.to(self._device, copy=self._stream is not None)  # the loader may reuse it for the next batch
        # The host waits for this stream alone. After that the loader may reuse its memory, and any stream may read.
        with torch.cuda.stream(self._stream):
            x = x.to(self._device)
        x.record_stream(torch.cuda.current_stream(self._device))
        return x
