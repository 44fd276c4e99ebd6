"""Arrays of images in any usual layout and range become the same uint8 NCHW."""

import os
import zipfile

import numpy as np
import pytest

from structdrop_fast.study._arrays import array_names, read_array, to_uint8_nchw

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 3, 6, 7), dtype=np.uint8)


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


def test_grey_bool_and_alpha():
    assert np.array_equal(to_uint8_nchw(IMAGES[:, 0]), IMAGES[:, :1])
    assert (to_uint8_nchw(np.ones((1, 5, 5), bool)) == 255).all()
    assert to_uint8_nchw(np.full((1, 5, 5, 4), [255, 0, 0, 102]))[0, :, 0, 0].tolist() == [255, 153, 153]


def test_a_dark_image_shares_the_range_of_its_array():
    assert to_uint8_nchw(np.stack([np.ones((5, 5)), np.full((5, 5), 200.0)]))[:, 0, 0, 0].tolist() == [1, 200]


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


def test_refused_files(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.save(tmp_path / "short.npy", IMAGES)
    os.truncate(tmp_path / "short.npy", 200)
    os.mkfifo(tmp_path / "pipe.npy")
    (tmp_path / "text").write_text("hello")
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "u1", "fortran_order": False, "shape": (2**40,)})
    for file, name, message in [
        ("objects.npy", None, "never unpickled"),
        ("objects.npz", "x", "never unpickled"),
        ("objects.npz", "y", "no array called 'y'"),
        ("short.npy", None, "cannot read"),
        ("pipe.npy", None, "not a regular file"),
        ("text", None, "not a NumPy array"),
        ("text", "x", "not a zip file"),
        ("huge.npz", "x", "over the limit"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_array(tmp_path / file, name)
