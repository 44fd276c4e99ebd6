"""Finding the image files in a folder."""

import os
from pathlib import Path
from typing import NamedTuple

from .._errors import reason

# Pillow lacks HEIC and JPEG XL. They are listed so that such a photograph is reported, and not passed over.
EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".jxl"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)


class Listing(NamedTuple):
    images: list[Path]  # sorted by their parts, and starting with the folder that was listed; some may be unreadable
    others: int  # how many files were passed over for their extension
    unreadable: list[tuple[Path, str]]  # subfolders that could not be listed, each with the reason


def list_images(folder: Path) -> Listing:
    """The files under `folder` with an image's extension. Raises OSError if `folder` itself cannot be listed.

    Names that start with a dot are left out. Links are followed, but no folder is entered twice.
    """
    images, unreadable, others = [], [], 0
    seen = set()
    folders, linked = [folder], list[Path]()
    while folders or linked:
        current = (folders or linked).pop()  # links come last, so that a folder keeps its own name
        try:
            status = current.stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            names = sorted(os.listdir(current), reverse=True)
        except OSError as error:
            if current == folder:
                raise
            unreadable.append((current, reason(error)))
            continue
        for path in (current / name for name in names if not name.startswith(".")):
            if os.path.isdir(path):
                (linked if path.is_symlink() else folders).append(path)
            elif path.suffix.lower() in EXTENSIONS:
                images.append(path)
            else:
                others += 1
    return Listing(sorted(images, key=lambda path: path.parts), others, sorted(unreadable))
