"""Where the commands' images come from, how they are split, and how they are augmented."""

import pickle
import urllib.error

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from study.command_runs import CLASSES, colours, save_colours, save_files

from structdrop_fast.study._errors import CommandError
from structdrop_fast.study.data import _splits
from structdrop_fast.study.training._augment import augment

pytestmark = pytest.mark.filterwarnings("ignore:.*(nearly black|nearly blank|by image)")  # of the test pictures


def load(data, **options):
    defaults = {"test_data": None, "test_size": None, "validation_size": None, "image_size": None}
    return _splits.load(str(data), **defaults | options)


def pairs(*splits):
    return sorted(
        (image.numpy().tobytes(), int(label))
        for split in splits
        for image, label in zip(split.pixels.permute(0, 2, 3, 1), split.labels, strict=True)
    )


def expected(images, labels):
    return sorted((image.tobytes(), int(label)) for image, label in zip(images, labels, strict=True))


def test_the_splits_are_stratified_and_share_no_image(tmp_path):
    data = load(save_colours(tmp_path / "a.npz", 60))
    assert pairs(data.train, data.validation, data.test) == expected(*colours(60))
    counts = [split.labels.bincount().tolist() for split in (data.train, data.validation, data.test)]
    assert counts == [[14] * 3, [2] * 3, [4] * 3]
    torch.testing.assert_close(data.train.mean(), data.train.pixels.float().mean(0) / 255)
    # Pinned, since `evaluate` must find the split that an earlier release trained on.
    assert _splits._stratified_order(np.arange(9) % 3, np.ones(9)).tolist() == [7, 2, 6, 1, 8, 3, 4, 0, 5]


def test_the_fingerprint_follows_the_content_and_not_the_layout(tmp_path):
    images, labels = colours(30)
    np.savez(tmp_path / "b.npz", images=images.transpose(0, 3, 1, 2) / 255, labels=labels[:, None], classes=CLASSES)
    images[:, 0, 0, 0] ^= 1
    np.savez(tmp_path / "c.npz", images=images, labels=labels, classes=CLASSES)
    save_colours(tmp_path / "a.npz", 30)
    a, b, c = (load(tmp_path / f"{name}.npz").fingerprints("train", "test") for name in "abc")
    assert a == b != c


def test_a_folder_has_a_subfolder_for_each_class(tmp_path, capsys):
    images, labels = colours(12)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / CLASSES[label] / "more").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / CLASSES[label] / "more" / f"{number}.PNG")
    (tmp_path / "red" / "broken.jpg").write_text("no")
    (tmp_path / "notes.txt").write_text("stray")
    data = load(tmp_path, image_size=(8, 8))
    assert data.classes == ("blue", "green", "red")
    assert pairs(data.train, data.validation, data.test) == expected(images, 2 - labels)
    assert "broken.jpg" in capsys.readouterr().err

    Image.new("L", (20, 9)).save(tmp_path / "red" / "grey.png")
    assert load(tmp_path).train.pixels.shape[1:] == (3, 32, 32)
    assert len(_splits.load_set(str(tmp_path / "red"), None, (1, 8, 8), "groups")) == 5
    with pytest.raises(CommandError, match=r"broken\.jpg has no class"):
        load(tmp_path / "red")


def test_splits_are_not_taken_for_classes_nor_test_images_trained_on(tmp_path):
    names = [f"{name}/{number}.png" for name in ("Train/cat", "Train/dog", "test/cat") for number in range(2)]
    save_files(tmp_path, dict(zip(names, colours(6)[0], strict=True)))
    with pytest.raises(CommandError, match=r"\(Train, test\) are splits, not classes"):
        load(tmp_path)
    train = tmp_path / "Train"
    assert load(train, test_data=str(tmp_path / "test")).classes == ("cat", "dog")
    with pytest.raises(CommandError, match=r"--test-data .* is inside --data"):
        load(tmp_path, test_data=str(tmp_path / "test"))
    with pytest.raises(CommandError, match=r"--unfamiliar .* is inside --data"):
        load(train, unfamiliar=str(train / "dog"))


