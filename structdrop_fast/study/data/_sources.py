"""Images read into memory from a torchvision data set, a folder or an .npz file."""

import contextlib
import hashlib
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..._kernels import autotune_cache
from .._errors import CommandError, say, warn
from .._presets import DATA_SETS
from ..storage._locks import lock
from . import _arrays, _images
from ._listing import list_images

_FOLDER_SIZE = (32, 32)
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


class Source(NamedTuple):
    images: np.ndarray  # (N, channels, height, width), uint8
    labels: np.ndarray  # (N,), int64: places in `classes`. Both are empty if labels were not asked for.
    classes: tuple[str, ...]
    numbered: bool = True  # False if the data has only the classes' names, which are then sorted as text
    groups: Sequence[str] = ()  # for each image of a folder: a name for its subfolder or its stack, or ""
    pages: Sequence[int] = ()  # for each image of a folder: its page in its file


def read(
    name: str,
    *,
    train: bool,
    size: tuple[int, int] | None,
    channels: int | None = None,
    labelled: bool = True,
    crop: _images.Crop | None = None,
) -> Source:
    """`train` picks a torchvision data set's split. `size`, `channels` and `crop` convert the images."""
    path = Path(name)
    if name in DATA_SETS:
        source = _data_set(name, train)
    elif path.is_dir():
        source, crop = _folder(path, size or _FOLDER_SIZE, channels, labelled, crop), None
    elif not path.exists():
        raise CommandError(f"{name} does not exist; data is a folder, an .npz file or one of {', '.join(DATA_SETS)}")
    elif path.suffix.lower() == ".npz":
        source = _npz(path, labelled)
    else:
        raise CommandError(f"{name} is neither a folder nor an .npz file")
    _images.warn_if_dark(name, int(source.images.max()))
    if crop is None and size in (None, source.images.shape[2:]) and channels in (None, source.images.shape[1]):
        return source
    return source._replace(images=np.stack([_images.fit(image, size, channels, crop) for image in source.images]))


def normal(classes: Iterable[str]) -> list[str]:
    """The names as they are compared. macOS may store an accented letter as two characters, and others as one."""
    return [unicodedata.normalize("NFC", name) for name in classes]


def _data_set(name: str, train: bool) -> Source:
    root = autotune_cache.folder().with_name("data")
    try:
        from torchvision import datasets
    except (ImportError, RuntimeError) as error:  # a RuntimeError if it was built for another torch
        raise CommandError(f"{name} needs torchvision, which cannot be imported ({error})") from None
    try:
        with lock(root), contextlib.redirect_stdout(sys.stderr):
            if name == "svhn":
                data = datasets.SVHN(root, "train" if train else "test", download=True)
                return Source(data.data, np.asarray(data.labels, np.int64), tuple("0123456789"))
            data = getattr(datasets, name.upper())(root, train, download=True)
            return Source(data.data.transpose(0, 3, 1, 2), np.asarray(data.targets, np.int64), tuple(data.classes))
    except Exception as error:  # from the network, the disk, an archive or a checksum
        raise CommandError(
            f"cannot download or read {name} ({error}); check the connection, or put torchvision's files in {root}"
        ) from None


def _folder(
    folder: Path, size: tuple[int, int], channels: int | None, labelled: bool, crop: _images.Crop | None
) -> Source:
    listing = list_images(folder)
    places = [path.relative_to(folder).parts for path in listing.images]
    subfolders = _subfolders(folder, places) if labelled else [""] * len(places)
    skipped, images, rows, warned = list(listing.unreadable), [], [], _images.Warnings()
    bar = tqdm(listing.images, desc=f"reading {folder}", unit="image", disable=None, leave=False)
    for path, parts, group in zip(bar, places, subfolders, strict=True):
        pages = list(_images.read_pages(path, size, channels, warned, crop))
        if len(pages) > 1 and not group:
            group = hashlib.sha256(b"".join(np.asarray(pixels).tobytes() for _, pixels in pages)).hexdigest()
        for page, (suffix, pixels) in enumerate(pages):
            if isinstance(pixels, str):
                skipped.append((Path(f"{path}{suffix}"), pixels))
            else:
                images.append(pixels)
                rows.append((parts[0], group, page))
    for path, reason in skipped:
        say(f"skipped {path}: {reason}")
    if not images:
        raise CommandError(f"{folder} holds no readable images")
    shape = (max(len(image) for image in images), *size)  # grey only if every image is
    stacked = np.stack([np.broadcast_to(image, shape) for image in images])
    names, groups, numbers = zip(*rows, strict=True)
    return _by_name(stacked, np.array(names if labelled else [], str))._replace(groups=groups, pages=numbers)


