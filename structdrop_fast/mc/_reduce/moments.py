"""From samples of one output to its `Prediction`, a chunk at a time. The torch code here defines the kernels."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compiler.resized import Resized
from ..._kernels import select
from ..._kernels.cpu import moments as cpu_moments
from ..._kernels.fallback import with_fallback
from ..._warn import is_strict, warn
from .._prediction import Prediction

# Values that torch works on at once. On the CPU their copies stay in the cache; on a GPU they are worth a launch.
_CPU_BLOCK = 1 << 17
_DEVICE_BLOCK = 1 << 24

# A link says what the values are: logits for "softmax" and "sigmoid", the probabilities that those would give for
# "categorical" and "bernoulli", or quantities for "identity". Under these two, the classes form one distribution.
JOINT = ("softmax", "categorical")


class Sums(NamedTuple):
    """The state of a reduction: contiguous (rows, classes, cells) in float64, so that chunk sizes do not show."""

    mean: Tensor
    squares: Tensor  # of the deviations from the mean
    entropies: Tensor | None  # for a joint link, of all the classes together: (rows, 1, cells)

    @staticmethod
    def zeros(shape: tuple[int, int, int], link: str, device: torch.device) -> "Sums":
        shapes = [shape, shape, (shape[0], 1 if link in JOINT else shape[1], shape[2])][: 3 - (link == "identity")]
        sizes = [math.prod(own) for own in shapes]
        parts = torch.zeros(sum(sizes), dtype=torch.float64, device=device).split(sizes)  # in one launch
        mean, squares, *entropies = map(Tensor.view, parts, shapes)
        return Sums(mean, squares, entropies[0] if entropies else None)

    def part(self, rows: slice, cells: slice) -> "Sums":
        entropies = None if self.entropies is None else self.entropies[rows, :, cells]
        return Sums(self.mean[rows, :, cells], self.squares[rows, :, cells], entropies)


class Moments:
    """Reduces chunks of (samples, *shape). In `shape` the rows lie before the classes' `axis`, the cells after it."""

    def __init__(self, chunk: Tensor, link: str, axis: int = 1, temperature: float = 1.0) -> None:
        self.link, self._axis, self._temperature = link, axis, float(temperature)
        self.shape = chunk.shape[1:]
        self._dtype = torch.promote_types(chunk.dtype, torch.float32)
        self.count = 0
        rows, classes, cells = self.shape[:axis], self.shape[axis : axis + 1], self.shape[axis + 1 :]
        self._sums = Sums.zeros((math.prod(rows), math.prod(classes), math.prod(cells)), link, chunk.device)

    def add(self, chunk: Tensor) -> None:
        if isinstance(chunk, Resized) and (self.link, self._axis) == ("softmax", 1):
            small = tempered(chunk.small, self.link, -1, self._temperature).contiguous().mT
            cpu_moments.add_softmax(*self._sums, self.count, small, chunk.op)
        elif chunk.numel():
            chunk = tempered(chunk, self.link, self._axis + 1, self._temperature)
            fuses = self.link not in ("categorical", "bernoulli") and _fuses(chunk.device)
            fused = with_fallback(add_fused, lambda: add_in_blocks)
            add = fused if fuses else add_native if self._is_native(chunk) else add_in_blocks
            add(self._sums, self.count, chunk.reshape(len(chunk), *self._sums.mean.shape), self.link)
        self.count += len(chunk)

    def _is_native(self, chunk: Tensor) -> bool:
        """The C++ kernel's vectors run over cells, so it serves maps."""
        suits = self.link == "softmax" and chunk.dtype == torch.float32 and self._sums.mean.shape[2] >= 8
        return suits and type(chunk) is Tensor and select.target_of(chunk.device).name == "cpu"

    def of_rows(self, rows: Tensor) -> "Moments":
        """A reduction that goes on with these examples alone."""
        mean, squares, entropies = self._sums
        part = copy.copy(self)
        part.shape = torch.Size([len(rows), *self.shape[1:]])
        each = math.prod(self.shape[1 : self._axis])
        rows = (rows[:, None] * each + torch.arange(each, device=rows.device)).flatten()
        part._sums = Sums(mean[rows], squares[rows], None if entropies is None else entropies[rows])
        return part

    def standard_error(self) -> Tensor:
        """For each example, the largest over its values of sqrt(unbiased variance / count), in float64."""
        squares, examples = self._sums.squares, math.prod(self.shape[:1])
        if self.count < 2 or not squares.numel():
            return squares.new_full((examples,), math.inf if self.count < 2 else 0.0)
        return squares.view(examples, -1).amax(1).clamp_min_(0).div_(self.count * (self.count - 1)).sqrt_()

    def result(self) -> Prediction:
        sums = self._sums
        shapes = [sums.mean.shape] * 2 + ([] if sums.entropies is None else [sums.entropies.shape] * 3)
        measures = [sums.mean.new_empty(shape, dtype=self._dtype) for shape in shapes]
        fused = with_fallback(write_fused, lambda: write_in_blocks)
        write = fused if sums.mean.numel() and _fuses(sums.mean.device) else write_in_blocks
        by_example = write(measures, sums, self.count, self.link, math.prod(self.shape[:1]))
        rest = self.shape[: self._axis] + self.shape[self._axis + 1 :] if self.link in JOINT else self.shape
        fields = [x.view(self.shape) for x in measures[:2]] + [x.view(rest) for x in measures[2:]]
        if by_example is None:
            error = self.standard_error().to(self._dtype)
            by_example = error, torch.full_like(error, self.count, dtype=torch.int64)
        error, samples = (x.view(self.shape[:1]) for x in by_example)
        return dataclasses.replace(Prediction(*fields), samples=samples, standard_error=error)


