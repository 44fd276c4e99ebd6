"""The training, validation, test and unfamiliar images of a run."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._errors import CommandError, printable
from .._presets import DATA_SETS
from ..storage import _results
from . import _sources

_SVHN_VALIDATION = 10_000
_SHOWN_CLASSES = 5


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # (N, channels, height, width), uint8, channels-last
    labels: Tensor  # (N,); zeros for unfamiliar images

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Images":
        return Images(self.pixels.permute(0, 2, 3, 1)[rows].permute(0, 3, 1, 2), self.labels[rows])

    def mean(self) -> Tensor:
        """Of each pixel, from 0 to 1. The sum is exact, so the thread count does not change it."""
        total = self.pixels.numpy().sum(0, dtype=np.int64)
        return torch.from_numpy(total / (255 * len(self))).float().contiguous()

    def digests(self) -> list[bytes]:
        """Of each image's pixels."""
        return [hashlib.sha256(image.tobytes()).digest() for image in self.pixels.permute(0, 2, 3, 1).numpy()]

    def fingerprint(self, classes: Sequence[str]) -> str:
        """Names the content, so that data may move but not change under a run."""
        digest = hashlib.sha256(json.dumps([list(self.pixels.shape), list(classes)]).encode())
        digest.update(self.pixels.permute(0, 2, 3, 1).contiguous().numpy().reshape(-1).data)
        digest.update(self.labels.numpy().astype("<i8").tobytes())
        return f"{len(self)} images, hash {digest.hexdigest()[:16]}"


@dataclass(frozen=True)
class Splits:
    name: str
    classes: tuple[str, ...]
    train: Images
    validation: Images
    test: Images
    unfamiliar: Images
    held_out: int  # how many test images were taken from the training data
    _fingerprints: dict[str, str] = field(default_factory=dict, init=False)

    def fingerprints(self, *splits: str) -> dict[str, str]:
        for split in set(splits) - set(self._fingerprints):
            self._fingerprints[split] = getattr(self, split).fingerprint(self.classes)
        return {f"{split}_data": self._fingerprints[split] for split in splits}

    def measured(self) -> dict[str, Images]:
        """The splits that a network is not trained on, without the empty ones."""
        splits = {"validation": self.validation, "test": self.test, "unfamiliar": self.unfamiliar}
        return {name: images for name, images in splits.items() if len(images)}

    def describe(self) -> str:
        """One line, from which a user sees whether the data was read as meant."""
        names = ", ".join(self.classes[:_SHOWN_CLASSES]) + (", ..." if len(self.classes) > _SHOWN_CLASSES else "")
        sizes = {"training": len(self.train), "validation": len(self.validation), "test": len(self.test)}
        counts = ", ".join(f"{size:,} {split}" for split, size in sizes.items() if size)
        shape = "x".join(map(str, self.train.pixels.shape[1:]))
        return printable(f"{self.name}: {len(self.classes)} classes ({names}); {counts} images of {shape}")

    def summary(self) -> _results.Data:
        return {
            "name": self.name,
            "classes": list(self.classes),
            "image_shape": list(self.train.pixels.shape[1:]),
            "train": len(self.train),
            "validation": len(self.validation),
            "test": len(self.test),
            "unfamiliar": len(self.unfamiliar),
        }


