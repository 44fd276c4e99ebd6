"""`tiled` for a scan: volumes, slices, further inputs, folds and MONAI's metadata."""

import dataclasses

import pytest
import torch
from torch import nn

import structdrop_fast as sd

QUIET = {"progress": False}


def pointwise(dims=3, classes=3):
    """Its windows agree wherever they overlap, so one pass over the whole scan is the reference."""
    conv, drop = getattr(nn, f"Conv{dims}d"), getattr(nn, f"Dropout{dims}d")
    return nn.Sequential(conv(1, 8, 1), nn.ReLU(), drop(0.3), conv(8, classes, 1))


@pytest.mark.parametrize("options", [{}, {"augment": "flips", "temperature": 2}, {"task": "multilabel"}])
def test_volumes_are_those_of_one_subnetwork(options, tmp_path):
    model, x = pointwise(), torch.randn(2, 1, 9, 7, 3)
    logits = sd.MonteCarlo(model, 8, seed=0, masks="shared", **options).sample(x) / options.get("temperature", 1)
    expected = (logits.sigmoid() if "task" in options else logits.softmax(2)).sum((3, 4, 5)).double()
    mc = sd.MonteCarlo(model, 8, seed=0, chunk_size=3, **options)
    mc.tiled(x, 4, volumes=True, directory=tmp_path / "maps", **QUIET)
    for maps in (mc.tiled(x, 4, volumes=True, **QUIET), sd.load_prediction(tmp_path / "maps")):
        torch.testing.assert_close(maps.volumes, expected, rtol=1e-5, atol=0)
        torch.testing.assert_close(maps.volumes.mean(0).float(), maps.mean.sum((2, 3, 4)))
        assert maps[1].volumes.equal(maps.volumes[:, 1])
    assert (mc.masks, mc.tiled(x, 4, **QUIET).volumes) == ("independent", None)


@pytest.mark.parametrize("last", [nn.AvgPool2d(2), nn.Conv2d(3, 3, 3)], ids=["downscales", "crops"])
def test_volumes_are_in_the_input_s_voxels(last):
    maps = sd.MonteCarlo(pointwise(2).append(last), 3).tiled(torch.randn(1, 1, 20, 12), 8, volumes=True, **QUIET)
    assert maps.volumes.sum(2).flatten().tolist() == pytest.approx([240] * 3)


def test_folds():
    folds, x = [sd.MonteCarlo(pointwise(), 3) for _ in range(2)], torch.randn(1, 1, 6, 5, 4)
    unseeded = sd.DeepEnsemble(folds, task="segmentation").tiled(x, 4, volumes=True, **QUIET)
    assert unseeded.volumes.shape == (6, 1, 3)
    for seed, fold in enumerate(folds):
        fold.seed, fold.masks = seed, "shared"
    ensemble = sd.DeepEnsemble(folds, task="segmentation")
    maps = ensemble.tiled(x, 4, volumes=True, **QUIET)
    torch.testing.assert_close(maps.volumes.float(), ensemble.sample(x).softmax(2).sum((3, 4, 5)))
    torch.testing.assert_close(dataclasses.asdict(maps) | {"volumes": None}, dataclasses.asdict(ensemble(x)))
    plain = sd.DeepEnsemble([nn.Conv3d(1, 2, 3), nn.Conv3d(1, 2, 3)])
    torch.testing.assert_close(plain.tiled(x, 4, **QUIET).mean[..., 1:-1, 1:-1, 1:-1], plain(x).mean)


class Last(nn.Module):
    def forward(self, y):
        return y.movedim(1, -1)


