"""A large input as a numbered stream of windows, each read while the one before it runs."""

import itertools
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy
import torch
from torch import Tensor

from .._dataset.batches import Batch
from .._dataset.ranks import Ranks, checksum
from .grid import Grid


class Array(Protocol):
    """A tensor, a NumPy array, or an array on disk whose slices NumPy can read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> object: ...


class Windows:
    """The windows of each example in turn, each a batch of one. Window i is the turn of rank i % (number of ranks)."""

    def __init__(self, x: Array, grid: Grid, ranks: Ranks) -> None:
        self._x, self._grid, self._ranks = x, grid, ranks

    def __length_hint__(self) -> int:
        return self._x.shape[0] * self._grid.count

    def __iter__(self) -> Iterator[Batch]:
        rank, size, count = self._ranks.rank, self._ranks.size, self.__length_hint__()
        total = checksum(map(self._read, (0, count // 2, count - 1))) if size > 1 else 0
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self._read, number) for number in range(rank, count, size))
            own = itertools.pairwise(itertools.chain(reads, [None]))  # which starts each read a turn early
            for number in range(count):
                read = next(own)[0] if number % size == rank else None
                yield Batch(1, total, None, None if read is None else ((self._padded(number, read.result()),), {}))

    def _read(self, number: int) -> Tensor:
        example, window = divmod(number, self._grid.count)
        part = self._x[(slice(example, example + 1), slice(None), *self._grid.boxes(window)[0])]
        if isinstance(part, Tensor):  # only this thread's caller knows a device's stream
            part = part.detach().as_subclass(Tensor)
            return part.contiguous() if part.is_cpu else part
        array = numpy.asarray(part)
        values = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        _release_pages(self._x)
        return values

    def _padded(self, number: int, part: Tensor) -> Tensor:
        """In memory of its own, so that all windows have the same strides, and one plan."""
        window = part.new_zeros(*part.shape[:2], *self._grid.window)
        window[(slice(None), slice(None), *self._grid.boxes(number % self._grid.count)[1])] = part
        return window


def _release_pages(x: object) -> None:
    """What has been read of a mapped file would stay resident. Under mode "c", the pages may be the only copy."""
    if isinstance(x, numpy.memmap) and x.mode in ("r", "r+", "w+"):
        while isinstance(x, numpy.ndarray):
            x = x.base
        if isinstance(x, mmap.mmap):
            x.madvise(mmap.MADV_DONTNEED)
