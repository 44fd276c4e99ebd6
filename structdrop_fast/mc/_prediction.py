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
    """The mean of T samples, and measures of their spread. Indexing gives the `Prediction` of those examples.

        prediction = mc(images)
        labels, unsure = prediction.mean.argmax(1), prediction[prediction.entropy > 1]

    `mean` and `variance` have the shape of the model's output. The next three lack the axis of a softmax's classes,
    and are None for regression. Entropies are in nats. Measures are float32, or float64 if the output is.

    Attributes:
        mean: of the samples' probabilities or, for regression, of the samples.
        variance: their variance over the samples, divided by T.
        entropy: of the mean.
        mutual_information: that entropy minus the samples' mean entropy (BALD).
        variation_ratio: one minus the mean probability of the likeliest outcome.
        samples: T for each example, in int64. With a tolerance it differs between examples.
        standard_error: of `mean`, the largest over the example's values: sqrt(variance / (T - 1)). Infinite if T is 1.
            It overstates the error of stratified masks.
        aleatoric_variance: for "gaussian", the mean of the variances that the samples predict; otherwise None.
        volumes: from `tiled(..., volumes=True)`, (T, batch, classes): each sample's summed probabilities, in voxels.
    """

    mean: Tensor
    variance: Tensor
    entropy: Tensor | None = None
    mutual_information: Tensor | None = None
    variation_ratio: Tensor | None = None
    samples: Tensor | None = None
    standard_error: Tensor | None = None
    aleatoric_variance: Tensor | None = None
    volumes: Tensor | None = None

    __iter__ = None  # or `mean, variance = prediction` would unpack a batch of two

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor | numpy.ndarray) -> "Prediction":
        """These examples: every field, indexed along its axis of examples."""
        if index is None or isinstance(index, (str, tuple, bool)) or getattr(index, "ndim", 1) > 1:
            got = f"shape {tuple(index.shape)}" if isinstance(index, (Tensor, numpy.ndarray)) else repr(index)
            raise IndexError(f"a Prediction takes an index of its examples, on one axis, got {got}; index its fields")
        fields = {name: x for name, x in vars(self).items() if x is not None}
        return Prediction(**{name: x[:, index] if name == "volumes" else x[index] for name, x in fields.items()})

    def to(self, device: torch.device | str | int) -> "Prediction":
        """The same measures on `device`."""
        return _tree.tree_map(lambda x: x if x is None else x.to(device=device), self)

    def interval(self, level: float = 0.95, noise: float | Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For regression, the ends of the central normal interval that holds `level` of new targets.

            low, high = mc(x).interval(0.9, noise=mc(held_out_x).fit_noise(held_out_y))

        `noise` is the targets' standard deviation around the samples. A "gaussian" task predicts it, and needs none.
        With `noise=0`, the interval shows only how far dropout moves the output.
        """
        variance = self._total_variance()
        if not isinstance(level, (float, numbers.Real)) or not 0 < level < 1:
            raise ValueError(f"level must be a number between 0 and 1, got {level!r}")
        if noise is None and self.aleatoric_variance is None:
            raise ValueError(
                "dropout's spread leaves out the targets' noise, so this interval would cover too few of them. Pass "
                "noise=held_out_prediction.fit_noise(held_out_targets), or predict a variance with task='gaussian'"
            )
        std = torch.as_tensor(0 if noise is None else noise, dtype=variance.dtype, device=variance.device)
        sizes = zip(reversed(std.shape), reversed(variance.shape), strict=False)
        if std.dim() > variance.dim() or any(own not in (1, size) for own, size in sizes) or not (std >= 0).all():
            raise ValueError(f"noise must be at least 0, and broadcast to {tuple(variance.shape)}, got {noise!r}")
        radius = (variance + std.square()).sqrt() * -statistics.NormalDist().inv_cdf((1 - float(level)) / 2)
        return self.mean - radius, self.mean + radius

    def fit_noise(self, targets: Tensor | numpy.ndarray, dim: int | tuple[int, ...] = 0) -> Tensor:
        """The `noise` for `interval`: the part of the error on these held-out targets that the variance leaves out.

        There is one for each output value. For maps of (batch, channels, H, W), `dim=(0, 2, 3)` pools the pixels too.
        """
        variance, y = self._total_variance(), torch.as_tensor(targets, device=self.mean.device)
        if y.squeeze().shape != variance.squeeze().shape or not y.numel():  # (N,) beside (N, 1) must not broadcast
            raise ValueError(f"targets must have the mean's shape {tuple(variance.shape)}, got {tuple(y.shape)}")
        excess = (y.reshape(variance.shape).double() - self.mean).square() - variance
        if not excess.isfinite().all():
            raise ValueError("the targets or their predictions hold NaN or infinity; leave those examples out")
        return excess.mean(dim, keepdim=True).clamp_min(0).sqrt().to(variance.dtype)

    def _total_variance(self) -> Tensor:
        if self.entropy is not None:
            raise ValueError("intervals are for task='regression' and 'gaussian': probabilities are far from normal")
        return self.variance if self.aleatoric_variance is None else self.variance + self.aleatoric_variance
