"""Checks that a race timed what it claims to."""

from torch import Tensor

import structdrop_fast as sd

from .peers import only
from .race import Race
from .report import OURS

_STANDARD_ERRORS = 5


def planned(mc: sd.MonteCarlo, x: Tensor, backend: str) -> str:
    """Raise unless `mc` runs `x` by a plan on `backend`. Returns the plan in a line."""
    plan = mc.explain(x)
    if f"backend: {backend} " not in plan or "opaque:" in plan:
        raise AssertionError(f"ours did not run by a plan on the {backend} backend:\n{plan}")
    fused, others = plan.count("[fused convolution"), plan.count("[PyTorch's convolution")
    lines = [
        line for line in plan.splitlines() if "in each pass" in line or line.startswith(("CUDA graph", "precision"))
    ]
    return "; ".join([f"{backend} backend", f"{fused} of {fused + others} convolutions fused", *lines])


def same_distribution(race: Race, samples: int, known_wrong: tuple[str, ...] = ()) -> None:
    """Raise unless every contender draws anew at each call, and each peer's mean is ours but for sampling error.

    A peer whose name starts with one of `known_wrong` gets a note instead. Its time counts all the same.
    """
    ours = only(race.latest[OURS])
    if ours.mean.equal(only(race.first[OURS]).mean):
        raise AssertionError("ours gave the same mean twice")
    error = float(2 * ours.variance.sum() / (samples - 1)) ** 0.5  # of the distance between two independent means
    for name in race.row.peers():
        if race.first[name].equal(race.latest[name]):
            raise AssertionError(f"{name} gave the same mean twice, so it does not sample")
        distance = float((race.latest[name] - ours.mean).norm())
        if not distance <= _STANDARD_ERRORS * error:
            message = f"{name} is {distance:.3g} from our mean, and the sampling error is {error:.3g}"
            if not name.startswith(known_wrong):
                raise AssertionError(message)
            race.row.notes.append(message)
