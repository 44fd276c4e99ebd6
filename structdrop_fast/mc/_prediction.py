"""From samples of logits to a prediction, a chunk at a time."""

import dataclasses

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What T samples say about each example. Classes are on axis 1; entropies are in nats.

    Attributes:
        mean: the mean of the samples' probabilities, (B, classes, ...).
        variance: their variance over the samples, divided by T, (B, classes, ...).
        entropy: of the mean, (B, ...).
        mutual_information: that entropy minus the samples' mean entropy (BALD), (B, ...).
        variation_ratio: one minus the largest mean probability, (B, ...).
    """

    mean: Tensor
    variance: Tensor
    entropy: Tensor
    mutual_information: Tensor
    variation_ratio: Tensor


class Moments:
    """Running sums over samples. They are in float64, so that the size of the chunks does not show."""

    def __init__(self, logits: Tensor) -> None:
        if not logits.is_floating_point() or logits.dim() < 3 or logits.shape[2] < 2:
            raise ValueError(
                "classification needs floating-point logits of shape (batch, classes, ...) with two classes or more, "
                f"but the model returned {logits.dtype} of shape {tuple(logits.shape[1:])}; sample() takes any output"
            )
        self._dtype = torch.promote_types(logits.dtype, torch.float32)
        self._count = 0
        self._sum = logits.new_zeros(logits.shape[1:], dtype=torch.float64)
        self._squares = torch.zeros_like(self._sum)
        self._entropies = self._sum.sum(1)

    def add(self, logits: Tensor) -> None:
        probabilities = logits.softmax(2, dtype=self._dtype).double()
        self._count += len(logits)
        self._sum += probabilities.sum(0)
        self._entropies += torch.special.entr(probabilities).sum((0, 2))
        self._squares += probabilities.square_().sum(0)

    def result(self) -> Prediction:
        mean = self._sum / self._count
        variance = (self._squares / self._count - mean.square()).clamp_min(0)
        entropy = torch.special.entr(mean).sum(1)
        information = (entropy - self._entropies / self._count).clamp_min(0)
        return Prediction(*(x.to(self._dtype) for x in (mean, variance, entropy, information, 1 - mean.amax(1))))
