"""The metrics of one set of predictions, in one call."""

from ._inputs import Probs, Values
from ._results import CalibrationDecomposition, Estimate, Reliability
from ._scores import Scores


def ece(probs: Probs, labels: Values, bins: int = 20, *, ignore_index: int | None = None, class_axis: int = 1) -> float:
    """Expected calibration error: the mean of |accuracy - confidence| over bins, weighted by their sizes.

    An example's confidence is its largest probability. Bin k holds those in (k / bins, (k + 1) / bins].

    Args:
        probs: probabilities, not logits, of shape (N, classes) or (N, classes, *space); or a `Prediction`.
        labels: class numbers of shape (N,), (N, *space) or (N, 1, *space); for tokens also a list of sequences.
        bins: the number of equal bins.
        ignore_index: a label whose examples are left out. So is padding: a token or pixel whose label is -100, or
            whose probabilities are all 0.
        class_axis: where the classes are: -1 for tokens, (N, length, classes). A `Prediction` shows its own.
    """
    return Scores(bins=bins, ignore_index=ignore_index).update(probs, labels, class_axis=class_axis).ece()


def nll(probs: Probs, labels: Values, *, ignore_index: int | None = None, class_axis: int = 1) -> float:
    """Negative log-likelihood: the mean of -log(the label's probability), in nats. Arguments are as for `ece`.

    Nothing is clipped, so a label with probability 0 makes it infinite.
    """
    return Scores(ignore_index=ignore_index).update(probs, labels, class_axis=class_axis).nll()


def brier(
    probs: Probs, labels: Values, *, over_classes: str = "sum", ignore_index: int | None = None, class_axis: int = 1
) -> float:
    """Brier score: the mean squared distance from the one-hot label, from 0 to 2. Arguments are as for `ece`.

    `over_classes="mean"` divides it by the number of classes.
    """
    return (
        Scores(ignore_index=ignore_index).update(probs, labels, class_axis=class_axis).brier(over_classes=over_classes)
    )


def accuracy(probs: Probs, labels: Values, *, ignore_index: int | None = None, class_axis: int = 1) -> float:
    """The share of examples whose likeliest class is the label; the first wins a tie. Arguments are as for `ece`."""
    return Scores(ignore_index=ignore_index).update(probs, labels, class_axis=class_axis).accuracy()


def reliability(
    probs: Probs,
    labels: Values,
    *,
    bins: int = 20,
    positive_class: int | None = None,
    ignore_index: int | None = None,
    class_axis: int = 1,
) -> Reliability:
    """The size, confidence and accuracy of each of the bins of `ece`, which has the same arguments.

    With `positive_class`, confidence is that class's probability, and accuracy is how often it is the label.
    """
    scores = Scores(bins=bins, positive_class=positive_class, ignore_index=ignore_index)
    return scores.update(probs, labels, class_axis=class_axis).reliability()


def calibration_decomposition(
    probs: Probs,
    labels: Values,
    *,
    bins: int = 20,
    positive_class: int | None = None,
    ignore_index: int | None = None,
    class_axis: int = 1,
) -> CalibrationDecomposition:
    """E[(E[y|H] - H)^2] = MSE(H) + Var(E[y|H]) - Var(y), over the bins of `reliability`, which has the same arguments.

    H is the confidence, and y says whether the prediction is right or, with `positive_class`, the label is that class.
    """
    scores = Scores(bins=bins, positive_class=positive_class, ignore_index=ignore_index)
    return scores.update(probs, labels, class_axis=class_axis).calibration_decomposition()


def bootstrap(
    probs: Probs,
    labels: Values,
    *,
    resamples: int = 1000,
    level: float = 0.95,
    seed: int = 0,
    bins: int = 20,
    over_classes: str = "sum",
    ignore_index: int | None = None,
    class_axis: int = 1,
) -> dict[str, Estimate]:
    """Error bars for "accuracy", "nll", "brier" and "ece", from resampling axis 0: examples, or whole images.

        error = bootstrap(probs, labels)["ece"].standard_error

    The interval holds the central `level` of the resamples. The result depends on `seed`, and not on the examples'
    order or on a global generator. Other arguments are as for `ece` and `brier`.
    """
    scores = Scores(bins=bins, ignore_index=ignore_index, keep_examples=True).update(
        probs, labels, class_axis=class_axis
    )
    return scores.bootstrap(resamples=resamples, level=level, seed=seed, over_classes=over_classes)
