"""What `structdrop predict` reads: named images, decoded only when asked for."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._errors import CommandError
from . import _arrays, _images


class Inputs(NamedTuple):
    names: Sequence[str | int]  # paths within the folder, or an array's indices
    read: Callable[[int], np.ndarray]  # raises UnreadableImage
    files: list[Path]
    others: int = 0
    unlisted: Sequence[tuple[Path, str]] = ()


def open_inputs(path: Path, shape: tuple[int, int, int]) -> Inputs:
    channels, size = shape[0], shape[1:]
    if channels not in (1, 3):
        raise CommandError(f"the network takes {channels} channels, and images have 1 or 3")
    if not path.exists():
        raise CommandError(f"{path} does not exist")
    if path.is_dir():
        folder, listing = path, _images.list_images(path)
        if not listing.images:
            raise CommandError(f"{path} holds no images")
    elif path.suffix.lower() in (".npy", ".npz"):
        array = _array(path)
        return Inputs(range(len(array)), lambda index: _images.fit(array[index], size, channels), [path])
    elif path.suffix.lower() in _images.EXTENSIONS:
        folder, listing = path.parent, _images.Listing([path], 0, [])
    else:
        raise CommandError(f"{path} is not a folder, an image, or an .npy or .npz file")
    files, doubts = listing.images, _images.Doubts()
    names = [file.relative_to(folder).as_posix() for file in files]
    return Inputs(
        names,
        lambda index: _images.read_image(files[index], size, channels, doubts),
        files,
        listing.others,
        listing.unreadable,
    )


def _array(path: Path) -> _arrays.ImageArray:
    try:
        array = _arrays.read_array(path, _array_name(path) if path.suffix.lower() == ".npz" else None)
    except ValueError as error:
        raise CommandError(str(error)) from None
    try:
        return _arrays.ImageArray(array, path)
    except ValueError as error:
        raise CommandError(f"cannot use {path}: {error}") from None


def _array_name(path: Path) -> str:
    names = _arrays.array_names(path)
    if len(names) == 1:
        return names[0]
    if "images" not in names:
        raise CommandError(f"{path} needs one array, or one called 'images'; it has {', '.join(names) or 'none'}")
    return "images"
