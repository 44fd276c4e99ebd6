"""Monte Carlo inference: capture a model, plan it, run the plan in chunks, and reduce the samples."""

from ._monte_carlo import MonteCarlo
from ._prediction import Prediction
from ._stores import load_prediction

__all__ = ["MonteCarlo", "Prediction", "load_prediction"]
