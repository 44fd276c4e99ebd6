"""Split conformal prediction: sets of classes, or intervals, that hold the label with a chosen probability."""

import copy
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from .. import _compat
from .._keys import check_choice, check_int
from .._warn import warn
from ._inputs import (
    Predicted,
    Probs,
    Table,
    Values,
    as_array,
    check_class_axis,
    check_level,
    fits,
    is_prediction,
    like,
    on_cpu,
    pairs,
    unwrapped,
)

_VERSION = 2
_METHODS, _GROUPS = ("lac", "aps"), ("all", "class")
_INTERVALS = ("regression", "volumes")
_ALWAYS = 2.0  # a threshold above every class's score

_Scored = Iterator[tuple[Tensor, Tensor, Tensor]]  # chunks of scores, with each one's class and example


class Conformal:
    """Sets of classes, or intervals, that hold the label with a chosen probability.

        sets = sd.Conformal.fit(probs, labels, level=0.9)(new_probs)  # booleans, of the same shape
        low, high = sd.Conformal.fit(prediction, targets, level=0.9).interval(later)  # for regression or volumes

    `Conformal()` is an empty one, for `load_state_dict`.

    Attributes:
        level, by, class_axis: as for `fit`.
        method: as for `fit`; for intervals, "regression" or "volumes".
        threshold: the highest score of a class in a set, or what is added to each end of a normal interval. With
            `by="class"`, a list with one for each class.
        classes: their number; 0 until it is fitted.
    """

    def __init__(self) -> None:
        self.level, self.method, self.by, self.classes, self.class_axis = math.nan, "lac", "all", 0, 1
        self.threshold: float | list[float] = math.nan

    @classmethod
    def fit(
        cls,
        probs: Probs | Sequence[Predicted],
        labels: Values,
        level: float = 0.9,
        method: str = "lac",
        *,
        by: str | None = None,
        class_axis: int = 1,
        ignore_index: int | None = None,
        generator: torch.Generator | None = None,
    ) -> "Conformal":
        """Finds the thresholds, on examples that neither the model nor its temperature or rate was fitted on.

        The unit is an entry of axis 0: an image counts once, however many pixels it has. A threshold needs at least
        level / (1 - level) examples, and a class with fewer is in every set.

        Args:
            probs: probabilities of shape (N, classes) or (N, classes, *space), a `Prediction`, or a list of those that
                `tiled` gave.
            labels: class numbers, as for `metrics.ece`. For intervals, a regression's targets or, if the prediction has
                `volumes`, the true ones: (N, classes).
            level: the probability that a set or an interval holds the label.
            method: a class's score. "lac" is one minus its probability, which gives the smallest sets. "aps" is the
                probability of the likelier classes plus a share of its own, which covers hard inputs better.
            by: "class" gives each class that probability, and "all" only their average. By default "class" for pixels,
                tokens and intervals, whose classes are the outputs along `class_axis`.
            class_axis: where the classes are.
            ignore_index: a label whose examples are left out.
            generator: draws the shares of "aps" at random, on the CPU. By default they follow from the probabilities.
        """
        self, parts = cls(), pairs(probs, labels)
        self.level, self.method = check_level(level), check_choice("method", method, _METHODS)
        first, truth = parts[0]
        if (
            is_prediction(first)
            and first.volumes is not None
            and fits(as_array("labels", truth).shape, first.volumes.shape[1:])
        ):
            self.method, self.class_axis, self.classes, spatial = "volumes", 1, first.volumes.shape[2], True
        elif is_prediction(first) and first.entropy is None:
            self.method, self.class_axis = "regression", check_class_axis(class_axis, max(2, first.mean.dim()))
            self.classes, spatial = self._normal(first)[0].shape[-1], True
        else:
            table = Table("probs", first, class_axis)
            self.class_axis, self.classes, spatial = table.class_axis, table.classes, table.has_pixels
        self.by = check_choice("by", ("class" if spatial else "all") if by is None else by, _GROUPS)
        groups: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(self.classes if self.by == "class" else 1)]
        start, intervals = 0, self.method in _INTERVALS
        for part, truth in parts:
            chunks = (
                self._misses(part, truth, ignore_index)
                if intervals
                else self._of_labels(part, truth, ignore_index, generator)
            )
            end = start
            for scores, label, images in chunks:
                group, end = label % len(groups), start + int(images[-1]) + 1
                for number in group.unique().tolist():
                    groups[number].append((scores[group == number], start + images[group == number]))
            start = end
        exact = Fraction(str(self.level))  # as floats, 100 * 0.55 is above 55
        counts, found = zip(*(_threshold(group, exact) for group in groups), strict=True)
        needs = f"level={level} needs at least {math.ceil(exact / (1 - exact))} labelled examples"
        rare = {number: count for number, count in enumerate(counts) if found[number] is None}
        if len(rare) == len(groups) or (rare and intervals):
            unit = "; an image counts once, however many pixels it has" if spatial and not intervals else ""
            kind = " of a class" if self.by == "class" and not intervals else ""
            raise ValueError(f"{needs}{kind}, got {max(rare.values())}{unit}")
        if rare:
            warn(f"{needs} of a class, so the classes {list(rare)}, with {list(rare.values())}, are in every set")
        thresholds = [_ALWAYS if threshold is None else threshold for threshold in found]
        self.threshold = thresholds if self.by == "class" else thresholds[0]
        return self

    def __call__(self, probs: Probs, *, generator: torch.Generator | None = None) -> Tensor:
        """Whether each class is in its example's set, with the shape and device of `probs`. A set may be empty."""
        if self._fitted_method() in _INTERVALS:
            raise ValueError(f"this Conformal was fitted on {self.method}, so it has no sets; call interval()")
        table, threshold = self._table(probs), torch.tensor(self.threshold, dtype=torch.float64, device="cpu")
        sets = table.map(lambda chunk: self._scores(chunk, generator) <= threshold, self.classes, dtype=torch.bool)
        return like(probs, sets.movedim(-1, table.class_axis).contiguous())

    def interval(self, prediction: Predicted) -> tuple[Tensor, Tensor]:
        """The low and high ends, in the shape of the prediction's mean or, for volumes, (batch, classes).

        The samples' normal interval is widened or narrowed by `threshold`: conformalised quantile regression.
        """
        if self._fitted_method() not in _INTERVALS:
            raise ValueError("this Conformal was fitted on classes; for intervals, fit it on a regression or volumes")
        mean, radius = self._normal(prediction := unwrapped(prediction))
        radius = (radius + torch.tensor(self.threshold, dtype=torch.float64, device="cpu")).clamp_min(0)
        low, high = ((mean + sign * radius).movedim(-1, self.class_axis) for sign in (-1, 1))
        if self.method == "volumes":
            return low.clamp_min(0), high
        return like(prediction, low.reshape(prediction.mean.shape)), like(
            prediction, high.reshape(prediction.mean.shape)
        )

    def state_dict(self) -> dict[str, object]:
        """Plain values, for JSON or `torch.load(weights_only=True)`."""
        self._fitted_method()
        return {"version": _VERSION, **copy.deepcopy(vars(self))}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Become the `Conformal` that `state_dict` saved."""
        new = _compat.conformal_state(dict(state)) if isinstance(state, Mapping) else {}
        if new.pop("version", None) != _VERSION or new.keys() != vars(self).keys():
            raise ValueError(f"state must be Conformal.state_dict() of version {_VERSION} or less, got {state!r:.200}")
        check_level(new["level"])
        check_choice("method", new["method"], _METHODS + _INTERVALS)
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

    def _table(self, probs: Probs) -> Table:
        table = Table("probs", probs, self.class_axis)
        if table.classes != self.classes:
            raise ValueError(
                f"probs has {table.classes} classes on axis {table.class_axis}, but the fit had {self.classes}"
            )
        return table

    def _of_labels(
        self, probs: Probs, labels: Values, ignored: int | None, generator: torch.Generator | None
    ) -> _Scored:
        for chunk, label, images, *_ in self._table(probs).labelled(labels, ignored):
            yield self._scores(chunk, generator).gather(1, label[:, None])[:, 0], label, images

    def _misses(self, prediction: Probs, targets: Values, ignored: int | None) -> _Scored:
        """How far each target lies outside the normal interval; negative inside it."""
        (mean, radius), y = self._normal(prediction), on_cpu(as_array("targets", targets))
        if not fits(y.shape, shape := tuple(mean.movedim(-1, self.class_axis).shape)):
            raise ValueError(f"targets must have shape {shape}, got {tuple(y.shape)}")
        y = y.reshape(shape).movedim(self.class_axis, -1)
        places = (y != (math.nan if ignored is None else ignored)).nonzero(as_tuple=True)
        if not (scores := ((y - mean).abs() - radius)[places]).isfinite().all():
            raise ValueError("the targets or their predictions hold NaN or infinity; leave those examples out")
        yield from [(scores, places[-1], places[0])] if len(scores) else []

    def _normal(self, prediction: Probs) -> tuple[Tensor, Tensor]:
        """The middle and the radius of the samples' normal interval, in float64, with the classes last."""
        volumes = self.method == "volumes"
        if not is_prediction(prediction) or (prediction.volumes is None if volumes else prediction.entropy is not None):
            source = "tiled(..., volumes=True)" if volumes else "a regression"
            raise ValueError(
                f"these intervals need the Prediction of {source}, got a {type(prediction).__name__} that is not"
            )
        if volumes:
            variance, mean = torch.var_mean(on_cpu(as_array("volumes", prediction.volumes)), 0, correction=0)
        else:
            mean, variance = (on_cpu(x.as_subclass(Tensor)) for x in (prediction.mean, prediction.variance))
            variance = (
                variance
                if (noise := prediction.aleatoric_variance) is None
                else variance + on_cpu(noise.as_subclass(Tensor))
            )
        radius = variance.sqrt() * statistics.NormalDist().inv_cdf((1 + self.level) / 2)
        mean, radius = (x.movedim(self.class_axis, -1) if x.dim() > 1 else x.reshape(-1, 1) for x in (mean, radius))
        if self.classes not in (0, mean.shape[-1]):
            raise ValueError(
                f"the prediction has {mean.shape[-1]} outputs on axis {self.class_axis}, but the fit had {self.classes}"
            )
        return mean, radius

    def _fitted_method(self) -> str:
        if not self.classes:
            raise RuntimeError("this Conformal is empty; use the one that Conformal.fit returns, or load_state_dict")
        return self.method


def _threshold(parts: list[tuple[Tensor, Tensor]], level: Fraction) -> tuple[int, float | None]:
    """The number n of images in chunks of (scores, each one's image), and the score that covers (n + 1) * level images.

    A pixel weighs 1 / (its image's pixels here), which is conformal risk control of the share of an image that is
    missed. With one label for each image, the result is the usual ceil((n + 1) * level)-th lowest score.
    """
    if not parts:
        return 0, None
    scores, images = map(torch.cat, zip(*parts, strict=True))
    sizes = images.bincount()
    if ((count := int(sizes.count_nonzero())) + 1) * level > count:
        return count, None
    rising, order = scores.sort()
    covered = sizes.double().reciprocal()[images[order]].cumsum(0)
    return count, float(rising[torch.searchsorted(covered[:-1], float((count + 1) * level))])
