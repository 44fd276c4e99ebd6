"""`tune` finds which class each output of the user's model stands for, or stops."""

import re
import sys
import types

import numpy as np
import pytest
import torch
from study.command_runs import refusal, run, save_files
from torch import nn

from structdrop_fast.study._errors import CommandError
from structdrop_fast.study.commands import _classes

pytestmark = pytest.mark.usefixtures("brief_tuning")

NUMBERS = [str(number) for number in range(12)]
TUNE = ("tune", "--model", "ordered:model", "--image-size", 8, "--data", "data", "--out", "tuned.pt")


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Output i is the brightness of pixel i."""
    model = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(192, 12, bias=False))
    model[2].weight.data = 8 * torch.eye(12, 192)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "ordered", types.SimpleNamespace(model=model))
    return model


def pictures(count=48):
    images, outputs = np.random.default_rng(0).integers(0, 40, (count, 8, 8, 3), np.uint8), np.arange(count) % 12
    images[np.arange(count), outputs // 8, outputs % 8, 0] = 255
    return images, outputs


def save_data(folder, order, outputs=range(12)):
    """`order[i]` is the folder of the images for which output i wins."""
    rows = enumerate(zip(*pictures(), strict=True))
    save_files(folder / "data", {f"{order[i]}/{row}.png": image for row, (image, i) in rows if i in outputs})


def tuned_classes(capsys, *flags):
    assert run(*TUNE, *flags) == 0
    said = capsys.readouterr()
    assert re.search(r"  plain .* 100\.0%", said.out)
    return torch.load("tuned.pt")["classes"], said.err


@pytest.mark.parametrize(
    ("order", "trainer"),
    [
        (NUMBERS, "timm"),
        (sorted(NUMBERS), "torchvision"),
        (list("aBcDeFgHiJkL"), "timm"),
        (list("BDFHJLacegik"), "torchvision"),
        ([f"grade {number}" for number in range(1, 13)], "timm"),
    ],
)
def test_the_images_decide_between_the_trainers_orders(order, trainer, model, tmp_path, capsys):
    save_data(tmp_path, order)
    classes, said = tuned_classes(capsys)
    assert classes == order
    assert f"as {trainer} sorts them: the model gets" in said


@pytest.mark.parametrize("order", [NUMBERS, sorted(NUMBERS)])
def test_numbered_folders_may_lack_classes(order, model, tmp_path, capsys):
    save_data(tmp_path, order, outputs=(0, 2, 3, 5, 11))
    assert tuned_classes(capsys)[0] == order


@pytest.mark.parametrize("order", [NUMBERS, sorted(NUMBERS)])
def test_an_arrays_numbers_may_be_folder_names(order, model, capsys):
    images, outputs = pictures()
    np.savez("data.npz", images=images, labels=np.array(order, int)[outputs])
    assert tuned_classes(capsys, "--data", "data.npz")[0] == order


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (NUMBERS[::-1], "classes of data is unclear"),
        (list("cabdefghijkl"), "'a', 'b', 'c' for each other"),
    ],
)
def test_another_order_needs_the_flag(order, message, model, tmp_path, capsys):
    save_data(tmp_path, order)
    assert run(*TUNE) == 1
    assert re.search(f"error: .*{message}.*--classes", capsys.readouterr().err)
    assert not (tmp_path / "tuned.pt").exists()
    (tmp_path / "names.txt").write_text("\r\n".join(order) + " \r\n\r\n", encoding="utf-8-sig")
    assert tuned_classes(capsys, "--classes", "names.txt")[0] == order


@pytest.mark.parametrize("place", ["id2label", "label_names", "class_to_idx", "checkpoint"])
def test_the_models_own_names_come_first(place, model, tmp_path, capsys):
    order, notes = list("lkjihgfedcba"), {}
    model.config = types.SimpleNamespace(id2label={index: f"LABEL_{index}" for index in range(12)})
    if place == "id2label":
        model.config.id2label = dict(enumerate(order))
    elif place == "label_names":
        model.pretrained_cfg = {"label_names": order}
    elif place == "class_to_idx":
        model.class_to_idx = {name: order.index(name) for name in sorted(order)}
    else:
        notes = {"classes": order}
    torch.save({"model": model.state_dict(), **notes}, "w.pt")
    save_data(tmp_path, order, outputs=range(5))
    assert tuned_classes(capsys, "--weights", "w.pt")[0] == order
    assert run("predict", *TUNE[1:5], "--weights", "w.pt", "data/l") == 0
    assert [line.split(",")[1] for line in capsys.readouterr().out.splitlines()[1:]] == ["l"] * 4


def test_a_named_model_takes_numbers_but_no_other_names(model, tmp_path, capsys):
    model.classes = list("lkjihgfedcba")
    save_data(tmp_path, NUMBERS)
    assert tuned_classes(capsys)[0] == model.classes
    (tmp_path / "data/0").rename(tmp_path / "data/zero")
    assert run(*TUNE) == 1
    assert "which the model lacks; --classes" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["sea lion\ntench, Tinca", '"sea lion"\n"tench, Tinca"\n', 'sea\xa0lion,\n"tench, Tinca",\n,\n']
)
def test_names_as_they_are_typed_or_exported(text, tmp_path):
    (tmp_path / "names.txt").write_text(text, encoding="utf-8")
    assert _classes.in_file(tmp_path / "names.txt", 2) == ("sea lion", "tench, Tinca")


def test_a_table_is_no_list_of_names(tmp_path):
    (tmp_path / "names.csv").write_text("0,cat\n1,dog\n")
    with pytest.raises(CommandError, match="several columns in the row '0,cat'"):
        _classes.in_file(tmp_path / "names.csv", 2)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_file_of_names_in_another_encoding_is_refused(encoding, model, tmp_path, capsys):
    (tmp_path / "names.txt").write_text("\n".join([*NUMBERS[1:], "café"]), encoding=encoding)
    torch.save(model.state_dict(), "w.pt")
    assert "names.txt is not UTF-8" in refusal(capsys, *TUNE, "--weights", "w.pt", "--classes", "names.txt")