def load(
    data: str,
    *,
    test_data: str | None,
    test_size: int | None,
    validation_size: int | None,
    image_size: tuple[int, int] | None,
    unfamiliar: str | None = None,
) -> Splits:
    """What is held out depends on the data and the sizes alone, so that runs with different seeds can be compared."""
    for flag, other in (("--test-data", test_data), ("--unfamiliar", unfamiliar)):
        if other is not None and data not in DATA_SETS and other not in DATA_SETS:
            _check_apart(flag, Path(other), Path(data))
    source = _sources.read(data, train=True, size=image_size)
    if len(np.unique(source.labels)) < 2:
        raise CommandError(f"{data} has images of only one class")
    count, *shape = source.images.shape
    if test_data is None and test_size is None and data in DATA_SETS:
        test_data = data
    if test_size is None:
        test_size = max(1, count // 5) if test_data is None else 0
    if validation_size is None:
        validation_size = _SVHN_VALIDATION if data == "svhn" else max(1, count // 10)
    if count - test_size - validation_size < 2:
        raise CommandError(
            f"{data} has {count} images: too few to hold out {validation_size} for validation and {test_size} for "
            "testing, and train on the rest"
        )
    whole, order = _images(source.images, source.labels), _stratified_order(source.labels)
    test, validation, train = (whole[rows] for rows in order.tensor_split([test_size, test_size + validation_size]))
    if test_data is not None:
        test = load_test(test_data, source.classes, shape)
    seen = {*train.digests(), *validation.digests()}
    if copies := sum(digest in seen for digest in test.digests()):
        message = f"{copies:,} of the {len(test):,} test images are also training or validation images"
        warnings.warn(f"{message}, which flatters the test figures", stacklevel=1)
    others = load_unfamiliar(unfamiliar, shape)
    return Splits(name_of(data), source.classes, train, validation, test, others, held_out=test_size)


def load_test(name: str, classes: Sequence[str], shape: Sequence[int]) -> Images:
    source = _sources.read(name, train=False, size=(shape[1], shape[2]), channels=shape[0])
    return _images(source.images, labels_among(classes, source, name))


def labels_among(classes: Sequence[str], source: _sources.Source, name: str) -> np.ndarray:
    """Classes are matched by name, so a test set may lack some or order them otherwise."""
    places = {name: place for place, name in enumerate(_sources.normal(classes))}
    labels = np.array([places.get(name, -1) for name in _sources.normal(source.classes)])[source.labels]
    if labels.min() < 0:
        unknown = source.classes[source.labels[labels.argmin()]]
        raise CommandError(f"{name} has a class {unknown!r}, which the training data lacks")
    return labels


def load_unfamiliar(name: str | None, shape: Sequence[int]) -> Images:
    if name is None:
        return empty(shape)
    images = _sources.read(name, train=False, size=(shape[1], shape[2]), channels=shape[0], labelled=False).images
    return _images(images, np.zeros(len(images)))


def training_part(images: Images, held_out: int) -> Images:
    """What `load` leaves of these images to train on."""
    return images[_stratified_order(images.labels.numpy())[held_out:]]


def empty(shape: Sequence[int]) -> Images:
    return _images(np.zeros((0, *shape), np.uint8), np.zeros(0))


def name_of(data: str) -> str:
    return data if data in DATA_SETS else Path(data).absolute().name


def _check_apart(flag: str, other: Path, data: Path) -> None:
    inner, outer = other.resolve(), data.resolve()
    if inner == outer:
        hint = "; leave it out, and a part is held out for testing" if flag == "--test-data" else ""
        raise CommandError(f"{flag} is the training data{hint}")
    if inner.is_dir() and inner.is_relative_to(outer):
        raise CommandError(f"{flag} {other} is inside --data {data}, so its images would be trained on")


def _images(pixels: np.ndarray, labels: np.ndarray) -> Images:
    rows = torch.from_numpy(np.ascontiguousarray(pixels.transpose(0, 2, 3, 1)))
    return Images(rows.permute(0, 3, 1, 2), torch.from_numpy(labels.astype(np.int64)))


def _stratified_order(labels: np.ndarray) -> Tensor:
    """A fixed shuffle in which every stretch has the classes in about their proportions."""
    order = np.random.RandomState(0).permutation(len(labels))  # NumPy promises never to change this stream
    shuffled, place = labels[order], np.empty(len(labels))
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        place[shuffled == label] = (np.arange(count) + 0.5) / count
    return torch.from_numpy(order[place.argsort(kind="stable")])
