"""Reads probabilities and labels as checked chunks, so that no whole input is ever copied."""

import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Values: TypeAlias = Tensor | ArrayLike
_Array: TypeAlias = Tensor | np.ndarray

_CHUNK_VALUES = 2**18
# Wide enough for a few roundings to bfloat16. It ignores the dtype, which says nothing of earlier roundings.
_SUM_TOLERANCE = 0.02


def checked_chunks(probs: Values, labels: Values, ignore_index: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    """The examples that are not ignored, on the CPU: float64 (n, classes) and int64 (n,), with n > 0."""
    probs, labels = _as_array("probs", probs), _as_array("labels", labels)
    _check_layout(probs, labels)
    classes = probs.shape[1]
    for first, *space in _tiles(labels.shape, max(1, _CHUNK_VALUES // classes)):
        label_chunk = _on_cpu(labels[(first, *space)], "int64").flatten()
        prob_chunk = _on_cpu(probs[(first, slice(None), *space)], "float64").movedim(1, -1).reshape(-1, classes)
        if ignore_index is not None:
            kept = label_chunk != ignore_index
            prob_chunk, label_chunk = prob_chunk[kept], label_chunk[kept]
        if len(label_chunk):
            _check_values(prob_chunk, label_chunk)
            yield prob_chunk.clamp(max=1), label_chunk  # a mean of probabilities can round to just above 1


def _as_array(name: str, values: Values) -> _Array:
    if isinstance(values, Tensor):
        if values.is_complex():
            raise TypeError(f"{name} must hold real numbers, got {values.dtype}")
        return values.detach()
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or an array, got {type(values).__name__} ({error})") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {type(values).__name__} of dtype {array.dtype}")
    return array


def _check_layout(probs: _Array, labels: _Array) -> None:
    shape = tuple(probs.shape)
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(f"probs must have shape (N, classes) or (N, classes, *space), got {shape}")
    wanted = shape[:1] + shape[2:]
    if tuple(labels.shape) != wanted:
        raise ValueError(f"labels must have shape {wanted} for probs of shape {shape}, got {tuple(labels.shape)}")
    if labels.is_floating_point() if isinstance(labels, Tensor) else labels.dtype.kind == "f":
        raise TypeError(f"labels must be integers, got {labels.dtype}")


def _check_values(probs: Tensor, labels: Tensor) -> None:
    sums = probs.sum(1)
    if sums.isnan().any() and probs.isnan().any():
        raise ValueError("probs must be probabilities, got NaN")
    hint = "if these are logits, take their softmax over axis 1"
    lowest = probs.min().item()
    if lowest < 0:
        raise ValueError(f"probs must not be negative, got {lowest:.6g}; {hint}")
    worst = sums[(sums - 1).abs().argmax()].item()
    if abs(worst - 1) > _SUM_TOLERANCE:
        raise ValueError(f"probs must sum to 1 over axis 1, got a sum of {worst:.6g}; {hint}")
    last = probs.shape[1] - 1
    for label in (labels.min().item(), labels.max().item()):
        if not 0 <= label <= last:
            raise ValueError(f"labels must be from 0 to {last}, or equal ignore_index, got {label}")


def _tiles(shape: tuple[int, ...], limit: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape`, with at most `limit` cells in each."""
    if 0 in shape:
        return iter(())
    steps = [max(1, limit // math.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    cuts = [[slice(i, i + step) for i in range(0, size, step)] for size, step in zip(shape, steps, strict=True)]
    return itertools.product(*cuts)


def _on_cpu(values: _Array, dtype: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.cpu().to(getattr(torch, dtype))
    # The copy also serves arrays that torch cannot view: read-only, reversed or byte-swapped ones.
    return torch.from_numpy(np.array(values, dtype=dtype, order="C"))
