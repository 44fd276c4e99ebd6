"""Reads predictions and labels as checked chunks, so that no whole input is ever copied."""

import copy
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, TypeGuard, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from .._keys import check_int


class Predicted(Protocol):
    """A `Prediction`, which this part of the package cannot import."""

    mean: Tensor
    variance: Tensor
    entropy: Tensor | None
    mutual_information: Tensor | None
    aleatoric_variance: Tensor | None
    volumes: Tensor | None


Values: TypeAlias = Tensor | ArrayLike | Sequence[Tensor]
Probs: TypeAlias = Values | Predicted
_Array: TypeAlias = Tensor | np.ndarray

_T = TypeVar("_T")

_CHUNK_VALUES = 2**18
# Wide enough for a few roundings to bfloat16. It ignores the dtype, which says nothing of earlier roundings.
SUM_TOLERANCE = 0.02
PADDING = -100  # the label that torch's losses and Hugging Face's collators leave out


class Rows(NamedTuple):
    """The labelled positions of one chunk."""

    probs: Tensor
    labels: Tensor
    images: Tensor  # each position's index on axis N
    tile: tuple[slice, ...]  # the chunk's index into (N, *space)
    kept: Tensor | slice  # these positions, among the chunk's flattened ones


class Table:
    """Values by class, (N, classes, *space), or with `members` (T, N, classes, *space). The classes may lie elsewhere.

    A chunk is float64 on the CPU, (n, classes) or (T, n, classes) with n > 0. Chunks follow the flattened examples.
    A token or pixel is padding if its probabilities are all 0, as `predict` leaves them, or if its label is -100.
    """

    def __init__(self, name: str, values: Probs, class_axis: int = 1, *, members: bool = False, kind: str = "") -> None:
        """`kind` is "logits", or "any" for probabilities that may be NaN."""
        if is_prediction(values := unwrapped(values)):
            values, class_axis = by_class(name, values)
        self._name, self._kind, array = name, kind, as_array(name, values)
        self._shape = shape = tuple(array.shape)
        if len(shape) < 2 + members or 0 in shape[:members]:
            axes = "T, N, classes" if members else "N, classes"
            raise ValueError(f"{name} must have shape ({axes}) or ({axes}, *space), got {shape}")
        self.class_axis = check_class_axis(class_axis, len(shape) - members)
        self._axis = self.class_axis % (len(shape) - members) + members
        self._values = (
            array.movedim(self._axis, -1) if isinstance(array, Tensor) else np.moveaxis(array, self._axis, -1)
        )
        self._front, self.shape = shape[:members], tuple(self._values.shape[members:-1])
        self.classes = shape[self._axis]
        if not self.classes:
            raise ValueError(f"{name} must have shape ({'T, ' * members}N, classes), with a class or more, got {shape}")
        if kind == "logits" and self.classes == 1:  # its softmax would be 1, whatever it is
            raise ValueError(f"{name} must have a column for each class, got {shape}; for one logit z, pass (0, z)")
        self.has_pixels = math.prod(self.shape[1:]) > 1

    def labelled(self, labels: Values, ignore_index: int | None) -> Iterator[Rows]:
        """The chunks with their labels, without padding and ignored labels."""
        labels, ignore_index = self._fitted(labels), check_ignore_index(ignore_index)
        for tile, chunk in self.chunks():
            block = _integers(labels[tile])
            images = torch.arange(len(block), device="cpu").repeat_interleave(block[0].numel()) + tile[0].start
            flat, padding = block.flatten(), self.padding(chunk)
            padding |= flat == PADDING if len(self.shape) > 1 else False
            padding |= False if ignore_index is None else flat == ignore_index
            kept = ~padding if padding.any() else slice(None)
            if len(flat := flat[kept]):
                chunk, last = self._checked(chunk[..., kept, :]), self.classes - 1
                if (outside := flat[(flat < 0) | (flat > last)]).numel():
                    raise ValueError(f"labels must be from 0 to {last}, or equal ignore_index, got {int(outside[0])}")
                yield Rows(chunk, flat, images[kept], tile, kept)

    def map(self, function: Callable[[Tensor], Tensor], *each: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """What `function` makes of the chunks, (n, *each), joined as (N, *space, *each). Padding gets zeros."""
        result = torch.empty(*self.shape, *each, dtype=dtype, device="cpu")
        for tile, chunk in self.chunks():
            padding = self.padding(chunk)
            values = function(self._checked(chunk.masked_fill(padding[:, None], 1 / self.classes)))
            result[tile] = values.masked_fill_(padding.view(-1, *[1] * len(each)), 0).view_as(result[tile])
        return result

    def chunks(self) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
        """Each chunk, unchecked, after its index into (N, *space)."""
        for tile in _tiles(self.shape, self.classes * math.prod(self._front)):
            chunk = on_cpu(self._values[(*[slice(None)] * len(self._front), *tile)])
            yield tile, chunk.reshape(*self._front, -1, self.classes)

    def padding(self, chunk: Tensor) -> Tensor:
        if len(self.shape) == 1 or self._kind == "logits" or self.classes == 1:
            return torch.zeros(chunk.shape[-2], dtype=torch.bool, device="cpu")
        return (chunk == 0).all(-1).view(-1, chunk.shape[-2]).all(0)

    def _fitted(self, labels: Values) -> _Array:
        """The labels as (N, *space). They may have other axes of size 1, as MONAI's have, or be a list of batches."""
        if isinstance(labels, (list, tuple)) and labels and len(self.shape) < 3 and _are_sequences(labels):
            parts = [torch.as_tensor(part).detach().cpu() for part in labels]
            labels = torch.cat(parts) if len(self.shape) == 1 else self._joined(list(map(torch.atleast_2d, parts)))
        array = as_array("labels", labels)
        if not fits(tuple(array.shape), self.shape):
            hint = (
                "; if the classes come last, pass class_axis=-1"
                if array.shape == self._shape[len(self._front) : -1]
                else ""
            )
            theirs = f"{self._name} of shape {self._shape}"
            raise ValueError(f"labels must have shape {self.shape} for {theirs}, got {tuple(array.shape)}{hint}")
        return array.reshape(self.shape)

    def _joined(self, parts: list[Tensor]) -> Values:
        """Sequences, or batches of them, padded at their ends as `predict` pads its results."""
        length = max(part.shape[-1] for part in parts)
        labels = torch.cat([F.pad(part, (0, length - part.shape[-1]), value=PADDING) for part in parts])
        if labels.shape == self.shape:
            real, ends = (
                self.map(lambda chunk: chunk.new_ones(chunk.shape[-2])) > 0,
                [p.shape[-1] for p in parts for _ in p],
            )
            if (real & (torch.arange(length, device="cpu") >= torch.tensor(ends, device="cpu")[:, None])).any():
                raise ValueError("a sequence has fewer labels than tokens; pad the labels as the inputs are, with -100")
        return labels

    def _checked(self, probs: Tensor) -> Tensor:
        if self._kind == "logits":
            _check_finite(self._name, probs.amax(-1))  # -inf may rule out some classes, but not all
            return probs
        name, sums = self._name, probs.sum(-1).flatten()
        if self._kind != "any" and sums.isnan().any() and probs.isnan().any():
            raise ValueError(f"{name} must be probabilities, got NaN")
        hint = f"if these are logits, take their softmax over axis {self._axis}"
        hint += ", and if the classes lie elsewhere, pass class_axis" if len(self.shape) > 1 else ""
        hint = "two classes take two columns, (1 - p, p)" if self.classes == 1 else hint
        if self._kind == "any":
            probs = probs.where(sums.isfinite()[:, None], math.nan)
            sums = sums.where(sums.isfinite(), 1)
        if (probs < 0).any():
            raise ValueError(f"{name} must not be negative, got {probs[probs < 0].min():.6g}; {hint}")
        if abs((worst := sums[(sums - 1).abs().argmax()].item()) - 1) > SUM_TOLERANCE:
            raise ValueError(f"{name} must sum to 1 over axis {self._axis}, got a sum of {worst:.6g}; {hint}")
        return probs.clamp(max=1)  # a mean of probabilities can round to just above 1


def is_prediction(values: object) -> TypeGuard[Predicted]:
    return hasattr(values, "mutual_information") and isinstance(getattr(values, "mean", None), Tensor)


def unwrapped(output: _T) -> _T | Predicted:
    """The only `Prediction` in a dict, such as the `logits` of a Hugging Face model's output; else the argument."""
    found = list(filter(is_prediction, output.values())) if isinstance(output, Mapping) else []
    return found[0] if len(found) == 1 else output


def pairs(probs: Probs | Sequence[Predicted], labels: Values) -> list[tuple[Probs, Values]]:
    """Each prediction with its labels. Scans of different sizes come as a list of each."""
    if not (isinstance(probs, (list, tuple)) and probs and all(map(is_prediction, probs))):
        return [(unwrapped(probs), labels)]  # type: ignore[arg-type]
    if not isinstance(labels, (list, tuple, Tensor, np.ndarray)) or len(labels) != len(probs):
        raise ValueError(f"a list of {len(probs)} predictions needs a list with the labels of each")
    return list(zip(probs, labels, strict=True))


def fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether the two differ only in axes of size 1."""
    return [size for size in shape if size != 1] == [size for size in wanted if size != 1]


def like(source: object, result: Tensor, move: bool = True) -> Tensor:
    """`result` on the device of `source`, and with a copy of its metadata if that is a MONAI MetaTensor."""
    source = source.mean if is_prediction(source := unwrapped(source)) else source
    result = result.to(source.device) if move and isinstance(source, Tensor) else result
    if hasattr(source, "applied_operations") and isinstance(source, Tensor):
        result = result.as_subclass(type(source))
        vars(result).update(copy.deepcopy(vars(source)))
    return result


def check_class_axis(class_axis: int, rank: int) -> int:
    if not check_int("class_axis", class_axis, 1 - rank, rank - 1):
        raise ValueError("class_axis cannot be 0, the axis of the examples")
    return int(class_axis)


def by_class(name: str, prediction: Predicted) -> tuple[Tensor, int]:
    """The probabilities and their axis, which is the one that the entropy lacks. A sigmoid gets two columns."""
    mean, entropy = prediction.mean.as_subclass(Tensor), prediction.entropy
    if entropy is None:
        raise ValueError(f"{name} must be probabilities, got the Prediction of a regression")
    if entropy.shape == mean.shape:
        padding = (
            (mean == 0).all(2, keepdim=True) & (mean.shape[2] > 1) if mean.dim() == 3 else mean.new_zeros(()).bool()
        )
        return torch.stack([(1 - mean).masked_fill(padding, 0), mean], 1), 1
    axes = [axis for axis in range(1, mean.dim()) if mean.shape[:axis] + mean.shape[axis + 1 :] == entropy.shape]
    if len(axes) > 1:  # as many tokens as classes
        axes.sort(key=lambda axis: float(((total := mean.sum(axis)) * (total - 1)).abs().nansum()))
    if not axes:
        raise ValueError(f"{name} has a mean of {tuple(mean.shape)} and an entropy of {tuple(entropy.shape)}")
    return mean, -1 if 1 < axes[0] == mean.dim() - 1 else axes[0]


def _are_sequences(items: Sequence[object]) -> bool:
    return all(isinstance(item, (list, tuple)) or getattr(item, "ndim", 0) for item in items)


def _integers(labels: _Array) -> Tensor:
    """MONAI loads labels as floats."""
    if labels.is_floating_point() if isinstance(labels, Tensor) else labels.dtype.kind == "f":
        labels = on_cpu(labels)
        if (fractions := labels[labels % 1 != 0]).numel():
            raise TypeError(f"labels must be integers, got {float(fractions[0]):g}")
    return on_cpu(labels, "int64")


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


def check_level(level: object, name: str = "level") -> float:
    if not isinstance(level, (float, numbers.Real)) or not 0 < float(level) < 1:
        raise ValueError(f"{name} must be a number between 0 and 1, got {level!r}")
    return float(level)


def no_examples(ignore_index: int | None) -> ValueError:
    other = "" if ignore_index is None else f" other than ignore_index={ignore_index}"
    return ValueError(f"labels must hold at least one label{other}, got none")


def as_array(name: str, values: object) -> _Array:
    if isinstance(values, (list, tuple)) and values and all(isinstance(value, Tensor) for value in values):
        tensors = [value for value in values if isinstance(value, Tensor)]
        if len(shapes := sorted({tuple(tensor.shape) for tensor in tensors})) > 1:
            raise ValueError(f"the tensors in {name} must have one shape, got {shapes[0]} and {shapes[1]}")
        values = torch.stack([tensor.detach().cpu() for tensor in tensors])
    if isinstance(values, Tensor):
        if values.is_complex():
            raise TypeError(f"{name} must hold real numbers, got {values.dtype}")
        return values.detach().as_subclass(Tensor)
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or an array, got {type(values).__name__} ({error})") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got {type(values).__name__} of dtype {array.dtype}")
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
