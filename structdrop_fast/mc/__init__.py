"""Monte Carlo inference: capture a model, plan it, run the plan in chunks, and reduce the samples."""

from ._acquire import acquire
from ._dataset.stores import load_prediction
from ._deep_ensemble import DeepEnsemble
from ._monte_carlo import MonteCarlo
from ._prediction import Prediction
from ._tune.tune import tune

__all__ = ["DeepEnsemble", "MonteCarlo", "Prediction", "acquire", "load_prediction", "tune"]
