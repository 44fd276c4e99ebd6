"""The `structdrop` command, and the parts of its demo."""

import io
import re
import subprocess
import sys

import pytest
import torch
from study.command_runs import shallow

import structdrop_fast as sd
from structdrop_fast._kernels import select
from structdrop_fast.study._cli import main
from structdrop_fast.study.report import _drawing
from structdrop_fast.study.training import _baseline


@pytest.fixture
def demo(monkeypatch):
    """Runs a shortened demo on a pipe of the given encoding, and returns what it printed."""
    pytest.importorskip("sklearn")
    from structdrop_fast.study.commands import _demo
    from structdrop_fast.study.data import _digits

    monkeypatch.setattr(_digits, "TRAIN", slice(0, 100))
    monkeypatch.setattr(_digits, "VALIDATION", slice(600, 660))
    monkeypatch.setattr("structdrop_fast.mc._tune.search._RATES", ())
    monkeypatch.setattr("structdrop_fast.mc._tune.places._DEPTHS", 0)  # the head alone
    monkeypatch.setattr(_digits, "TEST", slice(1000, 1100))
    monkeypatch.setattr(_digits, "WIDTH", 8)  # narrower can crash torch's channels-last backward
    monkeypatch.setattr(_demo, "_TIMED_IMAGES", 2)
    monkeypatch.setattr(_demo, "_TIMED_ROUNDS", 1)

    def run(*flags, encoding="utf-8"):
        with monkeypatch.context() as patch, shallow():
            patch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
            assert main(["demo", "--epochs", "1", "--samples", "3", *flags]) == 0
            return sys.stdout.buffer.getvalue().decode(encoding)

    return run


def row(output, name):
    return re.search(rf"^  {name}  +(.*)$", output, re.MULTILINE)[1]


