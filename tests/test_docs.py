"""The manual: each page's snippets and commands run in order, what they write is used, and its links lead somewhere."""

import csv
import functools
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import structdrop_fast as sd
from structdrop_fast.models import _preact_resnet
from structdrop_fast.study import _cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [code for found, code in FENCE.findall(page.read_text(encoding="utf-8")) if found == language]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def given():
    """What the README says that the snippets assume."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 10)).eval()
    images = torch.rand(40, 3, 8, 8)
    labels = torch.where(torch.arange(40) % 4 > 0, model(images).argmax(1), torch.arange(40) % 10)
    loader = DataLoader(TensorDataset(images, labels), batch_size=20)
    names = {"torch": torch, "sd": sd, "model": model, "images": images, "labels": labels, "loader": loader}
    return names | {"held_out_loader": loader, "test_loader": loader, "held_out_labels": labels}


def without_the_hub(monkeypatch):
    """A tiny tagger under any name."""
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=5, dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    model, tokenizer = transformers.DistilBertForTokenClassification(config), transformers.BertTokenizer()
    monkeypatch.setattr(transformers.AutoModelForTokenClassification, "from_pretrained", lambda name: model)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: tokenizer)


def given_to_commands():
    """Small images under each name that a command reads, and a user's weights."""
    import timm

    labels, generator = numpy.arange(60) % 2, numpy.random.default_rng(0)
    for name in ("train", "test", "cifar10_train", "cifar10_test", "cifar100_test", "photos", "held-out"):
        images = (
            generator.integers(0, 200, (60, 8, 8, 3), numpy.uint8)
            + 50 * labels.astype(numpy.uint8)[:, None, None, None]
        )
        numpy.savez(f"{name}.npz", images=images, labels=labels)
        for number in range(60 if name in ("photos", "held-out") else 0):
            Path(name, str(labels[number])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[number]).save(f"{name}/{labels[number]}/{number}.png")
    Path("mypackage").mkdir()
    Path("mypackage/nets.py").write_text(
        "import timm\n\nbuild = lambda: timm.create_model('resnet18', num_classes=2)\n"
    )
    weights = timm.create_model("resnet18", num_classes=2).state_dict()
    torch.save(weights, "best.pt")
    torch.save({"state_dict": weights}, "model_best.pth.tar")


def commands(code):
    """Bash expands the snippet, and each program that it calls only prints its arguments."""
    programs = ("structdrop", "python", "torchrun", "pip", "make")
    stubs = "\n".join(f"""{name}() {{ local IFS=$'\\t'; echo "{name}$IFS$*"; }}""" for name in programs)
    printed = subprocess.run(["bash", "-euc", f"{stubs}\n{code}"], capture_output=True, text=True, check=True).stdout
    return [line.split("\t") for line in printed.splitlines()]


# Flags that go after the manual's own, and so replace them.
TRAINING = "--width 4 --epochs 1 --image-size 8 --device cpu"
SMALL = {
    "demo": "--epochs 1 --samples 2",
    "train": TRAINING,
    "study": f"{TRAINING} -p 0.1 --samples 2 --ensemble-size 2",
    "active": f"{TRAINING} --samples 2 --repeats 1 --initial-labels 20 --acquire 4 --final-labels 24",
    "evaluate": "--samples 2",
    "tune": "--samples 2 --image-size 8",
    "predict": "--samples 2",
    "bench.fewer_samples": "--variance-images 2 --repeats 2 --stopping-images 2",
}


def run_command(program, *argv, monkeypatch):
    if program == "make":
        subprocess.run(["make", "--dry-run", "--directory", ROOT, *argv], capture_output=True, check=True)
    elif program == "python":
        monkeypatch.setattr(sys, "argv", [*argv[1:], *SMALL.get(argv[1], "").split()])
        runpy.run_module(argv[1], run_name="__main__")
    elif program != "pip":
        argv = argv[argv.index("structdrop_fast") + 1 :] if program == "torchrun" else argv
        args = _cli._parser().parse_args(argv)
        if getattr(args, "preset", None) not in ("svhn", "cifar10", "cifar100"):  # these download their data
            assert _cli.main([*argv, *SMALL.get(args.command, "").split()]) == 0, argv


def use_onnx(path, names):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(path)
    mean, *_ = session.run(None, {session.get_inputs()[0].name: names["images"][:3].numpy()})
    assert session.get_outputs()[0].name == "mean"
    numpy.testing.assert_allclose(mean.sum(1), [1, 1, 1], rtol=1e-5)


def use_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert rows
    assert all(0 < float(row["confidence"]) <= 1 for row in rows)


def use_files(names):
    """Opens what a page wrote with the program that it is meant for."""
    readers = {
        "*.onnx": functools.partial(use_onnx, names=names),
        "*.csv": use_csv,
        "*.png": lambda path: Image.open(path).verify(),
        "**/*.svg": ElementTree.parse,
        "*/manifest.json": lambda path: sd.load_prediction(path.parent),
        "*/results.json": lambda path: json.loads(path.read_bytes()),
        "*/model.pt": functools.partial(torch.load, weights_only=True),
    }
    for pattern, read in readers.items():
        for path in Path().glob(pattern):
            read(path)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") or blocks(p, "sh")], ids=lambda p: p.name)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setitem(_preact_resnet._DEPTHS, 18, (_preact_resnet._BASIC, (1, 1, 1, 1)))
    names = given()
    if any("from_pretrained" in code for code in blocks(page, "python")):
        without_the_hub(monkeypatch)
    if any("structdrop " in code for code in blocks(page, "sh")):
        given_to_commands()
    for language, code in FENCE.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for command in commands(code) if language == "sh" else ():
            run_command(*command, monkeypatch=monkeypatch)
    use_files(names)


def test_every_command_is_shown():
    shown = [command for code in blocks(ROOT / "docs/command-line.md", "sh") for command in commands(code)]
    assert {command[1] for command in shown if command[0] == "structdrop"} == _cli._COMMANDS.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
