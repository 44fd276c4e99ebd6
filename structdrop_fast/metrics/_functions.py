"""The metrics of one set of predictions, in one call."""

from ._inputs import Values
from ._results import CalibrationDecomposition, Estimate, Reliability
from ._scores import Scores


def ece(probs: Values, labels: Values, bins: int = 20, *, ignore_index: int | None = None) -> float:
    """Expected calibration error: the mean of |accuracy - confidence| over bins, weighted by their sizes.

    An example's confidence is its largest probability. Bin k holds those in (k / bins, (k + 1) / bins].

    Args:
        probs: probabilities, not logits, of shape (N, classes) or (N, classes, *space); a tensor or an array.
        labels: class numbers of shape (N,) or (N, *space).
        bins: the number of equal bins.
        ignore_index: a label whose examples are left out.
    """
    return Scores(bins=bins, ignore_index=ignore_index).update(probs, labels).ece()


def nll(probs: Values, labels: Values, *, ignore_index: int | None = None) -> float:
    """Negative log-likelihood: the mean of -log(the label's probability), in nats. Arguments are as for `ece`.

    Nothing is clipped, so a label with probability 0 makes it infinite.
    """
    return Scores(ignore_index=ignore_index).update(probs, labels).nll()


def brier(probs: Values, labels: Values, *, over_classes: str = "sum", ignore_index: int | None = None) -> float:
    """Brier score: the mean squared distance from the one-hot label, from 0 to 2. Arguments are as for `ece`.

    `over_classes="mean"` divides it by the number of classes.
    """
    return Scores(ignore_index=ignore_index).update(probs, labels).brier(over_classes=over_classes)


def accuracy(probs: Values, labels: Values, *, ignore_index: int | None = None) -> float:
    """The share of examples whose likeliest class is the label; the first wins a tie. Arguments are as for `ece`."""
    return Scores(ignore_index=ignore_index).update(probs, labels).accuracy()


def reliability(
    probs: Values, labels: Values, *, bins: int = 20, positive_class: int | None = None, ignore_index: int | None = None
) -> Reliability:
    """The size, confidence and accuracy of each of the bins of `ece`, which has the same arguments.

    With `positive_class`, confidence is that class's probability, and accuracy is how often it is the label.
    """
    scores = Scores(bins=bins, positive_class=positive_class, ignore_index=ignore_index)
    return scores.update(probs, labels).reliability()


def calibration_decomposition(
    probs: Values, labels: Values, *, bins: int = 20, positive_class: int | None = None, ignore_index: int | None = None
) -> CalibrationDecomposition:
    """E[(E[y|H] - H)^2] = MSE(H) + Var(E[y|H]) - Var(y), over the bins of `reliability`, which has the same arguments.

    H is the confidence, and y says whether the prediction is right or, with `positive_class`, the label is that class.
    """
    scores = Scores(bins=bins, positive_class=positive_class, ignore_index=ignore_index)
    return scores.update(probs, labels).calibration_decomposition()


def bootstrap(
    probs: Values,
    labels: Values,
    *,
    resamples: int = 1000,
    level: float = 0.95,
    seed: int = 0,
    bins: int = 20,
    over_classes: str = "sum",
    ignore_index: int | None = None,
) -> dict[str, Estimate]:
    """Error bars for "accuracy", "nll", "brier" and "ece", from resampling axis 0: examples, or whole images.

        error = bootstrap(probs, labels)["ece"].standard_error

    The interval holds the central `level` of the resamples. The result depends on `seed`, and not on the examples'
    order or on a global generator. Other arguments are as for `ece` and `brier`.
    """
    scores = Scores(bins=bins, ignore_index=ignore_index, keep_examples=True).update(probs, labels)
    return scores.bootstrap(resamples=resamples, level=level, seed=seed, over_classes=over_classes)
