"""How good predicted probabilities are, how unsure, and how diverse the members of an ensemble.

    error = sd.metrics.ece(prediction.mean, labels)

Inputs may be tensors on any device, NumPy arrays or lists; results are floats, or tensors on the CPU. A `Prediction`
stands for its mean. Otherwise two classes take two columns. Probabilities must sum to within 0.02 of 1, which allows
for half precision, and are never renormalised.
`Scores` and `EnsembleScores` take a batch at a time, with the same results however the data is split.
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
