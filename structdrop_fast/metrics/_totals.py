"""The sums over examples from which the metrics follow."""

import torch
from torch import Tensor

from .._keys import check_choice, check_int
from ._inputs import Values, checked_chunks

_MAX_BINS = 10**6


class Totals:
    """Float64 sums over every example added so far. Being sums, they do not depend on how the data is split."""

    def __init__(self, *, bins: int = 20, ignore_index: int | None = None) -> None:
        bins = check_int("bins", bins, 1, _MAX_BINS)
        if ignore_index is not None:
            ignore_index = check_int("ignore_index", ignore_index, -(2**63), 2**63 - 1)
        self.ignore_index = ignore_index
        self.classes: int | None = None
        self.inner_edges = torch.arange(1, bins, dtype=torch.float64, device="cpu") / bins
        self.count, self.correct, self.confidence = self.inner_edges.new_zeros(3, bins)  # each by bin
        self.log_loss = 0.0
        self.squared_error = 0.0

    def add(self, probs: Values, labels: Values) -> "Totals":
        for chunk in checked_chunks(probs, labels, self.ignore_index):
            self._add_chunk(*chunk)
        return self

    def _add_chunk(self, probs: Tensor, labels: Tensor) -> None:
        if self.classes not in (None, probs.shape[1]):
            raise ValueError(f"probs must have {self.classes} classes as before, got {probs.shape[1]}")
        self.classes = probs.shape[1]

        confidence, predicted = probs.max(1)
        index = torch.bucketize(confidence, self.inner_edges)
        self.count.index_add_(0, index, torch.ones_like(confidence))
        self.correct.index_add_(0, index, (predicted == labels).double())
        self.confidence.index_add_(0, index, confidence)

        of_label = probs.gather(1, labels[:, None])
        self.log_loss -= of_label.log().sum().item()
        self.squared_error += probs.scatter(1, labels[:, None], of_label - 1).square_().sum().item()

    def ece(self) -> float:
        # A bin's weight n_k / n times |correct_k / n_k - confidence_k / n_k|: its size cancels.
        return (self.correct - self.confidence).abs().sum().item() / self._examples()

    def nll(self) -> float:
        return self.log_loss / self._examples()

    def brier(self, *, over_classes: str = "sum") -> float:
        check_choice("over_classes", over_classes, ("sum", "mean"))
        score = self.squared_error / self._examples()
        return score / self.classes if over_classes == "mean" and self.classes else score

    def _examples(self) -> float:
        examples = self.count.sum().item()
        if not examples:
            other = "" if self.ignore_index is None else f" other than ignore_index={self.ignore_index}"
            raise ValueError(f"labels must hold at least one label{other}, got none")
        return examples
