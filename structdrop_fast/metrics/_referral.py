"""Which predictions a person should look at, with a bound on the error rate of the others.

This is "Learn then Test". For each score and each of a fixed grid of thresholds, a test asks whether the error rate
under the threshold could exceed `risk`. The tests share the chance of a false pass, so any threshold that passes may be
picked after a look at the data.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .._keys import check_choice, check_int
from .._warn import warn
from ._inputs import (
    Predicted,
    Probs,
    Table,
    Values,
    check_level,
    is_prediction,
    like,
    no_examples,
    on_cpu,
    pairs,
    unwrapped,
)
from ._uncertainty import entropy_of

_VERSION = 1
_SCORES = ("variation_ratio", "entropy", "mutual_information")
_NEVER = -1.0  # a threshold below every score
_STEPS, _RUN = 240, 12  # the thresholds of a score, and those between two that get a fresh share of the chance


class Referral:
    """Flags the predictions that a person should look at, so that the others are wrong at most `risk` of the time.

        referral = sd.Referral.fit(held_out_prediction, held_out_labels, risk=0.05)
        refer = referral(mc(images))  # True where a person should look

    `Referral()` is an empty one, for `load_state_dict`.

    Attributes:
        risk, confidence, class_axis: as for `fit`.
        score: the field of a `Prediction` that decides. "variation_ratio" is one minus the largest probability.
        threshold: the highest score that is kept; -1 if everything is referred.
        coverage, error: on the examples of the fit, the share that is kept, and the error rate of that share.
        classes: their number; 0 until it is fitted.
    """

    def __init__(self) -> None:
        self.risk = self.confidence = math.nan
        self.score, self.threshold, self.coverage, self.error = _SCORES[0], _NEVER, 0.0, 0.0
        self.classes, self.class_axis = 0, 1

    @classmethod
    def fit(
        cls,
        prediction: Probs | Sequence[Predicted],
        labels: Values,
        risk: float = 0.05,
        *,
        confidence: float = 0.95,
        class_axis: int = 1,
        ignore_index: int | None = None,
    ) -> "Referral":
        """Picks the score and threshold that keep the most, on examples that nothing else was fitted on.

        For pixels or tokens, an image or sentence counts once, and its positions share its weight. If no threshold can
        be shown to be safe, everything is referred, with a warning.

        Args:
            prediction: a `Prediction`, a list of those that `tiled` gave, or probabilities.
            labels, class_axis, ignore_index: as for `metrics.ece`.
            risk: the highest error rate, among the predictions that are kept, of new examples from the same source.
            confidence: the chance, over the draw of these examples, that the bound holds.
        """
        self, parts = cls(), pairs(prediction, labels)
        self.risk, self.confidence = check_level(risk, "risk"), check_level(confidence, "confidence")
        first = Table("prediction", parts[0][0], class_axis)
        self.classes, self.class_axis = first.classes, first.class_axis
        names = _SCORES if all(_information(part) is not None for part, _ in parts) else _SCORES[:2]
        # Sums over the examples, for each score and threshold: the share kept, the share kept and wrong, and the bets.
        sums, examples, single = torch.zeros(6, len(names), _STEPS, dtype=torch.float64, device="cpu"), 0, True
        for part, truth in parts:
            for counts, sizes in self._counts(part, truth, ignore_index, names):
                kept, wrong = counts / sizes[:, None, None]
                sums += torch.stack([kept.sum(0), wrong.sum(0), *_bets(kept, wrong, self.risk)])
                examples, single = examples + len(sizes), single and bool((sizes == 1).all())
        if not examples:
            raise no_examples(ignore_index)
        kept, wrong = sums[:2]
        chances = _binomial(kept, wrong, self.risk) if single else 1 / sums[2:].exp().mean(0)
        safe = kept * torch.tensor(
            [_passes(row, (1 - confidence) / len(names)) for row in chances.tolist()], device="cpu"
        )
        score, step = divmod(int(safe.argmax()), _STEPS)  # of equals, the first score and the lowest threshold
        if safe[score, step]:
            self.score, self.threshold = names[score], float(self._grid(names[score])[step])
            self.coverage, self.error = float(kept[score, step]) / examples, float((wrong / kept)[score, step])
        else:
            least = math.ceil(math.log((1 - confidence) / len(names) * _RUN / _STEPS) / math.log(1 - risk))
            warn(
                f"on these {examples} examples no threshold keeps the error under risk={risk}, so everything is "
                f"referred; that takes at least {least} examples with no error among them, or more with few"
            )
        return self

    def __call__(self, prediction: Probs) -> Tensor:
        """True where a person should look, for each example, token or pixel. That includes whatever is not finite."""
        self._check_fitted()
        table, information = self._table(prediction), _information(prediction)
        if self.score == "mutual_information" and information is None:
            raise ValueError("this Referral decides by mutual_information, so it needs a Prediction, not its mean")
        # Without the information, the entropy still shows which probabilities are not finite.
        scores = table.map(lambda probs: _score(self.score, probs, entropy_of(probs) * 0))
        if self.score == "mutual_information" and information is not None:
            scores += on_cpu(information)
        padding = table.map(lambda probs: probs.new_ones(len(probs))) == 0
        return like(prediction, ~(scores <= self.threshold) & ~padding)

    def state_dict(self) -> dict[str, object]:
        """Plain values, for JSON or `torch.load(weights_only=True)`."""
        self._check_fitted()
        return {"version": _VERSION, **vars(self)}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Become the `Referral` that `state_dict` saved."""
        new = dict(state) if isinstance(state, Mapping) else {}
        if new.pop("version", None) != _VERSION or new.keys() != vars(self).keys():
            raise ValueError(f"state must be Referral.state_dict() of version {_VERSION}, got {state!r:.200}")
        check_choice("score", new["score"], _SCORES)
        check_int("classes", new["classes"], 1)
        if not isinstance(threshold := new["threshold"], (int, float)) or not math.isfinite(threshold):
            raise ValueError(f"threshold must be a finite number, got {threshold!r}")
        vars(self).update(new)

    def __repr__(self) -> str:
        rule = f"risk={self.risk}, keeps {self.score} <= {self.threshold:.4g}"
        return (
            f"Referral({rule}: {self.coverage:.1%} of the fit, {self.error:.1%} of them wrong)"
            if self.classes
            else "Referral()"
        )

    def _table(self, prediction: Probs) -> Table:
        table = Table("prediction", prediction, self.class_axis, kind="any")
        if table.classes != self.classes:
            raise ValueError(f"prediction has {table.classes} classes, but the fit had {self.classes}")
        return table

    def _grid(self, name: str) -> Tensor:
        """Thresholds in steps of a tenth in the odds of the largest score, from about 1e-7 of it to just above it."""
        shares = 1.02 * (torch.arange(_STEPS, dtype=torch.float64, device="cpu") / 10 - 16.7).sigmoid()
        return shares * (1 if name == "variation_ratio" else math.log(self.classes))

    def _counts(
        self, prediction: Probs, labels: Values, ignore_index: int | None, names: Sequence[str]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For some examples at a time: the positions kept, and kept and wrong, (2, examples, scores, thresholds), and
        the positions that each example has."""
        information, cells, totals = _information(prediction), [], []
        size = len(names) * (_STEPS + 1)  # of an example's histogram, whose last bin is never kept
        for probs, label, images, tile, kept in self._table(prediction).labelled(labels, ignore_index):
            own = probs[:, 0] * 0 + (0 if information is None else on_cpu(information[tile]).flatten()[kept])
            scores = [_score(name, probs, own).nan_to_num(math.inf) for name in names]
            bins = [at * (_STEPS + 1) + torch.bucketize(x, self._grid(names[at])) for at, x in enumerate(scores)]
            codes = 2 * (images * size + torch.stack(bins)) + (probs.argmax(1) != label)
            cells.append((found := codes.unique(return_counts=True))[0])
            totals.append(found[1].double())
        if not cells:
            return
        cell, total = torch.cat(cells), torch.cat(totals)
        groups = cell // (2 * size * 1024)
        for group in groups.unique():
            index = cell[groups == group] % (2 * size * 1024)
            histogram = index.bincount(total[groups == group], (int(index.max()) // (2 * size) + 1) * 2 * size)
            under = histogram.view(-1, len(names), _STEPS + 1, 2).cumsum(2)
            under = under[under[:, 0, -1].sum(1) > 0]
            yield torch.stack([under.sum(3), under[..., 1]])[..., :-1], under[:, 0, -1].sum(1)

    def _check_fitted(self) -> None:
        if not self.classes:
            raise RuntimeError("this Referral is empty; use the one that Referral.fit returns, or load_state_dict")


def _information(prediction: Probs) -> Tensor | None:
    information = prediction.mutual_information if is_prediction(prediction := unwrapped(prediction)) else None
    return None if information is None else information.as_subclass(Tensor)


def _score(name: str, probs: Tensor, information: Tensor) -> Tensor:
    return 1 - probs.amax(1) if name == "variation_ratio" else entropy_of(probs) if name == "entropy" else information


def _binomial(kept: Tensor, wrong: Tensor, risk: float) -> Tensor:
    """The chance of so few errors among those kept, were their rate `risk`."""

    def chance(n: float, errors: float) -> float:
        k = torch.arange(errors + 1, dtype=torch.float64, device="cpu")
        ways = math.lgamma(n + 1) - (k + 1).lgamma() - (n - k + 1).lgamma()
        return float((ways + k * math.log(risk) + (n - k) * math.log1p(-risk)).exp().sum())

    return kept.new_tensor(list(map(chance, kept.flatten().tolist(), wrong.flatten().tolist()))).view_as(kept)


def _bets(kept: Tensor, wrong: Tensor, risk: float) -> list[Tensor]:
    """The log of the wealth from staking four shares of it, on each example in turn, that wrong < risk * kept.

    If the true rate is `risk` or more, wealth does not grow on average. So one over its mean is a p-value.
    """
    return [(share * (risk * kept - wrong) / (1 - risk)).log1p().sum(0) for share in (0.99, 0.6, 0.3, 0.1)]


def _passes(chances: list[float], budget: float) -> list[bool]:
    """The fallback procedure: a test that passes hands its share of the budget on, and one that fails loses it."""
    share, passed = 0.0, []
    for step, chance in enumerate(chances):
        share += 0 if (step + 1) % _RUN else budget * _RUN / _STEPS
        passed.append(share > 0 and chance <= share)
        share *= passed[-1]
    return passed
