"""`structdrop predict`: its numbers, odd names, unreadable images, resuming and errors."""

import argparse
import csv
import io
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import structdrop_fast as sd
from structdrop_fast.study._cli import _flags
from structdrop_fast.study._errors import CommandError
from structdrop_fast.study.commands import _predict
from structdrop_fast.study.data import _images
from structdrop_fast.study.report import _csv
from structdrop_fast.study.storage._journal import Journal, journal
from structdrop_fast.study.training import _checkpoint

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), dtype=np.uint8)
CLASSES = ("cat", "dog", "frog")


def save_network(path, dropout):
    torch.manual_seed(0)
    architecture = _checkpoint.Architecture(18, 8, dropout, 0.3 if dropout else 0)
    weights = architecture.build(3, 3).state_dict()
    for value in weights.values():
        if value.ndim > 1:
            torch.nn.init.kaiming_normal_(value, nonlinearity="linear")  # so that images and samples differ
    _checkpoint.save(_checkpoint.Checkpoint(architecture, CLASSES, torch.full((3, 8, 8), 0.5), weights), path)
    return path


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return save_network(tmp_path_factory.mktemp("network") / "model.pt", "channel")


@pytest.fixture(scope="module")
def deterministic(tmp_path_factory):
    """It needs no capture, so it also serves the tests that are not about sampling."""
    return save_network(tmp_path_factory.mktemp("deterministic") / "model.pt", None)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / "images" / f"{index}.png")
    return tmp_path / "images"


def predict(*argv):
    parser = argparse.ArgumentParser()
    _flags.predict(parser)
    try:
        _predict.run(parser.parse_args(["--samples", "3", "--device", "cpu", *map(str, argv)]))
    except SystemExit as stop:
        return stop.code
    return 0


def parse(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def numbers(rows):
    return np.array([row[2:] for row in rows], float)


def test_rows_are_those_of_monte_carlo_whatever_the_batches_and_the_source(network, folder, tmp_path, capsys):
    checkpoint = _checkpoint.load(network)
    inputs = checkpoint.preprocess(torch.from_numpy(PIXELS).permute(0, 3, 1, 2))
    due = sd.MonteCarlo(checkpoint.model(), 3, seed=7, masks="shared")(inputs)
    expected = torch.stack([due.mean.amax(1), due.entropy, due.mutual_information], 1).numpy()
    assert (expected[:, 2] > 1e-4).all()

    assert predict(network.parent, folder, "--seed", 7) == 0
    header, *rows = parse(capsys.readouterr().out)
    assert header == ["file", "class", "confidence", "entropy", "mutual_information"]
    assert [row[:2] for row in rows] == [[f"{i}.png", CLASSES[k]] for i, k in enumerate(due.mean.argmax(1))]
    np.testing.assert_allclose(numbers(rows), expected, atol=1e-5)

    np.savez(tmp_path / "x.npz", labels=np.arange(4), images=PIXELS[:0:-1].transpose(0, 3, 1, 2) / 255)
    assert predict(network, tmp_path / "x.npz", "--seed", 7, "--batch-size", 2) == 0
    _, *rows = parse(capsys.readouterr().out)
    assert [row[0] for row in rows] == ["0", "1", "2", "3"]
    np.testing.assert_allclose(numbers(rows), expected[:0:-1], atol=1e-5)


def test_a_deterministic_network_runs_once(deterministic, folder, capsys):
    checkpoint = _checkpoint.load(deterministic)
    logits = checkpoint.model()(checkpoint.preprocess(torch.from_numpy(PIXELS[:1]).permute(0, 3, 1, 2))).detach()
    due = torch.distributions.Categorical(logits=logits[0])
    assert predict(deterministic, folder / "0.png") == 0
    _, *rows = parse(capsys.readouterr().out)
    np.testing.assert_allclose(numbers(rows), [[due.probs.max(), due.entropy(), 0]], atol=1e-5)


def test_unreadable_images_are_named_and_keep_their_rows(deterministic, folder, tmp_path, capsys):
    (folder / "1.png").write_bytes((folder / "1.png").read_bytes()[:100])
    (folder / "notes.txt").touch()
    os.mkfifo(folder / "line\nbreak.png")
    shutil.copy(folder / "0.png", folder / os.fsdecode(b"=caf\xe9,.PNG"))
    assert predict(deterministic, folder, "--out", tmp_path / "new/out.csv", "--batch-size", 1) == 3
    _, *rows = parse((tmp_path / "new/out.csv").read_bytes().decode())
    assert rows[1] == ["1.png", "", "", "", ""]
    assert rows[5:] == [["./=caf\\xe9,.PNG", *rows[0][1:]], ["line\nbreak.png", "", "", "", ""]]
    said = capsys.readouterr().err
    for part in ("image 1.png: ", "line\\nbreak.png: not a regular file", "extension: 1", "predicted 5 of 7"):
        assert part in said


def test_nan_spoils_one_row_of_an_array(deterministic, tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.stack([np.full((9, 12), np.nan), np.ones((9, 12))]))
    assert predict(deterministic, tmp_path / "x.npy") == 3
    assert [bool(row[1]) for row in parse(capsys.readouterr().out)[1:]] == [False, True]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(1)", "\t=1", "\r=1", " =1", '"=1', "\uff1d1", "'=1"])
def test_no_name_is_a_formula(name):
    ((file, label, _),) = parse(_csv.row(name, name, [-0.0]).decode())
    assert file == f"./{name}"
    assert label.startswith("'")
    assert label.replace("'", "") == name.replace("'", "")


@pytest.mark.parametrize(
    ("file", "label", "line"),
    [
        ("a/b-c.png", "-1", "a/b-c.png,-1,0"),
        ('a,"b"\r.png', "\u732b", '"a,""b""\r.png",\u732b,0'),
        ("a;=1.png", "a;=1", '"a;=1.png","a;\'=1",0'),
        ("a\\xe9\\b", "\ud800\0", '"a\\x5cxe9\\b","\\ud800\\x00",0'),
    ],
)
def test_odd_names(file, label, line):
    assert _csv.row(file, label, [-0.0]).decode() == f"{line}\n"


def interrupt(monkeypatch, *argv):
    """Runs the command until it has logged one batch."""
    append = Journal.append

    def once(self, step):
        append(self, step)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", once)
        with pytest.raises(KeyboardInterrupt):
            predict(*argv)


def test_a_resumed_run_writes_the_same_bytes(network, folder, tmp_path, monkeypatch, capsys):
    (folder / "0.png").write_text("broken")
    out, log = tmp_path / "out.csv", tmp_path / "out.csv.resume"
    argv = (network, folder, "--out", out, "--batch-size", 3)
    assert predict(*argv) == 3
    whole = out.read_bytes()
    out.write_bytes(old := _csv.HEADER + b"old")
    interrupt(monkeypatch, *argv)
    assert out.read_bytes() == old
    log.write_bytes(log.read_bytes() + b"[[1.0, 0.5, 0.1, 0.1]]")  # a kill before the newline
    capsys.readouterr()

    read, names = _images.read_pages, []
    monkeypatch.setattr(_images, "read_pages", lambda path, *more: names.append(path.stem) or read(path, *more))
    assert predict(*argv) == 3
    assert (out.read_bytes(), names) == (whole, ["2", "3", "4"])  # the last file may have had more pages
    assert "cannot read image 0.png" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "out.csv"]


