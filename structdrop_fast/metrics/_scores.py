"""The metrics of one predictor's probabilities, streamed."""

import numbers

import torch
from torch import Tensor

from .._keys import check_choice, check_int
from . import _bootstrap
from ._accumulator import Accumulator, Options, Sizes, Sums
from ._bins import bin_edges, bin_of, check_bins, sum_by_bin
from ._inputs import Table, Values, check_ignore_index
from ._results import CalibrationDecomposition, Estimate, Reliability


class Scores(Accumulator):
    """Accumulates batches of probabilities in float64. Each result is as from the function of the same name.

    Args:
        bins: the number of equal bins of confidence.
        positive_class: bin this class's probability against how often it is the label. By default, the largest
            probability against how often it is right.
        ignore_index: a label whose examples are left out.
        keep_examples: keep 40 bytes for each example, which `bootstrap` needs. Otherwise the state does not grow.
    """

    _FORMAT = "structdrop_fast.scores"

    def __init__(
        self,
        *,
        bins: int = 20,
        positive_class: int | None = None,
        ignore_index: int | None = None,
        keep_examples: bool = False,
    ) -> None:
        options = Options(
            bins=check_bins(bins),
            positive_class=None if positive_class is None else check_int("positive_class", positive_class, 0),
            ignore_index=check_ignore_index(ignore_index),
            keep_examples=bool(keep_examples),
        )
        super().__init__(options)

    def update(self, probs: Values, labels: Values) -> "Scores":
        """Add probabilities (N, classes, *space) and their labels (N, *space). Returns this accumulator."""
        chunks = Table("probs", probs).labelled(labels, self._options["ignore_index"])
        self._add(self._summarise(*chunk[:2]) for chunk in chunks)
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
        self._check_examples()
        count, confidence, outcome = self._sums["bins"]
        return Reliability(bin_edges(len(count)), count.long(), confidence / count, outcome / count)

    def calibration_decomposition(self) -> CalibrationDecomposition:
        """The squared calibration error, and the terms that make it up."""
        bins = self.reliability()
        used = bins.count > 0
        weight, forecast, frequency = bins.count[used].double(), bins.confidence[used], bins.accuracy[used]
        weight /= self.examples
        rate = self._sums["bins"][2].sum().item() / self.examples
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
        if not isinstance(level, (float, numbers.Real)) or not 0 < level < 1:
            raise ValueError(f"level must be a number between 0 and 1, got {level!r}")
        brier = self.brier(over_classes=over_classes)
        values = {"accuracy": self.accuracy(), "nll": self.nll(), "brier": brier, "ece": self.ece()}
        resampled = _bootstrap.resample(torch.cat(self._rows), self._options["bins"], resamples, seed)
        resampled["brier"] /= self._divisor(over_classes)
        return {name: _bootstrap.estimate(value, resampled[name], float(level)) for name, value in values.items()}

    def _divisor(self, over_classes: str) -> int:
        return self._sizes["classes"] if check_choice("over_classes", over_classes, ("sum", "mean")) == "mean" else 1

    def _summarise(self, probs: Tensor, labels: Tensor) -> tuple[Sizes, Sums, list[Tensor]]:
        bins, positive = self._options["bins"], self._options["positive_class"]
        confidence, right, log_loss, squared_error = losses(probs, labels)
        outcome = right
        if positive is not None:
            check_int("positive_class", positive, 0, probs.shape[1] - 1)
            confidence, outcome = probs[:, positive], (labels == positive).double()
        binned = torch.stack([torch.ones_like(confidence), confidence, outcome])
        sums = {
            "examples": probs.new_tensor(len(labels)),
            "right": right.sum(),
            "log_loss": log_loss.sum(),
            "squared_error": squared_error.sum(),
            "binary_error": (confidence - outcome).square().sum(),
            "bins": sum_by_bin(binned, bin_of(confidence, bins), bins),
        }
        columns = [confidence, outcome, right, log_loss, squared_error]
        return {"classes": probs.shape[1]}, sums, [torch.stack(columns, 1)] if self._options["keep_examples"] else []


def losses(probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For (..., n, classes): each example's confidence, whether it is right, its log loss and its squared error."""
    confidence, predicted = probs.max(-1)
    index = labels.expand_as(predicted).unsqueeze(-1)
    of_label = probs.gather(-1, index)
    squared_error = probs.scatter(-1, index, of_label - 1).square_().sum(-1)
    return confidence, (predicted == labels).double(), of_label.squeeze(-1).log().abs_(), squared_error
