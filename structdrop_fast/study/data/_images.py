"""Image files: finding them in a folder, and decoding one to a model's size and channels."""

import contextlib
import math
import os
import re
import stat
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL import TiffImagePlugin as tiff

from .._errors import CommandError, printable, reason

MAX_PIXELS = 8192 * 8192
MAX_FILE_BYTES = 2**30

# Pillow lacks HEIC and JPEG XL. They are listed so that such a photograph is reported, and not passed over.
EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".jxl"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow picks a decoder by content, and some of its others start external programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
FAINT = 16  # of 255: as far as 12-bit values reach in 16 bits
NARROW = (
    "is nearly blank: it fills at most a sixteenth of its range, as 8-bit values do in 16 bits, and may need scaling"
)
_TRANSPARENT = "is nearly white: its alpha channel makes all of it transparent"
_NAMED_DOUBTS = 10
# Pillow knows a 16-bit TIFF whose 0 is white in only one of the two byte orders.
tiff.OPEN_INFO.setdefault((tiff.MM, 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


class UnreadableImage(ValueError):
    """The message is the reason alone, on one line: the caller knows which image it asked for."""


class Doubts(Counter[str]):
    """Warns of the images of one input that were read, but perhaps not as meant. It names ten for each cause."""

    def add(self, name: object, cause: str) -> None:
        self[cause] += 1
        if self[cause] <= _NAMED_DOUBTS:
            last = "; more such images are not named" if self[cause] == _NAMED_DOUBTS else ""
            warnings.warn(printable(f"{name} {cause}{last}"), stacklevel=1)


class Crop(NamedTuple):
    """As timm and torchvision prepare a test image: scale it to cover the size over `fraction`, and keep the centre."""

    fraction: float
    interpolation: str = "bilinear"
    squash: bool = False  # stretch it, and do not keep its proportions

    def __call__(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        height, width = (math.floor(side / self.fraction) for side in size)
        if not self.squash:
            across, down = image.size
            wide = across * height > down * width
            height, width = (height, height * across // down) if wide else (width * down // across, width)
        if height * width > MAX_PIXELS:
            raise UnreadableImage(f"{image.width}x{image.height} is too thin to scale and crop")
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        top, left = round((height - size[0]) / 2), round((width - size[1]) / 2)
        return image.crop((left, top, left + size[1], top + size[0]))


@dataclass(frozen=True)
class Listing:
    images: list[Path]
    """Sorted by their parts, and starting with the folder that was listed. Some may prove unreadable."""
    others: int
    """How many files were passed over for their extension."""
    unreadable: list[tuple[Path, str]]
    """Subfolders that could not be listed, each with the reason."""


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


def read_image(
    path: Path, size: tuple[int, int] | None, channels: int | None, doubts: Doubts, crop: Crop | None = None
) -> np.ndarray:
    """The first frame, upright and on white, stretched to `size` (height, width), as uint8 (channels, height, width).

    None keeps the image's own size, or gives 1 channel for a grey image and 3 for any other. `crop` replaces
    the stretching.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata, and a size limit above ours
            image, doubt = _decode(path, size)
    except Image.DecompressionBombError:
        raise UnreadableImage(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # the decoders raise many types for a damaged file
        raise UnreadableImage(reason(error)) from None
    if doubt:
        doubts.add(path, doubt)
    return _fitted(image, size, channels, crop)


def fit(pixels: np.ndarray, size: tuple[int, int] | None, channels: int | None, crop: Crop | None = None) -> np.ndarray:
    """What `read_image` gives for a file with these uint8 pixels, (1 or 3, height, width)."""
    return _fitted(Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)), size, channels, crop)


def warn_if_dark(name: object, brightest: int) -> None:
    """`brightest` is the largest uint8 value of a whole input."""
    if brightest <= FAINT:
        warnings.warn(
            f"the images of {name} are nearly black, at most {brightest} of 255: "
            "white is 65,535 in 16 bits and 255 in other integers, so they may need scaling",
            stacklevel=1,
        )


def _decode(path: Path, size: tuple[int, int] | None) -> tuple[Image.Image, str | None]:
    """The image, and any doubt about it."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a FIFO would wait for a writer
        raise UnreadableImage("not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise UnreadableImage(f"{status.st_size:,} bytes is over the limit of {MAX_FILE_BYTES:,}")
    Image.init()
    with path.open("rb") as file:
        image = _open(file)
        if size is not None:
            image.draft(None, (4 * max(size),) * 2)  # a large JPEG decodes at down to an eighth of its size
        # Only the decoder's arguments tell 16-bit colour, which loads as 8 bits.
        deep = any(re.search(r";16[BLN]|, 65535\)", str(tile[3])) for tile in image.tile)
        image.load()
        with contextlib.suppress(Exception):  # damaged metadata does not spoil the pixels
            ImageOps.exif_transpose(image, in_place=True)
    plain, doubt = _eight_bit(image) if image.mode == "F" or image.mode.startswith("I") else (image, None)
    if deep and image.mode in ("RGB", "RGBA", "CMYK") and np.max(image.convert("RGB").getextrema()) <= FAINT:
        doubt = NARROW
    if "A" in image.getbands() and np.max(image.getchannel("A").getextrema()) <= FAINT:
        doubt = _TRANSPARENT
    return _on_white(plain), doubt


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        raise UnreadableImage(_tiff_refusal(file)) from None
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImage(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    if isinstance(image, tiff.TiffImageFile) and _misread(image):
        raise UnreadableImage(_tiff_refusal(file))
    return image


def _misread(image: tiff.TiffImageFile) -> bool:
    """Whether Pillow would decode this TIFF to other values than it holds."""
    tags = image.tag_v2
    if image.mode == "L" and 2 in tags.get(tiff.SAMPLEFORMAT, ()):
        return bool(np.asarray(image).max() > 127)  # negative values
    if tags.get(tiff.COMPRESSION, 1) != 1:
        return tags.prefix == tiff.MM and image.mode in ("I", "F")  # it swaps their bytes twice
    planes = tags.get(tiff.PLANAR_CONFIGURATION) == 2 and len(image.getbands()) > 1
    return planes and 16 in tags.get(tiff.BITSPERSAMPLE, ())


def _tiff_refusal(file: IO[bytes]) -> str:
    """Names the type of a TIFF that cannot be read."""
    file.seek(0)
    try:
        header = file.read(16)
        tags = tiff.ImageFileDirectory_v2(header if header[2] == 43 else header[:8])  # 43 marks a BigTIFF
        file.seek(tags.next)
        tags.load(file)
        kind = {1: "unsigned", 2: "signed", 3: "floating-point"}.get(tags.get(tiff.SAMPLEFORMAT, (1,))[0], "complex")
        samples = f"{tags.get(tiff.SAMPLESPERPIXEL, 1)}-channel {tags[tiff.BITSPERSAMPLE][0]}-bit {kind}"
    except Exception:  # no TIFF, or one without its tags
        return "not an image in a supported format"
    order = "big-endian " if tags.prefix == tiff.MM else ""
    planes = " with separate planes" if tags.get(tiff.PLANAR_CONFIGURATION) == 2 else ""
    return f"this {order}{samples} TIFF{planes} is not supported; save it as PNG, or its pixels as .npy"


def _eight_bit(image: Image.Image) -> tuple[Image.Image, str | None]:
    """Pillow scales deep colour as it decodes, but would clip deep grey at 255, and ignore that its 0 is white."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "F":
        white = 1 if values.max() < 2 else 255
    else:
        white = 4095 if tags.get(tiff.BITSPERSAMPLE) == (12,) else 65535
    scaled = np.rint(values.astype(np.float32) * (255 / white))
    if not 0 <= scaled.min() <= scaled.max() <= 255:
        raise UnreadableImage(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
    doubt = NARROW if white > 1 and values.any() and scaled.max() <= FAINT else None
    if tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == 0:
        scaled = 255 - scaled
    if "transparency" in image.info:
        scaled[values == image.info["transparency"]] = 255
    return Image.fromarray(scaled.astype(np.uint8)), doubt


def _on_white(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if "A" not in image.getbands() and image.mode != "P" and "transparency" not in image.info:
        return image.convert(mode)
    layer = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white.convert(mode)


def _fitted(image: Image.Image, size: tuple[int, int] | None, channels: int | None, crop: Crop | None) -> np.ndarray:
    if size is not None and crop is not None:
        image = crop(image, size)
    elif size is not None:
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR, reducing_gap=4)
    if channels is not None:
        if channels not in (1, 3):
            raise CommandError(f"the network takes {channels} channels, and images have 1 or 3")
        image = image.convert("L" if channels == 1 else "RGB")
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()
