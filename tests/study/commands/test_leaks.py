"""No image that a network has seen is scored, and a group stays on one side of every split."""

import json
import shutil

import numpy as np
import pytest
import torch
from study.command_runs import CLASSES, TINY, colours, refusal, run, save_colours, save_files
from study.image_files import tiff

import structdrop_fast as sd
from structdrop_fast.mc._tune import data as tune_data
from structdrop_fast.study._errors import CommandError
from structdrop_fast.study.data import _splits
from structdrop_fast.study.report._measures import Measures

pytestmark = [pytest.mark.usefixtures("brief_tuning"), pytest.mark.filterwarnings("always::UserWarning")]


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr("structdrop_fast.study.report._publish.write_report", lambda *_: None)


@pytest.fixture
def halves(monkeypatch):
    """The two sets of inputs that `tune` last chose on and reported on."""
    found, split = [], tune_data.split

    def spy(*args):
        parts = split(*args)
        found[:] = [torch.cat([batch.inputs[0][0] for batch in part]) for part in parts]
        return parts

    monkeypatch.setattr(tune_data, "split", spy)
    return found


def train(data, out, *flags):
    assert run("train", "--data", data, "--out", out, "--dropout", "none", "--epochs", 1, *TINY, *flags) == 0
    return out


def evaluate(out, *argv):
    assert run("evaluate", *argv, "--out", out) == 0
    return json.loads((out / "results.json").read_text())


def load(data, **options):
    defaults = {"test_data": None, "test_size": None, "validation_size": None, "image_size": (8, 8)}
    return _splits.load(str(data), **defaults | options)


def contents(images):
    return {image.numpy().tobytes() for image in images}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_colours(tmp_path_factory.mktemp("data") / "data.npz", 60)


