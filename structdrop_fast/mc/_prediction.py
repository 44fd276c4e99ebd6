"""What Monte Carlo samples say about each example."""

import dataclasses
import numbers
import statistics

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Prediction:
    """Measures over T samples. Entropies are in nats.

    `mean` and `variance` have the shape of the model's output. The next three lack its axis 1 for classification and
    segmentation, have one value for each label for "multilabel", and are None for regression. The last two have one
    value for each example.

    Attributes:
        mean: of the samples' probabilities or, for regression, of the samples.
        variance: their variance over the samples, divided by T.
        entropy: of the mean.
        mutual_information: that entropy minus the samples' mean entropy (BALD).
        variation_ratio: one minus the mean probability of the likeliest outcome.
        samples: T, in int64. With a tolerance it differs between examples.
        standard_error: of `mean`, the largest over the example's values: sqrt(variance / (T - 1)). Infinite if T is 1.
            This is the formula for independent samples, so it is conservative for stratified masks.
    """

    mean: Tensor
    variance: Tensor
    entropy: Tensor | None = None
    mutual_information: Tensor | None = None
    variation_ratio: Tensor | None = None
    samples: Tensor | None = None
    standard_error: Tensor | None = None

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """For regression, the ends of the central interval that holds `level` of a normal with this mean and variance.

        It shows how far dropout moves the model's output, if that is about normal. It holds no observation noise, so
        it usually covers fewer targets than `level` says.
        """
        if self.entropy is not None:
            raise ValueError("interval() is for task='regression': probabilities are far from normal")
        if not isinstance(level, (float, numbers.Real)) or not 0 < level < 1:
            raise ValueError(f"level must be a number between 0 and 1, got {level!r}")
        radius = self.variance.sqrt() * -statistics.NormalDist().inv_cdf((1 - float(level)) / 2)
        return self.mean - radius, self.mean + radius
