"""The measures of an ensemble's members, streamed."""

import torch
from torch import Tensor

from .._keys import check_choice, check_int
from ._accumulator import Accumulator, Options, Part, Sums
from ._inputs import Table, Values, check_ignore_index, regression_chunks
from ._results import AmbiguityDecomposition, MemberCorrelation, MemberCurves
from ._scores import MOST_BINS, bin_of, losses, sum_by_bin
from ._uncertainty import entropy_of, information_of, mean_of


class EnsembleScores(Accumulator):
    """Accumulates batches of all members' predictions in float64. Each result is as from the function of that name.

        kappa = sd.metrics.EnsembleScores().update(mc.sample(x).softmax(2), labels).interrater_agreement()

    Args:
        task: "classification" for probabilities (T, N, classes, *space) and labels (N, *space), or "regression" for
            values (T, N, ...) and targets (N, ...).
        bins: the number of equal bins for the curve of ECE.
        orders: the curves are the mean over this many rotations of the members' order, or over all T if T is less.
        ignore_index: a label whose examples are left out.
    """

    _FORMAT = "structdrop_fast.ensemble_scores"

    def __init__(
        self, *, task: str = "classification", bins: int = 20, orders: int = 1, ignore_index: int | None = None
    ) -> None:
        options = Options(
            task=check_choice("task", task, ("classification", "regression")),
            bins=check_int("bins", bins, 1, MOST_BINS),
            orders=check_int("orders", orders, 1),
            ignore_index=check_ignore_index(ignore_index),
        )
        super().__init__(options)
        self._classifies = task == "classification"
        if ignore_index is not None and not self._classifies:
            raise ValueError(f"ignore_index is for task='classification', got {ignore_index} for regression")

    def update(self, members: Values, targets: Values, *, class_axis: int = 1) -> "EnsembleScores":
        """Add a batch: the same members each time, in the same order. Returns this accumulator."""
        ignored, classifies = self._options["ignore_index"], self._classifies
        chunks = Table("members", members, class_axis, members=True).labelled(targets, ignored) if classifies else None
        self._add(self._summarise(*chunk[:2]) for chunk in chunks or regression_chunks(members, targets))
        return self

    def entropy(self) -> float:
        """The mean over examples of the entropy of the members' mean."""
        return self._of_classes("entropy")

    def mutual_information(self) -> float:
        """The mean over examples of that entropy minus the members' mean entropy."""
        return self._of_classes("mutual_information")

    def variation_ratio(self) -> float:
        """The mean over examples of one minus the largest mean probability."""
        return self._of_classes("variation_ratio")

    def interrater_agreement(self) -> float:
        """Fleiss' kappa of which members are right on each example."""
        disagreement = self._of_classes("interrater_agreement")
        count = self._several("interrater_agreement")
        accuracy = self._mean("right").item() / count
        # kappa = 1 - (1/T) sum_k r_k (T - r_k) / (n (T - 1) a (1 - a)). With a = 0 or 1, nobody disagrees.
        return 1 - disagreement / (count * (count - 1) * accuracy * (1 - accuracy)) if disagreement else 1.0

    def ambiguity_decomposition(self) -> AmbiguityDecomposition:
        """The squared error of the members' mean, as their own error minus their spread."""
        error, ambiguity = self._mean("ensemble_error").item(), self._mean("ambiguity").item()
        return AmbiguityDecomposition(error, error + ambiguity, ambiguity)

    def member_correlation(self) -> MemberCorrelation:
        """The correlation of the members' errors, which predicts the error of any number of them."""
        parts = self.ambiguity_decomposition()
        count = self._several("member_correlation")
        # The law at B = T gives ambiguity = (1 - rho) sigma^2 (T - 1) / T, so no T x T matrix is needed.
        independent = parts.ambiguity / parts.member_error * count / (count - 1) if parts.ambiguity else 0.0
        return MemberCorrelation(parts.member_error, 1 - independent)

    def member_curves(self) -> MemberCurves:
        """The metrics of the mean of the first 1, 2, ... T members."""
        error = self._mean("curve_error").mean(0)
        members = torch.arange(1, len(error) + 1, device="cpu")
        if not self._classifies:
            return MemberCurves(members, error)
        accuracy, nll = self._mean("curve_right").mean(0), self._mean("curve_log_loss").mean(0)
        return MemberCurves(members, error, accuracy, nll, self._mean("curve_gaps").abs().sum(2).mean(0))

    def _of_classes(self, name: str) -> float:
        if not self._classifies:
            raise ValueError(f"{name} is for task='classification', and this accumulator is for regression")
        return self._mean(name).item()

    def _several(self, name: str) -> int:
        if self._sizes["members"] < 2:
            raise ValueError(f"{name} compares members, so it needs at least 2, got 1")
        return self._sizes["members"]

    def _summarise(self, members: Tensor, targets: Tensor) -> Part:
        count, examples, classes = members.shape
        mean = mean_of(members)
        sums = {"examples": mean.new_tensor(examples), "ambiguity": (members - mean).square_().sum() / count}
        if self._classifies:
            confidence, _, _, errors = losses(mean, targets)
            right = (members.argmax(2) == targets).sum(0).double()
            sums |= {
                "ensemble_error": errors.sum(),
                "entropy": entropy_of(mean).sum(),
                "mutual_information": information_of(members).sum(),
                "variation_ratio": (1 - confidence).sum(),
                "right": right.sum(),
                "interrater_agreement": (right * (count - right)).sum(),
            }
        else:
            sums["ensemble_error"] = (mean - targets).square_().sum()
        orders = min(self._options["orders"], count)
        curves = [self._curves(members.roll(-(order * count // orders), 0), targets) for order in range(orders)]
        sums |= {name: torch.stack([curve[name] for curve in curves]) for name in curves[0]}
        return {"members": count, "classes": classes}, sums, []

    def _curves(self, members: Tensor, targets: Tensor) -> Sums:
        sizes = torch.arange(1, len(members) + 1, dtype=torch.float64, device="cpu")
        means = members.cumsum(0).div_(sizes[:, None, None])
        if not self._classifies:
            return {"curve_error": (means - targets).square_().sum((1, 2))}
        bins = self._options["bins"]
        confidence, right, log_loss, errors = losses(means, targets)
        return {
            "curve_error": errors.sum(1),
            "curve_right": right.sum(1),
            "curve_log_loss": log_loss.sum(1),
            "curve_gaps": sum_by_bin(right - confidence, bin_of(confidence, bins), bins),
        }
