"""A predictor beside its plain model. A fit on one half of the examples is used on the other."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ... import metrics
from ...mc import Prediction
from ...mc._tune.scores import Samples
from ...metrics._conformal import Conformal
from ...metrics._referral import Referral
from ..storage import _results
from ._methods import add_method, by_size, finite, risk_curve
from ._observe import Rows

_LEVELS = [step / 20 for step in range(1, 20)]


def classes(
    rows: Rows, head: _results.Members | None, risk: float, level: float, name: Callable[[float], str]
) -> _results.Results:
    """`head` names the predictor, unless that is the plain model."""
    results: _results.Results = {}
    logs, halves = rows.plain.clamp_min(torch.finfo().tiny).log(), _halves(rows.owners)
    with _quiet():
        temperatures = [metrics.fit_temperature(logs[~half], rows.labels[~half]) for half in halves]
    scaled = (logs / torch.where(halves[0], temperatures[0], temperatures[1])[:, None]).softmax(1)
    methods: list[tuple[_results.Members, Tensor]] = [
        ({"method": method, "p": None, "members": 1}, probs)
        for method, probs in (("plain", rows.plain), ("temperature", scaled))
    ]
    counts = rows.labels.bincount(minlength=rows.mean.shape[1])
    for own, probs in methods + ([(head, rows.mean)] if head else []):
        method, wrong = own["method"], probs.argmax(1) != rows.labels
        add_method(
            results, own, probs, rows.labels, rows.owners, statistics.mean(temperatures) if probs is scaled else None
        )
        information = rows.information if own is head else None
        with _quiet():
            referral = Referral.fit(*_grouped(probs, information, rows.labels, rows.owners), risk)
        score = rows.information if referral.score == "mutual_information" else getattr(metrics, referral.score)(probs)
        auroc = metrics.auroc(score, wrong) if wrong.any() and not wrong.all() else None
        rule: _results.Rule = {
            "method": method,
            "risk": risk,
            "score": referral.score,
            "threshold": referral.threshold,
            "auroc": auroc,
            "coverage": referral.coverage,
            "error": referral.error,
        }
        results.setdefault("referral", []).append(rule)
        sets = torch.zeros_like(probs, dtype=torch.bool)
        with contextlib.suppress(ValueError), _quiet():  # too few examples for this level
            for half in halves:
                sets[half] = Conformal.fit(
                    *_grouped(probs[~half], None, rows.labels[~half], rows.owners[~half]), level
                )(probs[half])
            covered, right = (
                rows.labels.bincount(x.double(), len(counts)) / counts
                for x in (sets.gather(1, rows.labels[:, None])[:, 0], ~wrong)
            )
            by_class: list[_results.ClassCoverage] = [
                {
                    "name": name(at),
                    "count": int(counts[at]),
                    "accuracy": float(right[at]),
                    "coverage": float(covered[at]),
                }
                for at in counts.nonzero()[:, 0].tolist()
            ]
            size = float(sets.sum()) / len(sets)
            results.setdefault("sets", []).append({"method": method, "level": level, "size": size, "classes": by_class})
    if head:
        losses = [-probs.gather(1, rows.labels[:, None])[:, 0].double().log() for probs in (rows.mean, scaled)]
        gap = Samples(logs, rows.labels, rows.owners).gap(*losses)
        results["against_temperature"] = {"value": finite(gap.value), "standard_error": finite(gap.error)}
    return results


def values(rows: Rows, head: _results.Members | None, level: float) -> _results.Results:
    """Each output gets the noise that its variance leaves out, as from `Prediction.fit_noise`."""
    results, halves, outputs = _results.Results(), _halves(rows.owners), rows.information
    for method, pair in [("plain", rows.plain)] + ([(head["method"], rows.mean)] if head else []):
        errors, variance = (pair[:, 0] - rows.labels).square(), pair[:, 1].clone()
        for half in halves:
            excess, size = (errors - pair[:, 1])[~half], int(outputs.max()) + 1
            noise = outputs[~half].bincount(excess, size) / outputs[~half].bincount(minlength=size).clamp_min(1)
            variance[half] += noise.clamp_min(0)[outputs[half]]
        radii = [statistics.NormalDist().inv_cdf((1 + each) / 2) for each in (level, *_LEVELS)]
        coverage, *covered = (float((errors <= radius**2 * variance).double().mean()) for radius in radii)
        row: _results.Intervals = {
            "method": method,
            "rmse": float(errors.mean().sqrt()),
            "nll": finite(float((errors / variance + (2 * math.pi * variance).log()).mean() / 2)),
            "level": level,
            "coverage": coverage,
            "width": 2 * radii[0] * float(variance.sqrt().mean()),
            "levels": _LEVELS,
            "covered": covered,
        }
        results.setdefault("intervals", []).append(row)
        results.setdefault("risk_coverage", []).append(risk_curve(method, pair[:, 1], errors))
    return results


def _halves(owners: Tensor) -> tuple[Tensor, Tensor]:
    """Masks of the rows. An example's rows stay together."""
    examples, places = owners.unique(return_inverse=True)
    if len(examples) < 2:
        raise ValueError(
            f"a report needs at least 2 examples with a label and a finite prediction, got {len(examples)}"
        )
    first = (torch.randperm(len(examples), generator=torch.Generator().manual_seed(0)) % 2 == 0)[places]
    return first, ~first


def _grouped(
    probs: Tensor, information: Tensor | None, labels: Tensor, owners: Tensor
) -> tuple[list[Prediction], list[Tensor]]:
    """The examples of each size as a batch of sequences, so that an example counts once."""
    batches = list(by_size(owners))[::-1]  # the longest first: `Conformal` takes its default from the first
    shapes = [(probs[rows].mT, labels[rows], None if information is None else information[rows]) for rows in batches]
    return [Prediction(mean, mean, label, own) for mean, label, own in shapes], [label for _, label, _ in shapes]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The page shows what these warnings would say."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
