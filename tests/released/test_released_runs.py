"""Today's commands read, and carry on, the folders that a release's commands left."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from released_support import RELEASES, assert_holds, read_csv, read_json, save_images, structdrop

import structdrop_fast as sd


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request, tmp_path, monkeypatch):
    """Unpacks the release's folders in the working directory, and gives the commands that made them."""
    shutil.unpack_archive(request.param / "runs.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return read_json(request.param / "runs.json")


@pytest.fixture
def run(release, capsys):
    """Runs one of those commands again, and returns the epochs that it trained, as (network, epoch)."""

    def run(name, out):
        assert structdrop(*release["commands"][name].split(), "--out", out) == 0
        return [(title, int(epoch)) for title, epoch in re.findall(r"(.+): epoch (\d+)/", capsys.readouterr().err)]

    return run


def results(folder):
    content = read_json(Path(folder, "results.json"))
    del content["software"]
    return content


def files(folder, pattern):
    found = {path.relative_to(folder): path.read_bytes() for path in Path(folder).glob(pattern)}
    assert found
    return found


def test_a_checkpoint_gives_the_same_csv(run):
    run("predict", "today.csv")
    assert_holds(read_csv(Path("today.csv")), read_csv(Path("predict.csv")))


@pytest.mark.parametrize(
    "release", [path for path in RELEASES if "tuned" in read_json(path / "runs.json")], indirect=True
)
def test_a_tuned_file_gives_the_same_csv(release):
    for name, command in release["tuned"].items():
        assert structdrop(*command.split(), "--out", "today.csv") == 0
        assert_holds(read_csv(Path("today.csv")), read_csv(Path(f"{name}.csv")), name)


def test_an_unfinished_csv_is_finished(run):
    assert Path("predict-half.csv.resume").exists()
    run("predict", "predict-half.csv")
    assert_holds(read_csv(Path("predict-half.csv")), read_csv(Path("predict.csv")))
    assert not Path("predict-half.csv.resume").exists()


def test_a_checkpoint_opens_from_python(release):
    saved = torch.load("train/model.pt", weights_only=True)
    classes, mean = saved["classes"], saved["mean"]
    model = sd.models.preact_resnet(num_classes=len(classes), in_channels=len(mean), **saved["architecture"])
    model.load_state_dict(saved["state_dict"])
    images = torch.from_numpy(np.load("other.npz")["images"]).permute(0, 3, 1, 2) / 255
    prediction = sd.MonteCarlo(model, 5, seed=2, masks="shared")(images - mean)
    assert_holds(prediction.entropy.tolist(), [row[3] for row in read_csv(Path("predict.csv"))[1:]])


def test_a_checkpoint_gets_the_same_evaluation(run):
    stored = results("evaluate")
    Path("evaluate/results.json").unlink()
    run("evaluate", "evaluate")
    assert_holds(results("evaluate"), stored)


@pytest.mark.filterwarnings("always::UserWarning")
def test_a_checkpoint_finds_its_training_images_or_says_that_it_cannot(release, capsys):
    assert structdrop("evaluate", "train", "--test-data", "images.npz", "--samples", 2, "--out", "today") == 0
    assert "left out 72 of the 90 images" in capsys.readouterr().err
    assert_holds(results("today")["methods"][0]["nll"], results("evaluate")["methods"][0]["nll"])
    assert structdrop("tune", "train", "--data", "images.npz", "--samples", 2, "--out", "today.pt") == 0
    assert "left out 63 of the 90 images" in capsys.readouterr().err
    save_images("more.npz", 92)
    assert structdrop("evaluate", "train", "--test-data", "more.npz", "--samples", 2) == 0
    assert "does not list its training images" in capsys.readouterr().err


def test_a_trained_network_is_left_as_it_is(run):
    stored = files("train", "model.pt")
    assert run("train", "train") == []
    assert files("train", "model.pt") == stored


def test_a_whole_study_gives_the_same_results_from_its_files(run):
    stored, networks = results("study"), files("study", "networks/*/*.pt")
    for name in ("results.json", "report.html"):
        Path("study", name).unlink()
    assert run("study", "study") == []
    assert files("study", "networks/*/*.pt") == networks
    assert_holds(results("study"), stored)
    assert Path("study/report.html").exists()


def test_a_studys_networks_give_the_same_predictions(run):
    shutil.copytree("study/networks", "today/networks", ignore=shutil.ignore_patterns("predictions.pt"))
    assert run("study", "today") == []
    for name in files("study", "networks/*/predictions.pt"):
        assert_holds(torch.load("today" / name), torch.load("study" / name), str(name))


def test_a_half_done_study_carries_on(run):
    """Masks without a key are no part of the format, so what is trained today need not be what was trained then."""
    finished = files("study-half", "networks/*/model.pt")
    state = torch.load("study-half/networks/deterministic-1/state.pt")
    assert run("study", "study-half") == [("deterministic-1", 4), *(("deterministic-2", n) for n in (1, 2, 3, 4))]
    assert finished.items() < files("study-half", "networks/*/model.pt").items()
    # The last epoch has a tenth of the learning rate, so it hardly moves the weights.
    weights = torch.load("study-half/networks/deterministic-1/model.pt")
    start = state["state_dict"] if weights["epoch"] == 4 else state["best"]["state_dict"]
    name = "stage4.block2.branch.conv2.weight"
    assert torch.dist(weights["state_dict"][name], start[name]) < 0.05 * start[name].norm()
    today, stored = ({row["method"]: row for row in results(out)["methods"]} for out in ("study-half", "study"))
    assert list(today) == list(stored)
    for kind in ("element", "block", "channel", "layer"):
        assert_holds(today[kind], stored[kind], kind)


def test_a_whole_active_run_gives_the_same_results_from_its_files(run):
    stored = results("active")
    Path("active/results.json").unlink()
    assert run("active", "active") == []
    assert_holds(results("active"), stored)


def test_a_half_done_active_run_carries_on(run):
    rounds = files("active-half", "repeat-1/*/*.json")
    trained = {title for title, _ in run("active", "active-half")}
    assert trained == {"repeat 1, random, 36 labels", "repeat 1, random, 48 labels"}
    assert rounds.items() < files("active-half", "repeat-1/*/*.json").items()
    # The round that was cut off had finished training, so its figure is the unbroken run's too.
    (today,), (stored,) = results("active-half")["active"], results("active")["active"]
    assert_holds(today["curves"][:3], stored["curves"][:3])


def test_presets_and_defaults_are_as_they_were(release, capsys):
    """A folder is refused with a list of the settings that differ, and so nothing has to be trained."""
    save_images("many.npz", 12_600)
    for folder, command in release["presets"].items():
        assert structdrop(*command.split(), "--seed", 1, "--out", folder) == 1
        assert "other settings: seed (0 there, 1 now). " in capsys.readouterr().err, folder
