"""The scripts in examples/, at small size and with no download."""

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


def test_classify(capsys):
    pytest.importorskip("timm")
    # The pattern takes in a shortcut, since timm starts every residual branch at zero.
    prediction = run("classify", "--model", "test_resnet", "--untrained", "--samples", 3, "--where", "layer4.*")
    torch.testing.assert_close(prediction.mean.sum(1), torch.ones(3))
    assert (prediction.variance.sum(1) > 0).all()
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == [
        "china.jpg",
        "flower.jpg",
        "noise",
    ]


def test_segment(tmp_path):
    image = pytest.importorskip("PIL.Image")
    prediction = run("segment", "--steps", 20, "--samples", 5, "--output", tmp_path / "map.png")
    background = prediction.mean.argmax(1) == 0
    assert prediction.entropy[~background].mean() > 2 * prediction.entropy[background].mean()
    with image.open(tmp_path / "map.png") as picture:
        assert (picture.format, picture.size) == ("PNG", (7 * 34 * 4, 4 * 34 * 4))
        assert len(numpy.unique(numpy.asarray(picture)[-34 * 4 :])) > 100


def test_volume(tmp_path):
    nibabel, image, _ = map(pytest.importorskip, ["nibabel", "PIL.Image", "monai"])
    scan, affine = (
        30 * torch.randn(28, 20, 12),
        numpy.array([[0, -2, 0, 5], [1, 0, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1.0]]),
    )
    scan[8:16, 6:14, 2:10] += 100
    nibabel.save(nibabel.Nifti1Image(scan.short().numpy(), affine), tmp_path / "scan.nii.gz")
    prediction = run(
        "volume", tmp_path / "scan.nii.gz", "--steps", 25, "--samples", 4, "--tile", 16, "--output", tmp_path
    )
    assert prediction.mean[1, 9:15, 7:13, 3:9].mean() > 0.5 > prediction.mean[1, 18:].mean()
    for name, values in {
        "labels": prediction.mean.argmax(0),
        "mutual_information": prediction.mutual_information,
    }.items():
        written = nibabel.load(tmp_path / f"{name}.nii.gz")
        numpy.testing.assert_array_equal(written.affine, affine)
        numpy.testing.assert_array_equal(written.get_fdata(), values)
    with image.open(tmp_path / "slice.png") as picture:
        assert (picture.format, picture.size) == ("PNG", (4 * 28, 20))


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
