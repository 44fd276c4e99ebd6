"""One method's rows in a report, from its probabilities."""

import dataclasses
import math
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from ... import metrics
from ...metrics._scores import bin_of
from ..storage import _results


def add_method(
    results: _results.Results,
    head: _results.Members,
    probs: Tensor,
    labels: Tensor,
    groups: Tensor | None,
    temperature: float | None = None,
) -> None:
    """Appends its measures and its risk curve. `probs` is (n, classes), and rows of one group are not independent."""
    bins = metrics.reliability(probs, labels)
    columns = (bins.edges[:-1], bins.edges[1:], bins.count, bins.confidence, bins.accuracy)
    reliability = [
        {"low": low, "high": high, "count": int(count), "confidence": confidence, "accuracy": accuracy}
        for low, high, count, confidence, accuracy in zip(*(column.tolist() for column in columns), strict=True)
        if count
    ]
    if groups is not None and len(groups.unique()) < len(groups):
        places = bin_of(probs.double().amax(1).clamp(max=1), len(bins.count))
        for item, place in zip(reliability, bins.count.nonzero()[:, 0], strict=True):
            item["groups"] = len(groups[places == place].unique())
    row = {**head, "temperature": temperature, **estimates(probs, labels, groups), "reliability": reliability}
    row["calibration"] = dataclasses.asdict(metrics.calibration_decomposition(probs, labels))
    results.setdefault("methods", []).append(cast(_results.Method, row))
    curve = risk_curve(head["method"], metrics.variation_ratio(probs), probs.argmax(1) != labels)
    results.setdefault("risk_coverage", []).append(curve)


def estimates(probs: Tensor, labels: Tensor, groups: Tensor | None) -> dict[str, _results.Estimate]:
    """The bootstrap draws whole groups: each goes in as one image, whose pixels are the group's rows."""
    scores, alone = metrics.Scores(keep_examples=True), groups is not None and len(groups.unique()) == 1
    for rows in [torch.arange(len(labels))[:, None]] if groups is None or alone else by_size(groups):
        scores.update(probs[rows], labels[rows], class_axis=-1)
    return {
        name: {"value": finite(found.value), "standard_error": None if alone else finite(found.standard_error)}
        for name, found in scores.bootstrap().items()
    }


def by_size(groups: Tensor) -> Iterator[Tensor]:
    """For each size of group, the rows of the groups that have it, (groups, size): 7, 5, 7 gives [[1]] and [[0, 2]]."""
    order, sizes = groups.argsort(stable=True), groups.unique(return_counts=True)[1]
    each = sizes.repeat_interleave(sizes)
    return (order[each == size].view(-1, size) for size in sizes.unique().tolist())


def risk_curve(method: str, score: Tensor, losses: Tensor) -> _results.RiskCurve:
    curve = metrics.risk_coverage(score, losses)
    ends = ((torch.arange(1, 101) * len(score) - 1) // 100).unique()  # of each hundredth of the examples
    coverage, risk = curve.coverage[ends].tolist(), curve.risk[ends].tolist()
    return {"method": method, "coverage": coverage, "risk": risk, "area": curve.area}


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