@pytest.mark.parametrize("axis", [2, 3, -1])
@pytest.mark.parametrize("classes_last", [False, True])
def test_a_2d_model_slice_by_slice(axis, classes_last):
    model = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), pointwise(2), Last() if classes_last else nn.Identity())
    mc, x = sd.MonteCarlo(model, 4, seed=0, masks="shared"), torch.randn(1, 1, 5, 6, 7)
    maps, slices = (
        mc.tiled(x, 5, slice_axis=axis, volumes=True, **QUIET),
        [mc.tiled(y, 5, **QUIET) for y in x.unbind(axis)],
    )
    torch.testing.assert_close(maps.entropy, torch.stack([each.entropy for each in slices], axis % 5 - 1))
    torch.testing.assert_close(maps.mean, torch.stack([each.mean for each in slices], axis % 5 - classes_last))
    assert maps.volumes.sum(2).flatten().tolist() == pytest.approx([210] * 4)
    with pytest.raises(ValueError, match="slice_axis=1 must be"):
        mc.tiled(x, 5, slice_axis=1)
    with pytest.raises(RuntimeError, match="pass slice_axis="):
        mc.tiled(x, (5, 5, 1), **QUIET)


class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.crop = pointwise(2), nn.Conv2d(3, 3, 3)

    def forward(self, image, prompt, age, scale=1.0):
        return self.crop(self.net(scale * image + prompt[:, None] + age[:, None, None, None]))


def test_further_inputs_are_cut_alike():
    mc = sd.MonteCarlo(Prompted(), 4, seed=0, masks="shared")
    image, prompt, age = torch.randn(2, 1, 11, 9), torch.randn(2, 11, 9), torch.randn(2)
    for given in ((image, prompt.numpy(), age, 2.0), {"image": image, "prompt": prompt, "age": age, "scale": 2.0}):
        torch.testing.assert_close(mc.tiled(given, 6, **QUIET).mean[..., 1:-1, 1:-1], mc(image, prompt, age, 2.0).mean)
    with pytest.raises(ValueError, match=r"cannot cut an input of shape \(2, 1, 5, 4\)"):
        mc.tiled((image, torch.zeros(2, 1, 5, 4), age), 6)


def test_monai_inverts_the_maps():
    monai = pytest.importorskip("monai")
    affine = torch.tensor([[0, -2, 0, 5], [1, 0, 0, 6], [0, 0, 3, 7], [0, 0, 0, 1.0]]).double()
    scan, transforms = monai.data.MetaTensor(torch.randn(1, 6, 7, 5), affine=affine), monai.transforms
    prepare = transforms.Compose([transforms.Flipd("image", 0), transforms.SpatialPadd("image", (8, 8, 8))])
    batch = monai.data.list_data_collate([prepare({"image": scan})])
    mc = sd.MonteCarlo(pointwise(), 4, seed=0, masks="shared")
    expected, seen = mc(scan.as_tensor()[None]), []
    mc.predict([batch], callback=lambda prediction, *_: seen.append(prediction), **QUIET)
    for maps in (
        mc.tiled(batch["image"], 4, **QUIET),
        mc(batch["image"]),
        sd.DeepEnsemble([mc])(batch["image"]),
        *seen,
    ):
        (item,) = monai.data.decollate_batch(batch | {"mean": maps.mean, "entropy": maps.entropy[:, None]})
        item = transforms.Invertd(["mean", "entropy"], prepare, "image")(item)
        for name in ("mean", "entropy"):
            torch.testing.assert_close(item[name].affine, affine)
            torch.testing.assert_close(item[name].as_tensor().squeeze(), getattr(expected, name).squeeze())
    smaller = sd.MonteCarlo(pointwise().append(nn.AvgPool3d(2)), 2)(batch["image"])
    assert type(smaller.mean) is torch.Tensor


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()])
def test_tune_takes_one_channel(ending, monkeypatch):
    monkeypatch.setattr("structdrop_fast.mc._tune.search._RATES", (0.03,))
    monkeypatch.setattr("structdrop_fast.mc._tune.search._HEAD_RATES", (0.01,))
    model, x = nn.Sequential(nn.Conv2d(1, 8, 1), nn.Conv2d(8, 1, 1)), 20 * torch.randn(60, 1, 16, 16)
    masks = (model(x).detach() / 3).sigmoid().bernoulli()
    tuning = sd.tune(model.append(ending), [(x, masks)], task="segmentation", samples=4, **QUIET)
    assert tuning.predictor.temperature == pytest.approx(3, rel=0.1)
    assert sd.metrics.ece(tuning.predictor(x), masks) < 0.02
