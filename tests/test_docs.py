"""The manual: each page's Python snippets run in order, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import structdrop_fast as sd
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
    """What the README says that the snippets assume, and the files that they open."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(128, 10)).eval()
    images = torch.rand(40, 3, 8, 8)
    labels = torch.where(torch.arange(40) % 4 > 0, model(images).argmax(1), torch.arange(40) % 10)
    loader = DataLoader(TensorDataset(images, labels), batch_size=20)
    torch.save(model.state_dict(), "checkpoint.pt")
    numpy.savez("photos.npz", images=images.numpy(), labels=numpy.arange(40) % 2)
    names = {"torch": torch, "sd": sd, "model": model, "images": images, "labels": labels, "loader": loader}
    return names | {"validation_loader": loader, "calibration_loader": loader, "calibration_labels": labels}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = given()
    if page.name == "command-line.md":
        assert _cli.main(["train", "--data", "photos.npz", "--epochs", "1", "--width", "8", "--out", "net"]) == 0
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), names)


def test_the_commands_parse():
    lines = [line for code in blocks(ROOT / "docs/command-line.md", "sh") for line in code.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("structdrop ")]
    assert {_cli._parser().parse_args(command).command for command in commands} == _cli._COMMANDS.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
