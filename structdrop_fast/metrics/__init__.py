"""How good predicted probabilities are, how unsure, and how diverse the members of an ensemble."""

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
