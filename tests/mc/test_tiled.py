"""`MonteCarlo.tiled` against MONAI's sliding window, which here blends each window's statistics."""

import itertools
import json
import math
import re
import sys
import threading
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import structdrop_fast as sd
from structdrop_fast._compiler.capture import cache

MEANS = ("mean", "variance", "mutual_information")


def network(dims=2, classes=3, *last):
    convolution = getattr(nn, f"Conv{dims}d")
    layers = [convolution(1, 6, 3, padding=1, bias=False), nn.ReLU(), nn.Dropout(0.4)]
    return nn.Sequential(*layers, convolution(6, classes, 3, padding=1), *last)


def predictor(model=None, samples=4, **options):
    return sd.MonteCarlo(model or network(), samples, **{"seed": 0, "task": "segmentation", **options})


def by_monai(mc, x, tile, overlap=0.25, blend="gaussian", names=MEANS):
    """The blended fields, and each window's prediction."""
    inferers, windows = pytest.importorskip("monai.inferers"), []

    def statistics(window):
        windows.append(mc(window, first_example=len(windows)))
        return torch.cat([x if x.dim() == window.dim() else x[:, None] for x in parts(windows[-1])], 1)

    def parts(prediction):
        return [getattr(prediction, name) for name in names]

    blended = inferers.sliding_window_inference(x, tile, 1, statistics, overlap, blend)
    widths = [y.shape[1] if y.dim() == x.dim() else 1 for y in parts(windows[0])]
    maps = [
        y if like.dim() == x.dim() else y[:, 0]
        for y, like in zip(blended.split(widths, 1), parts(windows[0]), strict=True)
    ]
    return dict(zip(names, maps, strict=True)), windows


