"""Blends the windows' statistics into maps of the input's extent, in memory or on disk."""

import dataclasses
import math
from collections.abc import Callable

import numpy
import torch
from numpy import ndarray
from torch import Tensor

from ... import _tree
from ..._tree import Tree
from .._dataset.stores import DiskStore, Store, samples_first
from .._prediction import Prediction
from .._reduce.moments import JOINT, measures_of_mean
from .._reduce.tasks import Head, Heads
from .grid import Box, Grid

_BY_EXAMPLE = ("samples", "standard_error", "volumes")
_OF_THE_MEAN = ("entropy", "variation_ratio")  # any other field is a weighted mean of the windows'


class Blend(Store):
    """Takes each window's results in turn."""

    def __init__(self, grid: Grid, examples: int, heads: Callable[[], Heads], disk: DiskStore | None) -> None:
        super().__init__()
        self._grid, self._rows, self._heads, self._disk = grid, examples, heads, disk
        self._outputs: list[_Maps] = []
        self._added = 0

    def append(self, batch: Tree) -> None:
        found = predictions_in(batch, self._heads())
        if not self._outputs:
            self._start(batch, found)
        for maps, (prediction, _) in zip(self._outputs, found, strict=True):
            maps.add(*divmod(self._added, self._grid.count), prediction)
        self._added += 1

    def finish(self) -> Tree:
        for maps in self._outputs:
            for example in range(self._rows):
                maps.finish(example)
        if self._disk is not None:
            return self._disk.finish()
        whole = _tree.replace(self._whole, ndarray, [torch.from_numpy(opened()) for opened in self._arrays])
        return _tree.tree_map(samples_first, whole, lambda node: isinstance(node, Prediction))

    def close(self) -> None:
        if self._disk is not None:
            self._disk.close()

    def _start(self, batch: Tree, found: list[tuple[Prediction, Head]]) -> None:
        self._outputs = [_Maps(self._grid, head, p.mean.shape) for p, head in found]
        fields = [(maps, *field) for maps, (p, _) in zip(self._outputs, found, strict=True) for field in _fields(p)]
        likes = [numpy.broadcast_to(x.dtype.type(), (self._rows, *maps.shape(name, x))) for maps, name, x in fields]
        self._whole = _tree.replace(batch, ndarray, likes)
        self._arrays = list(map(_in_memory, likes)) if self._disk is None else self._disk.reserve(self._whole)
        for (maps, name, _), opened in zip(fields, self._arrays, strict=True):
            maps.arrays[name] = opened


class _Maps:
    """The fields of one output. On disk, each is mapped only while one box of it is worked on."""

    def __init__(self, grid: Grid, head: Head, shape: tuple[int, ...]) -> None:
        window, wanted = grid.seen(grid.window), grid.seen(grid.tile)
        self._link, self._shape, self._seen, tile = head.link, shape[1:], len(window), space_of(head, shape, window)
        self._seen_axis = head.class_axis % len(shape) - 1 if len(self._shape) > len(tile) else 0
        self._axis = self._seen_axis + (grid.sliced is not None and self._seen_axis > 0)  # of the classes in a map
        scales = all(a and max(a, b) % min(a, b) == 0 for a, b in zip(tile, wanted, strict=True))
        if not (scales if len(self._shape) > len(tile) else tile == wanted):
            raise _no_map(head, shape, window)
        self._grid = grid.scaled(tile)
        self.arrays: dict[str, Callable[[], ndarray]] = {}

    def shape(self, name: str, field: ndarray) -> tuple[int, ...]:
        """Of one example's map, for a window's `field`."""
        if name in _BY_EXAMPLE:
            return field.shape[1:]
        shape = list(self._grid.size)
        if field.ndim - 1 > self._seen:
            shape.insert(self._axis, self._shape[self._seen_axis])
        return tuple(shape)

    def add(self, example: int, window: int, prediction: Prediction) -> None:
        if (shape := tuple(prediction.mean.shape[1:])) != self._shape:
            raise ValueError(f"the model's output has different shapes in different windows, {self._shape} and {shape}")
        whole, inner = self._grid.boxes(window)
        shares = self._grid.shares(window)[inner]
        for name, field in _fields(prediction):
            if name == "samples":
                least = self.arrays[name]()
                least[example] = min(least[example], field[0]) if window else field[0]
            elif name == "volumes":
                self.arrays[name]()[example] += field[0]
            elif name not in (*_BY_EXAMPLE, *_OF_THE_MEAN):
                own = torch.from_numpy(field[0])
                own = own.movedim(self._seen_axis, 0) if own.dim() == len(self._shape) > self._seen else own
                own = own.reshape(-1, *self._grid.tile)[(slice(None), *inner)]
                self._part(self.arrays[name]()[example], whole).addcmul_(own, shares)

    def finish(self, example: int) -> None:
        largest = numpy.zeros((), self.arrays["variance"]().dtype)
        for box in self._grid.parts():
            parts = {name: self._part(x()[example], box) for name, x in self.arrays.items() if name not in _BY_EXAMPLE}
            largest = numpy.maximum(largest, parts["variance"].amax().numpy())
            if self._link != "identity":
                mean = parts["mean"].clamp_(0, 1).flatten(1)
                for name, values in zip(_OF_THE_MEAN, measures_of_mean(mean, self._link), strict=True):
                    parts[name].copy_(values.view(parts[name].shape))
        samples = self.arrays["samples"]()[example]
        self.arrays["standard_error"]()[example] = math.sqrt(largest / (samples - 1)) if samples > 1 else math.inf

    def _part(self, field: ndarray, box: Box) -> Tensor:
        """A view of (classes, *box) into one example's field."""
        x = torch.from_numpy(field)
        return (x.movedim(self._axis, 0) if x.dim() > len(box) else x[None])[(slice(None), *box)]


def predictions_in(result: Tree, heads: Heads) -> list[tuple[Prediction, Head]]:
    found: list[Prediction | None] = []
    _tree.tree_map(found.append, result, lambda node: isinstance(node, Prediction))
    return list(zip(filter(None, found), [head for head in heads if head and not head.is_noise], strict=True))


def space_of(head: Head, shape: tuple[int, ...], window: tuple[int, ...]) -> tuple[int, ...]:
    """An output's spatial sides. It has classes too, or else is a map of one value for each cell."""
    if len(shape) == len(window) + 2:
        return tuple(side for axis, side in enumerate(shape) if axis not in (0, head.class_axis % len(shape)))
    if len(shape) != len(window) + 1 or head.link in JOINT:
        raise _no_map(head, shape, window)
    return shape[1:]


def _no_map(head: Head, shape: tuple[int, ...], window: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"for a window of {window}, {head.path} has the shape {shape}; tiled needs maps of the window's size after any "
        f"crop=, or a whole multiple or fraction of it, beside class_axis={head.class_axis}. task= can leave one out"
    )


def _fields(prediction: Prediction) -> list[tuple[str, ndarray]]:
    pairs = [(field.name, getattr(prediction, field.name)) for field in dataclasses.fields(prediction)]
    return [(name, x) for name, x in pairs if x is not None]


def _in_memory(like: ndarray) -> Callable[[], ndarray]:
    array = numpy.zeros(like.shape, like.dtype)
    return lambda: array
