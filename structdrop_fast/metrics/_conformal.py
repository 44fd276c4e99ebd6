"""Split conformal prediction: sets of classes that hold the label with a chosen probability."""

import copy
import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from .. import _compat
from .._keys import check_choice, check_int
from .._warn import warn
from ._inputs import Table, Values, check_level

_VERSION = 2
_METHODS, _GROUPS = ("lac", "aps"), ("all", "class")
_ALWAYS = 2.0  # a threshold above every score


class Conformal:
    """Turns probabilities into sets of classes that hold the label with a chosen probability.

        conformal = sd.Conformal.fit(probs, labels, level=0.9)
        sets = conformal(new_probs)  # booleans, of the same shape

    `Conformal()` is an empty one, for `load_state_dict`.

    Attributes:
        level, method, by: as for `fit`.
        threshold: the highest score of a class in a set; with `by="class"`, a list with one for each class.
        classes: their number; 0 until it is fitted.
    """

    def __init__(self) -> None:
        self.level, self.method, self.by, self.classes = math.nan, "lac", "all", 0
        self.threshold: float | list[float] = math.nan

    @classmethod
    def fit(
        cls,
        probs: Values,
        labels: Values,
        level: float = 0.9,
        method: str = "lac",
        *,
        by: str | None = None,
        ignore_index: int | None = None,
        generator: torch.Generator | None = None,
    ) -> "Conformal":
        """Finds the thresholds, on examples that neither the model nor its temperature or rate was fitted on.

        The unit is an entry of axis 0: an image counts once, however many pixels it has. A threshold needs at least
        level / (1 - level) examples, and a class with fewer is in every set.

        Args:
            probs: probabilities of shape (N, classes) or (N, classes, *space), such as a `Prediction`'s mean.
            labels: class numbers of shape (N,) or (N, *space).
            level: the probability that a set holds the label.
            method: a class's score. "lac" is one minus its probability, which gives the smallest sets. "aps" is the
                probability of the likelier classes plus a share of its own, which covers hard inputs better.
            by: "class" gives each class that probability, and "all" only their average. By default "class" for pixels.
            ignore_index: a label whose examples are left out.
            generator: draws the shares of "aps" at random, on the CPU. By default they follow from the probabilities.
        """
        self, table = cls(), Table("probs", probs)
        self.level, self.method = check_level(level), check_choice("method", method, _METHODS)
        self.by = check_choice("by", ("class" if table.has_pixels else "all") if by is None else by, _GROUPS)
        groups: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(table.classes if self.by == "class" else 1)]
        for chunk, label, images in table.labelled(labels, ignore_index):
            scores, group = self._scores(chunk, generator).gather(1, label[:, None])[:, 0], label % len(groups)
            for number in group.unique().tolist():
                groups[number].append((scores[group == number], images[group == number]))
        exact = Fraction(str(self.level))  # as floats, 100 * 0.55 is above 55
        counts, thresholds = zip(*(_threshold(parts, exact) for parts in groups), strict=True)
        needs = f"level={level} needs at least {math.ceil(exact / (1 - exact))} labelled examples"
        if min(thresholds) == _ALWAYS:
            unit = "; an image counts once, however many pixels it has" if table.has_pixels else ""
            raise ValueError(f"{needs}{' of a class' if self.by == 'class' else ''}, got {max(counts)}{unit}")
        if rare := {number: count for number, count in enumerate(counts) if thresholds[number] == _ALWAYS}:
            warn(f"{needs} of a class, so the classes {list(rare)}, with {list(rare.values())}, are in every set")
        self.classes, self.threshold = table.classes, list(thresholds) if self.by == "class" else thresholds[0]
        return self

    def __call__(self, probs: Values, *, generator: torch.Generator | None = None) -> Tensor:
        """Whether each class is in its example's set, with the shape and device of `probs`. A set may be empty."""
        self._check_fitted()
        table = Table("probs", probs)
        if table.classes != self.classes:
            raise ValueError(f"probs has {table.classes} classes on axis 1, but the fit had {self.classes}")
        threshold = torch.tensor(self.threshold, dtype=torch.float64, device="cpu")
        sets = table.map(lambda chunk: self._scores(chunk, generator) <= threshold, self.classes, dtype=torch.bool)
        return sets.movedim(-1, 1).contiguous().to(probs.device if isinstance(probs, Tensor) else "cpu")

    def state_dict(self) -> dict[str, object]:
        """Plain values, for JSON or `torch.load(weights_only=True)`."""
        self._check_fitted()
        return {"version": _VERSION, **copy.deepcopy(vars(self))}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Become the `Conformal` that `state_dict` saved."""
        new = _compat.conformal_state(dict(state)) if isinstance(state, Mapping) else {}
        if new.pop("version", None) != _VERSION or new.keys() != vars(self).keys():
            raise ValueError(f"state must be Conformal.state_dict() of version {_VERSION} or less, got {state!r:.200}")
        check_level(new["level"])
        check_choice("method", new["method"], _METHODS)
        classes, threshold = check_int("classes", new["classes"], 1), np.asarray(new["threshold"])
        shape = (classes,) if check_choice("by", new["by"], _GROUPS) == "class" else ()
        if threshold.dtype.kind not in "if" or threshold.shape != shape or not np.isfinite(threshold).all():
            raise ValueError(f"threshold must be finite numbers of shape {shape}, got {new['threshold']!r}")
        vars(self).update(new, threshold=threshold.tolist())

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(_compat.conformal_state(state))

    def __repr__(self) -> str:
        fitted = f"level={self.level}, method={self.method!r}, by={self.by!r}, threshold={np.round(self.threshold, 6)}"
        return f"Conformal({fitted if self.classes else ''})"

    def _scores(self, probs: Tensor, generator: torch.Generator | None) -> Tensor:
        if self.method == "lac":
            return 1 - probs
        falling, order = probs.sort(dim=1, descending=True, stable=True)
        if generator is None:
            # The low digits of the runner-up's probability are as good as uniform, and rounding barely moves them.
            # Any function of the input keeps the guarantee, since fitted and new examples are scored alike.
            share = (-32 * falling[:, 1:2].sum(1, keepdim=True).log()).float().frac().nan_to_num(0)
        else:
            share = torch.rand(len(probs), 1, dtype=probs.dtype, generator=generator, device="cpu")
        return torch.empty_like(probs).scatter_(1, order, falling.cumsum(1) - share * falling)

    def _check_fitted(self) -> None:
        if not self.classes:
            raise RuntimeError("this Conformal is empty; use the one that Conformal.fit returns, or load_state_dict")


def _threshold(parts: list[tuple[Tensor, Tensor]], level: Fraction) -> tuple[int, float]:
    """The number n of images in chunks of (scores, each one's image), and the score that covers (n + 1) * level images.

    A pixel weighs 1 / (its image's pixels here), which is conformal risk control of the share of an image that is
    missed. With one label for each image, the result is the usual ceil((n + 1) * level)-th lowest score.
    """
    if not parts:
        return 0, _ALWAYS
    scores, images = map(torch.cat, zip(*parts, strict=True))
    sizes = images.bincount()
    if ((count := int(sizes.count_nonzero())) + 1) * level > count:
        return count, _ALWAYS
    rising, order = scores.sort()
    covered = sizes.double().reciprocal()[images[order]].cumsum(0)
    return count, float(rising[torch.searchsorted(covered[:-1], float((count + 1) * level))])