def assert_fields(prediction, expected):
    torch.testing.assert_close({name: getattr(prediction, name) for name in expected}, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("blend", ["gaussian", "constant"])
@pytest.mark.parametrize(
    ("space", "tile", "overlap"),
    [
        ((37,), 8, 0.25),
        ((7,), (3,), 0.9),
        ((13, 5), (6, 8), 0.5),
        ((8, 12), 4, 0.0),
        ((9, 4, 11), (5, 4, 6), (0.25, 0.5, 0.1)),
    ],
)
def test_the_windows_and_weights_are_monais(space, tile, overlap, blend):
    mc, x = predictor(network(len(space))), 4 * torch.randn(2, 1, *space)
    found = mc.tiled(x, tile, overlap, blend, progress=False)
    expected, _ = by_monai(mc, x, tile, overlap, blend)
    mean, variance = expected["mean"], expected["variance"]
    expected |= {"entropy": torch.special.entr(mean).sum(1), "variation_ratio": 1 - mean.amax(1)}
    expected |= {"standard_error": (variance.flatten(1).amax(1) / 3).sqrt(), "samples": torch.tensor([4, 4])}
    assert_fields(found, expected)


def test_uncertainty_does_not_depend_on_the_overlap():
    model = nn.Sequential(nn.Conv2d(1, 16, 1), nn.Dropout(0.5), nn.Conv2d(16, 2, 1))
    mc, x = predictor(model, 30), torch.ones(1, 1, 24, 24)
    whole = mc(x).mutual_information.mean().item()
    for overlap in (0, 0.75):
        assert mc.tiled(x, 8, overlap, progress=False).mutual_information.mean().item() == pytest.approx(
            whole, rel=0.06
        )


@pytest.mark.parametrize(
    "options", [{"task": "multilabel"}, {"task": "regression"}, {"stratified": True}, {"temperature": 2.0}], ids=str
)
def test_tasks_and_options(options):
    mc, x = predictor(**options), torch.randn(1, 1, 9, 11)
    found, regression = mc.tiled(x, 6, progress=False), mc.task == "regression"
    expected, _ = by_monai(mc, x, 6, names=MEANS[:2] if regression else MEANS)
    assert_fields(found, expected)
    if mc.task == "multilabel":
        p = expected["mean"]
        entropy = torch.special.entr(p) + torch.special.entr(1 - p)
        assert_fields(found, {"entropy": entropy, "variation_ratio": torch.minimum(p, 1 - p)})
    assert (found.entropy is None) == regression


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network(2, 6)

    def forward(self, x):
        y = self.body(x)
        return {"first": y, "last": y.movedim(1, -1), "more": (y[:, 0], y.mean((2, 3)))}


def test_several_outputs_with_the_classes_anywhere(tmp_path):
    task = {"first": "segmentation", "last": "segmentation", "more": ("multilabel", None)}
    mc, x = predictor(Heads(), task=task, class_axis={"last": -1}), torch.randn(2, 1, 9, 11)
    found = mc.tiled(x, 6, progress=False)  # as many classes as a window is wide
    first, last, (single, nothing) = found.values()
    assert_fields(first, {"mean": last.mean.movedim(-1, 1), "entropy": last.entropy})
    assert (single.entropy.shape, nothing) == ((2, 9, 11), None)
    assert mc.tiled(x, 6, directory=tmp_path / "maps", progress=False) is None
    for name in ("first", "last"):
        torch.testing.assert_close(vars(sd.load_prediction(tmp_path / "maps")[name]), vars(found[name]), rtol=0, atol=0)
    manifest = json.loads((tmp_path / "maps" / "manifest.json").read_text())
    assert [manifest[name] for name in ("examples", "tile", "starts")] == [2, [6, 6], [[0, 3], [0, 4, 5]]]


def test_the_aleatoric_variance_is_a_weighted_mean():
    model = network(2, 4)
    model.forward = lambda x: nn.Sequential.forward(model, x).chunk(2, 1)
    mc, x = predictor(model, task="gaussian"), torch.randn(1, 1, 9, 11)
    assert_fields(mc.tiled(x, 6, progress=False), by_monai(mc, x, 6, names=("mean", "aleatoric_variance"))[0])


@pytest.mark.usefixtures("stops_from_eight")
def test_empty_background_stops_early():
    mc, x = predictor(samples=16, tolerance=1e-4), torch.zeros(2, 1, 8, 20)
    x[0, ..., :6], x[1] = torch.randn(8, 6), torch.randn(8, 20)
    found = mc.tiled(x, 8, progress=False)
    expected, windows = by_monai(mc, x, 8)
    assert [int(window.samples) for window in windows] == [16, 8, 8, 16, 16, 16]
    error = (expected["variance"].flatten(1).amax(1) / torch.tensor([7, 15])).sqrt()
    assert_fields(found, expected | {"samples": torch.tensor([8, 16]), "standard_error": error})


@pytest.mark.parametrize("space", [(21, 14), (5, 3)])
@pytest.mark.parametrize("last", [nn.AvgPool2d((2, 4)), nn.Upsample(scale_factor=2)], ids=["smaller", "larger"])
def test_an_output_of_another_size_is_scaled(last, space):
    mc, x = predictor(network(2, 3, last)), torch.randn(1, 1, *space)
    assert_fields(mc.tiled(x, 8, progress=False), by_monai(mc, x, 8)[0])


@pytest.mark.parametrize(
    ("last", "shape"), [(nn.Upsample(scale_factor=1.5), "(1, 3, 12, 12)"), (nn.Flatten(), "(1, 192)")]
)
def test_other_outputs_are_refused_with_both_shapes(last, shape, tmp_path):
    mc = predictor(network(2, 3, last), task="classification")
    with pytest.raises(ValueError, match=re.escape("(8, 8)") + ".*" + re.escape(shape)):
        mc.tiled(torch.randn(1, 1, 9, 9), 8, directory=tmp_path / "maps", progress=False)
    assert not list(tmp_path.iterdir())


class Around(nn.Sequential):
    def __init__(self, function, *layers):
        super().__init__(*layers)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def unpadded(count, *last):
    """Its dropout is all but off, so that the windows' means are those of one plain pass."""
    layers = [layer for _ in range(count - 1) for layer in (nn.Conv2d(3, 3, 3), nn.Tanh())]
    for layer in layers[::2]:
        nn.init.orthogonal_(layer.weight)
    return [nn.Conv2d(1, 3, 3), *layers, nn.Dropout(1e-9), *last]


def one_size(y):
    return y.view(len(y), 3, 30, 30)


@pytest.mark.parametrize("space", [(96, 50), (9, 20)])
@pytest.mark.parametrize(
    ("make", "whole", "crop"),
    [
        (lambda: nn.Sequential(*unpadded(8)), lambda y: y, 8),
        (lambda: Around(lambda y: y[..., 7:-7, 7:-7], *unpadded(1)), lambda y: y[..., 7:-7, 7:-7], 8),
        (lambda: Around(lambda y: y[..., 7:23, 7:23], *unpadded(1)), lambda y: y[..., 7:-7, 7:-7], 8),
        (lambda: Around(one_size, *unpadded(1)), lambda y: y, 1),
        (lambda: nn.Sequential(*unpadded(8, nn.Upsample(scale_factor=3))), lambda y: y, 8),
    ],
    ids=["unpadded", "sliced", "to a fixed size", "of a fixed size", "and upsampled"],
)
def test_a_network_that_crops_gives_maps_of_the_whole_input(make, whole, crop, space):
    model, x = make().eval(), torch.randn(2, 1, *space)
    expected = whole(nn.Sequential.forward(model, nn.functional.pad(x, [crop] * 4)))
    mc = predictor(model, 2, task="regression")
    torch.testing.assert_close(mc.tiled(x, 32, progress=False).mean, expected, rtol=1e-4, atol=1e-5)


def test_a_crop_to_the_middle_half_is_no_downscaling(tmp_path):
    def middle(y):
        quarter = y.shape[-1] // 4
        return y[..., quarter:-quarter].movedim(1, -1)

    model, x = Around(middle, nn.Conv2d(1, 3, 1), nn.Dropout(1e-9)), torch.randn(1, 1, 20, 40)
    predictor(model, 2, class_axis=-1).tiled(x, 16, directory=tmp_path / "maps", progress=False)
    torch.testing.assert_close(sd.load_prediction(tmp_path / "maps").mean, model[0](x).movedim(1, -1).softmax(-1))
    assert json.loads((tmp_path / "maps" / "manifest.json").read_text())["crop"] == [0, 4]
    assert len(list(tmp_path.iterdir())) == 1


def test_a_network_that_crops_and_downscales():
    model, x = nn.Sequential(*unpadded(4, nn.AvgPool2d(2))).eval(), torch.randn(1, 1, 60, 40)
    found = predictor(model, 2, task="regression").tiled(x, 32, progress=False)
    torch.testing.assert_close(found.mean, model(nn.functional.pad(x, [4] * 4)), rtol=1e-4, atol=1e-5)


def test_where_the_crop_is_unclear_it_is_asked_for():
    x, mixed = torch.randn(1, 1, 12, 12), [nn.Flatten(), nn.Linear(192, 48), nn.Unflatten(1, (3, 4, 4))]
    models = [network(2, 3, *mixed), network(2, 3, nn.Conv2d(3, 3, 2)), Around(lambda y: (y, y[..., 2:-2]), *network())]
    for model in models:
        with pytest.raises(ValueError, match=r"window of \(8, 8\); pass crop="):
            predictor(model, class_axis=1, outputs="logits").tiled(x, 8, progress=False)
    mc = predictor(models[0], class_axis=1)
    assert [mc.tiled(x, 8, crop=crop, progress=False).entropy.shape for crop in (0, 2)] == [(1, 6, 6), (1, 12, 12)]


def test_a_monai_unet_on_a_meta_tensor_has_one_plan(monkeypatch, capsys):
    monai = pytest.importorskip("monai")
    model = monai.networks.nets.UNet(3, 1, 2, (4, 8), (2,), num_res_units=1, dropout=0.2)
    mc, x, plans, record = predictor(model), torch.randn(1, 1, 6, 14, 11), [], cache.record
    monkeypatch.setattr(cache, "record", lambda *arguments: plans.append(1) or record(*arguments))
    found = mc.tiled(monai.data.MetaTensor(x), 8)
    assert len(plans) == 1
    assert "4/4" in capsys.readouterr().err
    assert_fields(found, by_monai(mc, x, 8)[0])


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_mapped_array_in_any_order(tmp_path, mode):
    numpy.save(tmp_path / "x.npy", numpy.asfortranarray(torch.randn(9, 11).numpy().astype(">f4")))
    x, mc = numpy.load(tmp_path / "x.npy", mmap_mode=mode)[None, None, ::-1], predictor()
    if mode != "r":
        x += 1
    expected = mc.tiled(torch.tensor(x.astype("f4")), 6, progress=False)
    torch.testing.assert_close(vars(mc.tiled(x, 6, progress=False)), vars(expected), rtol=0, atol=0)


def test_the_next_window_is_read_while_this_one_runs(monkeypatch):
    mc, asked, numbers = predictor(network(1)), [threading.Event() for _ in range(4)], itertools.count()

    class Slow:
        shape = (1, 1, 16)

        def __getitem__(self, index):
            asked[next(numbers)].set()
            return numpy.ones(self.shape, "f4")[index]

    def reduce(inputs, seed, window, joined, reduce=mc._reduce):
        assert asked[min(window + 1, 3)].wait(60)
        assert not any(event.is_set() for event in asked[window + 2 :])
        return reduce(inputs, seed, window, joined)

    monkeypatch.setattr(mc, "_reduce", reduce)
    assert mc.tiled(Slow(), 4, 0, progress=False).mean.shape == (1, 3, 16)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_file_stays_resident(tmp_path, monkeypatch):
    x = numpy.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (1, 1, 1 << 18))
    mc, peaks = predictor(nn.Dropout(), 2, task="regression"), []

    def reduce(*arguments, reduce=mc._reduce):
        sizes = re.findall(rf"{tmp_path}.*?\nRss:\s*(\d+)", Path("/proc/self/smaps").read_text(), re.DOTALL)
        peaks.append(sum(map(int, sizes)))
        return reduce(*arguments)

    monkeypatch.setattr(mc, "_reduce", reduce)
    mc.tiled(x, 1 << 15, 0, directory=tmp_path / "maps", progress=False)
    assert peaks[-1] == 0  # nothing is being read during the last window


