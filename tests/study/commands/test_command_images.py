"""Every command that reads images says what is doubtful about them."""

import contextlib
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from study.command_runs import TINY, colours, run
from study.image_files import tiff

from structdrop_fast.study.data import _splits
from structdrop_fast.study.training import _loop

pytestmark = pytest.mark.filterwarnings("always::UserWarning")

COMPOSED = ("blé", "café", "thé")
DECOMPOSED = tuple(unicodedata.normalize("NFD", name) for name in COMPOSED)


def save_folder(folder, classes, seed=0):
    for number, (image, label) in enumerate(zip(*colours(12, seed), strict=True)):
        (folder / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / classes[label] / f"{seed}-{number}.png")
    return folder


def train(data, out, *flags):
    assert (
        run("train", "--data", data, "--out", out, "--dropout", "none", "--epochs", 1, "--image-size", 8, *TINY, *flags)
        == 0
    )
    return out


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return save_folder(tmp_path_factory.mktemp("clean"), COMPOSED)


@pytest.fixture(scope="module")
def network(clean, tmp_path_factory):
    return train(clean, tmp_path_factory.mktemp("network"))


@pytest.mark.parametrize(
    "command",
    [
        "train --data {odd} --out {out}",
        "study --data {clean} --test-data {odd} --out {out}",
        "active --data {odd} --initial-labels 4 --final-labels 6 --out {out}",
        "evaluate {network} --test-data {odd}",
        "evaluate {network} --data {clean} --unfamiliar {odd}",
        "predict {network} {odd}",
    ],
)
def test_doubtful_images_are_named(command, clean, network, tmp_path, monkeypatch, capsys):
    def stop(*_, **__):
        raise KeyboardInterrupt

    def messages(odd):
        paths = {"odd": odd, "out": f"{odd}.out", "clean": clean, "network": network}
        with contextlib.suppress(SystemExit):  # of `predict`, for the unreadable image
            run(*(word.format(**paths) for word in command.split()))
        return capsys.readouterr().err

    monkeypatch.setattr(_loop, "fit", stop)
    images, labels = colours(12, seed=1)
    folder = save_folder(tmp_path / "odd", DECOMPOSED, seed=1)
    (folder / DECOMPOSED[0] / "narrow.tif").write_bytes(tiff(images[0, ..., :1].astype("u2")))
    (folder / DECOMPOSED[0] / "complex.tif").write_bytes(tiff(images[0].astype("c8")))
    said = messages(folder)
    assert "narrow.tif is nearly blank" in said
    assert said.count("nearly") == 1
    assert "complex.tif: this 3-channel complex64 TIFF" in said
    assert "error" not in said

    np.savez(tmp_path / "odd.npz", images=np.insert(images, 3, 1, axis=3), labels=labels, classes=DECOMPOSED)
    said = messages(tmp_path / "odd.npz")
    assert "odd.npz is taken as transparency" in said
    assert "error" not in said


@pytest.mark.parametrize(("ours", "theirs"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)])
def test_names_that_differ_in_normal_form_are_one_class(ours, theirs, tmp_path):
    def load(data, test_data=None):
        return _splits.load(str(data), test_data=test_data, test_size=0, validation_size=0, image_size=(8, 8))

    images, labels = colours(12, seed=2)
    np.savez(tmp_path / "bytes.npz", images=images, labels=np.char.encode(np.array(theirs)[labels], "utf-8"))
    for test in (save_folder(tmp_path / "test", theirs, seed=1), tmp_path / "bytes.npz"):
        data = load(save_folder(tmp_path / "train", ours), str(test))
        assert data.classes == ours  # as they are spelt, since the hash in a run's folder covers them
        assert torch.equal(data.test.labels, data.test.pixels.sum((2, 3)).argmax(1))

    np.savez(tmp_path / "mixed.npz", images=images, labels=np.arange(12) % 6, classes=ours + theirs)
    for mixed in (save_folder(tmp_path / "train", theirs, seed=3), tmp_path / "mixed.npz"):
        data = load(mixed)
        assert tuple(unicodedata.normalize("NFC", name) for name in data.classes) == COMPOSED
        assert torch.equal(data.train.labels, data.train.pixels.sum((2, 3)).argmax(1))


def test_an_ensembles_members_may_spell_their_classes_differently(clean, network, tmp_path, capsys):
    other = train(save_folder(tmp_path / "data", DECOMPOSED, seed=1), tmp_path / "other", "--seed", 1)
    assert run("evaluate", network, other, "--test-data", clean) == 0
    assert "ensemble" in capsys.readouterr().out
