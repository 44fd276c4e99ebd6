"""Error bars from resampling the examples with replacement."""

import math

import numpy as np
from torch import Tensor

from .._keys import check_int
from ._bins import bin_of
from ._results import Estimate


def resample(rows: Tensor, bins: int, resamples: int, seed: int) -> dict[str, np.ndarray]:
    """Each metric on each resample. A row is an example's (confidence, outcome, right, log loss, squared error)."""
    resamples = check_int("resamples", resamples, 2)
    generator = np.random.default_rng(check_int("seed", seed, 0))
    rows = rows[np.lexsort(rows.numpy().T)]  # so that the order of batches and ranks does not show
    index = bin_of(rows[:, 0], bins).numpy()
    confidence, outcome, *losses = rows.T.contiguous().numpy()
    gap, count = outcome - confidence, len(rows)
    totals = np.empty((4, resamples))
    for column in totals.T:
        drawn = generator.integers(count, size=count)
        column[:3] = [loss[drawn].sum() for loss in losses]
        column[3] = np.abs(np.bincount(index[drawn], gap[drawn])).sum()
    return dict(zip(("accuracy", "nll", "brier", "ece"), totals / count, strict=True))


def estimate(value: float, resampled: np.ndarray, level: float) -> Estimate:
    # An NLL may be infinite, where interpolating or subtracting would give NaN.
    low, high = np.quantile(resampled, [(1 - level) / 2, (1 + level) / 2], method="nearest").tolist()
    spread = float((resampled - resampled[0]).std(ddof=1)) if np.isfinite(resampled).all() else math.inf
    return Estimate(value, spread, low, high)
