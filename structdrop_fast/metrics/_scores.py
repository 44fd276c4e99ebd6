"""The metrics of one predictor's probabilities, streamed."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._keys import check_choice, check_int
from . import _bootstrap
from ._accumulator import Accumulator, Options, Part
from ._inputs import Probs, Rows, Table, Values, check_ignore_index, check_level
from ._results import CalibrationDecomposition, Estimate, Reliability

MOST_BINS = 10**6


class Scores(Accumulator):
    """Accumulates batches of probabilities in float64. Each result is as from the function of the same name.

        ece = sd.metrics.Scores().update(probs, labels).update(more_probs, more_labels).ece()

    Args:
        bins: the number of equal bins of confidence.
        positive_class: bin this class's probability against how often it is the label. By default, the largest
            probability against how often it is right.
        ignore_index: a label whose examples are left out.
        keep_examples: keep sums for each example or image, which `bootstrap` needs. Otherwise the state does not grow.
    """

    _FORMAT = "structdrop_fast.scores"
    _VERSION = 2

    def __init__(
        self,
        *,
        bins: int = 20,
        positive_class: int | None = None,
        ignore_index: int | None = None,
        keep_examples: bool = False,
    ) -> None:
        options = Options(
            bins=check_int("bins", bins, 1, MOST_BINS),
            positive_class=None if positive_class is None else check_int("positive_class", positive_class, 0),
            ignore_index=check_ignore_index(ignore_index),
            keep_examples=bool(keep_examples),
        )
        super().__init__(options)

    def update(self, probs: Probs, labels: Values, *, class_axis: int = 1) -> "Scores":
        """Add probabilities and their labels, as `ece` takes them. Returns this accumulator."""
        self._add(self._summarise(Table("probs", probs, class_axis).labelled(labels, self._options["ignore_index"])))
        return self

    def accuracy(self) -> float:
        """The share of examples whose likeliest class is the label."""
        return self._mean("right").item()

    def nll(self) -> float:
        """The mean of -log(the label's probability), in nats."""
        return self._mean("log_loss").item()

    def brier(self, *, over_classes: str = "sum") -> float:
        """The mean squared distance from the one-hot label, as a "sum" or a "mean" over classes."""
        return self._mean("squared_error").item() / self._divisor(over_classes)

    def ece(self) -> float:
        """The mean of |accuracy - confidence| over bins, weighted by their sizes."""
        # A bin's weight n_k / n times |correct_k / n_k - confidence_k / n_k|: its size cancels.
        _, confidence, outcome = self._mean("bins")
        return (outcome - confidence).abs().sum().item()

    def reliability(self) -> Reliability:
        """Each bin's size, confidence and accuracy."""
        count, confidence, outcome = self._sum("bins")
        return Reliability(bin_edges(len(count)), count.long(), confidence / count, outcome / count)

    def calibration_decomposition(self) -> CalibrationDecomposition:
        """The squared calibration error, and the terms that make it up."""
        bins = self.reliability()
        used = bins.count > 0
        forecast, frequency = bins.confidence[used], bins.accuracy[used]
        weight, rate = self._mean("bins")[0, used], self._sum("bins")[2].sum().item() / self.examples
        calibration = (weight @ (frequency - forecast).square()).item()
        resolution = (weight @ (frequency - rate).square()).item()
        error, variance = self._mean("binary_error").item(), rate * (1 - rate)
        within = error + resolution - variance - calibration
        return CalibrationDecomposition(calibration, error, resolution, variance, within)

    def bootstrap(
        self, *, resamples: int = 1000, level: float = 0.95, seed: int = 0, over_classes: str = "sum"
    ) -> dict[str, Estimate]:
        """Error bars for "accuracy", "nll", "brier" and "ece". It needs `keep_examples=True`."""
        if not self._options["keep_examples"]:
            raise ValueError("bootstrap resamples the examples, so it needs Scores(keep_examples=True)")
        level, brier = check_level(level), self.brier(over_classes=over_classes)
        values = {"accuracy": self.accuracy(), "nll": self.nll(), "brier": brier, "ece": self.ece()}
        resampled = _bootstrap.resample(torch.cat(self._rows), resamples, seed)
        resampled["brier"] /= self._divisor(over_classes)
        return {name: _bootstrap.estimate(value, resampled[name], level) for name, value in values.items()}

    def _divisor(self, over_classes: str) -> int:
        return self._sizes["classes"] if check_choice("over_classes", over_classes, ("sum", "mean")) == "mean" else 1

    def _summarise(self, chunks: Iterable[Rows]) -> Iterator[Part]:
        bins, positive, keep = self._options["bins"], self._options["positive_class"], self._options["keep_examples"]
        previous = -1
        for probs, labels, images, *_ in chunks:
            confidence, right, log_loss, squared_error = losses(probs, labels)
            outcome = right
            if positive is not None:
                check_int("positive_class", positive, 0, probs.shape[1] - 1)
                confidence, outcome = probs[:, positive], (labels == positive).double()
            values = [torch.ones_like(right), confidence, outcome, right, log_loss, squared_error]
            index = bin_of(confidence, bins)
            sums = {"examples": values[0], "right": right, "log_loss": log_loss, "squared_error": squared_error}
            sums = {name: x.sum() for name, x in {**sums, "binary_error": (confidence - outcome).square()}.items()}
            sums["bins"] = sum_by_bin(torch.stack(values[:3]), index, bins)
            rows = [_bootstrap.rows_of(images, index, torch.stack(values, 1), bins, previous)] if keep else []
            previous = int(images[-1])
            yield {"classes": probs.shape[1]}, sums, rows


def losses(probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For (..., n, classes): each example's confidence, whether it is right, its log loss and its squared error."""
    confidence, predicted = probs.max(-1)
    index = labels.expand_as(predicted).unsqueeze(-1)
    of_label = probs.gather(-1, index)
    squared_error = probs.scatter(-1, index, of_label - 1).square_().sum(-1)
    return confidence, (predicted == labels).double(), of_label.squeeze(-1).log().abs_(), squared_error


def bin_edges(bins: int) -> Tensor:
    return torch.arange(bins + 1, dtype=torch.float64, device="cpu") / bins


def bin_of(confidence: Tensor, bins: int) -> Tensor:
    """Bin k holds (k / bins, (k + 1) / bins], and the first holds 0 too."""
    return torch.bucketize(confidence.contiguous(), bin_edges(bins)[1:-1])


def sum_by_bin(values: Tensor, index: Tensor, bins: int) -> Tensor:
    """Sums (..., n) into (..., bins)."""
    return values.new_zeros(*values.shape[:-1], bins).scatter_add_(-1, index.expand_as(values), values)
