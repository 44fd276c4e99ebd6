"""What `structdrop predict` reads: named images, decoded only when asked for."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._errors import CommandError
from . import _arrays, _images
from ._listing import EXTENSIONS, Listing, list_images

Name = str | int  # a path within the folder, with any page's suffix, or an array's index


class Inputs(NamedTuple):
    length: int  # of the list of files, or of the array
    read: Callable[[int], Iterator[tuple[Name, _images.Pixels]]]  # the pages of the file at an index
    listing: Listing


def open_inputs(path: Path, shape: Sequence[int], crop: _images.Crop | None = None) -> Inputs:
    channels, size = shape[0], (shape[1], shape[2])
    if not path.exists():
        raise CommandError(f"{path} does not exist")
    folder, listing = path.parent, Listing([path], 0, [])
    if path.is_dir():
        folder, listing = path, list_images(path)
        if not listing.images:
            raise CommandError(f"{path} holds no images")
    elif path.suffix.lower() in (".npy", ".npz"):
        with _arrays.using(path):
            name = _array_name(path) if path.suffix.lower() == ".npz" else None
            array = _arrays.ImageArray(_arrays.read_array(path, name), path)

        def read_array(index: int) -> Iterator[tuple[Name, _images.Pixels]]:
            try:
                yield index, _images.fit(array[index], size, channels, crop)
            except _images.UnreadableImage as error:
                yield index, str(error)

        return Inputs(len(array), read_array, listing)
    elif path.suffix.lower() not in EXTENSIONS:
        raise CommandError(f"{path} is not a folder, an image, or an .npy or .npz file")
    files, warned = listing.images, _images.Warnings()

    def read_file(index: int) -> Iterator[tuple[Name, _images.Pixels]]:
        for suffix, pixels in _images.read_pages(files[index], size, channels, warned, crop):
            yield files[index].relative_to(folder).as_posix() + suffix, pixels

    return Inputs(len(files), read_file, listing)


def _array_name(path: Path) -> str:
    names = _arrays.array_names(path)
    if len(names) != 1 and "images" not in names:
        raise CommandError(f"{path} needs one array, or one called 'images'; it has {', '.join(names) or 'none'}")
    return names[0] if len(names) == 1 else "images"
