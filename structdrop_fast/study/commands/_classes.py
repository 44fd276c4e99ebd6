"""Which class each of a model's outputs stands for. A wrong guess would mislabel every prediction."""

import csv
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ...nn._checks import some
from .._errors import CommandError, say
from ..data._sets import labels_among
from ..data._sources import Source

Names = tuple[str, ...]

_KEYS = ("id2label", "label_names", "class_to_idx", "classes", "class_names")
_HINT = "give --classes a file that names the model's classes, one on each line, in the order of its outputs"


def in_file(path: Path, count: int) -> Names:
    """A name on each line, typed or saved as a spreadsheet's column. `tench, Tinca tinca` is one name."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:
        raise CommandError(f"{path} is not UTF-8 text; save it in that encoding")
    names = []
    for line in map(str.strip, text.replace("\N{NO-BREAK SPACE}", " ").splitlines()):
        cells = list(filter(None, map(str.strip, next(csv.reader([line])))))
        if len(cells) > 1 and path.suffix.lower() == ".csv":
            raise CommandError(f"{path} has several columns in the row {line!r}; keep only the names")
        names += [line] if len(cells) > 1 else cells
    if len(names) != count:
        raise CommandError(f"{path} names {len(names)} classes, one on each line, and the model has {count}")
    return tuple(names)


def recorded(places: Iterable[Mapping[str, object]], count: int) -> Names | None:
    """The first names in a checkpoint, a config or a model: ["cat"], {"0": "cat"} or {"cat": 0}, for each output."""
    for key, found in ((key, place.get(key)) for place in places for key in _KEYS):
        if isinstance(found, Mapping):
            pairs = zip(found.values(), found, strict=True) if key == "class_to_idx" else found.items()
            by_index = {str(index): name for index, name in pairs}
            found = [by_index.get(str(index)) for index in range(len(found))]
        names = tuple(found) if isinstance(found, (list, tuple)) and len(found) == count else ()
        if names and all(isinstance(name, str) and not re.fullmatch(r"LABEL_\d+", name) for name in names):
            return names  # LABEL_0 is Hugging Face's placeholder
    return None


def inferred(source: Source, predicted: np.ndarray, count: int, data: str) -> Names:
    """The data's classes in the order of a model's `count` outputs, given the output that wins for each image.

    torchvision sorts folders as text (0, 1, 10, 2; Dog, cat), and timm naturally and without case (0, 1, 2, 10;
    cat, Dog). Where those differ, the model must be clearly more often right under one.
    """
    names = source.classes if len(source.classes) == count else tuple(map(str, range(count)))
    if not set(source.classes) <= set(names):
        raise CommandError(f"{data} has {len(source.classes)} classes and the model {count}; {_HINT}")
    orders = {"as torchvision sorts them": sorted(names), "as timm sorts them": sorted(names, key=_natural)}
    orders |= {"as the data numbers them": list(names)} if source.numbered else {}
    labels = {rule: labels_among(order, source, data) for rule, order in orders.items()}
    rules = list({found.tobytes(): rule for rule, found in labels.items()}.values())  # those that label differently
    right = {rule: labels[rule] == predicted for rule in rules}
    best = max(rules, key=lambda rule: right[rule].sum())
    scores = " and ".join(f"{right[rule].mean():.0%} {rule}" for rule in rules)
    if all(_beats(right[best], right[rule]) for rule in rules if rule != best):
        if len(rules) > 1:
            say(f"the classes are {some(orders[best])}, {best}: the model gets {scores}")
    elif source.numbered:
        best = "as the data numbers them"
    else:
        raise CommandError(f"the order of the classes of {data} is unclear: the model gets {scores}; {_HINT}")

    usual = {label: np.bincount(predicted[labels[best] == label]).argmax() for label in np.unique(labels[best])}
    moved = {label: output for label, output in usual.items() if output != label}
    swapped = np.array([usual[label] for label in labels[best]])
    if set(moved) == set(moved.values()) and _beats(swapped == predicted, labels[best] == predicted):
        mixed = some([orders[best][label] for label in moved])
        raise CommandError(f"the model takes the classes {mixed} for each other, so it orders them otherwise; {_HINT}")
    return tuple(orders[best])


def _natural(name: str) -> list[int | str]:
    """ "Day10" gives ["day", 10, ""]."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.lower()))]


def _beats(right: np.ndarray, rival: np.ndarray) -> bool:
    """A sign test at three standard deviations, on the images that only one of the two gets right."""
    wins, losses = (right & ~rival).sum(), (rival & ~right).sum()
    return bool(wins - losses > 3 * math.sqrt(wins + losses))
