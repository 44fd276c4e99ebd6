"""How good predicted probabilities are."""

from ._functions import brier, ece, nll

__all__ = ["brier", "ece", "nll"]
