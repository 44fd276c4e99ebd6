"""Checkpoints as training tools save them load through the commands, and run none of their code."""

import argparse
import collections
import copy
import csv
import io
import pathlib
import sys
import types

import numpy as np
import pytest
import torch
from study.command_runs import CLASSES, colours, refusal, run, save_colours
from torch import nn

pytestmark = pytest.mark.usefixtures("brief_tuning")

INPUTS = torch.from_numpy(colours(6)[0]).permute(0, 3, 1, 2).contiguous() / 255
OWN = ("--model", "saved:make", "--image-size", 8, "--weights")


def make():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 3)).eval()


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "saved", module := types.SimpleNamespace(make=make))
    save_colours(tmp_path / "data.npz", 6)
    return module


def check(capsys, argv, logits, classes="012"):
    """Returns the command's messages."""
    capsys.readouterr()
    assert run("predict", *argv, "data.npz") == 0
    said = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(said.out)))
    assert [row["class"] for row in rows] == [classes[index] for index in logits.argmax(1)]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(logits.softmax(1).amax(1).tolist(), abs=1e-5)
    return said.err


def test_timms_checkpoint_gives_its_averaged_weights_and_its_preprocessing(capsys):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=3)
    ema = timm.utils.ModelEmaV3(timm.create_model("test_resnet", num_classes=3))
    ema.module.fc.weight.data *= 100
    flags = argparse.Namespace(model="test_resnet", img_size=8, mean=[0.3] * 3, std=[0.1] * 3, crop_pct=1.0, gp=None)
    saver = timm.utils.CheckpointSaver(model, torch.optim.Adam(model.parameters()), args=flags, model_ema=ema)
    saver.save_checkpoint(0, metric=np.float64(0.5))
    argv = ("--model", "timm:test_resnet", "--weights", "last.pth.tar")
    said = check(capsys, argv, ema.module.eval()((INPUTS - 0.3) / 0.1))
    assert "using the averaged weights under 'state_dict_ema', and not 'state_dict'" in said
    assert "holds another model's weights" in refusal(capsys, "predict", "last.pth.tar", "data.npz")
    flags.gp = "max"
    saver.save_checkpoint(1)
    assert "--model must be a factory" in refusal(capsys, "predict", *argv, "data.npz")


def averaged(model):
    return torch.optim.swa_utils.AveragedModel(model).state_dict()


