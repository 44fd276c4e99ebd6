"""Temperature scaling: one number that divides the logits, chosen for the lowest NLL on held-out data."""

import math
import numbers
from collections.abc import Callable

from torch import Tensor

from .._warn import warn
from ._inputs import SUM_TOLERANCE, Table, Values, check_ignore_index, no_examples

_LIMIT = 1000.0  # of the temperature and of its inverse
_HINT = "logits look like probabilities: none is negative, and each example's sum to 1; pass their logarithm"


def fit_temperature(logits: Values, labels: Values, *, ignore_index: int | None = None) -> float:
    """The temperature, from 0.001 to 1000, with the lowest NLL. Fit it on validation data, never on the test set.

    If no example is wrong, the NLL falls for ever as the temperature does; then it warns and returns 1.

    It also warns if the best lies beyond that range. For a binary model's one logit z, pass the two columns (0, z).

    Args:
        logits: (N, classes) or (N, classes, *space). For an ensemble, the logarithm of its mean probabilities.
        labels: class numbers of shape (N,) or (N, *space).
        ignore_index: a label whose examples are left out.
    """
    table, ignore_index = Table("logits", logits, logits=True), check_ignore_index(ignore_index)
    like_probs, any_wrong = [], False
    for chunk, label_chunk in table.labelled(labels, ignore_index):
        of_label = chunk.gather(1, label_chunk[:, None])
        if of_label.isinf().any():
            raise ValueError("a label has a logit of -inf, so the NLL is infinite at every temperature")
        like_probs.append(_like_probs(chunk))
        any_wrong |= bool((chunk > of_label).any())
    if not like_probs:
        raise no_examples(ignore_index)
    if all(like_probs):
        raise ValueError(_HINT)
    if not any_wrong:
        warn("no example is wrong, so no temperature is best, and 1 is returned; fit on more data, unseen in training")
        return 1.0

    def derivatives(scale: float) -> tuple[float, float]:
        # In s = 1 / temperature the NLL is convex: its slope is E[z] - z_label, and its curvature Var(z).
        slope = curvature = 0.0
        for chunk, label_chunk in table.labelled(labels, ignore_index):
            margins = chunk - chunk.gather(1, label_chunk[:, None])
            probs = (scale * margins).softmax(1)
            margins.masked_fill_(probs == 0, 0)
            mean = (probs * margins).sum(1, keepdim=True)
            slope += mean.sum().item()
            curvature += (probs * (margins - mean).square_()).sum().item()
        return slope, curvature

    for scale, sign in ((1 / _LIMIT, 1), (_LIMIT, -1)):
        if sign * derivatives(scale)[0] >= 0:
            cause = "no better than chance, or huge" if sign > 0 else "tiny"
            warn(f"the best temperature lies beyond {1 / scale:g}, which is returned; the logits are {cause}")
            return 1 / scale
    return 1 / _root(derivatives, 1 / _LIMIT, _LIMIT)


def apply_temperature(logits: Values, temperature: float) -> Tensor:
    """The probabilities softmax(logits / temperature) over axis 1, in float64 on the CPU."""
    temperature = check_temperature(temperature)
    like_probs = []

    def scaled(chunk: Tensor) -> Tensor:
        like_probs.append(_like_probs(chunk))
        return ((chunk - chunk.amax(1, keepdim=True)) / temperature).softmax(1)

    table = Table("logits", logits, logits=True)
    probs = table.map(scaled, table.classes).movedim(-1, 1)
    if like_probs and all(like_probs):  # no error, since a few true logits may look so by chance
        warn(_HINT)
    return probs


def check_temperature(temperature: object) -> float:
    if isinstance(temperature, bool) or not isinstance(temperature, (float, int, numbers.Real)):
        raise TypeError(f"temperature must be a number, got {temperature!r}")
    if not 0 < float(temperature) < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")
    return float(temperature)


def _like_probs(values: Tensor) -> bool:
    return bool(values.min() >= 0 and (values.sum(1) - 1).abs().max() <= SUM_TOLERANCE)


def _root(function: Callable[[float], tuple[float, float]], low: float, high: float) -> float:
    """Newton's method on a rising function that gives its value and slope; it bisects when a step gains little."""
    x, last_step = 1.0, math.inf
    while high - low > 1e-12 * low:
        value, slope = function(x)
        low, high = (x, high) if value < 0 else (low, x)
        step = value / slope if slope else math.inf
        if abs(step) <= 1e-10 * x:
            return x - step
        if not low < x - step < high or abs(step) > last_step / 2:
            step = x - math.sqrt(low * high)
        x, last_step = x - step, abs(step)
    return x
