"""Early stopping: when examples are tested, which ones go on, and the results of those that have stopped."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _tree
from ..._compiler.passes.early_exit import Wanted
from .._prediction import Prediction
from .._reduce.moments import Moments

_LEAST = 8
_LEAST_FOR_REGRESSION = 64  # they show an outcome of probability 0.05 in 96% of runs


def check_tolerance(tolerance: object) -> float | None:
    if tolerance is None:
        return None
    if isinstance(tolerance, bool) or not isinstance(tolerance, (float, numbers.Real)):
        raise TypeError(f"tolerance must be a number or None, got {tolerance!r}")
    if not 0 < float(tolerance) < math.inf:
        raise ValueError(f"tolerance must be finite and above 0, or None to use all samples, got {tolerance!r}")
    return float(tolerance)


def least_samples(tolerance: float, link: str) -> int:
    """Samples that all agree have a standard error of 0, however much an outcome that they missed would move the mean.

    An outcome of probability q moves a mean of probabilities by at most q. By the rule of three, 3 / tolerance samples
    miss one with q = tolerance in under 5% of runs. A quantity has no such bound, and its unit must not set the count.
    """
    return _LEAST_FOR_REGRESSION if link == "identity" else max(_LEAST, math.ceil(min(3 / tolerance, 2**62)))


def rounds(samples: int, tolerance: float | None) -> list[range]:
    """The samples between one test and the next: at the least count, and from there at 12, 16, 24, 32, 48, ..."""
    ends = []
    if tolerance is not None:
        firsts = [least_samples(tolerance, link) for link in ("identity", "softmax")]
        ladder = [factor << power for power in range(samples.bit_length()) for factor in (2, 3)]
        ends = sorted({end for end in (*firsts, *ladder) if min(firsts) <= end < samples})
    return [range(first, end) for first, end in zip([0, *ends], [*ends, samples], strict=True)]


def wanted_of(moments: Sequence[Moments | None]) -> Wanted:
    """The part of the model's output that decides when to stop."""
    shapes = [tuple(part.shape) for part in moments if part is not None]
    if len({shape[:1] for shape in shapes}) > 1:
        raise ValueError(
            f"tolerance stops examples, which lie along axis 0 of every output, but the outputs have the shapes "
            f"{shapes}; leave the others out with task="
        )
    return Wanted(math.prod(shapes[0][:1]), tuple(part is not None for part in moments))


class Stopping:
    """One call's progress. `advance` tests the examples, and the engine reads `rows` and `finished`."""

    def __init__(self, samples: int, tolerance: float) -> None:
        self._tolerance = tolerance
        self.tests = [part.stop for part in rounds(samples, tolerance)[:-1]]
        self._outputs: list[Output] = []
        self.wanted = Wanted(0, ())
        self.rows: Tensor | None = None  # the examples still sampled, once any has stopped
        self.finished = False

    def reducers(self, moments: Sequence[Moments | None]) -> list["Output | None"]:
        """Reducers to use in place of `moments`."""
        self.wanted = wanted_of(moments)
        outputs = [None if part is None else Output(part) for part in moments]
        self._outputs = [output for output in outputs if output is not None]
        least = max(least_samples(self._tolerance, output.moments.link) for output in self._outputs)
        self.tests = [count for count in self.tests if count >= least]
        return outputs

    def advance(self) -> None:
        """After each chunk. If it ends a round, stop the examples that are within the tolerance in every output."""
        if self._outputs[0].moments.count not in self.tests:
            return
        errors = torch.stack([output.moments.standard_error().cpu() for output in self._outputs])
        stops = (errors < self._tolerance).all(0)  # never true of NaN
        if stops.all():
            self.finished = True
        elif stops.any():
            stopped, going = stops.nonzero()[:, 0], (~stops).nonzero()[:, 0]
            for output in self._outputs:
                output.settle(stopped, going)
            self.rows = self._outputs[0].rows


class Output:
    """Reduces one tensor of the output. It holds sums for the rows still sampled, and results for the others."""

    def __init__(self, moments: Moments) -> None:
        self.moments = moments
        self.rows: Tensor | None = None
        self._examples = math.prod(moments.shape[:1])
        self._result: Prediction | None = None

    def add(self, chunk: Tensor) -> None:
        """`chunk` has the rows still sampled, or else all of them."""
        self.moments.add(chunk if chunk.shape[1:] == self.moments.shape else chunk[:, self.rows])

    def settle(self, stopped: Tensor, going: Tensor) -> None:
        """`stopped` and `going` index the rows that were still sampled, not the whole batch."""
        rows = torch.arange(self._examples, device="cpu") if self.rows is None else self.rows
        self._write(rows[stopped], self.moments.of_rows(stopped).result())
        self.moments, self.rows = self.moments.of_rows(going), rows[going]

    def result(self) -> Prediction:
        last = self.moments.result()
        return last if self.rows is None else self._write(self.rows, last)

    def _write(self, rows: Tensor, part: Prediction) -> Prediction:
        fields = _tree.leaves(part, Tensor)
        if self._result is None:
            self._result = _tree.replace(part, Tensor, [x.new_empty(self._examples, *x.shape[1:]) for x in fields])
        for whole, field in zip(_tree.leaves(self._result, Tensor), fields, strict=True):
            whole[rows] = field
        return self._result
