"""Decoding an image file's pages to a model's size and channels."""

import contextlib
import functools
import logging
import math
import re
import stat
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import tifffile
from PIL import Image, ImageOps, UnidentifiedImageError

from .._errors import CommandError, reason, warn

MAX_PIXELS = 8192 * 8192
MAX_FILE_BYTES = 2**30

# Pillow picks a decoder by content, and some of its others start external programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
FAINT = 16  # of 255: as far as 12-bit values reach in 16 bits
NEARLY_BLANK = (
    "is nearly blank: it fills at most a sixteenth of its range, as 8-bit values do in 16 bits, and may need scaling"
)
_TRANSPARENT = "is nearly white: its alpha channel makes all of it transparent"
_MOST_NAMED = 10
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Pillow's mode for a TIFF's photometric interpretation, samples and extra samples. The extra sample 2 is alpha.
_TIFF_MODES = {(0, 1): "L", (1, 1): "L", (1, 2, 2): "LA", (2, 3): "RGB", (5, 4): "CMYK"}
_TIFF_MODES |= {(2, 4): "RGBA", (2, 4, 0): "RGBX", (2, 4, 1): "RGBa", (2, 4, 2): "RGBA"}
_ORIENTATION = 274  # the tag, in TIFF and EXIF
logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs odd metadata, and raises for damaged pixels

Pixels = np.ndarray | str  # uint8 (channels, height, width), or the reason why an image is unreadable
_Decoded = tuple[Image.Image, str | None]  # an image of 8 bits, and any warning about it


class UnreadableImage(ValueError):
    """The message is the reason alone, on one line: the caller knows which image it asked for."""


class Warnings(Counter[str]):
    """Warns of the images of one input that were read, but perhaps not as meant. It names ten for each cause."""

    def add(self, name: object, cause: str) -> None:
        self[cause] += 1
        if self[cause] <= _MOST_NAMED:
            last = "; more such images are not named" if self[cause] == _MOST_NAMED else ""
            warn(f"{name} {cause}{last}")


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


def read_pages(
    path: Path, size: tuple[int, int] | None, channels: int | None, warned: Warnings, crop: Crop | None = None
) -> Iterator[tuple[str, Pixels]]:
    """Each page or frame, on white and stretched to `size` (height, width), with the suffix that names it.

    The suffix is "" in a file of one page, and otherwise "[0]", "[1]", ... None keeps an image's own size, or gives
    1 channel for a grey image and 3 for any other. `crop` replaces the stretching.
    """
    with contextlib.ExitStack() as stack:
        try:
            with _decoding():
                pages = _open(path, size, stack)
        except UnreadableImage as error:
            pages = []
            yield "", str(error)
        for number, decode in enumerate(pages):
            suffix = f"[{number}]" if len(pages) > 1 else ""
            try:
                with _decoding():
                    image, warning = decode()
                    with contextlib.suppress(Exception):  # damaged metadata does not spoil the pixels
                        image = ImageOps.exif_transpose(image)
                if "A" in image.getbands() and np.max(image.getchannel("A").getextrema()) <= FAINT:
                    warning = _TRANSPARENT
                if warning:
                    warned.add(f"{path}{suffix}", warning)
                yield suffix, _fitted(_on_white(image), size, channels, crop)
            except UnreadableImage as error:
                yield suffix, str(error)


def fit(pixels: np.ndarray, size: tuple[int, int] | None, channels: int | None, crop: Crop | None = None) -> np.ndarray:
    """What `read_pages` gives for a file with these uint8 pixels, (1 or 3, height, width)."""
    return _fitted(Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)), size, channels, crop)


