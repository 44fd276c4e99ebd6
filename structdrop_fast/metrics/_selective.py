"""How well a score, such as an entropy, picks out the predictions that are wrong."""

import torch
from torch import Tensor

from ._inputs import Values, as_array, on_cpu
from ._results import RiskCoverage


def auroc(score: Values, positive: Values) -> float:
    """The area under the ROC curve: the chance that a positive example scores above a negative one. Ties count half.

    Args:
        score: of any shape; each value is an example.
        positive: booleans, or zeros and ones, of that shape: the errors, say, or the examples from another source.
    """
    scores, flags = _flattened(score, "positive", positive)
    if (other := flags[(flags != 0) & (flags != 1)]).numel():
        raise ValueError(f"positive must hold booleans, or zeros and ones, got {other[0].item():g}")
    if flags.min() == flags.max():
        raise ValueError(f"positive is {bool(flags[0])} for all {len(flags)} examples, but the AUROC needs both kinds")
    sizes, positives = _ties(scores, flags)
    negatives = sizes - positives
    return float(positives @ (negatives.cumsum(0) - negatives / 2) / (positives.sum() * negatives.sum()))


def risk_coverage(score: Values, wrong: Values) -> RiskCoverage:
    """The error rate among the examples with the lowest scores, for each number of them that could be kept.

    Equal scores share their errors evenly, so the order of the examples does not matter.

    Args:
        score: an uncertainty, of any shape; each value is an example. Negate a confidence.
        wrong: booleans of that shape, or a loss for each example, such as a squared error.
    """
    scores, losses = _flattened(score, "wrong", wrong)
    if losses.isinf().any():
        raise ValueError(f"wrong must be finite, got {losses[losses.isinf()][0].item()}")
    sizes, totals = _ties(scores, losses)
    kept = torch.arange(1, len(scores) + 1, dtype=torch.float64, device="cpu")
    risk = (totals / sizes).repeat_interleave(sizes).cumsum(0) / kept
    return RiskCoverage(kept / len(scores), risk, float(risk.mean()))


def _flattened(score: Values, name: str, outcome: Values) -> tuple[Tensor, Tensor]:
    scores, outcomes = on_cpu(as_array("score", score)), on_cpu(as_array(name, outcome))
    if scores.shape != outcomes.shape:
        raise ValueError(f"{name} must have the shape of score, {tuple(scores.shape)}, got {tuple(outcomes.shape)}")
    if not scores.numel():
        raise ValueError("score must hold at least one example, got none")
    for each, values in (("score", scores), (name, outcomes)):
        if values.isnan().any():
            raise ValueError(f"{each} must hold numbers, got NaN")
    return scores.flatten(), outcomes.flatten()


def _ties(scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For each distinct score, in rising order: how many examples have it, and the sum of their values."""
    _, group, sizes = scores.unique(return_inverse=True, return_counts=True)
    return sizes, values.new_zeros(len(sizes)).index_add_(0, group, values)