def stepped(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(INPUTS).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


SAVERS = {
    "DataParallel": lambda model: nn.DataParallel(model).state_dict(),
    "compiled": lambda model: torch.compile(nn.DataParallel(model)).state_dict(),
    "partly compiled": lambda model: nn.Sequential(torch.compile(model[0]), *model[1:]).state_dict(),
    "torchvision": lambda model: {"model": make().state_dict(), "model_ema": averaged(model)},
    "another name for the average": lambda model: {"model": make().state_dict(), "ema_state_dict": model.state_dict()},
    "a nested average": lambda model: {"model": make().state_dict(), "ema": {"module": model.state_dict(), "n": 3}},
    "an average of the parameters": lambda model: {
        "model": make().state_dict(),
        "ema": {"shadow": dict(model.named_parameters()), "decay": 0.9},
    },
    "an average of scores": lambda model: {"model": model.state_dict(), "ema": {"loss": torch.tensor(0.5)}},
    "any key": lambda model: {"weights": model.state_dict(), "optimizer": stepped(make())},
    "no average yet": lambda model: {"state_dict": model.state_dict(), "state_dict_ema": None},
    "NumPy": lambda model: {"net": model.state_dict(), "best": np.float32(0.9), "rng": np.random.get_state()},
    "Lightning": lambda model: {
        "state_dict": nn.ModuleDict({"backbone": model, "loss": nn.NLLLoss(torch.ones(3))}).state_dict(),
        "hyper_parameters": {"root": pathlib.Path("data"), "more": collections.defaultdict(list, sizes=[1])},
    },
    "a module with an average": lambda model: nn.ModuleDict({"model": make(), "model_ema": model}).state_dict(),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_wrapped_weights(saver, capsys):
    torch.save(SAVERS[saver](model := make()), "w.pt")
    check(capsys, (*OWN, "w.pt"), model(INPUTS))


def test_torchs_old_format_and_a_wrapped_factory(module, capsys):
    content = {"model": (model := make()).state_dict(), "args": argparse.Namespace(lr=0.1), "best": np.float64(1)}
    torch.save(content, "w.pt", _use_new_zipfile_serialization=False)
    module.make = lambda: torch.compile(nn.DataParallel(make()))
    check(capsys, (*OWN, "w.pt"), model(INPUTS))


def test_two_models_in_one_file_are_refused(capsys):
    torch.save(nn.ModuleDict({"student": make(), "teacher": make()}).state_dict(), "w.pt")
    assert "each of 'student.', 'teacher.'" in refusal(capsys, "predict", *OWN, "w.pt", "data.npz")
    torch.save({"student": make().state_dict(), "teacher": make().state_dict()}, "w.pt")
    assert "each of 'student', 'teacher'" in refusal(capsys, "predict", *OWN, "w.pt", "data.npz")


def test_no_code_in_a_file_runs(capsys):
    class Writer:
        def __reduce__(self):
            return open, ("written", "w")

    torch.save({"model": (model := make()).state_dict(), "extra": Writer()}, "w.pt")
    check(capsys, (*OWN, "w.pt"), model(INPUTS))
    assert not pathlib.Path("written").exists()


@pytest.mark.parametrize(("shard", "weights"), [("1GB", "hub/model.safetensors"), ("4KB", "hub")])
def test_save_pretrained(shard, weights, module, capsys):
    """It renames a ViT's keys as it saves them."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=3, initializer_range=0.5, **sizes)
    module.make = lambda: transformers.ViTForImageClassification(copy.deepcopy(config))
    model = module.make().eval()
    model.config.id2label = dict(enumerate(CLASSES))
    model.save_pretrained("hub", max_shard_size=shard)
    check(capsys, (*OWN, weights), model(INPUTS).logits, CLASSES)
    assert run("tune", *OWN, weights, "--data", "data.npz", "--out", "tuned.pt") == 0
    assert run("predict", "tuned.pt", "data.npz", *OWN[:2]) == 0
    config.num_hidden_layers = 2
    assert run("predict", *OWN, weights, "data.npz") == 1
    assert "does not fit --model saved:make: it lacks" in capsys.readouterr().err


PROCESSORS = {
    "ViT": {"size": {"height": 8, "width": 8}},
    "ConvNext": {"size": {"shortest_edge": 8}, "crop_pct": 0.66},
    "ConvNext 384": {"size": {"shortest_edge": 384}},
    "Bit": {"size": {"shortest_edge": 12}, "crop_size": {"height": 8, "width": 8}},
    "DeiT": {"size": {"height": 12, "width": 12}, "crop_size": {"height": 8, "width": 8}, "do_normalize": False},
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_hugging_face_model_gets_its_processors_images(name, module, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    (model := transformers.ResNetForImageClassification(config).eval()).save_pretrained("hub")
    (processor := getattr(transformers, f"{name.split()[0]}ImageProcessor")(**PROCESSORS[name])).save_pretrained("hub")
    images = np.random.default_rng(0).integers(40, 210, (1, 24, 36, 3), np.uint8)
    np.savez("data.npz", images=images)
    due, seen = processor(list(images), return_tensors="pt")["pixel_values"], []

    def watched(model):
        model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        return model

    torch.save(model.state_dict(), "w.pt")
    module.make = lambda: watched(type(model)(config))
    module.pretrained = lambda: watched(model.from_pretrained("hub"))
    for flags in ("saved:make --weights hub", "saved:pretrained", "saved:pretrained --weights w.pt"):
        assert run("predict", "--model", *flags.split(), "data.npz") == 0
        torch.testing.assert_close(seen.pop(), due, atol=0.02, rtol=0)  # a level of 255, over the deviation

    transformers.MobileViTImageProcessor().save_pretrained("hub")
    assert run("predict", *OWN, "hub", "data.npz") == 1
    assert "reorders the channels); give --image-size, --mean and --std" in capsys.readouterr().err
    assert run("predict", *OWN, "hub", "--mean", 0, "data.npz") == 0


@pytest.mark.parametrize("command", ["predict", "tune"])
def test_out_replaces_only_what_the_command_wrote(command, tmp_path, capsys):
    torch.save(make().state_dict(), "w.pt")
    argv = (command, *OWN, "w.pt", *["--data"] * (command == "tune"), "data.npz", "--out")
    torch.save({"state_dict": make().state_dict()}, "last.pt")
    (tmp_path / "labels.csv").write_text("file,class\n0,red\n")
    for out in (tmp_path / "last.pt", tmp_path / "labels.csv"):
        before = out.read_bytes()
        assert run(*argv, out) == 1
        assert "this command did not write it; --overwrite" in capsys.readouterr().err
        assert out.read_bytes() == before
    assert run(*argv, "last.pt", "--overwrite") == 0
    first = (tmp_path / "last.pt").stat().st_ino
    assert run(*argv, "last.pt") == 0
    assert (tmp_path / "last.pt").stat().st_ino != first
    assert run(*argv, "w.pt", "--overwrite") == 1