def test_each_page_has_a_row_and_a_run_resumes_amid_a_file(network, folder, tmp_path, monkeypatch, capsys):
    first, *others = map(Image.fromarray, PIXELS[:3])
    first.save(folder / "0-scan.tif", save_all=True, append_images=others)
    argv = (network, folder, "--out", tmp_path / "out.csv", "--batch-size", 2)
    interrupt(monkeypatch, *argv)
    assert predict(*argv) == 0
    assert "resuming after 2 images\npredicted 8 of 8 images" in capsys.readouterr().err
    _, *rows = parse((tmp_path / "out.csv").read_text())
    assert [row[0] for row in rows] == [f"0-scan.tif[{n}]" for n in range(3)] + [f"{n}.png" for n in range(5)]
    np.testing.assert_allclose(numbers(rows[:3]), numbers(rows[3:6]), atol=1e-5)


@pytest.mark.parametrize("change", ["seed", "image"])
def test_a_changed_job_starts_again(deterministic, folder, tmp_path, monkeypatch, capsys, change):
    argv = (deterministic, folder, "--out", tmp_path / "out.csv", "--batch-size", 3)
    interrupt(monkeypatch, *argv)
    if change == "image":
        Image.new("L", (3, 3)).save(folder / "0.png")
    assert predict(*argv, "--seed", int(change == "seed")) == 0
    assert "starting again" in capsys.readouterr().err
    assert len(parse((tmp_path / "out.csv").read_text())) == 6


def test_a_journal_is_not_shared_and_overwrites_nothing(tmp_path):
    path = tmp_path / "log"
    path.write_text("my notes")
    with pytest.raises(CommandError, match="in the way"), journal(path, "job"):
        pass
    assert path.read_text() == "my notes"
    path.unlink()
    with journal(path, "job") as log:
        log.append(["unreadable"])
        with pytest.raises(CommandError, match="another process"), journal(path, "other job"):
            pass
        assert list(log.replay()) == [["unreadable"]]
    assert not os.listdir(tmp_path)


def test_refusals(deterministic, folder, tmp_path, monkeypatch):
    checkpoint = _checkpoint.load(deterministic)
    monkeypatch.setattr(_checkpoint, "load", lambda path: checkpoint)
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    os.mkfifo("pipe")
    np.savez("two.npz", a=PIXELS, b=PIXELS)
    np.save("flat.npy", np.zeros(5))
    for argv, message in [
        (["missing"], "does not exist"),
        (["empty"], "holds no images"),
        (["pipe"], "not a folder, an image"),
        (["two.npz"], "it has a, b"),
        (["flat.npy"], "cannot use flat.npy"),
        (["images", "--out", "pipe"], "must be a regular file"),
        (["images", "--out", "images/2.png"], "would overwrite"),
        (["images", "--out", deterministic], "would overwrite"),
        (["images", "--device", "cuda:99"], "no device cuda:99"),
    ]:
        with pytest.raises(CommandError, match=message):
            predict(deterministic, *argv)


@pytest.mark.filterwarnings("error")
def test_eight_bit_images_warn_only_if_every_one_is_nearly_black(deterministic, tmp_path):
    pixels = PIXELS // 255
    np.save(tmp_path / "dark.npy", pixels)
    with pytest.warns(UserWarning, match="nearly black, at most 1 of 255"):
        assert predict(deterministic, tmp_path / "dark.npy", "--out", tmp_path / "dark.csv") == 0
    pixels[0] = PIXELS[0]
    np.save(tmp_path / "one.npy", pixels)
    assert predict(deterministic, tmp_path / "one.npy", "--out", tmp_path / "one.csv", "--batch-size", 2) == 0


def test_the_precision_reaches_the_predictor(network, folder, monkeypatch):
    used, call = set(), sd.MonteCarlo.__call__
    monkeypatch.setattr(sd.MonteCarlo, "__call__", lambda mc, x: used.add(mc.precision) or call(mc, x))
    assert predict(network, folder, "--precision", "fast") == 0
    assert used == {"fast"}
