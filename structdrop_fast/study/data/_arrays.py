"""Images held in .npy and .npz files. Nothing is unpickled."""

import contextlib
import math
import stat
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._errors import CommandError, reason, warn
from ._images import FAINT, MAX_PIXELS, NEARLY_BLANK, UnreadableImage, Warnings

MAX_UNPACKED_BYTES = 4 * 2**30

_CHANNELS = (1, 3, 4)
_BLOCK_VALUES = 2**22
_ROUNDING = 1e-3  # how far floats may stray from their range
_DARKEST_WHITE = 8  # floats whose largest lies between 1 and this are in neither range


def array_names(path: Path) -> list[str]:
    """The names of the arrays in an .npz file."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_array(path: Path, name: str | None = None) -> np.ndarray:
    """An .npy file, memory-mapped, or with `name` that array of an .npz file."""
    with _reading(path):
        if name is None:
            return np.lib.format.open_memmap(path, mode="r")
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            if (size := archive.getinfo(member.name).file_size) > MAX_UNPACKED_BYTES:
                raise ValueError(f"{name!r} unpacks to {size:,} bytes, over the limit of {MAX_UNPACKED_BYTES:,}")
            return np.lib.format.read_array(member, allow_pickle=False)


@contextlib.contextmanager
def using(path: Path) -> Iterator[None]:
    """Names the file in a refusal of its arrays, which is a ValueError."""
    try:
        yield
    except ValueError as error:
        raise CommandError(f"cannot use {path}: {error}") from None


def to_uint8_nchw(array: np.ndarray, name: object) -> np.ndarray:
    """All of `ImageArray(array, name)`, as (N, 1 or 3, H, W)."""
    images = ImageArray(array, name)
    result = np.empty(images.shape, np.uint8)
    for index in range(len(images)):
        try:
            result[index] = images[index]
        except UnreadableImage as error:
            raise ValueError(f"image {index}: {error}") from None
    return result


class ImageArray:
    """NHWC, NCHW or NHW images, converted one at a time to uint8 (1 or 3, H, W). A fourth channel is alpha.

    The whole array has one white level: 1 for bool, 65535 for uint16 and 255 for other integers. For floats it is 1,
    or 255 if any is larger.
    """

    def __init__(self, array: np.ndarray, name: object) -> None:
        self._name, self._warned = name, Warnings()
        self._array = _as_nchw(np.asarray(array))
        self._white = _white_level(array)
        self._deep = self._white > 255 or (self._white == 255 and array.dtype.kind == "f")
        count, channels, height, width = self._array.shape
        self.shape = (count, min(channels, 3), height, width)
        if channels == 4 and (lowest := _finite_range(self._array[:, 3])[0]) < self._white * (1 - _ROUNDING):
            warn(
                f"the fourth channel of {name} is taken as transparency, over white: it falls to {lowest:g}, "
                f"and {self._white} is opaque; if it means something else, save only three channels"
            )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> np.ndarray:
        """Raises UnreadableImage if this image holds NaN or infinity."""
        values = self._array[index].astype(np.float32) * (255 / self._white)
        if not np.isfinite(values).all():
            raise UnreadableImage("it holds NaN or infinity")
        if self._deep and 0 < values[:3].max() <= FAINT:
            self._warned.add(f"image {index} of {self._name}", NEARLY_BLANK)
        if len(values) == 4:
            values = 255 + (values[:3] - 255) * (values[3] / 255)
        return np.rint(values).astype(np.uint8, order="C")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("not a regular file")
        yield
    except Exception as error:  # from the disk, the archive, or NumPy's parser and its tokenizer
        raise CommandError(f"cannot read {path} as a NumPy array of numbers or text: {reason(error)}") from None


def _as_nchw(array: np.ndarray) -> np.ndarray:
    shape = array.shape
    if array.ndim not in (3, 4):
        raise ValueError(f"images must be NHWC, NCHW or NHW, got the shape {shape}")
    if array.size == 0:
        raise ValueError(f"an array of shape {shape} holds no images")
    if array.ndim == 3:
        if shape[2] in (3, 4):
            raise ValueError(f"the shape {shape} may be one colour image or many grey ones; add an axis of length 1")
        array = array[:, None]
    elif shape[1] in _CHANNELS and shape[3] in _CHANNELS:
        raise ValueError(f"the shape {shape} may be NHWC or NCHW; images need a height and width of at least 5")
    elif shape[3] in _CHANNELS:
        array = array.transpose(0, 3, 1, 2)
    elif shape[1] not in _CHANNELS:
        raise ValueError(f"the shape {shape} has no axis of 1, 3 or 4 channels, second or last")
    height, width = array.shape[2:]
    if height * width > MAX_PIXELS:
        raise ValueError(f"images of {width}x{height} are over the limit of {MAX_PIXELS:,} pixels")
    return array


def _white_level(array: np.ndarray) -> int:
    kind = array.dtype.kind
    if kind not in "buif":
        raise ValueError(f"images must be integers or floats, got {array.dtype}")
    if kind == "b":
        return 1
    if kind == "u" and array.dtype.itemsize <= 2:
        return 256**array.dtype.itemsize - 1
    low, high = _finite_range(array)
    if low >= -_ROUNDING:
        if kind == "f" and high <= 1 + _ROUNDING:
            return 1
        if (kind != "f" or high >= _DARKEST_WHITE) and high <= 255 + _ROUNDING:
            return 255
    raise ValueError(f"pixels must run from 0 to 1 or from 0 to 255, not normalised; got {low:g} to {high:g}")


def _finite_range(array: np.ndarray) -> tuple[float, float]:
    low, high = math.inf, -math.inf
    step = max(1, _BLOCK_VALUES // array[0].size)
    for start in range(0, len(array), step):
        block = array[start : start + step]
        if (finite := block[np.isfinite(block)]).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
    return low, high