def test_one_sample_and_no_seed():
    mc, x = predictor(samples=1, seed=None), torch.randn(1, 1, 9, 9)
    first, second = (mc.tiled(x, 6, progress=False) for _ in range(2))
    assert first.standard_error.item() == math.inf
    assert not torch.equal(first.mean, second.mean)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1.0]}, "a tensor or an array, got list"),
        ({"x": torch.ones(9, 9)}, r"\(batch, channels, \*space\).* got \(9, 9\)"),
        ({"x": torch.ones(0, 1, 9, 9)}, "none empty"),
        ({"tile": (4, 4, 4)}, r"tile=\(4, 4, 4\) is for 3 axes.*\(9, 9\)"),
        ({"tile": 0}, "tile .* 0"),
        ({"tile": 2.5}, "tile .* 2.5"),
        ({"tile": 100_000}, "10,000,000,000 cells; for .* the limit is 4,194,304"),
        ({"x": torch.ones(1).expand(1, 1, 10**5, 10**5), "tile": 100_000}, "the limit is 134,217,728"),
        ({"overlap": 0.999}, "1,000,000 windows on each cell; the limit is 512"),
        ({"crop": 2}, "crop must be from 0 to 1, got 2"),
        ({"overlap": 1}, "overlap .* 1"),
        ({"overlap": math.nan}, "overlap .* nan"),
        ({"blend": "linear"}, "blend .* 'linear'"),
        ({"directory": "."}, "exists"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError, FileExistsError), match=message):
        predictor().tiled(**{"x": torch.ones(1, 1, 9, 9), "tile": 4, **change})
