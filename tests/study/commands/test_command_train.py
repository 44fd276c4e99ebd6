"""`structdrop train`, its checkpoints and its folder."""

import argparse
import os
import re
import shutil
import signal
import socket
import sys
import zipfile

import pytest
import torch
from study.command_runs import CLASSES, TINY, contents, refusal, run, save_colours, separable, shallow, start, wait
from torch.distributed.run import get_args_parser

from structdrop_fast.study._cli import _flags
from structdrop_fast.study._errors import CommandError
from structdrop_fast.study._presets import PRESETS
from structdrop_fast.study.data import _splits
from structdrop_fast.study.storage import _locks
from structdrop_fast.study.training import _checkpoint, _loop


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    data = save_colours(tmp_path_factory.mktemp("data") / "colours.npz", 61)
    return ("train", "--data", data, *TINY, "--epochs", 4, "--learning-rate", 0.01, "--dropout", "layer")


@pytest.fixture(scope="module")
def trained(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert run(*train, "--out", folder) == 0
    return folder


def test_the_checkpoint_has_learnt_and_loads_in_plain_torch(train, trained):
    data = _splits.load(str(train[2]), test_data=None, test_size=None, validation_size=None, image_size=None)
    with shallow():
        checkpoint = _checkpoint.load(trained)
        logits = checkpoint.model()(checkpoint.preprocess(data.test.pixels))
    assert (logits.argmax(1) == data.test.labels).float().mean() > 0.6
    content = torch.load(trained / "model.pt", weights_only=True)
    assert content["architecture"] == {"depth": 18, "width": 8, "dropout": "layer", "p": 0.1}
    assert (content["version"], content["classes"]) == (1, list(CLASSES))
    assert torch.equal(content["mean"], data.train.mean())
    assert set(os.listdir(trained)) - {".lock"} == {"model.pt", "settings.json"}


def test_the_epoch_with_the_best_validation_accuracy_is_kept(train, tmp_path, monkeypatch):
    weights, script = [], iter([(2, 9.0), (5, 1.0), (5, 2.0), (4, 3.0)])

    def one_pass(model, _, images):
        weights.append(model.stem.weight.clone())
        right, margin = next(script)
        return margin * torch.eye(3)[(images.labels + (torch.arange(len(images)) >= right)) % 3]

    monkeypatch.setattr(_loop, "one_pass", one_pass)
    assert run(*train, "--out", tmp_path) == 0
    content = torch.load(tmp_path / "model.pt")
    assert content["epoch"] == 3
    assert torch.equal(content["state_dict"]["stem.weight"], weights[2])


@pytest.mark.parametrize("width", [4, 6])
def test_narrow_networks_train_and_keep_their_function(width, train, tmp_path, monkeypatch):
    """These widths corrupt the heap in a plain channels-last backward."""
    passes, one_pass = [], _loop.one_pass
    monkeypatch.setattr(_loop, "one_pass", lambda *args: passes.append((args[2], one_pass(*args))) or passes[0][1])
    assert run(*train, "--out", tmp_path, "--width", width, "--epochs", 1, "--image-size", "31x32") == 0
    ((images, logits),) = passes
    with shallow():
        checkpoint = _checkpoint.load(tmp_path)
        torch.testing.assert_close(checkpoint.model()(checkpoint.preprocess(images.pixels)), logits)


def test_the_default_preset_is_short(train, tmp_path):
    for name, flags in (("default", ()), ("short", ("--preset", "short"))):
        assert run(*train[:3], "--width", 8, "--epochs", 1, "--out", tmp_path / name, *flags) == 0
    assert contents(tmp_path / "default") == contents(tmp_path / "short")


def test_the_papers_schedule_and_its_scaling():
    recipe = PRESETS["cifar10"].recipe
    assert [recipe.rate_in(epoch) for epoch in (0, 124, 125, 189, 190)] == [0.01, 0.01, 0.001, 0.001, 0.0001]
    assert (recipe.with_epochs(50).milestones, recipe.with_epochs(1).rate_in(0)) == ((25, 38), 0.01)
    assert PRESETS["cifar100"].recipe.milestones == (250, 375)


def test_after_kills_it_resumes_to_the_same_bits(train, trained, tmp_path):
    # In turn: amid the settings, after epoch 1, amid epoch 3's state, amid the checkpoint, and just after it.
    for step in (1, 4, 3, 5, 2):
        assert wait(start(*train, "--out", tmp_path, die_at=step)) == [-signal.SIGKILL]
    assert (tmp_path / "state.pt").exists()
    assert run(*train, "--out", tmp_path) == 0
    assert contents(tmp_path) == contents(trained)


def two_ranks(*argv, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return wait(*(start(*argv, environment=shared | {"RANK": rank}, **options) for rank in "01"))


def test_two_ranks_resume_and_fail_together(train, tmp_path, capsys):
    assert two_ranks(*train, "--out", tmp_path / "whole") == [0, 0]
    assert two_ranks(*train, "--out", tmp_path / "killed", die_at=6)[0] == -signal.SIGKILL
    assert "started with 2 ranks" in refusal(capsys, *train, "--out", tmp_path / "killed")
    assert two_ranks(*train, "--out", tmp_path / "killed") == [0, 0]
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")
    assert two_ranks(*train, "--out", tmp_path / "whole", "--seed", 1) == [1, 1]


def test_torchrun_passes_every_flag_on():
    parser = argparse.ArgumentParser(add_help=False)
    _flags.train(parser)
    flags = [action.option_strings[0] for action in parser._actions]
    assert "-p" in flags
    parsed = get_args_parser().parse_args(["-m", "structdrop_fast", "train", *flags])
    assert parsed.training_script_args == ["train", *flags]


def test_two_ranks_take_the_same_steps_as_one(train, tmp_path):
    flags = (*train, "--dropout", "none", "--augment", "none", "--epochs", 1, "--learning-rate", 0.1)
    assert two_ranks(*flags, "--out", tmp_path / "two", patch=separable) == [0, 0]
    assert run(*flags, "--out", tmp_path / "one", patch=separable) == 0
    one, two = (torch.load(tmp_path / name / "model.pt")["state_dict"] for name in ("one", "two"))
    torch.testing.assert_close(two, one)


def test_a_folder_of_another_run_is_refused_and_left_alone(train, trained, tmp_path, capsys):
    before = contents(trained)
    line = refusal(capsys, *train, "--out", trained, "--seed", 3, "--augment", "none")
    assert "augment (crop there, none now); seed (0 there, 3 now)." in line
    other = save_colours(tmp_path / "other.npz", 61, seed=1)
    assert "settings: train data (43 images, hash" in refusal(capsys, *train, "--out", trained, "--data", other)
    assert "belongs to structdrop train" in refusal(capsys, "study", *train[1:3], "--out", trained)
    with _locks.lock(trained):
        assert "another process" in refusal(capsys, *train, "--out", trained)
    assert contents(trained) == before
    assert "holds other.npz" in refusal(capsys, *train, "--out", tmp_path)
    assert "not a folder" in refusal(capsys, *train, "--out", other)
    assert "Not a directory" in refusal(capsys, *train, "--out", other / "below")
    assert os.listdir(tmp_path) == ["other.npz"]


def test_divergence_is_reported_and_leaves_an_unused_folder_free(train, tmp_path, capsys):
    assert "diverged in epoch 1" in refusal(capsys, *train, "--out", tmp_path, "--learning-rate", 1e30)
    assert set(os.listdir(tmp_path)) <= {".lock"}
    assert run(*train, "--out", tmp_path, "--epochs", 1) == 0
    first_line = "colours.npz: 3 classes (red, green, blue); 43 training, 6 validation, 12 test images of 3x8x8\n"
    assert capsys.readouterr().out.startswith(first_line)


def test_damaged_and_newer_files_are_named(train, trained, tmp_path, capsys):
    folder = shutil.copytree(trained, tmp_path / "copy")
    path = folder / "model.pt"
    content, raw = torch.load(path), bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 1

    def archive(*names):
        with zipfile.ZipFile(path, "w") as file:
            for name in names:
                file.writestr(name, b"")

    changes = {
        "is not a structdrop checkpoint file$": lambda: archive("images.npy"),
        "not a structdrop checkpoint file$": lambda: archive("script/data.pkl", "script/constants.pkl"),
        "checksum": lambda: path.write_bytes(raw),
        "damaged": lambda: path.write_bytes(raw[:1000]),
        "version 2, .* upgrade": lambda: torch.save(content | {"version": 2}, path),
        "not a structdrop checkpoint": lambda: torch.save(content["state_dict"], path),
        "more than tensors": lambda: torch.save(torch.nn.ReLU(), path),
        "do not fit": lambda: torch.save(content | {"classes": ["a", "b"]}, path),
        "No such file": path.unlink,
    }
    for message, change in changes.items():
        change()
        with shallow(), pytest.raises(CommandError, match=rf"model\.pt.*{message}"):
            _checkpoint.load(folder)
    (folder / "state.pt").write_bytes(b"")
    assert "state.pt is damaged" in refusal(capsys, *train, "--out", folder)
    (folder / "settings.json").write_text("{")
    assert "settings.json is damaged" in refusal(capsys, *train, "--out", folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--data", "cifar-10"), "cifar-10 does not exist"),
        (("--data", __file__), "neither a folder nor an .npz"),
        (("--validation-size", 50), "61 images: too few"),
        (("--dropout", "none", "--p", 0.2), "--p has no meaning"),
        (("--device", "cuda:99"), "no device cuda:99"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, message, train, tmp_path, capsys):
    assert message in refusal(capsys, *train, "--out", tmp_path / "out", *flags)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--width", "0"),
        ("--depth", "20"),
        ("--p", "0"),
        ("--batch-size", "1"),
        ("--learning-rate", "nan"),
        ("--augment", "crop,turn"),
        ("--image-size", "4x32"),
        ("--device", "gpu"),
    ],
)
def test_a_bad_flag_is_named_with_its_value(flag, value, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        run("train", "--out", "unused", flag, value)
    assert re.search(f"argument (-p/)?{flag}: .*{value}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("argv", "module"), [("train --out x", "PIL"), ("study --out x", "matplotlib"), ("evaluate x", "matplotlib")]
)
def test_the_missing_extra_is_named(argv, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=rf"structdrop {argv.split()[0]} needs .*\n.*\[study\]"):
        run(*argv.split())
