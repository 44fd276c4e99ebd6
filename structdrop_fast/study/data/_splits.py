"""The training, validation, test and unfamiliar images of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, cast

import numpy as np
import torch

from .._errors import CommandError, printable, say, warn
from .._presets import DATA_SETS
from ..storage import _results
from . import _sources
from ._sets import Images, labels_among

# What a split keeps together: groups, or only the copies of an image. None is for runs that recorded no such setting:
# they keep nothing together, and take only a file's first page.
Split = Literal["groups", "images"] | None

_SVHN_VALIDATION = 10_000
_SHOWN_CLASSES = 5
_OLD_SPLIT = (
    "this run keeps the split by image with which it began, so copies or subfolders lie on both sides and flatter its "
    "figures; train again in a new --out"
)


@dataclass(frozen=True)
class Splits:
    name: str
    classes: tuple[str, ...]
    train: Images
    validation: Images
    test: Images
    unfamiliar: Images
    held_out: int = 0  # how many test images were taken from the training data
    split: Split = None
    _fingerprints: dict[str, str] = field(default_factory=dict, init=False)

    def fingerprints(self, *splits: str) -> dict[str, str]:
        for split in set(splits) - set(self._fingerprints):
            self._fingerprints[split] = getattr(self, split).fingerprint(self.classes)
        return {f"{split}_data": self._fingerprints[split] for split in splits}

    def settings(self, *splits: str) -> _results.Settings:
        """What a run's folder records of its data."""
        return self.fingerprints(*splits) | ({"split": self.split} if self.split else {})

    def test_groups(self) -> torch.Tensor | None:
        """Each test image's group, if the error bars are to resample groups."""
        return self.test.groups if self.test.grouped else None

    def describe(self) -> str:
        """One line, from which a user sees whether the data was read as meant."""
        names = ", ".join(self.classes[:_SHOWN_CLASSES]) + (", ..." if len(self.classes) > _SHOWN_CLASSES else "")
        sizes = {"training": len(self.train), "validation": len(self.validation), "test": len(self.test)}
        counts = ", ".join(f"{size:,} {split}" for split, size in sizes.items() if size)
        shape = "x".join(map(str, self.train.pixels.shape[1:]))
        return printable(f"{self.name}: {len(self.classes)} classes ({names}); {counts} images of {shape}")

    def summary(self) -> _results.Data:
        sizes = {name: len(getattr(self, name)) for name in ("train", "validation", "test", "unfamiliar")}
        shape = list(self.train.pixels.shape[1:])
        return cast(_results.Data, {"name": self.name, "classes": list(self.classes), "image_shape": shape, **sizes})


