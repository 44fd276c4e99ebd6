"""Image files: finding them in a folder, and decoding one to a model's size and channels."""

import os
import stat
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from ._errors import reason

MAX_PIXELS = 8192 * 8192
MAX_FILE_BYTES = 2**30

# Pillow lacks HEIC and JPEG XL. They are listed so that such a photograph is reported, and not passed over.
EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".jxl"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow picks a decoder by content, and some of its others start external programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_NEARLY_BLACK = 16
_EXIF_ORIENTATION = 274
_TIFF_BITS_PER_SAMPLE = 258
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(ValueError):
    """The message is the reason alone, on one line: the caller knows which image it asked for."""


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


def read_image(path: Path, size: tuple[int, int] | None, channels: int | None) -> np.ndarray:
    """The first frame, upright and on white, stretched to `size` (height, width), as uint8 (channels, height, width).

    None keeps the image's own size, or gives 1 channel for a grey image and 3 for any other.
    """
    _check_channels(channels)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # about metadata, and a size limit above ours
            image = _decode(path, size)
    except UnreadableImage:
        raise
    except UnidentifiedImageError:
        raise UnreadableImage("not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # the decoders raise many types for a damaged file
        raise UnreadableImage(reason(error)) from None
    return _fitted(image, size, channels)


def fit(pixels: np.ndarray, size: tuple[int, int] | None, channels: int | None) -> np.ndarray:
    """What `read_image` gives for a file with these uint8 pixels, (1 or 3, height, width)."""
    _check_channels(channels)
    return _fitted(Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)), size, channels)


def warn_if_dark(name: object, brightest: int) -> None:
    """`brightest` is the largest uint8 value of a whole input. Data that fills 12 of its 16 bits reaches 16."""
    if brightest <= _NEARLY_BLACK:
        warnings.warn(
            f"the images of {name} are nearly black, at most {brightest} of 255: "
            "white is 65,535 in 16 bits and 255 in other integers, so they may need scaling",
            stacklevel=1,
        )


def _check_channels(channels: int | None) -> None:
    if channels not in (None, 1, 3):
        raise ValueError(f"images have 1 or 3 channels, got {channels}")


def _decode(path: Path, size: tuple[int, int] | None) -> Image.Image:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a FIFO would wait for a writer
        raise UnreadableImage("not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise UnreadableImage(f"{status.st_size:,} bytes is over the limit of {MAX_FILE_BYTES:,}")
    Image.init()
    with path.open("rb") as file:
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImage(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
        if size is not None:
            image.draft(None, (4 * max(size),) * 2)  # a large JPEG decodes at down to an eighth of its size
        image.load()
        turn = _turn(image)  # after loading, which turns a TIFF by itself
    plain = _on_white(_eight_bit(image))
    return plain if turn is None else plain.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(_EXIF_ORIENTATION, 1))
    except Exception:  # damaged metadata does not spoil the pixels
        return None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow scales deep colour as it decodes, but would clip deep grey at 255."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "F":
        white = 1 if values.max() < 2 else 255
    else:
        white = 4095 if getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE) == (12,) else 65535
    scaled = np.rint(values.astype(np.float32) * (255 / white))
    if not 0 <= scaled.min() <= scaled.max() <= 255:
        raise UnreadableImage(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
    if "transparency" in image.info:
        scaled[values == image.info["transparency"]] = 255
    return Image.fromarray(scaled.astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if "A" not in image.getbands() and image.mode != "P" and "transparency" not in image.info:
        return image.convert(mode)
    layer = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white.convert(mode)


def _fitted(image: Image.Image, size: tuple[int, int] | None, channels: int | None) -> np.ndarray:
    if size is not None:
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR, reducing_gap=4)
    if channels is not None:
        image = image.convert("L" if channels == 1 else "RGB")
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy()
