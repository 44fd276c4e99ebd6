"""Error bars from resampling whole images with replacement. An example with one label is an image of one pixel.

A row holds the sums over one image's pixels in one bin of confidence. An image's rows are adjacent. The columns are
(1 in an image's first row, bin, pixels, confidence, outcome, right, log loss, squared error).
"""

import math

import numpy as np
import torch
from torch import Tensor

from .._keys import check_int
from ._results import Estimate


def rows_of(images: Tensor, index: Tensor, values: Tensor, bins: int, previous: int) -> Tensor:
    """The rows for a chunk's `values`, (pixels, 6). The chunk before ended in the image `previous`."""
    cells, cell = (images * bins + index).unique(return_inverse=True)
    first = (cells // bins).diff(prepend=cells.new_tensor([previous])) != 0
    return torch.column_stack([first, cells % bins, values.new_zeros(len(cells), 6).index_add_(0, cell, values)])


def resample(rows: Tensor, resamples: int, seed: int) -> dict[str, np.ndarray]:
    """Each metric on each resample."""
    resamples, generator = check_int("resamples", resamples, 2), np.random.default_rng(check_int("seed", seed, 0))
    first, index, *columns = rows.T.contiguous().numpy()
    image, index, gap = first.cumsum().astype(int) - 1, index.astype(int), columns[2] - columns[1]
    pixels, _, _, *losses = sums = [np.bincount(image, column) for column in columns]
    if len(pixels) == 1 and pixels[0] > 1:
        raise ValueError("bootstrap resamples whole images, the entries of axis 0, so it needs at least 2; got 1")
    order, totals = np.lexsort(sums), np.empty((4, resamples))  # sorted, so the order of batches and ranks cannot show
    for total in totals.T:
        drawn = order[generator.integers(len(order), size=len(order))]
        gaps = np.bincount(index, gap * np.bincount(drawn, minlength=len(order))[image])
        total[:] = np.array([*(loss[drawn].sum() for loss in losses), np.abs(gaps).sum()]) / pixels[drawn].sum()
    return dict(zip(("accuracy", "nll", "brier", "ece"), totals, strict=True))


def estimate(value: float, resampled: np.ndarray, level: float) -> Estimate:
    # An NLL may be infinite, where interpolating or subtracting would give NaN.
    low, high = np.quantile(resampled, [(1 - level) / 2, (1 + level) / 2], method="nearest").tolist()
    spread = float((resampled - resampled[0]).std(ddof=1)) if np.isfinite(resampled).all() else math.inf
    return Estimate(value, spread, low, high)
