"""A candidate's samples so far, the temperature that suits them, and how they compare with another's."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ... import metrics
from ...metrics._temperature import COLDEST, minimize_nll


class Figures(NamedTuple):
    examples: int
    accuracy: float
    nll: float
    ece: float
    auroc: float  # of the entropy as a sign of an error; NaN if none is wrong, or all are


class Gap(NamedTuple):
    """How much higher one NLL is than another on the same examples."""

    value: float
    error: float  # standard error

    def plus(self, errors: float) -> float:
        return self.value + errors * self.error


@dataclasses.dataclass
class Samples:
    """Logits (T, positions, classes), with each position's label and the number of its example."""

    logits: Tensor
    labels: Tensor
    owners: Tensor

    def log_probs(self, temperature: float) -> Tensor:
        return (self.logits / temperature).log_softmax(2).logsumexp(0) - math.log(len(self.logits))

    def losses(self, temperature: float) -> Tensor:
        each = (self.logits / temperature).log_softmax(2)[:, torch.arange(len(self.labels), device="cpu"), self.labels]
        return math.log(len(self.logits)) - each.double().logsumexp(0)

    def best_temperature(self, scaled: float = 0.0) -> float:
        """To three digits. If nothing is wrong, no temperature is best, so it is 1 or `scaled`.

        It is at least half of `scaled`, the plain model's. Colder samples are votes, which look good until a label gets
        none: a loss too rare for a standard error to foresee.
        """
        if torch.equal(self.log_probs(1).argmax(1), self.labels):
            return max(1.0, scaled)
        best = minimize_nll(lambda: [(self.logits, self.labels)], max(COLDEST, scaled / 2), precision=1e-3)
        return float(f"{best:.3g}")

    def figures(self, temperature: float) -> Figures:
        probs = self.log_probs(temperature).double().softmax(1)
        wrong = probs.argmax(1) != self.labels
        auroc = metrics.auroc(metrics.entropy(probs), wrong) if wrong.any() and not wrong.all() else math.nan
        nll, ece = float(self.losses(temperature).mean()), metrics.ece(probs, self.labels)
        return Figures(len(self.owners.unique()), 1 - float(wrong.double().mean()), nll, ece, auroc)

    def gap(self, losses: Tensor, others: Tensor) -> Gap:
        """The pixels of an image are not independent, so the error counts examples. One example bounds nothing."""
        differences = losses - others
        sums = torch.bincount(self.owners.unique(return_inverse=True)[1], differences - differences.mean())
        variance = float(sums.square().sum()) * len(sums) / (len(sums) - 1) if len(sums) > 1 else math.inf
        return Gap(float(differences.mean()), math.sqrt(variance) / len(differences))
