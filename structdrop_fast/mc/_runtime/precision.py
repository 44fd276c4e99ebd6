"""precision="fast": narrow formats, widened until their error hides under the error of sampling."""

import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _tree
from ..._compiler.narrow_plan import NarrowPlan, narrowed
from ..._compiler.passes.narrow import Layer
from ..._compiler.plan import Plan
from ..._ir.formats import EXACT, FORMATS
from ..._tree import Inputs, Tree
from .settings import Settings

PRECISIONS = (EXACT, "fast")
# The promise is 0.35 standard errors and 10%. The rest is room for inputs that are not checked.
_MOST_SHIFT, _MOST_SPREAD = 0.3, 0.08
_CALLS_BETWEEN_CHECKS = 100
_MOST_VALUES = 1 << 16  # of an output that are compared
_ROUNDS, _GROUPS, _RANKING_SAMPLES = 5, 6, 6

Sampler = Callable[[Plan, int], list[Tensor]]  # so many samples of each output, thinned by `compared`


class Shift(NamedTuple):
    """How far narrow samples lie from the exact ones with the same masks, for the worst output."""

    mean: float = 0.0  # in standard errors, as a root mean square
    spread: float = 0.0  # as a share of the standard deviation

    @property
    def excess(self) -> float:
        return max(self.mean / _MOST_SHIFT, self.spread / _MOST_SPREAD)


class Precision:
    """What the checks have found of one model. All its plans share that, so a new shape of input needs no check."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._model: object = None
        self._least_bits: dict[Layer, int] = {}
        self._checked_bits: dict[Layer, int] = {}  # the fewest with which each layer has passed a check
        self._scales: list[float] = []  # of the inputs that were checked
        self._calls_left = 0
        self.shift = Shift()

    def plan_for(self, exact: Plan, inputs: Inputs, settings: Settings, sample: Sampler) -> Plan:
        """The plan for this call. It is checked first if that is due."""
        scale = _scale_of(inputs)
        if exact.opaque or not math.isfinite(scale) or (settings.stratified and settings.samples < 4):
            return exact
        weights = sum(x._version for x in exact.info.guards.tensors if not x.is_inference())
        with self._lock:
            if (model := (exact.info, weights, settings.total or settings.samples)) != self._model:
                self._model, self._least_bits, self._checked_bits, self._scales = model, {}, {}, []
            if not isinstance(plan := self._narrowed(exact, settings), NarrowPlan):
                return plan
            self._calls_left -= 1
            familiar = any(known / 3 <= scale <= 3 * known for known in self._scales)
            seen = all(self._checked_bits.get(x, math.inf) <= FORMATS[name].bits for x, name in plan.formats.items())
            return plan if familiar and seen and self._calls_left > 0 else self._check(exact, settings, sample, scale)

    def _narrowed(self, exact: Plan, settings: Settings) -> Plan:
        samples = -(-(settings.total or settings.samples) // settings.flips)  # the same for each flip
        key = samples, settings.budget(exact), dict(self._least_bits)
        if exact.narrow is None or exact.narrow[0] != key:
            exact.narrow = key, narrowed(exact, self._least_bits, *key[:2])
        return exact.narrow[1]

    def _check(self, exact: Plan, settings: Settings, sample: Sampler, scale: float) -> Plan:
        total = settings.total or settings.samples
        count = max(min(settings.samples, 30), settings.samples // 4, 0 if settings.stratified else 8)
        expected = sample(exact, count)
        if not expected or not all(y.isfinite().all(0).any() for y in expected):
            return exact
        for _ in range(_ROUNDS):
            if not isinstance(plan := self._narrowed(exact, settings), NarrowPlan):
                return plan
            self.shift = shift_of(sample(plan, count), expected, total)
            if self.shift.excess <= 1:
                for layer, name in plan.formats.items():
                    self._checked_bits[layer] = min(FORMATS[name].bits, self._checked_bits.get(layer, 99))
                self._scales, self._calls_left = [*self._scales[-15:], scale], _CALLS_BETWEEN_CHECKS
                return plan
            self._widen(plan, settings, sample, [y[:_RANKING_SAMPLES] for y in expected])
        self._least_bits |= dict.fromkeys(getattr(plan, "formats", ()), FORMATS[EXACT].bits)
        return exact

    def _widen(self, plan: NarrowPlan, settings: Settings, sample: Sampler, expected: list[Tensor]) -> None:
        """Errors add as squares. Measure runs of layers alone, and widen the worst until the rest should pass."""
        layers, errors = list(plan.formats), {}
        for first, last in itertools.pairwise(sorted({len(layers) * n // _GROUPS for n in range(_GROUPS + 1)})):
            alone = NarrowPlan(plan.exact, {x: plan.formats[x] for x in layers[first:last]}, settings.budget(plan))
            errors[first, last] = shift_of(sample(alone, len(expected[0])), expected, settings.samples).mean ** 2
        allowed = 0.9 * sum(errors.values()) / self.shift.excess**2
        while errors and sum(errors.values()) >= allowed:
            first, last = max(errors, key=errors.__getitem__)
            self._least_bits |= {layer: FORMATS[plan.formats[layer]].bits + 3 for layer in layers[first:last]}
            del errors[first, last]

    def describe(self, plan: Plan) -> str:
        if not isinstance(plan, NarrowPlan):
            why = "it has opaque parts" if plan.opaque else "no format is both faster and close enough"
            return f"precision: fast, but every layer is exact, because {why}"
        counts = ", ".join(f"{count} layers in {name}" for name, count in Counter(plan.formats.values()).most_common())
        moved = f"the mean moved by {self.shift.mean:.2f} standard errors, and the spread by {self.shift.spread:.1%}"
        return f"precision: fast, {counts}; {moved}"


def compared(chunk: Tree) -> list[Tensor]:
    """Of each floating-point output, (samples, values) for values spread evenly over it."""
    found = []
    for y in [y.reshape(len(y), -1) for y in _tree.leaves(chunk, Tensor) if y.is_floating_point() and y.numel()]:
        places = torch.linspace(0, y.shape[1] - 1, min(y.shape[1], _MOST_VALUES), dtype=torch.float64, device="cpu")
        found.append(y[:, places.long()].to("cpu", torch.float64))
    return found


def shift_of(narrow: list[Tensor], exact: list[Tensor], samples: int) -> Shift:
    """For a mean of `samples`, from any number. The errors' scatter averages out in it, and their bias stays."""
    shifts = [Shift()]
    for ours, theirs in zip(narrow, exact, strict=True):
        finite = theirs.isfinite().all(0)
        ours, theirs, count = ours[:, finite], theirs[:, finite], len(theirs)
        errors, variance = ours - theirs, theirs.var(0).sum()
        if errors.any():
            scatter = errors.var(0).sum()
            bias = (errors.mean(0).square().sum() - scatter / count).clamp_min(0)
            both = ((samples * bias + scatter) / variance).sqrt(), ((ours.var(0).sum() / variance).sqrt() - 1).abs()
            shifts.append(Shift(*[float(x.nan_to_num(1e6, 1e6)) for x in both]))
    return Shift(*map(max, zip(*shifts, strict=True)))


def _scale_of(inputs: Inputs) -> float:
    """The largest magnitude among the floating-point inputs, or infinity for a NaN. A mask's -inf does not count."""
    tensors = [x.as_subclass(Tensor) for x in _tree.leaves(inputs, Tensor) if x.is_floating_point() and x.numel()]
    return max((float(x.nan_to_num(math.inf, math.inf, 0).abs().amax()) for x in tensors), default=0.0)
