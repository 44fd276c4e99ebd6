"""A large input as a numbered stream of windows, each read while the one before it runs."""

import itertools
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy
import torch
from torch import Tensor

from ... import _tree
from ..._tree import Inputs
from .._dataset.batches import Batch
from .._dataset.ranks import Ranks, checksum
from .grid import Grid


class Array(Protocol):
    """A tensor, a NumPy array, or an array on disk whose slices NumPy can read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: tuple[slice, ...], /) -> object: ...


def is_array(x: object) -> bool:
    return hasattr(x, "__getitem__") and len(getattr(x, "shape", ())) > 0


class Windows:
    """The windows of each example in turn, each a batch of one. Window i is the turn of rank i % (number of ranks).

    Inputs that end in the first one's space are maps, and are cut. Of other arrays, a window gets its example's row.
    """

    def __init__(self, inputs: Inputs, shape: tuple[int, ...], grid: Grid, ranks: Ranks) -> None:
        self._inputs, self._examples, self._grid, self._ranks = inputs, shape[0], grid, ranks
        self._arrays = [
            x.detach().as_subclass(Tensor) if isinstance(x, Tensor) else x for x in _tree.leaves(inputs) if is_array(x)
        ]
        self._maps = [len(x.shape) > len(grid.size) and x.shape[-len(grid.size) :] == grid.size for x in self._arrays]
        for x, is_map in zip(self._arrays, self._maps, strict=True):
            if x.shape[0] not in (1, shape[0]) or (not is_map and len(x.shape) == len(shape) and max(x.shape[2:]) > 1):
                raise ValueError(f"tiled cannot cut an input of shape {tuple(x.shape)} into the windows of {shape}")

    def __length_hint__(self) -> int:
        return self._examples * self._grid.count

    def __iter__(self) -> Iterator[Batch]:
        rank, size, count = self._ranks.rank, self._ranks.size, self.__length_hint__()
        total = checksum(x for number in (0, count // 2, count - 1) for x in self._read(number)) if size > 1 else 0
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self._read, number) for number in range(rank, count, size))
            own = itertools.pairwise(itertools.chain(reads, [None]))  # which starts each read a turn early
            for number in range(count):
                read = next(own)[0] if number % size == rank else None
                yield Batch(1, total, None, None if read is None else self._window(number, read.result()))

    def _read(self, number: int) -> list[Tensor]:
        example, window = divmod(number, self._grid.count)
        box, parts = self._grid.boxes(window)[0], []
        for x, is_map in zip(self._arrays, self._maps, strict=True):
            row = slice(example, example + 1) if x.shape[0] > 1 else slice(0, 1)
            part = x[(row, *[slice(None)] * (len(x.shape) - 1 - len(box)), *box) if is_map else row]
            if isinstance(part, Tensor):  # only this thread's caller knows a device's stream
                parts.append(part.contiguous() if part.is_cpu else part)
            else:
                array = numpy.asarray(part)
                parts.append(torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C")))
                _release_pages(x)
        return parts

    def _window(self, number: int, parts: list[Tensor]) -> Inputs:
        """Maps get memory of their own, so that all windows have the same strides, and one plan."""
        grid, inner = self._grid, self._grid.boxes(number % self._grid.count)[1]

        def padded(part: Tensor) -> Tensor:
            window = part.new_zeros(*part.shape[: -len(inner)], *grid.window)
            window[(slice(None),) * (part.dim() - len(inner)) + inner] = part
            return window.view(*part.shape[: -len(inner)], *grid.seen(grid.window))

        own = (padded(part) if is_map else part for part, is_map in zip(parts, self._maps, strict=True))
        return _tree.tree_map(lambda x: next(own) if is_array(x) else x, self._inputs)


def _release_pages(x: object) -> None:
    """What has been read of a mapped file would stay resident. Under mode "c", the pages may be the only copy."""
    if isinstance(x, numpy.memmap) and x.mode in ("r", "r+", "w+"):
        while isinstance(x, numpy.ndarray):
            x = x.base
        if isinstance(x, mmap.mmap):
            x.madvise(mmap.MADV_DONTNEED)
