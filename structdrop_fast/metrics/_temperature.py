"""Temperature scaling: one number that divides the logits, chosen for the lowest NLL on held-out data."""

import math
import numbers
from collections.abc import Callable, Iterable

from torch import Tensor

from .._warn import warn
from ._inputs import SUM_TOLERANCE, Table, Values, no_examples

COLDEST, HOTTEST = 0.001, 1000.0


def fit_temperature(logits: Values, labels: Values, *, ignore_index: int | None = None, class_axis: int = 1) -> float:
    """The temperature, from 0.001 to 1000, with the lowest NLL. Fit it on validation data, never on the test set.

        probs = apply_temperature(test_logits, fit_temperature(validation_logits, validation_labels))

    Args:
        logits: (N, classes) or (N, classes, *space). For an ensemble, the logarithm of its mean probabilities.
        labels: class numbers of shape (N,) or (N, *space).
        ignore_index: a label whose examples are left out.
        class_axis: where the classes are.
    """
    table, wrong = Table("logits", logits, class_axis, kind="logits"), []

    def chunks() -> Iterable[tuple[Tensor, Tensor]]:
        return ((chunk[None], label) for chunk, label, *_ in table.labelled(labels, ignore_index))

    for (chunk,), label in chunks():
        of_label = chunk.gather(1, label[:, None])
        if of_label.isinf().any():
            raise ValueError("a label has a logit of -inf, so the NLL is infinite at every temperature")
        wrong.append(bool((chunk > of_label).any()))
    if not wrong:
        raise no_examples(ignore_index)
    _refuse_probabilities(chunk for (chunk,), _ in chunks())
    if not any(wrong):
        warn("no example is wrong, so no temperature is best, and 1 is returned; fit on more data, unseen in training")
        return 1.0
    if (best := minimize_nll(chunks)) in (COLDEST, HOTTEST):
        cause = "tiny" if best == COLDEST else "no better than chance, or huge"
        warn(f"the best temperature lies beyond {best:g}, which is returned; the logits are {cause}")
    return best


def apply_temperature(logits: Values, temperature: float, *, class_axis: int = 1) -> Tensor:
    """The probabilities softmax(logits / temperature) over `class_axis`, in float64 on the CPU."""
    temperature, table = check_temperature(temperature), Table("logits", logits, class_axis, kind="logits")
    _refuse_probabilities(chunk for _, chunk in table.chunks())
    probs = table.map(lambda chunk: ((chunk - chunk.amax(1, keepdim=True)) / temperature).softmax(1), table.classes)
    return probs.movedim(-1, class_axis)


def check_temperature(temperature: object) -> float:
    if isinstance(temperature, bool) or not isinstance(temperature, (float, int, numbers.Real)):
        raise TypeError(f"temperature must be a number, got {temperature!r}")
    if not 0 < float(temperature) < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")
    return float(temperature)


def minimize_nll(
    chunks: Callable[[], Iterable[tuple[Tensor, Tensor]]], coldest: float = COLDEST, precision: float = 1e-10
) -> float:
    """The temperature at which the mean of T softmaxes has the lowest NLL. A chunk is (T, n, classes) and its labels.

    This is Newton's method on the slope of the NLL in 1 / temperature. It bisects when a step gains little.
    """

    def derivatives(scale: float) -> list[float]:
        return [sum(terms) for terms in zip(*(_derivatives(scale, *chunk) for chunk in chunks()), strict=True)]

    low, high = 1 / HOTTEST, 1 / coldest
    if (too_cold := derivatives(low)[0] >= 0) or derivatives(high)[0] <= 0:
        return HOTTEST if too_cold else coldest
    scale, last_step = min(1.0, high / 2), math.inf
    while last_step > precision * scale:
        slope, curvature = derivatives(scale)
        low, high = (scale, high) if slope < 0 else (low, scale)
        step = slope / curvature if curvature else math.inf
        if not low <= scale - step <= high or abs(step) > last_step / 2:
            step = scale - math.sqrt(low * high)
        scale, last_step = scale - step, abs(step)
    return 1 / scale


def _derivatives(scale: float, logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """With margins m = z - z_label, one sample's loss has the slope E[m] and the curvature Var(m) under its softmax."""
    index = labels.expand(logits.shape[:2])[..., None]
    margins = logits - logits.gather(2, index)
    logs = (scale * margins).log_softmax(2)
    weights, probs = logs.gather(2, index).softmax(0), logs.exp_()  # a sample weighs its share of the label's mass
    slopes = (probs * margins.masked_fill_(probs == 0, 0)).sum(2, keepdim=True)
    curvatures = (probs * (margins - slopes).square_()).sum(2, keepdim=True)
    slope = (weights * slopes).sum(0)
    return float(slope.sum()), float((weights * (curvatures - (slopes - slope).square())).sum())


def _refuse_probabilities(chunks: Iterable[Tensor]) -> None:
    chance = 1.0  # roughly, that true logits come so close: a few may sum to 0.99, but not to 0.999999
    for chunk in chunks:
        if not (chunk.min() >= 0 and (gap := float((chunk.sum(1) - 1).abs().max())) <= SUM_TOLERANCE):
            return
        chance *= gap ** len(chunk)
    if chance < 1e-5:
        raise ValueError("logits look like probabilities: none is negative, and they sum to 1; pass their logarithm")
