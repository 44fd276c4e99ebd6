"""How good predicted probabilities are, how unsure, and how diverse the members of an ensemble.

Inputs may be tensors on any device, NumPy arrays or lists. They are read a chunk at a time, so a sum needs no more
memory for more examples; `auroc` and `risk_coverage` sort theirs in memory. Results are Python floats, or tensors on
the CPU.

Two classes take two columns. Probabilities are never renormalised: none may be negative, and each example's must sum to
within 0.02 of 1, which allows for half precision. Logits, NaN, a label out of range and a mean over no examples raise
`ValueError`.

`Scores` and `EnsembleScores` stream. Both have `update`, `merge`, `all_reduce`, `state_dict` and `load_state_dict`. How
the data is split changes their results only by float64 rounding, but a `DistributedSampler` repeats examples to even
out the ranks, and those count twice.
"""

from ._ensemble_functions import ambiguity_decomposition, interrater_agreement, member_correlation, member_curves
from ._ensemble_scores import EnsembleScores
from ._estimators import member_predictions
from ._functions import accuracy, bootstrap, brier, calibration_decomposition, ece, nll, reliability
from ._results import (
    AmbiguityDecomposition,
    CalibrationDecomposition,
    Estimate,
    MemberCorrelation,
    MemberCurves,
    Reliability,
    RiskCoverage,
)
from ._scores import Scores
from ._selective import auroc, risk_coverage
from ._temperature import apply_temperature, fit_temperature
from ._uncertainty import entropy, mutual_information, variation_ratio

__all__ = [
    "AmbiguityDecomposition",
    "CalibrationDecomposition",
    "EnsembleScores",
    "Estimate",
    "MemberCorrelation",
    "MemberCurves",
    "Reliability",
    "RiskCoverage",
    "Scores",
    "accuracy",
    "ambiguity_decomposition",
    "apply_temperature",
    "auroc",
    "bootstrap",
    "brier",
    "calibration_decomposition",
    "ece",
    "entropy",
    "fit_temperature",
    "interrater_agreement",
    "member_correlation",
    "member_curves",
    "member_predictions",
    "mutual_information",
    "nll",
    "reliability",
    "risk_coverage",
    "variation_ratio",
]