def load(
    data: str,
    *,
    test_data: str | None,
    test_size: int | None,
    validation_size: int | None,
    image_size: tuple[int, int] | None,
    unfamiliar: str | None = None,
    split: Split = "groups",
) -> Splits:
    """What is held out depends on the data and the sizes alone, so that runs with different seeds can be compared."""
    for flag, other in (("--test-data", test_data), ("--unfamiliar", unfamiliar)):
        if other is not None and data not in DATA_SETS and other not in DATA_SETS:
            _check_apart(flag, Path(other), Path(data))
    source = _sources.read(data, train=True, size=image_size)
    if len(np.unique(source.labels)) < 2:
        raise CommandError(f"{data} has images of only one class")
    whole, ends = shuffled(images_of(source, source.labels, split), split)
    count, *shape = whole.pixels.shape
    if test_data is None and test_size is None and data in DATA_SETS:
        test_data = data
    if test_size is None:
        test_size = max(1, count // 5) if test_data is None else 0
    if validation_size is None:
        validation_size = _SVHN_VALIDATION if data == "svhn" else max(1, count // 10)
    first = cut(ends, 0, test_size)
    second = cut(ends, first, validation_size)
    test, validation, train = whole[:first], whole[first:second], whole[second:]
    if len(train) < 2 or (whole.grouped and len(train.labels.unique()) < len(whole.labels.unique())):
        groups = f" in {len(ends)} groups" if len(ends) < count else ""
        raise CommandError(
            f"{data} has {count} images{groups}: too few to hold out {validation_size} for validation and {test_size} "
            f"for testing, and train on the rest{'; --no-groups splits it by image' * whole.grouped}"
        )
    if whole.grouped:
        sizes = ", ".join(str(len(part.groups.unique())) for part in (train, validation, test) if len(part))
        cause = f"each subfolder or stack of {name_of(data)} is a group, and stays in one split ({sizes} groups)"
        say(f"{cause}; --no-groups splits by image")
    if test_data is not None:
        test = load_set(test_data, source.classes, shape, split)
    others, seen = load_set(unfamiliar, None, shape, split), torch.cat([train.hashes, validation.hashes])
    if split:  # an image that is in several groups, such as a blank frame, can still be on both sides
        validation = validation.unseen("the validation split", train.hashes, "training")
        test, others = test.unseen(test_data or "the test split", seen), others.unseen(str(unfamiliar), seen)
    elif test.among(seen).any() or any(source.groups):
        warn(_OLD_SPLIT)
    return Splits(name_of(data), source.classes, train, validation, test, others, first, split)


def load_set(
    name: str | None,
    classes: Sequence[str] | None,
    shape: Sequence[int],
    split: Split,
    *,
    train: bool = False,
    first_pages: bool = False,
) -> Images:
    """Images for a network of these `classes` and this `shape`. `classes` None reads no labels."""
    source = _sources.Source(np.zeros((0, *shape), np.uint8), np.zeros(0), ())
    if name is not None:
        source = _sources.read(name, train=train, size=(shape[1], shape[2]), channels=shape[0], labelled=bool(classes))
    labels = labels_among(classes, source, name) if name and classes else np.zeros(len(source.images))
    return images_of(source, labels, split, first_pages)


def images_of(source: _sources.Source, labels: np.ndarray, split: Split, first_pages: bool = False) -> Images:
    images = Images.of(source, labels, groups=split == "groups")
    return images[torch.tensor(source.pages) == 0] if (first_pages or split is None) and any(source.pages) else images


def shuffled(images: Images, split: Split) -> tuple[Images, np.ndarray]:
    """The images in a fixed shuffle of their groups, and the row at which each group ends, such as [6, 12, 13]."""
    groups = images.groups.numpy() if split else np.arange(len(images))
    _, starts, inverse = np.unique(groups, return_index=True, return_inverse=True)
    starts, numbers, sizes = np.unique(starts[inverse], return_inverse=True, return_counts=True)  # by first image
    order = _stratified_order(images.labels.numpy()[starts], sizes)
    return images[torch.from_numpy(order.argsort()[numbers].argsort(kind="stable"))], sizes[order].cumsum()


def cut(ends: np.ndarray, start: int, size: int) -> int:
    """The end of a group that is nearest to `start + size`. Unless `size` is 0, at least one group is taken."""
    later = ends[ends > start]
    return int(later[np.abs(later - start - size).argmin()]) if size and len(later) else start


def name_of(data: str) -> str:
    return data if data in DATA_SETS else Path(data).absolute().name


def _check_apart(flag: str, other: Path, data: Path) -> None:
    inner, outer = other.resolve(), data.resolve()
    if inner == outer:
        hint = "; leave it out, and a part is held out for testing" if flag == "--test-data" else ""
        raise CommandError(f"{flag} is the training data{hint}")
    if inner.is_dir() and inner.is_relative_to(outer):
        raise CommandError(f"{flag} {other} is inside --data {data}, so its images would be trained on")


def _stratified_order(labels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A shuffle of groups of these `sizes`, in which every stretch has the classes in about their proportions."""
    order = np.random.RandomState(0).permutation(len(labels))  # NumPy promises never to change this stream
    place = np.empty(len(labels))
    for label in np.unique(labels):
        rows = labels[order] == label
        size = sizes[order[rows]]
        place[rows] = (size.cumsum() - size / 2) / size.sum()
    return order[place.argsort(kind="stable")]
