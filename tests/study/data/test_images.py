"""Image files reach a model as the picture that a viewer shows."""

import os
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image
from study.image_files import png, tiff

from structdrop_fast.study.data import _images
from structdrop_fast.study.data._images import UnreadableImage, Warnings, fit
from structdrop_fast.study.data._listing import list_images

NOISE = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)


def read_pages(path, size=None, channels=None):
    return dict(_images.read_pages(path, size, channels, Warnings()))


def read_image(path, size=None, channels=None):
    ((suffix, pixels),) = read_pages(path, size, channels).items()
    assert not suffix
    if isinstance(pixels, str):
        raise UnreadableImage(pixels)
    return pixels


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
    Image.fromarray(stored[orientation - 1][..., 0].astype("u2") * 257).save(tmp_path / f"deep.{suffix}", exif=exif)
    assert np.array_equal(read_image(tmp_path / f"deep.{suffix}")[0], NOISE[..., 0])


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_every_page_or_frame_is_read(tmp_path, suffix):
    first, *others = (Image.new("RGB", (5, 5), colour) for colour in ("red", "lime", "blue"))
    first.save(tmp_path / f"x.{suffix}", save_all=True, append_images=others, lossless=True)
    pages = {name: pixels.ravel().tolist() for name, pixels in read_pages(tmp_path / f"x.{suffix}", (1, 1), 3).items()}
    assert pages == {"[0]": [255, 0, 0], "[1]": [0, 255, 0], "[2]": [0, 0, 255]}


def test_previews_are_no_pages(tmp_path):
    image = Image.fromarray(NOISE)
    image.save(tmp_path / "x.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    with tifffile.TiffWriter(tmp_path / "x.tif") as writer:
        writer.write(NOISE[::2, ::2], subfiletype=1)
        writer.write(NOISE)
    assert read_image(tmp_path / "x.jpg").shape == read_image(tmp_path / "x.tif").shape == (3, 12, 20)


def test_no_page_of_a_stack_is_lost_in_silence(tmp_path):
    path, grey = tmp_path / "x.tif", NOISE[..., :1]
    path.write_bytes(tiff(grey / 255, grey * np.nan, grey))
    first, second, third = read_pages(path).values()
    assert np.array_equal([first, third], [[NOISE[..., 0]]] * 2)
    assert "nan" in second
    whole = tiff(grey, grey, grey)
    for kept in range(0, len(whole) - 20, 25):
        path.write_bytes(whole[:kept])
        assert any(isinstance(page, str) for page in read_pages(path).values())
    tifffile.imwrite(path, np.zeros((5, 8, 8), "u1"), imagej=True, truncate=True)
    assert "the rest of its stack" in read_pages(path)["[1]"]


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


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("<u2", 65535), (">u2", 65535), ("<f4", 1), (">f4", 255)])
@pytest.mark.parametrize("zero_is_white", [False, True])
def test_a_grey_tiff_says_which_end_is_white(tmp_path, dtype, white, zero_is_white):
    stored = 255 - NOISE[..., :1] if zero_is_white else NOISE[..., :1]
    (tmp_path / "x.tif").write_bytes(tiff((stored * (white / 255)).astype(dtype), zero_is_white=zero_is_white))
    assert np.array_equal(read_image(tmp_path / "x.tif")[0], NOISE[..., 0])


@pytest.mark.parametrize(
    ("dtype", "white", "channels", "options"),
    [
        ("<f4", 1, 3, {}),
        ("<f8", 1, 1, {}),
        (">f8", 255, 3, {"planes": True}),
        (">f2", 1, 1, {}),
        ("<u2", 65535, 3, {"planes": True}),
        ("<u2", 65535, 3, {"compression": "lzw", "predictor": True}),
        ("<u2", 4095, 1, {"bitspersample": 12}),
        (">f4", 1, 1, {"compression": "zlib"}),
        (">i4", 65535, 1, {"tile": (16, 16)}),
        ("u1", 255, 3, {"compression": "lzw"}),
    ],
)
def test_tiffs_of_every_type(tmp_path, dtype, white, channels, options):
    (tmp_path / "x.tif").write_bytes(tiff((NOISE[..., :channels] * (white / 255)).astype(dtype), **options))
    assert np.array_equal(read_image(tmp_path / "x.tif"), NOISE.transpose(2, 0, 1)[:channels])


@pytest.mark.parametrize(("extra", "expected"), [("unassalpha", 194), ("assocalpha", 255), ("unspecified", 102)])
def test_the_fourth_channel_of_a_deep_tiff(tmp_path, extra, expected):
    (tmp_path / "x.tif").write_bytes(tiff(np.full((5, 5, 4), 102 * 257, "u2"), extrasamples=[extra]))
    assert np.unique(read_image(tmp_path / "x.tif")).tolist() == [expected]


@pytest.mark.parametrize(("dtype", "channels"), [("complex64", 1), ("uint16", 5), ("uint8", 2), ("uint8", 6)])
def test_a_tiff_that_cannot_be_read_is_named_by_its_type(tmp_path, dtype, channels):
    (tmp_path / "x.tif").write_bytes(tiff(np.ones((7, 8, channels), dtype), planes=channels > 1))
    with pytest.raises(UnreadableImage, match=f"^this {channels}-channel {dtype} TIFF .* is not supported"):
        read_image(tmp_path / "x.tif")


@pytest.mark.parametrize(
    "content",
    [
        tiff(NOISE[..., :1].astype("<u2")),
        tiff(NOISE[..., :1].astype("<u2") * 16),
        tiff(NOISE[..., :1].astype("<i4")),
        tiff(NOISE[..., :1].astype("<f4") / 50),
        tiff(NOISE.astype("<u2")),
        tiff(NOISE.astype(">u2"), compression="zlib"),
        png(20, 12, 16, 2, [row.tobytes() for row in NOISE.astype(">u2")]),
        b"P6 20 12 65535 " + NOISE.astype(">u2").tobytes(),
    ],
    ids=["8 in 16", "12 in 16", "8 in 32", "float", "colour", "compressed", "png", "ppm"],
)
def test_narrow_values_in_a_deep_file_warn(tmp_path, content):
    (tmp_path / "x.tif").write_bytes(content)
    with pytest.warns(UserWarning, match=r"x\.tif is nearly blank"):
        assert read_image(tmp_path / "x.tif").max() <= 16


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("pixels", "brightest"),
    [
        (NOISE // 20, 12),
        (NOISE.astype("u2") * 257, 255),
        (np.zeros((4, 4, 1), "u2"), 0),
        (np.full((4, 4, 1), 0.02, "f4"), 5),
    ],
)
def test_an_image_that_is_dark_or_deep_by_design_does_not_warn(tmp_path, pixels, brightest):
    (tmp_path / "x.tif").write_bytes(tiff(pixels))
    assert read_image(tmp_path / "x.tif").max() == brightest


def test_a_transparent_file_warns_and_only_ten_are_named(tmp_path):
    Image.new("RGBA", (4, 4), (0, 0, 0, 1)).save(tmp_path / "x.png")
    warned = Warnings()
    with pytest.warns(UserWarning, match=r"x\.png is nearly white: its alpha") as caught:
        images = [next(_images.read_pages(tmp_path / "x.png", None, None, warned))[1] for _ in range(12)]
    assert np.unique(images).tolist() == [254]
    assert ["not named" in str(warning.message) for warning in caught] == [False] * 9 + [True]
