"""Recipes for training, and the named sets of defaults. A released preset does not change."""

import math
from dataclasses import asdict, dataclass, replace

DATA_SETS = ("svhn", "cifar10", "cifar100")
KINDS = ("element", "block", "channel", "layer")
ACQUISITIONS = ("entropy", "bald", "variation_ratio", "random")
ALL_ACQUISITIONS = (*ACQUISITIONS, "power_bald", "batch_bald")  # the last two run only if they are named
COMMON_RATE = 0.1  # of the agreement table, and of active learning
MAX_ENSEMBLE = 1000  # also how far apart the ensembles of two seeds start, so that they share no member


@dataclass(frozen=True)
class Recipe:
    depth: int
    width: int
    epochs: int
    milestones: tuple[int, ...]  # after so many epochs the learning rate is divided by 10
    batch_size: int
    learning_rate: float
    augment: tuple[str, ...]

    def with_epochs(self, epochs: int) -> "Recipe":
        milestones = tuple(math.ceil(milestone * epochs / self.epochs) for milestone in self.milestones)
        return replace(self, epochs=epochs, milestones=milestones)

    def settings(self) -> dict[str, float | list[int] | list[str]]:
        return {**asdict(self), "milestones": list(self.milestones), "augment": list(self.augment)}

    def rate_in(self, epoch: int) -> float:
        """The learning rate after `epoch` whole epochs."""
        return self.learning_rate / 10 ** sum(epoch >= milestone for milestone in self.milestones)


@dataclass(frozen=True)
class Schedule:
    """Of active learning."""

    initial_labels: int
    acquire: int
    final_labels: int
    repeats: int

    def sizes(self) -> list[int]:
        return [*range(self.initial_labels, self.final_labels, self.acquire), self.final_labels]


@dataclass(frozen=True)
class Preset:
    recipe: Recipe
    rates: dict[str, float]  # for `train`
    grid: tuple[float, ...]  # for `study`
    schedule: Schedule


def _paper(depth: int, epochs: int, milestones: tuple[int, int], rates: tuple[float, ...]) -> Preset:
    return Preset(
        Recipe(depth, 64, epochs, milestones, 128, 0.01, ("crop", "flip")),
        dict(zip(KINDS, rates, strict=True)),
        tuple(step / 20 for step in range(1, 11)),
        Schedule(2000, 1000, 10_000, 5),
    )


PRESETS = {
    "quick": Preset(
        Recipe(18, 16, 12, (8, 11), 64, 0.05, ("crop",)),
        dict.fromkeys(KINDS, COMMON_RATE),
        (COMMON_RATE,),
        Schedule(500, 500, 2000, 2),
    ),
    "short": Preset(
        Recipe(18, 16, 20, (14, 19), 64, 0.05, ("flip",)),
        dict.fromkeys(KINDS, 0.05),
        (0.05, COMMON_RATE),
        Schedule(500, 500, 2000, 2),
    ),
    "svhn": _paper(18, 250, (125, 190), (0.35, 0.1, 0.2, 0.25)),
    "cifar10": _paper(50, 250, (125, 190), (0.2, 0.1, 0.15, 0.1)),
    "cifar100": _paper(152, 500, (250, 375), (0.2, 0.15, 0.15, 0.25)),
}
DEFAULT_PRESET = "short"
DEMO_RATES = PRESETS["cifar10"].rates
