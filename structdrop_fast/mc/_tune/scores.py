"""A candidate's samples so far, the temperature that suits them, and how they compare with another's."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ... import metrics

_GOLDEN = (math.sqrt(5) - 1) / 2
_COLDEST, _HOTTEST = 0.001, 1000.0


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
        """By golden section, to three digits. If nothing is wrong, no temperature is best, so it is 1 or `scaled`.

        It is at least half of `scaled`, the plain model's. Colder samples are votes, which look good until a label gets
        none: a loss too rare for a standard error to foresee.
        """
        if torch.equal(self.log_probs(1).argmax(1), self.labels):
            return max(1.0, scaled)

        def nll(log_temperature: float) -> float:
            return float(self.losses(math.exp(log_temperature)).mean())

        start, end = math.log(max(_COLDEST, scaled / 2)), math.log(_HOTTEST)
        best = start + _GOLDEN * (end - start)
        lowest = nll(best)
        while abs(end - start) > 0.005:
            other = end - _GOLDEN * (end - start)
            if (value := nll(other)) < lowest:
                end, best, lowest = best, other, value
            else:
                start, end = end, other
        return float(f"{math.exp(best):.3g}")

    def figures(self, temperature: float) -> Figures:
        probs = self.log_probs(temperature).double().softmax(1)
        wrong = probs.argmax(1) != self.labels
        auroc = metrics.auroc(metrics.entropy(probs), wrong) if wrong.any() and not wrong.all() else math.nan
        nll, ece = float(self.losses(temperature).mean()), metrics.ece(probs, self.labels)
        return Figures(len(self.owners.unique()), 1 - float(wrong.double().mean()), nll, ece, auroc)

    def gap(self, losses: Tensor, others: Tensor) -> Gap:
        """The pixels of an image are not independent, so the error counts examples."""
        differences = losses - others
        _, examples = self.owners.unique(return_inverse=True)
        sums = torch.bincount(examples, differences - differences.mean())
        error = sums.square().sum() * len(sums) / max(1, len(sums) - 1)
        return Gap(float(differences.mean()), float(error.sqrt() / len(differences)))