def statistics(stack: Tensor, link: str, axis: int, temperature: float) -> Prediction:
    """What `Moments` gives for all the samples at once, in ops that any runtime has and that take symbolic shapes."""
    count, shape = stack.shape[0], stack.shape[1:]
    values = tempered(stack.to(torch.promote_types(stack.dtype, torch.float32)), link, axis + 1, temperature)
    values = values.movedim(axis + 1, -1).unsqueeze(-1) if link in JOINT else values  # (..., classes, one cell)
    values = values.softmax(-2) if link == "softmax" else values.sigmoid() if link == "sigmoid" else values
    mean = values[0] + (values - values[0]).mean(0)  # exact where the samples agree
    fields = [mean, (values - mean).square().mean(0)]
    largest = fields[1].reshape(*shape[:1], -1).amax(-1)
    error = (largest / (count - 1)).sqrt() if count > 1 else torch.full_like(largest, math.inf)
    if link != "identity":
        fields[0] = mean.clamp(0, 1)
        entropy, ratio = measures_of_mean(fields[0], link)
        fields += [entropy, (entropy - _entropy(values, link).mean(0)).clamp_min(0), ratio]
    if link in JOINT:
        fields = [x.squeeze(-1).movedim(-1, axis) for x in fields[:2]] + [x[..., 0, 0] for x in fields[2:]]
    samples = torch.full_like(error, count, dtype=torch.int64)
    return dataclasses.replace(Prediction(*fields), samples=samples, standard_error=error)


def tempered(values: Tensor, link: str, axis: int, temperature: float) -> Tensor:
    """The values that the model would return if its logits were divided by the temperature. `axis` has the classes."""
    if temperature == 1 or link == "identity":
        return values
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if link == "categorical":
        return values.log().div_(temperature).softmax(axis)
    if link == "bernoulli":
        return values.clamp(0, 1).logit_().div_(temperature).sigmoid_()
    return values / temperature


def add_samples(sums: Sums, count: int, logits: Tensor, link: str) -> None:
    """Add (samples, rows, classes, cells) to the sums of `count` earlier samples."""
    values = probabilities(link, logits)
    if sums.entropies is not None:
        sums.entropies.add_(_total(_entropy(values, link).double()))
    if count == 0:
        sums.mean.copy_(values[0])
    # With d = x - (the old mean), over n samples in all: mean += sum(d) / n, and squares += sum(d^2) - sum(d)^2 / n.
    # The old mean is close to the new one, so little cancels however far the values lie from 0.
    deviations = values.to(torch.float64, copy=values is logits).sub_(sums.mean)
    total, share = _total(deviations), 1 / (count + len(logits))
    sums.mean.add_(total, alpha=share)
    sums.squares.addcmul_(total, total, value=-share).add_(_total(deviations.square_()))


