"""`predict` and `tune` on the user's own model, and the tuned and shifted rows of `evaluate` and `study`."""

import csv
import io
import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from study.command_runs import CLASSES, TINY, colours, refusal, run, save_colours

import structdrop_fast as sd
from structdrop_fast.mc._tune import search
from structdrop_fast.study.data import _sets, _shifts

SOURCE = """
from torch import nn

def make():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(288, 3))

class WithScore(nn.Sequential):
    def forward(self, x):
        logits = super().forward(x)
        return logits, logits[:, :1]

def with_score():
    return WithScore(*make())

class Functional(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.3, self.training)

def functional():
    model = make()
    model[3] = Functional()
    return model
"""
pytestmark = pytest.mark.usefixtures("brief_tuning")

OWN = ("--model", "my_net:make", "--weights", "w.pt", "--image-size", 8, "--mean", "0.5,0.4,0.3", "--std", 0.25)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The working directory has its code, its weights as Lightning saves them, and images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_net", raising=False)
    (tmp_path / "my_net.py").write_text(SOURCE)
    exec(SOURCE, names := {})
    model = names["make"]().eval()
    torch.save({"epoch": 3, "state_dict": {f"model.{key}": x for key, x in model.state_dict().items()}}, "w.pt")
    save_colours(tmp_path / "data.npz", 30)
    return model


def inputs():
    images = torch.from_numpy(colours(30)[0]).permute(0, 3, 1, 2) / 255
    return (images - torch.tensor([0.5, 0.4, 0.3])[:, None, None]) / 0.25


def check_rows(capsys, argv, probs, classes):
    capsys.readouterr()
    assert run("predict", *argv) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["class"] for row in rows] == [str(classes[index]) for index in probs.argmax(1)]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(probs.amax(1).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "options"),
    [((), {}), (("--stratified",), {"stratified": True}), (("--tolerance", 0.1), {"tolerance": 0.1})],
)
def test_predict_with_a_factory(model, capsys, flags, options):
    probs = sd.MonteCarlo(model, seed=0, masks="shared", **options)(inputs()).mean
    check_rows(capsys, (*OWN, "data.npz", *flags), probs, "012")


def test_predict_passes_over_a_second_output(model, capsys):
    probs = sd.MonteCarlo(model, seed=0, masks="shared")(inputs()).mean
    check_rows(capsys, ("--model", "my_net:with_score", *OWN[2:], "data.npz"), probs, "012")


def test_predict_reads_what_tune_writes(model, capsys, tmp_path):
    assert run("tune", *OWN, "--data", "data.npz", "--out", "tuned.pt") == 0
    *_, code, usage = capsys.readouterr().out.splitlines()
    assert usage.endswith("structdrop predict tuned.pt IMAGES --model my_net:make")
    (tmp_path / "w.pt").unlink()
    del sys.modules["my_net"]
    assert "add --model my_net:make" in refusal(capsys, "predict", "tuned.pt", "data.npz")
    assert "my_net" not in sys.modules
    mc = eval(code, {"sd": sd, "model": model})
    mc.masks = "shared"
    check_rows(capsys, ("tuned.pt", "--samples", 16, "data.npz", *OWN[:2]), mc(inputs()).mean, CLASSES)


@pytest.mark.parametrize("kind", [None, "own", "element"])
def test_predict_samples_functional_dropout_unless_tune_left_it_off(model, capsys, kind, monkeypatch):
    exec(SOURCE, names := {})
    model[3] = names["Functional"]()
    source, mc = ("--model", "my_net:functional", *OWN[2:]), sd.MonteCarlo(model, 16, seed=0)
    if kind is not None:
        monkeypatch.setattr(search.Search, "_promising", lambda _, trials: [trial for trial in trials if trial.mc])
        monkeypatch.setattr(search.Search, "_choose", lambda _, ts: next(t for t in ts if t.dropout.kind == kind))
        assert run("tune", *source, "--data", "data.npz", "--out", "tuned.pt") == 0
        source, mc = (
            ("tuned.pt", *source[:2]),
            eval(capsys.readouterr().out.splitlines()[-2], {"sd": sd, "model": model}),
        )
    assert mc.functional == (kind != "element")
    mc.masks = "shared"
    check_rows(capsys, (*source, "--samples", 16, "data.npz"), mc(inputs()).mean, CLASSES if kind else "012")


def test_a_timm_model_gets_timms_preprocessing(tmp_path, capsys):
    timm, safetensors = pytest.importorskip("timm"), pytest.importorskip("safetensors.torch")
    model, weights = timm.create_model("test_resnet.r160_in1k", num_classes=3).eval(), tmp_path / "w.safetensors"
    model.fc.weight.data *= 100
    safetensors.save_file(model.state_dict(), weights)
    (tmp_path / "names.txt").write_text("\n".join(CLASSES))
    transform, images = timm.data.create_transform(**timm.data.resolve_model_data_config(model)), []
    for index, shape in enumerate([(51, 90, 3), (301, 200, 3)]):
        images.append(Image.fromarray(np.random.default_rng(index).integers(0, 256, shape, np.uint8)))
        images[-1].save(tmp_path / f"{index}.png")
    argv = (
        "--model",
        "timm:test_resnet.r160_in1k",
        "--weights",
        weights,
        "--classes",
        tmp_path / "names.txt",
        tmp_path,
    )
    check_rows(capsys, argv, model(torch.stack(list(map(transform, images)))).softmax(1), CLASSES)


