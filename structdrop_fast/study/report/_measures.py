"""From networks' outputs to the sections of results.json."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from ... import metrics
from ...mc._tune.result import Tuning
from ..data._shifts import SHIFTS
from ..storage import _results
from ..training._outputs import Outputs
from ._methods import add_method, estimates, finite

_Sets = Mapping[str, Tensor]  # by "validation", "test", "unfamiliar" and the names of the shifts

_RATERS = 5
_NEAR_FLOOR = 1.01
_ORDERS = 5  # of the members, over which their curves are averaged


class Measures:
    """Each `add_` method appends to `results`. Validation labels serve every choice; test labels, none."""

    def __init__(self, validation: Tensor, test: Tensor, groups: Tensor | None = None) -> None:
        """These are the labels and, if the test images are not independent, each one's group."""
        self._validation, self._test, self._groups = validation, test, groups
        self.results: _results.Results = {}

    def add_one_pass(self, method: str, outputs: Outputs) -> None:
        """The network with dropout off and, given validation images, that temperature-scaled."""
        self._add_method({"method": method, "p": None, "members": 1}, _softmax(outputs["logits"]))
        if len(self._validation):
            logs = outputs["logits"]["validation"].double().log_softmax(1)  # a few logits could pass for probabilities
            temperature = metrics.fit_temperature(logs, self._validation)
            scaled = _softmax(outputs["logits"], temperature)
            self._add_method({"method": "temperature", "p": None, "members": 1}, scaled, temperature)

    def add_tuned(self, result: Tuning, means: _Sets) -> None:
        mc, p = result.predictor, result.winner.dropout.p if result.winner.dropout else None
        self._add_method({"method": "tuned", "p": p, "members": mc.samples}, means, mc.temperature)

    def add_ensemble(self, networks: Sequence[Outputs]) -> None:
        each = [_softmax(outputs["logits"]) for outputs in networks]
        members = {name: torch.stack([probs[name] for probs in each]) for name in each[0]}
        means = {name: probs.mean(0) for name, probs in members.items()}
        self.add_samples("ensemble", None, {"logits": {}, "means": means, "members": members["test"]})
        self.add_agreement("ensemble", None, members["test"])

    def add_samples(self, method: str, p: float | None, outputs: Outputs) -> None:
        members = outputs["members"]
        assert members is not None
        head: _results.Members = {"method": method, "p": p, "members": len(members)}
        self._add_method(head, outputs["means"])
        scores = metrics.EnsembleScores().update(members, self._test)
        parts, law = scores.ambiguity_decomposition(), scores.member_correlation()
        row: _results.Ambiguity = {
            **head,
            "member_error": parts.member_error,
            "ambiguity": parts.ambiguity,
            "ensemble_error": parts.ensemble_error,
            "correlation": law.correlation,
            "floor": law.floor,
            "enough_members": law.members_for(_NEAR_FLOOR * law.floor),
        }
        self.results.setdefault("ambiguity", []).append(row)
        curves = metrics.member_curves(members, self._test, orders=_ORDERS)
        lists = {name: getattr(curves, name).tolist() for name in ("members", "accuracy", "ece")}
        self.results.setdefault("against_members", []).append(cast(_results.MembersCurve, {**head, **lists}))

    def add_agreement(self, method: str, p: float | None, members: Tensor | None) -> None:
        assert members is not None
        members = members[:_RATERS]
        scores = metrics.EnsembleScores().update(members, self._test)
        row: _results.Agreement = {
            "method": method,
            "p": p,
            "members": len(members),
            "kappa": finite(scores.interrater_agreement()),
            "member_accuracy": (members.argmax(2) == self._test).double().mean().item(),
            "correlation": finite(scores.member_correlation().correlation),
        }
        self.results.setdefault("agreement", []).append(row)

    def add_search(self, method: str, means: Mapping[float, _Sets]) -> float:
        """Returns the rate whose mean probabilities have the lowest validation NLL."""
        rates = sorted(means)
        validation = [metrics.Scores().update(means[p]["validation"], self._validation) for p in rates]
        test = [metrics.Scores().update(means[p]["test"], self._test) for p in rates]
        _, chosen = min((scores.nll(), p) for scores, p in zip(validation, rates, strict=True))
        curve: _results.RateCurve = {
            "method": method,
            "chosen": chosen,
            "p": rates,
            "validation_nll": [finite(scores.nll()) for scores in validation],
            "validation_accuracy": [scores.accuracy() for scores in validation],
            "test_nll": [finite(scores.nll()) for scores in test],
            "test_accuracy": [scores.accuracy() for scores in test],
        }
        self.results.setdefault("against_p", []).append(curve)
        return chosen

    def _add_method(self, head: _results.Members, probs: _Sets, temperature: float | None = None) -> None:
        method, test = head["method"], probs["test"]
        add_method(self.results, head, test, self._test, self._groups, temperature)
        for name in ("test", *SHIFTS) if SHIFTS[0] in probs else ():
            self.results.setdefault("shifted", []).append(self._shifted(name, method, probs[name]))
        if "unfamiliar" in probs:
            known, unknown = metrics.entropy(test), metrics.entropy(probs["unfamiliar"])
            auroc = metrics.auroc(torch.cat([known, unknown]), torch.arange(len(known) + len(unknown)) >= len(known))
            means = {"test_entropy": known.mean().item(), "unfamiliar_entropy": unknown.mean().item()}
            row = {"method": method, **means, "auroc": auroc}
            self.results.setdefault("unfamiliar", []).append(cast(_results.Unfamiliar, row))

    def _shifted(self, name: str, method: str, probs: Tensor) -> _results.Shifted:
        found, wrong = estimates(probs, self._test, self._groups), probs.argmax(1) != self._test
        return {
            "shift": name if name in SHIFTS else "none",
            "method": method,
            "accuracy": found["accuracy"],
            "nll": found["nll"],
            "ece": found["ece"],
            "auroc": metrics.auroc(metrics.entropy(probs), wrong) if wrong.any() and not wrong.all() else None,
        }


def _softmax(logits: _Sets, temperature: float = 1.0) -> dict[str, Tensor]:
    return {name: metrics.apply_temperature(values, temperature) for name, values in logits.items()}
