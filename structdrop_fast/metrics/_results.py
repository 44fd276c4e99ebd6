"""What the measures return when one number is not enough. Tensors are on the CPU."""

import bisect
import dataclasses
import numbers

from torch import Tensor

from .._keys import check_int


@dataclasses.dataclass(frozen=True)
class Reliability:
    """A reliability diagram: each bin's `count` of examples, and their mean `confidence` and `accuracy`, or NaN.

    `edges` has bins + 1 values from 0 to 1.
    """

    edges: Tensor
    count: Tensor
    confidence: Tensor
    accuracy: Tensor


@dataclasses.dataclass(frozen=True)
class RiskCoverage:
    """With only the 1, 2, ... N lowest scores kept: the share that is kept, and its error rate or mean loss.

    `area` is the mean of `risk` (AURC). Lower is better.
    """

    coverage: Tensor
    risk: Tensor
    area: float


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A metric's `value` on the data, its standard deviation over resamples, and their central interval."""

    value: float
    standard_error: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class CalibrationDecomposition:
    """calibration_error = squared_error + resolution - label_variance - within_bins, for a forecast H of a binary y.

    In that order: E[(E[y|H] - H)^2] with H rounded to the mean of its bin, E[(y - H)^2], Var(E[y|H]), Var(y), and what
    that rounding takes from the squared error.
    """

    calibration_error: float
    squared_error: float
    resolution: float
    label_variance: float
    within_bins: float


@dataclasses.dataclass(frozen=True)
class AmbiguityDecomposition:
    """The squared error of the members' mean is their own mean error minus `ambiguity`, their variance."""

    ensemble_error: float
    member_error: float
    ambiguity: float


@dataclasses.dataclass(frozen=True)
class MemberCurves:
    """Metrics of the mean of 1, 2, ... T members. `squared_error` is the Brier score or, for regression, the MSE.

    The last three are None for regression.
    """

    members: Tensor
    squared_error: Tensor
    accuracy: Tensor | None = None
    nll: Tensor | None = None
    ece: Tensor | None = None


@dataclasses.dataclass(frozen=True)
class MemberCorrelation:
    """The law error(B) = rho * sigma^2 + (1 - rho) * sigma^2 / B, for the squared error of the mean of B members.

    `member_error` is sigma^2, their mean squared error. `correlation` is rho, that of two members' uncentred errors.
    """

    member_error: float
    correlation: float

    @property
    def floor(self) -> float:
        """The error that ever more members approach."""
        return max(0.0, self.correlation * self.member_error)

    def error_at(self, members: int) -> float:
        """The predicted squared error of the mean of so many members."""
        members = check_int("members", members, 1)
        # A negative correlation cannot last as members are added; the law would end below 0.
        return max(0.0, self.member_error * (1 - (1 - self.correlation) * (1 - 1 / members)))

    def members_for(self, error: float) -> int | None:
        """The fewest members whose predicted error is at most `error`, or None if no number of them reaches it."""
        if isinstance(error, bool) or not isinstance(error, (float, int, numbers.Real)):
            raise TypeError(f"error must be a number, got {error!r}")
        if not float(error) >= 0:
            raise ValueError(f"error must be at least 0, got {error}")
        if self.member_error <= error:
            return 1
        counts = range(1, 2**62 + 1)
        if error <= self.correlation * self.member_error or self.error_at(counts[-1]) > error:
            return None
        # Solving for B could round to a neighbour of what `error_at` says.
        return counts[bisect.bisect_left(counts, True, key=lambda members: self.error_at(members) <= error)]