def test_mistakes_are_named(model, capsys):
    torch.save(model, "whole.pt")
    torch.save({"0.weight": torch.ones(8, 3, 3, 3)}, "part.pt")
    torch.save({"0.weight": torch.ones(1)}, "other.pt")
    for flags, message in {
        ("w.pt",): "holds another model's weights; predict and tune take it as --weights",
        ("w.pt", "--mean", 0): "--mean goes with --model",
        ("--model", "my_net"): "must be package.module:factory",
        ("--model", "my_net:absent"): "cannot build --model my_net:absent: AttributeError",
        ("--model", "builtins:dict"): "must return an nn.Module, got dict",
        ("--model", "timm:absent"): "timm has no model 'absent'",
        OWN[:4]: "--image-size is needed",
        (*OWN, "--image-size", 9): "the model fails on images of 3x9x9",
        (*OWN, "--std", "1,2"): "takes 3 channels",
        (*OWN, "--weights", "absent.pt"): "cannot read absent.pt",
        (*OWN, "--weights", "whole.pt"): "other objects could run code",
        (*OWN, "--weights", "part.pt"): "it lacks '0.bias'",
        (*OWN, "--weights", "other.pt"): "size mismatch for 0.weight",
    }.items():
        assert message in refusal(capsys, "predict", *flags, "data.npz")
    assert run("tune", *OWN, "--data", "data.npz", "--out", "w.pt") == 1
    assert "would overwrite the input w.pt" in capsys.readouterr().err
    for argv in (["w.pt"], OWN, ["w.pt", "data.npz", "--stratified", "--tolerance", 0.1]):
        with pytest.raises(SystemExit, match=r"^2$"):
            run("predict", *argv)


def test_the_shifts():
    pixels = torch.full((40, 3, 32, 32), 128, dtype=torch.uint8)
    pixels[0] = 0
    pixels[0, :, 16, 16] = 255
    sets = _shifts.shifted(_sets.Images(pixels, torch.zeros(40), torch.zeros(40, 2)))
    assert sets["noise"].pixels[1:].float().std() == pytest.approx(0.08 * 255, rel=0.01)
    assert sets["blur"].pixels[0, 0, 16, 14:19].tolist() == [5, 25, 41, 25, 5]  # 255 / (2 pi) * exp(-d^2 / 2)
    assert torch.equal(sets["blur"].pixels[1:], pixels[1:])


def test_tuned_and_shifted_rows_leave_the_others_as_they_are(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("structdrop_fast.study.commands._study.KINDS", ["channel"])
    data, out = save_colours(tmp_path / "data.npz", 60), tmp_path / "study"
    study = ("study", "--data", data, "--out", out, "--epochs", 1, "--samples", 2, "--ensemble-size", 2, *TINY)
    network, results = out / "networks" / "deterministic-1", []
    evaluate = ("evaluate", network, "--data", data, "--samples", 2, "--out", tmp_path / "evaluate")
    for argv, folder in (
        (study, out),
        ((*study, "--tune", "--shift"), out),
        ((*evaluate, "--tune", "--shift"), evaluate[-1]),
    ):
        assert run(*argv) == 0
        results.append(json.loads((folder / "results.json").read_text()))
    before, after, evaluated = results
    assert "shifted" not in before
    assert [row for row in after["methods"] if row["method"] != "tuned"] == before["methods"]
    assert evaluated["methods"] == after["methods"][:3]
    assert evaluated["shifted"] == after["shifted"][:9]
    assert [row["nll"] for row in after["shifted"] if row["shift"] == "none"] == [
        row["nll"] for row in after["methods"]
    ]
    assert len({row["nll"]["value"] for row in after["shifted"] if row["method"] == "tuned"}) == 3
    assert "Shift: blur" in (out / "report.html").read_text()
    assert "--tune needs --data" in refusal(capsys, "evaluate", network, "--test-data", data, "--tune")

    assert run("tune", network, "--data", data, "--out", tmp_path / "tuned.pt") == 0
    capsys.readouterr()
    assert run("predict", tmp_path / "tuned.pt", data) == 0
    assert all(float(row["mutual_information"]) > 0 for row in csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_evaluate_reports_on_a_tuned_file_and_on_a_model(model, tmp_path, capsys):
    run("evaluate", *OWN, "--test-data", "data.npz", "--samples", 3, "--out", "own")
    with np.load("data.npz") as data:
        arrays = dict(data)
    rows = json.loads((tmp_path / "own/results.json").read_text())["methods"]
    assert [row["method"] for row in rows] == ["plain", "temperature", "samples"]
    assert rows[0]["nll"]["value"] == pytest.approx(sd.metrics.nll(model(inputs()).softmax(1), arrays["labels"]))
    np.savez("half.npz", **arrays | {name: arrays[name][:18] for name in ("images", "labels")})
    run("tune", *OWN, "--data", "half.npz", "--samples", 2, "--out", "tuned.pt")
    tuned = ("evaluate", "tuned.pt", *OWN[:2], "--samples", 3)
    run(*tuned, "--data", "data.npz", "--out", "tuned")
    assert "left out 18 of the 30 images of data.npz: they are training or tuning images" in capsys.readouterr().err
    assert (tmp_path / "tuned/report.html").read_text(encoding="utf-8").count("<img ") == 12
    assert "only for checkpoints" in refusal(capsys, *tuned, "--data", "data.npz", "--shift")