def _subfolders(folder: Path, places: list[tuple[str, ...]]) -> list[str]:
    """Checks the layout, and gives "p7" for ("cat", "p7", "0.png") and "" for ("cat", "0.png").

    A level that has one name in several classes, as in cat/images/ and dog/images/, is passed over.
    """
    if loose := [parts[0] for parts in places if len(parts) == 1]:
        raise CommandError(f"{folder / loose[0]} has no class: {folder} needs a subfolder of images for each class")
    names = sorted({parts[0] for parts in places})
    if all(name.lower() in _SPLIT_NAMES for name in names) and any(len(parts) > 2 for parts in places):
        raise CommandError(
            f"the subfolders of {folder} ({', '.join(names)}) are splits, not classes; "
            "give the training split to --data and the test split to --test-data"
        )
    inner = [parts[1:-1] for parts in places]
    while len({parts[0] for parts in inner if parts}) == 1 < len({p[0] for p in places if len(p) > 2}):
        inner = [parts[1:] for parts in inner]
    if any(inner) and any(_SPLIT_NAMES.intersection(re.findall("[a-z]+", name.lower())) for name in names):
        hint = "if they are splits, give the training split to --data"
        warn(f"the classes of {folder} ({', '.join(names)}) have subfolders; {hint}")
    return normal(parts[0] if parts else "" for parts in inner)


def _npz(path: Path, labelled: bool) -> Source:
    names = _arrays.array_names(path)
    arrays = {name: _arrays.read_array(path, name) for name in ("images", "labels", "classes") if name in names}
    with _arrays.using(path):
        for name in ("images", "labels")[: 1 + labelled]:
            if name not in arrays:
                raise ValueError(f"it needs an array called {name!r}, and has {', '.join(names) or 'none'}")
        images = _arrays.to_uint8_nchw(arrays["images"], path)
        if not labelled:
            return _by_name(images, np.array([], str))
        return _with_labels(images, arrays["labels"], arrays.get("classes"))


def _with_labels(images: np.ndarray, labels: np.ndarray, classes: np.ndarray | None) -> Source:
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise ValueError(f"it has {len(images)} images, and labels of shape {labels.shape}")
    labels = labels.reshape(-1)
    if labels.dtype.kind in "US":
        return _by_name(images, _text(labels))
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all() or (labels % 1).any():
        raise ValueError("its labels must be whole numbers or strings")
    labels = labels.astype(np.int64)
    if classes is None:
        return _by_name(images, labels)
    if classes.ndim != 1 or len(np.unique(classes)) != len(classes):
        raise ValueError("its classes must be a list of different names")
    if not 0 <= labels.min() <= labels.max() < len(classes):
        raise ValueError(f"its labels run from {labels.min()} to {labels.max()}, and it names {len(classes)} classes")
    return _merged(images, labels, _text(classes).tolist())


def _by_name(images: np.ndarray, names: np.ndarray) -> Source:
    classes, labels = np.unique(names, return_inverse=True)
    return _merged(images, labels, [str(name) for name in classes.tolist()])._replace(numbered=names.dtype.kind != "U")


def _merged(images: np.ndarray, labels: np.ndarray, classes: list[str]) -> Source:
    """Names that differ only in normal form are one class. It keeps the first spelling: a run's hash covers it."""
    keys = normal(classes)
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    return Source(
        images,
        np.array([places[key] for key in keys], np.int64)[labels],
        tuple(classes[keys.index(key)] for key in places),
    )


def _text(names: np.ndarray) -> np.ndarray:
    return np.char.decode(names, "utf-8") if names.dtype.kind == "S" else names.astype(str)