def test_test_classes_are_matched_by_name_and_images_converted(tmp_path):
    np.savez(tmp_path / "test.npz", images=np.zeros((2, 12, 16), np.uint8), labels=["blue", "red"])
    data = load(save_colours(tmp_path / "a.npz", 30), test_data=str(tmp_path / "test.npz"))
    assert (data.test.labels.tolist(), data.test.pixels.shape, len(data.train)) == ([2, 0], (2, 3, 8, 8), 27)
    with pytest.raises(CommandError, match="class 'blue', which the model lacks"):
        _splits.load_set(str(tmp_path / "test.npz"), ("red", "green"), (3, 8, 8), "groups")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": None}, "needs an array called 'labels', and has images"),
        ({"labels": np.arange(11)}, r"12 images, and labels of shape \(11,\)"),
        ({"labels": np.arange(12) / 2}, "whole numbers"),
        ({"labels": np.zeros(12)}, "only one class"),
        ({"labels": np.array([None] * 12)}, "Object arrays"),
        ({"classes": ["a", "b"]}, "from 0 to 2, and it names 2 classes"),
        ({"classes": ["a", "a", "b"]}, "different names"),
        ({"images": np.full((12, 8, 8, 3), np.nan)}, "NaN"),
    ],
)
def test_a_bad_npz_is_named_with_the_cause(arrays, message, tmp_path):
    arrays = dict(zip(("images", "labels"), colours(12), strict=True)) | arrays
    np.savez(tmp_path / "bad.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(CommandError, match=rf"bad\.npz.*{message}"):
        load(tmp_path / "bad.npz")


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """torchvision's data sets, which read from `tmp_path / "data"` and never reach the network."""
    datasets = pytest.importorskip("torchvision.datasets")

    def offline(*_, **__):
        raise urllib.error.URLError("no route")

    monkeypatch.setenv("STRUCTDROP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(datasets.cifar, "download_and_extract_archive", offline)
    monkeypatch.setattr(datasets.svhn, "download_url", offline)
    return datasets


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "svhn"])
def test_torchvisions_data_sets(name, datasets, tmp_path, monkeypatch):
    with pytest.raises(CommandError, match=f"cannot download or read {name} .*no route.*{tmp_path / 'data'}"):
        load(name)

    images, labels = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8), [0, 1, 2, 0]
    if name == "svhn":
        for split in ("train", "test"):
            arrays = {"X": images.transpose(1, 2, 3, 0), "y": [[label or 10] for label in labels]}
            pytest.importorskip("scipy.io").savemat(tmp_path / "data" / f"{split}_32x32.mat", arrays)
        monkeypatch.setattr(datasets.svhn, "download_url", lambda *_: None)
    else:
        kind = getattr(datasets, name.upper())
        folder = tmp_path / "data" / kind.base_folder
        folder.mkdir()
        batch = {"data": images.transpose(0, 3, 1, 2).reshape(4, -1), "labels": labels}
        for file, _ in kind.train_list + kind.test_list:
            (folder / file).write_bytes(pickle.dumps(batch))
        (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: list(CLASSES)}))
    monkeypatch.setattr(datasets.svhn if name == "svhn" else datasets.cifar, "check_integrity", lambda *_: True)
    data = load(name, validation_size=1, split=None)  # or the test images, which are the same four, would be left out
    assert pairs(data.test) == expected(images, labels)
    assert set(pairs(data.train, data.validation)) == set(pairs(data.test))
    assert (len(data.train), data.classes[1]) == (19 if name == "cifar10" else 3, "1" if name == "svhn" else "green")


@pytest.mark.parametrize("kinds", [(), ("crop",), ("flip",), ("crop", "flip")])
def test_augmentation_reaches_every_shift_and_flip_and_nothing_else(kinds):
    image = torch.randn(3, 8, 16)
    top, left = (1, 2) if "crop" in kinds else (0, 0)
    padded = F.pad(image, (left, left, top, top))
    allowed = [padded[:, y : y + 8, x : x + 16] for y in range(2 * top + 1) for x in range(2 * left + 1)]
    allowed += [crop.flip(2) for crop in allowed if "flip" in kinds]
    moved = augment(image.repeat(400, 1, 1, 1).contiguous(memory_format=torch.channels_last), kinds)
    assert {x.numpy().tobytes() for x in moved} == {x.numpy().tobytes() for x in allowed}
    assert moved.is_contiguous(memory_format=torch.channels_last)


def test_classes_that_look_like_splits_warn(tmp_path):
    for number, (image, label) in enumerate(zip(*colours(12), strict=True)):
        folder = tmp_path / ("seg_train", "seg_test")[number % 2] / CLASSES[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    with pytest.warns(UserWarning, match=r"\(seg_test, seg_train\) have subfolders; if they are splits"):
        load(tmp_path)


def test_twelve_bits_in_sixteen_warn(tmp_path):
    images, labels = colours(12)
    np.savez(tmp_path / "a.npz", images=images.astype(np.uint16) * 17, labels=labels)
    with pytest.warns(UserWarning, match="a.npz are nearly black, at most 16 of 255"):
        load(tmp_path / "a.npz")
