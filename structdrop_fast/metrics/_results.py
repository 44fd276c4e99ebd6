"""What the measures return when one number is not enough. Tensors are on the CPU."""

import bisect
import dataclasses
import math
import numbers

from torch import Tensor

from .._keys import check_int


@dataclasses.dataclass(frozen=True)
class Reliability:
    """The bins of a reliability diagram, which plots `accuracy - confidence` against `confidence`.

    Attributes:
        edges: bins + 1 values from 0 to 1.
        count: the examples in each bin.
        confidence: their mean confidence; NaN in an empty bin.
        accuracy: the share of them that is right; NaN in an empty bin.
    """

    edges: Tensor
    count: Tensor
    confidence: Tensor
    accuracy: Tensor


@dataclasses.dataclass(frozen=True)
class RiskCoverage:
    """What is left when only the examples with the lowest scores are kept: 1, 2, ... N of them.

    Attributes:
        coverage: the share that is kept, from 1 / N to 1.
        risk: the share of those that is wrong, or their mean loss.
        area: the mean of `risk` (AURC). Lower is better.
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

    Attributes:
        calibration_error: E[(E[y|H] - H)^2], with H rounded to the mean of its bin.
        squared_error: E[(y - H)^2].
        resolution: Var(E[y|H]).
        label_variance: Var(y).
        within_bins: what that rounding takes from the squared error; 0 if H has one value in each bin.
    """

    calibration_error: float
    squared_error: float
    resolution: float
    label_variance: float
    within_bins: float


@dataclasses.dataclass(frozen=True)
class AmbiguityDecomposition:
    """ensemble_error = member_error - ambiguity.

    Attributes:
        ensemble_error: the squared error of the members' mean.
        member_error: the mean of the members' own squared errors.
        ambiguity: the members' mean squared distance from their mean.
    """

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

    Attributes:
        member_error: sigma^2, the mean of the members' squared errors.
        correlation: rho, the mean product of two different members' errors (not centred), over sigma^2.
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
        if math.isnan(error) or error < 0:
            raise ValueError(f"error must be at least 0, got {error}")
        if self.member_error <= error:
            return 1
        counts = range(1, 2**62 + 1)
        if error <= self.correlation * self.member_error or self.error_at(counts[-1]) > error:
            return None
        # Solving for B could round to a neighbour of what `error_at` says.
        return counts[bisect.bisect_left(counts, True, key=lambda members: self.error_at(members) <= error)]
