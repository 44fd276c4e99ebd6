"""`structdrop active`: train, test, label the images that score highest, and train again from scratch."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from ... import metrics
from ...mc import MonteCarlo, acquire
from .._errors import CommandError, say, warn
from .._presets import ALL_ACQUISITIONS
from ..report import _publish
from ..report._summary import summary
from ..storage import _folders, _locks
from ..storage._formats import Format
from ..storage._results import Active, ActiveCurve, Settings
from ..training import _devices, _inference, _loop
from ..training._checkpoint import Architecture
from ..training._loop import derive_seed
from . import _options

_START = "start"  # a repeat's first round, which all acquisition functions share


def run(args: argparse.Namespace) -> None:
    if args.study is not None and not (args.study / _folders.SETTINGS).exists():
        raise CommandError(f"--study must be the folder of a study that has begun, and {args.study} is not")
    study = None if args.study is None else _folders.settings_of(args.study, "study")
    learner = _Learner(args)
    settings = {**learner.settings, **learner.data.settings("train", "test")}
    del settings["repeats"]  # no round depends on their number, so more can be added
    _folders.claim(args.out, "active", settings)
    if learner.folder(learner.schedule.repeats + 1, _START).exists():
        raise CommandError(f"{args.out} has more than {learner.schedule.repeats} repeats; raise --repeats to keep them")
    if study is not None and study.get("test_data") != settings["test_data"]:
        warn(f"the study in {args.study} has other test images")
    print(learner.data.describe(), flush=True)
    repeats = range(1, learner.schedule.repeats + 1)
    _locks.share({learner.folder(repeat, _START): functools.partial(learner.start, repeat) for repeat in repeats})
    runs = itertools.product(repeats, learner.acquisitions)
    _locks.share({learner.folder(*run): functools.partial(learner.follow, *run) for run in runs})
    curves = [learner.curve(name, repeats) for name in learner.acquisitions]
    active: Active = {"settings": learner.settings, "data": learner.data.summary(), "curves": curves}
    print(summary({"active": [active]}))
    _publish.publish(args.out, {"active": [active]})
    if args.study is not None:
        _publish.add_active(args.study, active)


class _Round(TypedDict):
    accuracy: float
    acquired: dict[str, list[int]]  # for each acquisition function, the places in the pool to label next


_FORMAT = Format[_Round]("round")


class _Learner:
    def __init__(self, args: argparse.Namespace) -> None:
        self.ranks = _devices.alone("active", args.device)
        preset, self.recipe, self.data = _options.training(args, self.ranks)
        names = ("initial_labels", "acquire", "final_labels", "repeats")
        self.schedule = _options.overridden(preset.schedule, args, *names)
        first, last = self.schedule.initial_labels, self.schedule.final_labels
        if first >= last:
            raise CommandError(f"--final-labels ({last}) must be above --initial-labels ({first})")
        if last > len(self.data.train):
            raise CommandError(
                f"--final-labels ({last}) is more than the pool's {len(self.data.train)} images; "
                f"lower it, and perhaps --initial-labels ({first}) and --acquire ({self.schedule.acquire})"
            )
        self.sizes = self.schedule.sizes()
        self.acquisitions = [name for name in ALL_ACQUISITIONS if name in args.acquisitions]
        self.architecture = Architecture(self.recipe.depth, self.recipe.width, args.dropout, args.p)
        self.out, self.samples, self.seed, self.precision = args.out, args.samples, args.seed, args.precision
        self.settings: Settings = {
            **self.recipe.settings(),
            **self.architecture._asdict(),
            "samples": self.samples,
            "acquisitions": self.acquisitions,
            **dataclasses.asdict(self.schedule),
            "seed": self.seed,
            **_options.precision(args),
        }

    def folder(self, repeat: int, name: str) -> Path:
        return self.out / f"repeat-{repeat}" / name

    def start(self, repeat: int) -> None:
        self._round(repeat, _START, self._initial(repeat), self.acquisitions)

    def follow(self, repeat: int, name: str) -> None:
        """The later rounds of one acquisition function."""
        labelled = self._initial(repeat)
        for size in self.sizes[:-1]:
            labelled = labelled + self.load(repeat, name, size)["acquired"][name]
            self._round(repeat, name, labelled, [name])

    def curve(self, name: str, repeats: range) -> ActiveCurve:
        accuracy = [[self.load(repeat, name, size)["accuracy"] for size in self.sizes] for repeat in repeats]
        return {"acquisition": name, "labels": self.sizes, "accuracy": accuracy}

    def load(self, repeat: int, name: str, size: int) -> _Round:
        path = self._path(repeat, name, size)
        content = _FORMAT.load(path)
        with _FORMAT.reading(path):
            result = _Round(accuracy=float(content["accuracy"]), acquired=dict(content["acquired"]))
            if count := self._step_after(size):
                rows = result["acquired"][name]
                if len(rows) != count or len(set(rows).intersection(range(len(self.data.train)))) != count:
                    raise ValueError(f"it should list {count} images of the pool")
        return result

    def _path(self, repeat: int, name: str, size: int) -> Path:
        return self.folder(repeat, _START if size == self.sizes[0] else name) / f"{size}.json"

    def _step_after(self, size: int) -> int:
        return min(self.schedule.acquire, self.schedule.final_labels - size)

    def _initial(self, repeat: int) -> list[int]:
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "labels", repeat))
        return torch.randperm(len(self.data.train), generator=generator)[: self.sizes[0]].tolist()

    def _round(self, repeat: int, name: str, labelled: list[int], acquisitions: Sequence[str]) -> None:
        """Does nothing if the round is done. The caller holds its folder's lock."""
        path = self._path(repeat, name, len(labelled))
        state = path.with_suffix(".pt")
        if not path.exists():
            data, title = self.data, f"repeat {repeat}, {name}, {len(labelled)} labels"
            # The same for all acquisition functions, so that they differ in nothing but their images.
            seed, rows = derive_seed(self.seed, "round", repeat, len(labelled)), torch.tensor(sorted(labelled))
            job = _loop.Job(self.architecture, self.recipe, seed, data.classes, data.train[rows], data.validation)
            checkpoint = _loop.fit(job, state, self.ranks, title=title)
            mc = MonteCarlo(checkpoint.model(self.ranks.device), self.samples, seed=seed, precision=self.precision)
            probs = _inference.sampled(mc, checkpoint.mean, data.test, title=f"{title}, test", members=False)
            if not probs.isfinite().all():
                raise CommandError(f"{title} has diverged: its predictions are not finite")
            accuracy, acquired = metrics.accuracy(probs, data.test.labels), {}
            if count := self._step_after(len(labelled)):
                acquired = {name: self._acquire(mc, checkpoint.mean, rows, name, count) for name in acquisitions}
            _FORMAT.save(path, {"accuracy": accuracy, "acquired": acquired})
            say(f"{title}: test accuracy {accuracy:.1%}")
        state.unlink(missing_ok=True)

    def _acquire(self, mc: MonteCarlo, mean: Tensor, labelled: Tensor, name: str, count: int) -> list[int]:
        unlabelled = torch.ones(len(self.data.train), dtype=torch.bool).index_fill_(0, labelled, False).nonzero()[:, 0]
        batches = _inference.batches(mc.model, mean, self.data.train[unlabelled], f"scoring the pool by {name}")
        return unlabelled[acquire(mc, (inputs for _, inputs in batches), count, score=name, progress=False)].tolist()