@pytest.fixture(scope="module")
def network(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """The training data as files with other names, and two more images."""
    images, labels = (np.concatenate(parts) for parts in zip(colours(60), colours(2, seed=1), strict=True))
    files = {f"{CLASSES[label]}/{99 - row}.png": images[row] for row, label in enumerate(labels)}
    return save_files(tmp_path_factory.mktemp("grown"), files)


def save_patients(folder, patients=range(40), frames=6, seed=0):
    """Near copies of one picture for each patient, whose class is arbitrary. One pixel tells the patient."""
    files, noise = {}, np.random.default_rng(seed)
    for patient in patients:
        picture = np.random.default_rng(100 + patient).integers(0, 250, (8, 8, 3), np.uint8)
        for frame in range(frames):
            name = f"{'ab'[patient % 2]}/p{patient}/{frame}.png"
            files[name] = picture + noise.integers(0, 5, (8, 8, 3), np.uint8)
            files[name][0, 0] = patient
    return save_files(folder, files)


def patients_of(images):
    return set(images.pixels[:, 0, 0, 0].tolist())


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    return save_patients(tmp_path_factory.mktemp("patients"))


def test_tune_scores_no_training_image(network, data, tmp_path, capsys, halves):
    assert run("tune", network, "--data", data, "--out", tmp_path / "tuned.pt") == 0
    assert f"left out 42 of the 60 images of {data}: they are training images" in capsys.readouterr().err
    splits, mean = load(data), torch.load(network / "model.pt")["mean"]
    scored = (255 * (torch.cat(halves) + mean)).round().byte()
    assert contents(scored) == contents(splits.validation.pixels) | contents(splits.test.pixels)

    np.savez(tmp_path / "seen.npz", images=splits.train.pixels, labels=splits.train.labels, classes=CLASSES)
    for argv in (("tune", "--out", tmp_path / "none.pt", "--data"), ("evaluate", "--test-data")):
        assert "none of the 42 images" in refusal(capsys, argv[0], network, *argv[1:], tmp_path / "seen.npz")
    assert not (tmp_path / "none.pt").exists()


def test_evaluate_knows_each_image_by_its_content(network, data, grown, tmp_path, capsys):
    held_out = evaluate(tmp_path / "a", network, "--data", data)
    same = evaluate(tmp_path / "b", network, "--test-data", data, "--unfamiliar", grown)
    assert same["methods"][0]["nll"] == pytest.approx(held_out["methods"][0]["nll"])
    assert same["data"]["unfamiliar"] == 14
    for flag, validation in (("--test-data", 0), ("--data", 6)):
        capsys.readouterr()
        sizes = evaluate(tmp_path / flag, network, flag, grown)["data"]
        assert (sizes["test"], sizes["validation"]) == (14, validation)
        assert "left out 48 of the 62 images" in capsys.readouterr().err


def test_no_member_of_an_ensemble_has_seen_a_test_image(network, data, tmp_path):
    other = train(data, tmp_path / "other", "--test-size", 5, "--seed", 1)
    assert evaluate(tmp_path / "out", network, other, "--data", data)["data"]["test"] == 5


def test_test_images_that_were_trained_on_are_left_out(data, tmp_path, capsys):
    images, labels = (np.concatenate(parts) for parts in zip(colours(4), colours(6, seed=1), strict=True))
    np.savez(tmp_path / "test.npz", images=images, labels=labels, classes=CLASSES)
    test = load(data, test_data=str(tmp_path / "test.npz")).test
    assert contents(test.pixels.permute(0, 2, 3, 1)) == {image.tobytes() for image in images[4:]}
    assert "left out 4 of the 10 images" in capsys.readouterr().err


@pytest.mark.parametrize("split", ["groups", "images"])
def test_copies_stay_on_one_side(split, tmp_path):
    images, labels = colours(30)
    np.savez(tmp_path / "copies.npz", images=np.tile(images, (3, 1, 1, 1)), labels=np.tile(labels, 3))
    data = load(tmp_path / "copies.npz", split=split)
    parts = (data.train, data.validation, data.test)
    assert [(len(part), len(contents(part.pixels))) for part in parts] == [(63, 21), (9, 3), (18, 6)]


def test_without_groups_or_copies_the_split_is_that_of_earlier_runs(data):
    assert load(data).fingerprints("train", "test") == load(data, split=None).fingerprints("train", "test")


def test_arbitrary_labels_of_patients_are_not_learnt(patients, tmp_path, capsys):
    flags = ("--image-size", 8, "--epochs", 6, "--augment", "none", "--test-size", 96)
    network = train(patients, tmp_path / "groups", *flags)
    assert "is a group, and stays in one split (20, 4, 16 groups); --no-groups" in capsys.readouterr().err
    honest = evaluate(tmp_path / "a", network, "--data", patients)["methods"][0]["accuracy"]
    leaky = train(patients, tmp_path / "images", *flags, "--no-groups")
    assert evaluate(tmp_path / "b", leaky, "--data", patients)["methods"][0]["accuracy"]["value"] > 0.9
    assert honest["value"] < 0.8  # 16 coin flips
    assert honest["standard_error"] > 0.08  # of 16 patients; that of 96 images is at most 0.052


def test_a_patient_is_one_group_in_every_class_and_a_blank_frame_joins_none(tmp_path, capsys):
    save_patients(tmp_path, frames=2)
    for patient in range(40):
        source, other = (tmp_path / "ab"[(patient + shift) % 2] / f"p{patient}" for shift in (0, 1))
        other.mkdir()
        (source / "1.png").rename(other / "1.png")
        save_files(source, {"blank.png": np.full((8, 8, 3), 255, np.uint8)})
    data = load(tmp_path)
    train, validation, test = map(patients_of, (data.train, data.validation, data.test))
    assert (len(train | validation | test), len(train), len(validation), len(test)) == (41, 29, 4, 8)
    assert "left out 8 of the 24 images of the test split" in capsys.readouterr().err


def test_the_pages_of_a_file_are_a_group(tmp_path):
    pages = colours(60)[0].reshape(20, 3, 8, 8, 3)
    for number, stack in enumerate(pages):
        stack[:, 0, 0] = number
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        (tmp_path / "ab"[number % 2] / f"{number}.tif").write_bytes(tiff(*stack))
    data = load(tmp_path)
    assert [(len(part), len(patients_of(part))) for part in (data.train, data.test)] == [(42, 14), (12, 4)]
    with pytest.warns(UserWarning, match="keeps the split by image"):
        assert len(load(tmp_path, split=None).train) == 14  # earlier runs read only the first page


def test_too_few_groups_name_the_flag(tmp_path):
    save_patients(tmp_path, range(3))
    with pytest.raises(CommandError, match=r"18 images in 3 groups: too few .*--no-groups"):
        load(tmp_path)
    assert len(load(tmp_path, split="images").test) == 3


def test_new_frames_of_a_known_patient_are_not_scored(patients, tmp_path, capsys, halves):
    network = train(patients, tmp_path / "network", "--image-size", 8, "--test-size", 0, "--validation-size", 6)
    later = save_patients(tmp_path / "later", range(36, 46), frames=3, seed=1)
    assert evaluate(tmp_path / "a", network, "--test-data", later)["data"]["test"] == 18
    assert "or share a subfolder's name with one; --no-groups" in capsys.readouterr().err
    assert evaluate(tmp_path / "b", network, "--test-data", later, "--no-groups")["data"]["test"] == 30
    assert patients_of(load(patients, test_data=str(later)).test) == set(range(40, 46))

    assert run("tune", network, "--data", later, "--out", tmp_path / "tuned.pt", "--seed", 3) == 0
    mean = torch.load(network / "model.pt")["mean"]
    choose, report = ({round(255 * x) for x in (half + mean)[:, 0, 0, 0].tolist()} for half in halves)
    assert (len(choose), len(report), len(choose | report)) == (3, 3, 6)


def test_error_bars_resample_groups():
    labels, groups = torch.zeros(200, dtype=torch.int64), torch.arange(200) % 20
    logits = torch.tensor([[2.0, 0], [0, 2]])[groups % 2]

    def accuracy(groups):
        measures = Measures(labels[:0], labels, groups)
        measures.add_one_pass("deterministic", {"logits": {"test": logits}})
        return measures.results["methods"][0]["accuracy"]

    assert accuracy(groups) == pytest.approx({"value": 0.5, "standard_error": 0.5 / 20**0.5}, abs=0.01)
    assert (
        accuracy(None)["standard_error"] == sd.metrics.bootstrap(logits.softmax(1), labels)["accuracy"].standard_error
    )
    assert accuracy(0 * groups) == {"value": 0.5, "standard_error": None}


def test_a_run_that_recorded_no_split_keeps_its_own(patients, tmp_path, capsys):
    """Releases wrote what a run without groups writes, less the setting and the hashes."""
    flags = ("--image-size", 8, "--width", 8, "--epochs", 1, "--dropout", "none")
    first = train(patients, tmp_path / "first", *flags, "--no-groups", "--batch-size", 64)
    expected = evaluate(tmp_path / "a", first, "--data", patients)["methods"]
    old = shutil.copytree(first, tmp_path / "old")
    saved, checkpoint = json.loads((old / "settings.json").read_text()), torch.load(old / "model.pt")
    del saved["settings"]["split"], checkpoint["settings"]["split"], checkpoint["seen"]
    (old / "settings.json").write_text(json.dumps(saved))
    (old / "model.pt").unlink()
    assert run("train", "--data", patients, "--out", old, *flags) == 0
    assert "keeps the split by image" in capsys.readouterr().err
    torch.testing.assert_close(torch.load(old / "model.pt")["state_dict"], checkpoint["state_dict"], atol=0, rtol=0)
    for name in ("resumed", "released"):
        assert evaluate(tmp_path / name, old, "--data", patients, "--no-groups")["methods"] == expected
        assert "share a subfolder's name" in refusal(capsys, "evaluate", old, "--data", patients)
        assert "--no-groups" in refusal(capsys, "tune", old, "--data", patients, "--out", tmp_path / "tuned.pt")
        torch.save(checkpoint, old / "model.pt")