def test_the_module_runs_without_importing_the_extra():
    command = [sys.executable, "-X", "importtime", "-m", "structdrop_fast", "info"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert row(result.stdout, "structdrop_fast") == sd.__version__
    importers = [line.split("|")[-1].strip() for line in result.stderr.splitlines()]
    assert "structdrop_fast.study._cli" in importers
    # torch imports tqdm whenever it is installed, so only what follows torch counts.
    assert not {"sklearn", "torchvision", "tqdm"} & set(importers[importers.index("torch") :])


def test_info_describes_each_backend(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert row(output, "torch") == torch.__version__
    assert row(output, "reference") == select.load("reference").describe()
    assert all(row(output, name) for name in select.BACKENDS)
    if select.load("cpu").missing() is None:
        assert row(output, "instruction set").split()[0] in select.load("cpu").describe()


def test_info_says_why_a_backend_is_missing_or_broken(monkeypatch, capsys):
    def fail():
        raise OSError("the driver is too old")

    monkeypatch.setattr(select.load("cpu"), "missing", lambda: "no compiler")
    monkeypatch.setattr(select.load("triton"), "missing", fail)
    monkeypatch.setattr(select, "BACKENDS", (*select.BACKENDS, "absent"))
    monkeypatch.setattr("structdrop_fast.study.commands._info._PACKAGES", ("no-such-package",))
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert row(output, "cpu") == "missing: no compiler"
    assert "  triton           failed: OSError: the driver is too old" in output
    assert row(output, "absent").startswith("failed: ModuleNotFoundError")
    assert row(output, "no-such-package") == "not installed"
    assert row(output, "instruction set").startswith("none")


def test_no_command_prints_the_help(capsys):
    assert main([]) == 0
    assert re.search(r"info .*\n +demo ", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--dropout", "spatial"),
        ("--samples", "1"),
        ("--samples", "many"),
        ("--epochs", "0"),
        ("--seed", "-1"),
        ("--seed", str(2**64)),
        ("--p", "1"),
        ("--p", "nan"),
        ("--p", "half"),
        ("--picture", "demo.txt"),
    ],
)
def test_a_bad_flag_is_named_with_its_value(flag, value, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["demo", flag, value])
    assert re.search(f"argument {flag}: .*{value}", capsys.readouterr().err)


def test_the_demo_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(SystemExit, match=r"structdrop demo needs .*\n.*\[study\]"):
        main(["demo"])


def test_the_demo_prints_what_it_measures(demo, monkeypatch, tmp_path):
    from structdrop_fast.study.commands import _demo
    from structdrop_fast.study.data import _digits

    engines, tunings = [], []
    monkeypatch.setattr(_demo, "MonteCarlo", lambda *a, **k: engines.append(sd.MonteCarlo(*a, **k)) or engines[0])
    monkeypatch.setattr(_demo, "tune", lambda *a, **k: tunings.append(sd.tune(*a, **k)) or tunings[0])
    output = demo("--epochs", "15", "--p", "0.05", "--seed", "5", "--picture", str(tmp_path / "demo.png"))
    test, validation, tuned = _digits.load(_digits.TEST), _digits.load(_digits.VALIDATION), tunings[0].predictor
    mc = sd.MonteCarlo(engines[0].model, 3, seed=5, stratified=True)
    temperature = sd.metrics.fit_temperature(tuned.model(validation.inputs), validation.labels)
    for table, (x, labels) in zip(output.split("Turned by"), (test, test.turned()), strict=True):
        logits = tuned.model(x)  # in eval mode it is the plain network
        rows = {"plain": logits.softmax(1), "temperature-scaled": (logits / temperature).softmax(1)}
        for name, probs in (rows | {"MC, tuned": tuned(x).mean, "MC, trained with dropout": mc(x).mean}).items():
            accuracy, _, nll, ece, errors, left = (float(figure.rstrip("%")) for figure in row(table, name).split())
            wrong = probs.argmax(1) != labels
            assert 100 - accuracy == errors == wrong.sum()
            assert left == wrong[probs.amax(1).topk(90).indices].sum()
            assert nll == pytest.approx(sd.metrics.nll(probs, labels), abs=6e-4)
            assert ece == pytest.approx(100 * sd.metrics.ece(probs, labels), abs=0.06)
    assert float(row(output, "MC, trained with dropout").split("%")[0]) > 40
    uncertain = mc(test.inputs).entropy.topk(4).indices
    assert re.findall(r"label (\d)", output) == [str(n) for n in test.labels[uncertain].tolist()]
    assert f"Backend: {select.target_of(torch.device('cpu')).name} " in output
    assert "\N{FULL BLOCK}" in output
    assert re.fullmatch(r"\d+ ms", row(output, "plain PyTorch loop"))
    assert row(output, "MonteCarlo").endswith("times the loop's speed")
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["demo.png", "demo.svg"])
def test_the_demo_replaces_only_its_own_picture(name, demo, tmp_path, capsys):
    (path := tmp_path / name).write_text("a drawing")
    assert main(["demo", "--picture", str(path)]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert path.read_text() == "a drawing"
    for flags in (["--overwrite"], []):
        assert f"Picture: {path}" in demo("--picture", str(path), *flags)


def test_the_seed_fixes_all_but_the_times(demo):
    first, again, other = (demo("--seed", seed).split("Time for")[0] for seed in "112")
    assert first == again != other


def test_the_demo_runs_on_an_ascii_pipe_without_torchvision(demo, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.ops", None)
    output = demo("--dropout", "block", encoding="ascii")
    assert "block dropout, p = 0.1\n" in output
    assert "##" in output
    assert not set(output) & set("\\\x1b\r")
    assert "loop needs torchvision" in output


def test_drawing():
    images = torch.tensor([[[0, 0.25], [0.5, 1]], [[1, 0], [0, 0.75]]])
    drawing = _drawing.side_by_side(images, [["first"], ["2nd"]], encoding="latin-1")
    assert drawing.splitlines() == ["    ..    ##", "  ::##      **", "  first   2nd"]


@pytest.mark.parametrize("dropout", ["element", "channel", "block", "layer"])
def test_the_plain_loop_runs_the_same_network(dropout):
    pytest.importorskip("torchvision")
    torch.manual_seed(0)
    model, x = sd.models.preact_resnet(18, 10, dropout=dropout, p=0.3, width=4).eval(), torch.randn(2, 3, 16, 16)
    before = repr(model)
    plain = _baseline.plain_copy(model)
    assert repr(model) == before
    assert not any(type(m).__module__.startswith("structdrop_fast.nn") for m in plain.modules())
    assert all(p.is_contiguous(memory_format=torch.channels_last) for p in plain.parameters() if p.dim() == 4)
    assert not any(m.training for m in plain.modules() if isinstance(m, torch.nn.BatchNorm2d))

    rates = []
    for module in plain.modules():
        if hasattr(module, "p"):
            module.register_forward_hook(lambda m, *_: rates.append(m.p) if m.training else None)
    assert _baseline.mean_of_passes(plain, x, samples=2).shape == (2, 10)
    assert rates == 2 * ([0.3] * (5 if dropout == "layer" else 16) + [0.1])
    torch.testing.assert_close(plain.eval()(x), model(x))
