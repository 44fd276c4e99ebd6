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
from ._inputs import Table, Values, check_level

_VERSION = 2
_METHODS, _GROUPS = ("lac", "aps"), ("all", "class")


class Conformal:
    """Turns probabilities into prediction sets. `fit` makes one; `Conformal()` is an empty one for `load_state_dict`.

    If a new example is exchangeable with the n that it was fitted on, its set holds its label with a probability of at
    least `level`, and unless scores tie, under `level` + 1 / (n + 1). That is on average, not for each input or class.

    Attributes:
        level, method: as for `fit`.
        threshold: the highest score of a class in a set.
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
        ignore_index: int | None = None,
        generator: torch.Generator | None = None,
    ) -> "Conformal":
        """Finds the threshold, on examples that neither the model nor its temperature or rate was fitted on.

        It is the ceil((n + 1) * level)-th lowest of the n labels' scores, so fewer than level / (1 - level) examples
        are an error. Calling the result on probabilities gives the sets, as booleans of their shape; that takes a
        `generator` too.

        Args:
            probs: probabilities of shape (N, classes) or (N, classes, *space), such as a `Prediction`'s mean.
            labels: class numbers of shape (N,) or (N, *space).
            level: the probability that a set holds the label.
            method: a class's score. "lac" is one minus its probability, which gives the smallest sets. "aps" is the
                probability of the likelier classes plus a random share of its own, which covers hard inputs better.
            ignore_index: a label whose examples are left out.
            generator: a CPU generator for "aps"; by default torch's.
        """
        self, table = cls(), Table("probs", probs)
        self.level, self.method, self.classes = (
            check_level(level),
            check_choice("method", method, _METHODS),
            table.classes,
        )
        chunks = table.labelled(labels, ignore_index)
        scores = [self._scores(chunk, generator).gather(1, label[:, None])[:, 0] for chunk, label, _ in chunks]
        count, exact = sum(map(len, scores)), Fraction(str(self.level))  # as floats, 100 * 0.55 is above 55
        if (rank := math.ceil((count + 1) * exact)) > count:
            needed = math.ceil(exact / (1 - exact))
            raise ValueError(f"level={level} needs at least {needed} labelled examples, got {count}")
        self.threshold = float(torch.cat(scores).kthvalue(rank).values)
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
        share = torch.rand(len(probs), 1, dtype=probs.dtype, generator=generator, device="cpu")
        return torch.empty_like(probs).scatter_(1, order, falling.cumsum(1) - share * falling)

    def _check_fitted(self) -> None:
        if not self.classes:
            raise RuntimeError("this Conformal is empty; use the one that Conformal.fit returns, or load_state_dict")
