"""Reads predictions and labels as checked chunks, so that no whole input is ever copied."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._keys import check_int

Values: TypeAlias = Tensor | ArrayLike
_Array: TypeAlias = Tensor | np.ndarray

_CHUNK_VALUES = 2**18
# Wide enough for a few roundings to bfloat16. It ignores the dtype, which says nothing of earlier roundings.
SUM_TOLERANCE = 0.02


class Table:
    """Values by class, (N, classes, *space), or with `members` (T, N, classes, *space).

    A chunk is float64 on the CPU, (n, classes) or (T, n, classes) with n > 0. Chunks follow the flattened examples.
    """

    def __init__(self, name: str, values: Values, *, members: bool = False, logits: bool = False) -> None:
        self._name, self._values, self._axis = name, as_array(name, values), 1 + members
        self._checked = self._checked_logits if logits else self._checked_probs
        shape = tuple(self._values.shape)
        if len(shape) <= self._axis or 0 in (shape[self._axis], *shape[:members]):
            axes = "T, N, classes" if members else "N, classes"
            raise ValueError(f"{name} must have shape ({axes}) or ({axes}, *space), got {shape}")
        self.classes = shape[self._axis]
        if logits and self.classes == 1:  # its softmax would be 1, whatever it is
            raise ValueError(f"{name} must have a column for each class, got {shape}; for one logit z, pass (0, z)")
        self._front, self._examples = shape[:members], (shape[members], *shape[self._axis + 1 :])
        self.has_pixels = math.prod(self._examples[1:]) > 1

    def labelled(self, labels: Values, ignore_index: int | None) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The chunks, their labels, and each label's image (its index on axis N). Ignored labels are left out."""
        labels, ignore_index = as_array("labels", labels), check_ignore_index(ignore_index)
        if tuple(labels.shape) != self._examples:
            theirs = f"{self._name} of shape {tuple(self._values.shape)}"
            raise ValueError(f"labels must have shape {self._examples} for {theirs}, got {tuple(labels.shape)}")
        if labels.is_floating_point() if isinstance(labels, Tensor) else labels.dtype.kind == "f" and labels.size:
            raise TypeError(f"labels must be integers, got {labels.dtype}")
        for tile, chunk in self.chunks():
            block = on_cpu(labels[tile], "int64")
            images = torch.arange(len(block), device="cpu").repeat_interleave(block[0].numel()) + tile[0].start
            flat = block.flatten()
            if ignore_index is not None:
                kept = flat != ignore_index
                chunk, flat, images = chunk[..., kept, :], flat[kept], images[kept]
            if len(flat):
                chunk, last = self._checked(chunk), self.classes - 1
                if (outside := flat[(flat < 0) | (flat > last)]).numel():
                    raise ValueError(f"labels must be from 0 to {last}, or equal ignore_index, got {int(outside[0])}")
                yield chunk, flat, images

    def map(self, function: Callable[[Tensor], Tensor], *each: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """What `function` makes of the chunks, (n, *each), joined as (N, *space, *each)."""
        result = torch.empty(*self._examples, *each, dtype=dtype, device="cpu")
        for tile, chunk in self.chunks():
            result[tile] = function(self._checked(chunk)).view_as(result[tile])
        return result

    def chunks(self) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """Each chunk, unchecked, after its index into (N, *space)."""
        for tile in _tiles(self._examples, self.classes * math.prod(self._front)):
            chunk = on_cpu(self._values[(*[slice(None)] * len(self._front), tile[0], slice(None), *tile[1:])])
            yield tile, chunk.movedim(self._axis, -1).reshape(*self._front, -1, self.classes)

    def _checked_probs(self, probs: Tensor) -> Tensor:
        name, sums = self._name, probs.sum(-1).flatten()
        if sums.isnan().any() and probs.isnan().any():
            raise ValueError(f"{name} must be probabilities, got NaN")
        hint = f"if these are logits, take their softmax over axis {self._axis}"
        hint = "two classes take two columns, (1 - p, p)" if self.classes == 1 else hint
        if (lowest := probs.min().item()) < 0:
            raise ValueError(f"{name} must not be negative, got {lowest:.6g}; {hint}")
        if abs((worst := sums[(sums - 1).abs().argmax()].item()) - 1) > SUM_TOLERANCE:
            raise ValueError(f"{name} must sum to 1 over axis {self._axis}, got a sum of {worst:.6g}; {hint}")
        return probs.clamp(max=1)  # a mean of probabilities can round to just above 1

    def _checked_logits(self, logits: Tensor) -> Tensor:
        _check_finite(self._name, logits.amax(-1))  # -inf may rule out some classes, but not all
        return logits


def regression_chunks(members: Values, targets: Values) -> Iterator[tuple[Tensor, Tensor]]:
    """(T, N, ...) and (N, ...) as float64 (T, n, 1) and (n, 1) on the CPU: each value is an example."""
    members, targets = as_array("members", members), as_array("targets", targets)
    shape = tuple(members.shape)
    if len(shape) < 2 or shape[0] == 0:
        raise ValueError(f"members must have shape (T, N) or (T, N, ...), got {shape}")
    if tuple(targets.shape) != shape[1:]:
        raise ValueError(f"targets must have shape {shape[1:]} for members of {shape}, got {tuple(targets.shape)}")
    for tile in _tiles(shape[1:], shape[0]):
        chunk, target_chunk = on_cpu(members[(slice(None), *tile)]), on_cpu(targets[tile])
        _check_finite("members", chunk)
        _check_finite("targets", target_chunk)
        yield chunk.reshape(shape[0], -1, 1), target_chunk.reshape(-1, 1)


def check_ignore_index(ignore_index: int | None) -> int | None:
    return None if ignore_index is None else check_int("ignore_index", ignore_index, -(2**63), 2**63 - 1)


def check_level(level: object) -> float:
    if not isinstance(level, (float, numbers.Real)) or not 0 < float(level) < 1:
        raise ValueError(f"level must be a number between 0 and 1, got {level!r}")
    return float(level)


def no_examples(ignore_index: int | None) -> ValueError:
    other = "" if ignore_index is None else f" other than ignore_index={ignore_index}"
    return ValueError(f"labels must hold at least one label{other}, got none")


def as_array(name: str, values: Values) -> _Array:
    if isinstance(values, (list, tuple)) and values and all(isinstance(value, Tensor) for value in values):
        tensors = [value for value in values if isinstance(value, Tensor)]
        if len(shapes := sorted({tuple(tensor.shape) for tensor in tensors})) > 1:
            raise ValueError(f"the tensors in {name} must have one shape, got {shapes[0]} and {shapes[1]}")
        values = torch.stack([tensor.detach().cpu() for tensor in tensors])
    if isinstance(values, Tensor):
        if values.is_complex():
            raise TypeError(f"{name} must hold real numbers, got {values.dtype}")
        return values.detach()
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or an array, got {type(values).__name__} ({error})") from error
    if array.dtype.kind not in "biuf":
        hint = "; pass its .mean" if type(values).__name__ == "Prediction" else ""
        raise TypeError(f"{name} must hold real numbers, got {type(values).__name__} of dtype {array.dtype}{hint}")
    return array


def on_cpu(values: _Array, dtype: str = "float64") -> Tensor:
    if isinstance(values, Tensor):
        return values.cpu().to(getattr(torch, dtype))
    # The copy also serves arrays that torch cannot view: read-only, reversed or byte-swapped ones.
    return torch.from_numpy(np.array(values, dtype=dtype, order="C"))


def _check_finite(name: str, values: Tensor) -> None:
    if not values.isfinite().all():
        found = "NaN" if values.isnan().any() else values[values.isinf()][0].item()
        raise ValueError(f"{name} must be finite, got {found}")


def _tiles(shape: tuple[int, ...], values_per_cell: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape` in order, with about a chunk of values in each."""
    limit = max(1, _CHUNK_VALUES // values_per_cell)
    steps = [max(1, limit // max(1, math.prod(shape[axis + 1 :]))) for axis in range(len(shape))]
    cuts = [[slice(i, i + step) for i in range(0, size, step)] for size, step in zip(shape, steps, strict=True)]
    return itertools.product(*cuts)
