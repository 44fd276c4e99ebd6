"""Image files reach a model as the picture that a viewer shows."""

import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from structdrop_fast.study import _images
from structdrop_fast.study._images import UnreadableImage, fit, list_images, read_image

NOISE = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)


def png(width, height, depth, colour_type, rows, *extra):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [header, *extra, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_listing_is_sorted_and_enters_each_folder_once(tmp_path):
    for name in ["b.PNG", "a/z.jpeg", "a-b/y.tif", "a/x.png/in.gif", "notes.txt", ".x.png", ".cache/y.png"]:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).touch()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/o.png").touch()
    for link, target in {"a/loop": "..", "0-alias": "a", "far": "../out", "self.png": "self.png"}.items():
        (tmp_path / "in" / link).symlink_to(target)
    listing = list_images(tmp_path / "in")
    names = [str(path.relative_to(tmp_path / "in")) for path in listing.images]
    assert names == ["a/x.png/in.gif", "a/z.jpeg", "a-b/y.tif", "b.PNG", "far/o.png", "self.png"]
    assert (listing.others, listing.unreadable) == (1, [])


def test_a_subfolder_that_cannot_be_listed_is_reported(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()
    listdir = os.listdir

    def refusing(path):
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    assert list_images(tmp_path).unreadable == [(tmp_path / "locked", "Permission denied")]
    with pytest.raises(PermissionError):
        list_images(tmp_path / "locked")


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("grey.png", "L", 90, [90] * 3),
        ("rgb.webp", "RGB", (0, 0, 0), [0] * 3),
        ("rgba.png", "RGBA", (255, 0, 0, 102), [255, 153, 153]),
        ("la.png", "LA", (0, 102), [153] * 3),
        ("cmyk.tif", "CMYK", (255, 0, 0, 0), [0, 255, 255]),
        ("cmyk.jpg", "CMYK", (255, 0, 0, 0), [0, 255, 255]),
        ("bit.png", "1", 1, [255] * 3),
        ("deep.png", "I;16", 100 * 257, [100] * 3),
        ("deep.tif", "I;16B", 100 * 257, [100] * 3),
        ("deep.pgm", "I", 100 * 257, [100] * 3),
        ("unit.tif", "F", 0.4, [102] * 3),
        ("byte.tif", "F", 102.0, [102] * 3),
    ],
)
def test_modes(tmp_path, name, mode, colour, expected):
    Image.new(mode, (9, 7), colour).save(tmp_path / name)
    pixels = read_image(tmp_path / name, (4, 6), 3)
    assert (pixels.shape, pixels.dtype) == ((3, 4, 6), np.uint8)
    assert (pixels.transpose(1, 2, 0) == expected).all()
    assert read_image(tmp_path / name, None, 1).shape == (1, 7, 9)


def test_deep_colour_and_transparent_keys(tmp_path):
    path = tmp_path / "x.png"
    path.write_bytes(png(1, 1, 16, 2, [struct.pack(">3H", 10 * 257, 100 * 257, 65535)]))
    assert read_image(path, None, None).ravel().tolist() == [10, 100, 255]
    path.write_bytes(png(2, 1, 16, 0, [struct.pack(">2H", 2570, 5140)], b"tRNS" + struct.pack(">H", 2570)))
    assert read_image(path, None, None).ravel().tolist() == [255, 20]
    path.write_bytes(png(2, 1, 8, 3, [b"\0\1"], b"PLTE\0\0\0\1\2\3", b"tRNS\0"))
    assert read_image(path, None, None)[:, 0].T.tolist() == [[255, 255, 255], [1, 2, 3]]


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, orientation, suffix):
    across = NOISE.transpose(1, 0, 2)
    stored = [NOISE, NOISE[:, ::-1], NOISE[::-1, ::-1], NOISE[::-1]]
    stored += [across, across[::-1], across[::-1, ::-1], across[:, ::-1]]
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored[orientation - 1]).save(tmp_path / f"x.{suffix}", exif=exif)
    assert np.array_equal(read_image(tmp_path / f"x.{suffix}", None, 3), NOISE.transpose(2, 0, 1))


def test_an_animation_gives_its_first_frame(tmp_path):
    first, second = (Image.new("RGB", (5, 5), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "x.gif", save_all=True, append_images=[second])
    assert read_image(tmp_path / "x.gif", (1, 1), 3).ravel().tolist() == [255, 0, 0]


@pytest.mark.parametrize("channels", [1, 3])
def test_an_array_is_fitted_as_its_file_is(tmp_path, channels):
    Image.fromarray(NOISE).save(tmp_path / "x.png")
    expected = read_image(tmp_path / "x.png", (8, 5), channels)
    assert np.array_equal(fit(NOISE.transpose(2, 0, 1), (8, 5), channels), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "bmp", "tif", "webp"])
def test_a_truncated_file_is_unreadable(tmp_path, suffix):
    path = tmp_path / f"x.{suffix}"
    Image.fromarray(np.tile(NOISE, (4, 4, 1))).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(UnreadableImage):
        read_image(path, (8, 8), 3)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (os.mkfifo, "not a regular file"),
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "not an image"),
        (lambda path: Image.new("L", (4, 4)).save(path, "EPS"), "not an image"),
        (lambda path: Image.new("F", (4, 4), float("nan")).save(path, "TIFF"), "nan"),
        (lambda path: Image.new("I", (4, 4), -5000).save(path, "TIFF"), "-5000"),
        (lambda path: path.write_bytes(png(8193, 8192, 8, 0, [])), "8193x8192 is over the limit"),
        (lambda path: path.write_bytes(png(10**5, 10**5, 8, 0, [])), "over the limit of 67,108,864 pixels"),
        (lambda path: (path.touch(), os.truncate(path, _images.MAX_FILE_BYTES + 1)), "bytes is over the limit"),
    ],
)
def test_refusals(tmp_path, make, reason):
    make(tmp_path / "x.png")
    with pytest.raises(UnreadableImage, match=reason):
        read_image(tmp_path / "x.png", (8, 8), 3)