def warn_if_dark(name: object, brightest: int) -> None:
    """`brightest` is the largest uint8 value of a whole input."""
    if brightest <= FAINT:
        warn(
            f"the images of {name} are nearly black, at most {brightest} of 255: "
            "white is 65,535 in 16 bits and 255 in other integers, so they may need scaling"
        )


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata, and a size limit above ours
            yield
    except Image.DecompressionBombError:
        raise UnreadableImage(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage("not an image in a supported format") from None
    except Exception as error:  # the decoders raise many types for a damaged file
        raise UnreadableImage(reason(error)) from None


def _open(path: Path, size: tuple[int, int] | None, stack: contextlib.ExitStack) -> list[Callable[[], _Decoded]]:
    """For each page, a function that decodes it. `stack` closes the file."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a FIFO would wait for a writer
        raise UnreadableImage("not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise UnreadableImage(f"{status.st_size:,} bytes is over the limit of {MAX_FILE_BYTES:,}")
    Image.init()
    file = stack.enter_context(path.open("rb"))
    opened = functools.cache(lambda: Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]))
    if file.read(4) in _TIFF_STARTS:
        return _tiff_pages(file, opened)
    image = opened()
    if size is not None:
        image.draft(None, (4 * max(size),) * 2)  # a large JPEG decodes at down to an eighth of its size
    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera's JPEG holds its previews
    return [functools.partial(_frame, image, index) for index in range(count)]


def _frame(image: Image.Image, index: int) -> _Decoded:
    image.seek(index)
    _check_size(*image.size)
    # Pillow scales 16-bit colour as it decodes, so only the decoder's arguments show it.
    deep = any(re.search(r";16[BLN]|, 65535\)", str(tile[3])) for tile in getattr(image, "tile", ()))
    image.load()
    if image.mode != "F" and not image.mode.startswith("I"):
        return image, NEARLY_BLANK if deep and np.max(image.convert("RGB").getextrema()) <= FAINT else None
    values = np.asarray(image)  # deep grey, which Pillow would clip at 255
    scaled, warning = _eight_bit(values, 16)
    scaled[values == image.info.get("transparency", math.nan)] = 255
    grey = Image.fromarray(scaled)
    grey.info = {key: value for key, value in image.info.items() if key != "transparency"}  # for its orientation
    return grey, warning


def _tiff_pages(file: BinaryIO, opened: Callable[[], Image.Image]) -> list[Callable[[], _Decoded]]:
    """Without thumbnails, a pyramid's smaller levels and masks. One unreadable page stands for any that are missing."""

    def missing() -> _Decoded:
        raise UnreadableImage("the TIFF is cut off here, or holds the rest of its stack without pages")

    file.seek(0)
    tiff = tifffile.TiffFile(file)
    every = [page.aspage() for page in tiff.pages]
    pages = [page for page in every if not page.is_reduced and not page.is_mask] or every[:1]
    file.seek(tiff.pages.next_page_offset or 0)
    cut = not pages or any(file.read(tiff.tiff.offsetsize)) or (len(every) == 1 and tiff.series[0].size > every[0].size)
    return [*(functools.partial(_tiff_page, page, opened) for page in pages), *[missing] * cut]


def _tiff_page(page: tifffile.TiffPage, opened: Callable[[], Image.Image]) -> _Decoded:
    """Pillow knows palettes and colour spaces, but misreads many pages of deep or signed values."""
    _check_size(page.imagewidth, page.imagelength)
    bits, kind = int(np.max(page.bitspersample)), page.dtype.kind if page.dtype else "?"
    mode = _TIFF_MODES.get((page.photometric, page.samplesperpixel, *page.extrasamples))
    if page.imagedepth == 1 and bits <= 8 and kind in "bu" and (mode or page.photometric > 1):
        with contextlib.suppress(UnidentifiedImageError):
            return _frame(opened(), page.treeindex[0])
    if page.imagedepth > 1 or mode is None or kind not in "uif":
        name = f"{page.samplesperpixel}-channel {page.dtype} TIFF of shape {page.shape}"
        raise UnreadableImage(f"this {name} is not supported; save it as grey or RGB pages")
    values = np.moveaxis(page.asarray(squeeze=False)[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    scaled, warning = _eight_bit(values, min(bits, 16))
    if (bits, kind) == (16, "u") and mode != "L":
        scaled = (values >> 8).astype(np.uint8)  # as Pillow does for a PNG of the same pixels
    image = Image.frombytes(mode, values.shape[1::-1], (255 - scaled if page.photometric == 0 else scaled).tobytes())
    image = image.convert("RGBA") if mode == "RGBa" else image
    image.getexif()[_ORIENTATION] = page.tags.valueof(_ORIENTATION, 1)
    return image, warning


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImage(f"{width}x{height} is over the limit of {MAX_PIXELS:,} pixels")


def _eight_bit(values: np.ndarray, bits: int) -> tuple[np.ndarray, str | None]:
    """Integers of so many bits, or floats from 0 to 1 or 255, as uint8. Also gives any warning about them."""
    white = 2**bits - 1 if values.dtype.kind != "f" else 1 if values.max() < 2 else 255
    scaled = np.rint(values.astype(np.float32) * (255 / white))
    if not 0 <= scaled.min() <= scaled.max() <= 255:
        raise UnreadableImage(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
    faint = white > 1 and values.any() and np.atleast_3d(scaled)[..., :3].max() <= FAINT
    return scaled.astype(np.uint8), NEARLY_BLANK if faint else None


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
