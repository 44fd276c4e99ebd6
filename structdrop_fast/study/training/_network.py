"""The folder of one network, as `structdrop train` makes it and a study holds many."""

import dataclasses
from pathlib import Path

from .._presets import Recipe
from ..data._splits import Splits
from ..storage._results import Settings
from . import _checkpoint, _loop
from ._checkpoint import Architecture
from ._devices import Ranks


class Network:
    def __init__(self, folder: Path, data: Splits, recipe: Recipe, dropout: str | None, p: float, seed: int) -> None:
        self.folder = folder
        self.path = folder / _checkpoint.FILE_NAME
        self.data = data
        architecture = Architecture(recipe.depth, recipe.width, dropout, p)
        self.job = _loop.Job(architecture, recipe, seed, data.classes, data.train, data.validation)

    def settings(self) -> Settings:
        """All that the weights depend on."""
        return {
            **self.job.recipe.settings(),
            **self.job.architecture._asdict(),
            "seed": self.job.seed,
            "validation_size": len(self.data.validation),
            "test_size": self.data.held_out,
            **self.data.settings("train", "validation"),
        }

    def train(self, ranks: Ranks) -> None:
        """Does whatever is left to do. Rank 0 has claimed the folder, and holds its lock."""
        state = self.folder / "state.pt"
        if not ranks.lead(self.path.exists):
            checkpoint = _loop.fit(self.job, state, ranks, title=self.folder.absolute().name)
            seen = {"train": self.data.train.hashes.unique(), "validation": self.data.validation.hashes.unique()}
            checkpoint = dataclasses.replace(checkpoint, settings=self.settings(), seen=seen)
            ranks.lead(lambda: _checkpoint.save(checkpoint, self.path))
        ranks.lead(lambda: state.unlink(missing_ok=True))
