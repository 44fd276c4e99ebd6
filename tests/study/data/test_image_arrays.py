"""Arrays of images in any usual layout and range become the same uint8 NCHW."""

import os
import zipfile

import numpy as np
import pytest

from structdrop_fast.study._errors import CommandError
from structdrop_fast.study.data import _arrays
from structdrop_fast.study.data._arrays import array_names, read_array

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 3, 6, 7), dtype=np.uint8)


def to_uint8_nchw(array):
    return _arrays.to_uint8_nchw(array, "x")


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize(
    ("dtype", "scale"), [("u1", 1), ("i8", 1), (">u2", 257), ("f2", 1 / 255), ("f4", 1), (">f8", 1 / 255)]
)
def test_layouts_and_ranges(tmp_path, axes, dtype, scale):
    array = (IMAGES.transpose(axes) * float(scale)).astype(dtype)
    np.save(tmp_path / "x.npy", np.asfortranarray(array))
    np.savez_compressed(tmp_path / "x.npz", images=array)
    assert array_names(tmp_path / "x.npz") == ["images"]
    for loaded in (read_array(tmp_path / "x.npy"), read_array(tmp_path / "x.npz", "images")):
        assert np.array_equal(to_uint8_nchw(loaded), IMAGES)


def test_grey_and_bool():
    assert np.array_equal(to_uint8_nchw(IMAGES[:, 0]), IMAGES[:, :1])
    assert (to_uint8_nchw(np.ones((1, 5, 5), bool)) == 255).all()


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
@pytest.mark.parametrize(
    ("dtype", "alpha", "faded"), [("u1", 1, 254), ("u1", 0, 255), ("f4", 1, 254), ("i8", 102, 153)]
)
def test_a_fourth_channel_is_said_to_be_transparency(axes, dtype, alpha, faded):
    array = np.full((1, 5, 5, 4), [255, 0, 0, alpha], dtype).transpose(axes)
    with pytest.warns(UserWarning, match=f"fourth channel of x is taken as transparency.* to {alpha}, and 255 is"):
        assert to_uint8_nchw(array)[0, :, 0, 0].tolist() == [255, faded, faded]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_an_opaque_fourth_channel_is_dropped_in_silence(dtype, white):
    assert to_uint8_nchw(np.full((1, 5, 5, 4), [white, 0, 0, white], dtype))[0, :, 0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(("dtype", "dark", "bright"), [("f8", 1, 200), ("u2", 255, 200 * 257)])
def test_a_dark_image_shares_the_range_of_its_array_and_is_named(dtype, dark, bright):
    array = np.stack([np.full((5, 5), value, dtype) for value in (bright, dark, 0)])
    with pytest.warns(UserWarning, match="^image 1 of x is nearly blank") as caught:
        assert to_uint8_nchw(array)[:, 0, 0, 0].tolist() == [200, 1, 0]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((5, 64)), "NHWC, NCHW or NHW"),
        (np.zeros((0, 8, 8)), "no images"),
        (np.zeros((8, 8, 3)), "one colour image or many grey"),
        (np.zeros((2, 3, 8, 3)), "may be NHWC or NCHW"),
        (np.zeros((2, 8, 8, 8)), "no axis of 1, 3 or 4"),
        (np.broadcast_to(0.0, (1, 10**5, 10**5)), "over the limit"),
        (np.full((1, 8, 8), "a"), "integers or floats"),
        (np.full((1, 8, 8), -0.5), "not normalised"),
        (np.full((1, 8, 8), 1.1), "got 1.1 to 1.1"),
        (np.full((1, 8, 8), 256), "got 256 to 256"),
        (np.stack([np.zeros((8, 8)), np.full((8, 8), np.nan)]), "image 1: it holds NaN"),
    ],
)
def test_refused_arrays(array, message):
    with pytest.raises(ValueError, match=message):
        to_uint8_nchw(array)


def test_refused_files(tmp_path, monkeypatch):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.save(tmp_path / "short.npy", IMAGES)
    os.truncate(tmp_path / "short.npy", 200)
    os.mkfifo(tmp_path / "pipe.npy")
    (tmp_path / "text").write_text("hello")
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "u1", "fortran_order": False, "shape": (2**40,)})
    np.savez_compressed(tmp_path / "large.npz", x=np.zeros(1000))
    monkeypatch.setattr(_arrays, "MAX_UNPACKED_BYTES", 5000)
    for file, name, message in [
        ("objects.npy", None, "Python objects"),
        ("objects.npz", "x", "Object arrays"),
        ("short.npy", None, "cannot read"),
        ("pipe.npy", None, "not a regular file"),
        ("text", None, "as a NumPy array"),
        ("text", "x", "not a zip file"),
        ("huge.npz", "x", "cannot read"),
        ("large.npz", "x", "over the limit"),
    ]:
        with pytest.raises(CommandError, match=message):
            read_array(tmp_path / file, name)
