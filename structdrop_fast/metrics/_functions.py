"""The metrics of one set of predictions, as floats."""

from ._inputs import Values
from ._totals import Totals


def ece(probs: Values, labels: Values, bins: int = 20, *, ignore_index: int | None = None) -> float:
    """Expected calibration error: the mean of |accuracy - confidence| over bins, weighted by their sizes.

    An example's confidence is its largest probability. Bin k holds those in (k / bins, (k + 1) / bins].

    Args:
        probs: probabilities, not logits, of shape (N, classes) or (N, classes, *space); a tensor or an array.
        labels: class numbers of shape (N,) or (N, *space).
        bins: the number of equal bins.
        ignore_index: a label whose examples are left out.
    """
    return Totals(bins=bins, ignore_index=ignore_index).add(probs, labels).ece()


def nll(probs: Values, labels: Values, *, ignore_index: int | None = None) -> float:
    """Negative log-likelihood: the mean of -log(the label's probability), in nats. Arguments are as for `ece`.

    Nothing is clipped, so a label with probability 0 makes it infinite.
    """
    return Totals(ignore_index=ignore_index).add(probs, labels).nll()


def brier(probs: Values, labels: Values, *, over_classes: str = "sum", ignore_index: int | None = None) -> float:
    """Brier score: the mean squared distance from the one-hot label, from 0 to 2. Arguments are as for `ece`.

    `over_classes="mean"` divides it by the number of classes.
    """
    return Totals(ignore_index=ignore_index).add(probs, labels).brier(over_classes=over_classes)
