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
    listing: _images.Listing


def open_inputs(path: Path, shape: tuple[int, int, int], crop: _images.Crop | None = None) -> Inputs:
    channels, size = shape[0], shape[1:]
    if not path.exists():
        raise CommandError(f"{path} does not exist")
    folder, listing = path.parent, _images.Listing([path], 0, [])
    if path.is_dir():
        folder, listing = path, _images.list_images(path)
        if not listing.images:
            raise CommandError(f"{path} holds no images")
    elif path.suffix.lower() in (".npy", ".npz"):
        with _arrays.using(path):
            name = _array_name(path) if path.suffix.lower() == ".npz" else None
            array = _arrays.ImageArray(_arrays.read_array(path, name), path)
        return Inputs(range(len(array)), lambda index: _images.fit(array[index], size, channels, crop), listing)
    elif path.suffix.lower() not in _images.EXTENSIONS:
        raise CommandError(f"{path} is not a folder, an image, or an .npy or .npz file")
    files, doubts = listing.images, _images.Doubts()
    names = [file.relative_to(folder).as_posix() for file in files]
    return Inputs(names, lambda index: _images.read_image(files[index], size, channels, doubts, crop), listing)


def _array_name(path: Path) -> str:
    names = _arrays.array_names(path)
    if len(names) != 1 and "images" not in names:
        raise CommandError(f"{path} needs one array, or one called 'images'; it has {', '.join(names) or 'none'}")
    return names[0] if len(names) == 1 else "images"