def add_in_blocks(sums: Sums, count: int, logits: Tensor, link: str) -> None:
    """`add_samples`, with temporaries that do not grow with the chunk."""
    step = min(len(logits), max(1, _block_size(logits) // (64 * logits.shape[2])))
    for rows, cells in _blocks(sums.mean, step):
        part = sums.part(rows, cells)
        for first in range(0, len(logits), step):
            add_samples(part, count + first, logits[first : first + step, rows, :, cells], link)


def add_native(sums: Sums, count: int, logits: Tensor, link: str) -> None:
    """`add_samples` for "softmax", as one C++ kernel."""
    cpu_moments.add_softmax(*sums, count, logits.resolve_neg())


def add_fused(sums: Sums, count: int, logits: Tensor, link: str) -> None:
    """`add_samples`, as one Triton kernel."""
    from ..._kernels.gpu.triton import moments

    moments.add_samples(*sums, count, logits.resolve_neg(), link)


def write_in_blocks(
    measures: list[Tensor], sums: Sums, count: int, link: str, examples: int
) -> tuple[Tensor, Tensor] | None:
    """Fill the measures. Returns each example's standard error and samples, if they cost nothing more."""
    for rows, cells in _blocks(sums.mean, 1):
        for measure, part in zip(measures, _measures(sums.part(rows, cells), count, link), strict=True):
            measure[rows, :, cells] = part
    return None


def write_fused(
    measures: list[Tensor], sums: Sums, count: int, link: str, examples: int
) -> tuple[Tensor, Tensor] | None:
    """`write_in_blocks`, as one Triton kernel."""
    from ..._kernels.gpu.triton import moments

    rows, _, cells = sums.mean.shape
    by_example = measures[0].new_empty(rows), measures[0].new_empty(rows, dtype=torch.int64)
    whole = rows * cells == examples  # a program sees all of an example
    moments.write_measures(*sums, count, link in JOINT, measures, *(by_example if whole else (None, None)))
    return by_example if whole else None


def _measures(sums: Sums, count: int, link: str) -> tuple[Tensor, ...]:
    variance = (sums.squares / count).clamp_min_(0)
    if sums.entropies is None:
        return sums.mean, variance
    mean = sums.mean.clamp(0, 1)
    entropy, ratio = measures_of_mean(mean, link)
    return mean, variance, entropy, (entropy - sums.entropies / count).clamp_min_(0), ratio


def measures_of_mean(mean: Tensor, link: str) -> tuple[Tensor, Tensor]:
    """The entropy and the variation ratio of probabilities of (..., classes, cells)."""
    return _entropy(mean, link), 1 - mean.amax(-2, keepdim=True) if link in JOINT else torch.minimum(mean, 1 - mean)


def probabilities(link: str, logits: Tensor) -> Tensor:
    """Of (samples, rows, classes, cells). Quantities stay as they are."""
    if link == "identity":
        return logits
    if link == "sigmoid":
        return logits.double().sigmoid()  # in float32, 1 - p would be 0 from a logit of 17 on
    dtype = torch.promote_types(logits.dtype, torch.float32)
    if link != "softmax":
        return logits.to(dtype)
    if logits.shape[3] == 1:  # torch vectorises over the cells unless the classes come last
        return logits.squeeze(3).softmax(2, dtype=dtype).unsqueeze(3)
    return logits.softmax(2, dtype=dtype)


def _entropy(p: Tensor, link: str) -> Tensor:
    def terms(p: Tensor) -> Tensor:  # p log p; `special.entr` is not vectorised
        return p.clamp_min(torch.finfo(p.dtype).tiny).log_().mul_(p)

    return (terms(p).sum(-2, keepdim=True) if link in JOINT else terms(p).add_(terms(1 - p))).abs_()


def _total(x: Tensor) -> Tensor:
    return x[0] if len(x) == 1 else x.sum(0)


def _block_size(x: Tensor) -> int:
    return _CPU_BLOCK * torch.get_num_threads() if x.is_cpu else _DEVICE_BLOCK


def _blocks(state: Tensor, samples: int) -> Iterator[tuple[slice, slice]]:
    """Ranges of rows and of cells that, with all the classes and so many samples, make about a block."""
    rows, classes, cells = state.shape
    positions = max(1, _block_size(state) // max(1, samples * classes))
    height, width = max(1, positions // max(1, cells)), positions
    for row, cell in itertools.product(range(0, rows, height), range(0, cells, width)):
        yield slice(row, row + height), slice(cell, cell + width)


def _fuses(device: torch.device) -> bool:
    """The Triton kernel serves the CUDA backend too, which has none of its own."""
    forced = select.forced_backend()
    if forced in (None, "cuda"):
        return device.type == "cuda" and select.load("triton").missing() is None and _kernel_works(device)
    return select.target_of(device).name == "triton"


@functools.cache
def _kernel_works(device: torch.device) -> bool:
    """Compare the kernels with torch, once for each device."""
    logits = (torch.arange(3 * 2 * 5 * 7, device="cpu") % 11).view(3, 2, 5, 7).to(torch.float32)
    actual, expected = (Sums.zeros((2, 5, 7), "softmax", place) for place in (device, logits.device))
    try:
        for count in (0, 3):
            add_samples(expected, count, logits, "softmax")
            add_fused(actual, count, logits.to(device), "softmax")
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5, check_device=False)
        exact = _measures(expected, 6, "softmax")
        measures = [torch.empty_like(measure, device=device) for measure in exact]
        write_fused(measures, actual, 6, "softmax", 2)
        torch.testing.assert_close(measures, list(exact), rtol=0, atol=1e-5, check_device=False)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernel
    except Exception as error:
        if is_strict():
            raise
        warn(f"the Triton reduction failed its self-check on {device}, so torch reduces the samples there: {error}")
        return False
    return True
