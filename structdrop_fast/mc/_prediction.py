"""What Monte Carlo samples say about each example."""

import dataclasses
import numbers
import statistics
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from .. import _tree


@dataclasses.dataclass(unsafe_hash=True)  # not frozen: Lightning maps over a dataclass by setting a copy's fields
class Prediction:
    """Measures over T samples. Entropies are in nats.

    `mean` and `variance` have the shape of the model's output. The next three lack its class axis for classification
    and segmentation, have one value for each label for "multilabel", and are None for regression. `samples` and
    `standard_error` have one value for each example. "gaussian" counts as a regression of the predicted mean.

    Indexing gives the `Prediction` of those examples, and an integer drops the axis. Measures are float32, or float64
    if the output is. They are summed in float64, as deviations from the running mean, so a regression far from 0 keeps
    its variance. An infinite regression output gives NaN. In float32, a mutual information under about 1e-7 times the
    entropy is rounding.

    Attributes:
        mean: of the samples' probabilities or, for regression, of the samples.
        variance: their variance over the samples, divided by T.
        entropy: of the mean.
        mutual_information: that entropy minus the samples' mean entropy (BALD).
        variation_ratio: one minus the mean probability of the likeliest outcome.
        samples: T, in int64. With a tolerance it differs between examples.
        standard_error: of `mean`, the largest over the example's values: sqrt(variance / (T - 1)). Infinite if T is 1.
            This is the formula for independent samples, so it is conservative for stratified masks.
        aleatoric_variance: for "gaussian", the mean of the variances that the samples predict; otherwise None.
    """

    mean: Tensor
    variance: Tensor
    entropy: Tensor | None = None
    mutual_information: Tensor | None = None
    variation_ratio: Tensor | None = None
    samples: Tensor | None = None
    standard_error: Tensor | None = None
    aleatoric_variance: Tensor | None = None

    __iter__ = None  # or `mean, variance = prediction` would unpack a batch of two

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor | numpy.ndarray) -> "Prediction":
        """These examples: every field, indexed along axis 0."""
        if index is None or isinstance(index, (str, tuple, bool)) or getattr(index, "ndim", 1) > 1:
            got = f"shape {tuple(index.shape)}" if isinstance(index, (Tensor, numpy.ndarray)) else repr(index)
            raise IndexError(f"a Prediction takes an index of its examples, on one axis, got {got}; index its fields")
        return _tree.tree_map(lambda x: x if x is None else x[index], self)

    def to(self, device: torch.device | str | int) -> "Prediction":
        """The same measures on `device`."""
        return _tree.tree_map(lambda x: x if x is None else x.to(device=device), self)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """For regression, the ends of the central interval that holds `level` of a normal with this mean and variance.

        For "gaussian" the variance is `variance + aleatoric_variance`. For "regression" it holds no observation noise:
        it shows how far dropout moves the model's output, and usually covers fewer targets than `level` says.
        """
        if self.entropy is not None:
            raise ValueError("interval() is for task='regression' and 'gaussian': probabilities are far from normal")
        if not isinstance(level, (float, numbers.Real)) or not 0 < level < 1:
            raise ValueError(f"level must be a number between 0 and 1, got {level!r}")
        variance = self.variance if self.aleatoric_variance is None else self.variance + self.aleatoric_variance
        radius = variance.sqrt() * -statistics.NormalDist().inv_cdf((1 - float(level)) / 2)
        return self.mean - radius, self.mean + radius
