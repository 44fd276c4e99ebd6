"""The scripts in examples/, at small size and with no download."""

import json
import runpy
from pathlib import Path

import numpy
import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](list(map(str, arguments)))


def test_every_example_is_run():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= globals().keys()


@pytest.mark.filterwarnings("ignore:on these 33 examples")
def test_decide(tmp_path):
    image, _ = map(pytest.importorskip, ["PIL.Image", "timm"])
    for number in range(99):
        (folder := tmp_path / "photos" / ("dark", "light")[number % 2]).mkdir(parents=True, exist_ok=True)
        image.new("L", (8, 8), number + 150 * (number % 2)).save(folder / f"{number}.png")
    small = "--model", "test_resnet", "--untrained", "--size", 32, "--epochs", 10, "--risk", 0.3
    referral = run("decide", tmp_path / "photos", *small, "--output", tmp_path)
    assert referral.coverage > 0.7
    assert json.loads((tmp_path / "referral.json").read_text()) == referral.state_dict()
    assert "<th scope=row>light" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_text(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "jordan"]
    config = transformers.DistilBertConfig(vocab_size=6, dim=8, n_layers=1, n_heads=2, hidden_dim=8, num_labels=3)
    transformers.DistilBertForTokenClassification(config).save_pretrained(tmp_path)
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    tags = run("text", "--model", tmp_path, "--samples", 3)
    assert tags.mean.sum((1, 2)).tolist() == pytest.approx([10, 6, 10, 17, 9])
    assert "\njordan " in capsys.readouterr().out


def test_segment(tmp_path):
    image = pytest.importorskip("PIL.Image")
    prediction = run("segment", "--steps", 20, "--samples", 5, "--output", tmp_path / "map.png")
    background = prediction.mean.argmax(1) == 0
    assert prediction.entropy[~background].mean() > 2 * prediction.entropy[background].mean()
    with image.open(tmp_path / "map.png") as picture:
        assert (picture.format, picture.size) == ("PNG", (7 * 34 * 4, 4 * 34 * 4))
        assert len(numpy.unique(numpy.asarray(picture)[-34 * 4 :])) > 100


def test_volume(tmp_path):
    nibabel, _ = map(pytest.importorskip, ["nibabel", "monai"])
    scan, affine = (
        30 * torch.randn(28, 20, 12),
        numpy.array([[0, -2, 0, 5], [1, 0, 0, 6], [0, 0, 2, 7], [0, 0, 0, 1.0]]),
    )
    scan[8:20, 6:12, 2:8] += 100  # a cube of 12 mm
    nibabel.save(nibabel.Nifti1Image(scan.short().numpy(), affine), tmp_path / "scan.nii.gz")
    small = "--steps", 40, "--samples", 2, "--tile", 16
    millilitres = run("volume", tmp_path / "scan.nii.gz", *small, "--output", tmp_path)
    assert millilitres[:, 1].mean() == pytest.approx(1.2**3, rel=0.5)
    for name in ("entropy", "information", "labels"):
        written = nibabel.load(tmp_path / f"scan_{name}.nii.gz")
        numpy.testing.assert_allclose(written.affine, affine, atol=1e-5)
    assert written.get_fdata()[9:19, 7:11, 3:7].mean() > 0.8
    assert written.get_fdata()[22:].mean() < 0.1


def test_regress():
    covered = run("regress", "--steps", 150, "--samples", 30)
    assert covered["no"] < 0.8
    for noise in ("fitted", "predicted"):
        assert covered[noise] == pytest.approx(0.95, abs=0.03)  # three standard errors, of the count and of the noise


def test_ensembles(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    pytest.importorskip("sklearn")
    results = run("ensembles", "--members", 8, "--first", 8, "--steps", 10, "--output", tmp_path / "errors.png")
    for task in ("classification", "regression"):
        assert list(results[task]) == ["bagging", "random subspaces", "random forest", "MC dropout"]
        for measured, predicted in results[task].values():
            assert predicted == pytest.approx(measured)  # the law is exact for the members that it came from
    assert capsys.readouterr().out.count("single tree") == 2
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
