"""precision="fast": the promise, the checks that keep it, and what it costs."""

import pickle

import pytest
import torch
import transformers
from support import assert_same, calibrated
from torch import nn

import structdrop_fast as sd
from structdrop_fast._ir.formats import FORMATS
from structdrop_fast._kernels.cpu import algorithms, pipeline
from structdrop_fast.mc._runtime import precision

COSTS = {"exact": 1, "int16": 0.5, "int8": 0.25}


@pytest.fixture(autouse=True)
def _any_processor(monkeypatch):
    """Portable dots stand in for those that this one lacks, and only products cost time, whatever its vectors."""

    def cost(layer):
        depth = 0 if layer.weight is None else layer.in_channels
        return layer.rows * layer.row_floats * depth * algorithms.format_cost(layer.compute)

    monkeypatch.setattr(algorithms, "cost", cost)
    monkeypatch.setattr(algorithms, "format_cost", lambda name: COSTS.get(name, 0))


@pytest.fixture
def checks(monkeypatch):
    found, check = [], precision.Precision._check
    monkeypatch.setattr(precision.Precision, "_check", lambda *given: found.append(1) or check(*given))
    return found


def mlp(p=0.1, width=256):
    layers = [part for _ in range(3) for part in (nn.Dropout(p), nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 40)).eval()


def tokens(examples=2, length=24):
    return torch.randn(examples, length, 256)


def fast(model, samples=30, **options):
    return sd.MonteCarlo(model, samples, seed=0, precision="fast", **options)


def assert_promise(mc, *inputs):
    ours, exact = mc.sample(*inputs), sd.MonteCarlo(mc.model, mc.samples, seed=0).sample(*inputs)
    assert 0 < (ours.mean(0) - exact.mean(0)).norm() / exact.std(0).norm() * mc.samples**0.5 < 0.35
    assert abs(ours.std(0).norm() / exact.std(0).norm() - 1) < 0.1


def formats_of(mc, *inputs):
    token = pipeline.profile.set(rows := [])
    mc.sample(*inputs)
    pipeline.profile.reset(token)
    return {layer.compute for layer, _, _ in rows} - {"exact"}


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "exact"])
def test_the_promise_in_each_format(monkeypatch, name):
    monkeypatch.setattr(algorithms, "format_cost", lambda other: {"exact": 1, name: 0.25}.get(other, 0))
    mc, x = fast(mlp()), tokens()
    assert_promise(mc, x)
    assert formats_of(mc, x) == {name}
    text = mc.explain(x)
    assert f"layers in {name}; the mean moved by 0." in text
    assert f"[fused convolution, in {name}" in text


def test_a_residual_network():
    def block():
        convs = nn.Conv2d(256, 64, 1), nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 256, 1)
        parts = [m for c in convs for m in (nn.Dropout2d(0.05), c, nn.BatchNorm2d(c.out_channels), nn.ReLU())]
        return sd.DropLayer(nn.Sequential(*parts), 0.2)

    x = torch.randn(2, 256, 12, 12)
    mc = fast(calibrated(nn.Sequential(block(), block()), x), task="segmentation")
    assert_promise(mc, x)
    assert "int8" in formats_of(mc, x)


def test_a_text_classifier_needs_no_check_for_a_new_length(checks):
    config = transformers.BertConfig(
        num_hidden_layers=2, hidden_size=256, num_attention_heads=4, intermediate_size=256, vocab_size=50
    )

    class Logits(transformers.BertForSequenceClassification):
        def forward(self, ids, mask):
            return super().forward(ids, mask).logits

    mc = fast(Logits(config).eval())
    for length in (20, 24):
        assert_promise(
            mc, torch.randint(50, (3, length)), (torch.arange(length) < torch.tensor([[99], [7], [12]])).long()
        )
    assert len(checks) == 1


def test_weak_dropout_is_no_harder_since_only_the_deviation_is_rounded():
    mc, x = fast(mlp(0.003)), tokens()
    assert_promise(mc, x)
    assert formats_of(mc, x) == {"int8"}


def test_layers_are_widened_until_the_promise_holds():
    model, x = mlp(), tokens()
    model[1].weight.data[:, 0], x[..., 0] = (
        0,
        300,
    )  # a huge channel that counts for nothing sets the first layer's scale
    mc = fast(model)
    assert_promise(mc, x)
    assert formats_of(mc, x) == {"int8", "int16"}


def test_with_no_format_close_enough_the_samples_are_exact():
    model, x = mlp()[:2], tokens()
    model[1].weight.data[:, 0], x[..., 0] = 0, 1e7
    mc = fast(model)
    assert_same(mc.sample(x), sd.MonteCarlo(model, seed=0).sample(x))
    assert "every layer is exact, because no format" in mc.explain(x)


def test_the_promise_tightens_as_samples_grow():
    exact = torch.randn(30, 500, dtype=torch.float64)
    biased, scattered = exact + 0.02, exact + 0.1 * torch.randn_like(exact)
    assert precision.shift_of([biased], [exact], 30).mean == pytest.approx(0.02 * 30**0.5, rel=0.05)
    assert precision.shift_of([biased], [exact], 3000).mean == pytest.approx(0.02 * 3000**0.5, rel=0.05)
    assert precision.shift_of([scattered], [exact], 30).mean == pytest.approx(0.1, rel=0.1)
    assert precision.shift_of([1.2 * exact], [exact], 30).spread == pytest.approx(0.2)


def test_when_checks_are_due(checks, monkeypatch):
    monkeypatch.setattr(precision, "_CALLS_BETWEEN_CHECKS", 4)
    mc, x = fast(mlp()), tokens(1)
    counts = [mc(given) and len(checks) for given in (x, x, 2 * x, x, x, 50 * x, x)]
    assert counts == [1, 1, 1, 1, 2, 3, 3]
    mc.model.load_state_dict(mlp().state_dict())
    mc(x)
    assert len(checks) == 4


def test_a_seed_gives_the_same_result_in_every_call():
    mc, x = fast(mlp()), tokens()
    assert_same(vars(mc(x)), vars(mc(x)))
    assert_same(pickle.loads(pickle.dumps(mc)).sample(x), mc.sample(x))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_is_exact(value):
    mc, x = fast(mlp()), tokens()
    mc(x)
    x[0, 3, 5] = value
    assert_same(mc.sample(x), sd.MonteCarlo(mc.model, seed=0).sample(x))


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.2, "task": "regression", "samples": 96}])
def test_a_large_batch_takes_a_few_examples_at_a_time(options):
    model, x = mlp(), tokens(12) * torch.logspace(-1, 1.5, 12)[:, None, None]
    model.append(nn.AdaptiveAvgPool2d((1, 4))).append(nn.Flatten())
    whole, parts = fast(model, **options), fast(model, memory_budget=1 << 20, **options)
    expected = whole(x)
    parts(x)
    token = pipeline.profile.set(rows := [])
    actual = parts(x)
    pipeline.profile.reset(token)
    assert {layer.compute for layer, _, _ in rows} >= {"int8"}
    assert (
        max(
            layer.rows
            for layer, _, _ in rows
            if layer.compute == "exact" and layer.in_channels == layer.out_channels == 256
        )
        <= 3
    )
    torch.testing.assert_close(actual.mean, expected.mean, rtol=1e-3, atol=1e-4)
    assert_same(actual.samples, expected.samples)


@pytest.mark.parametrize("context", [lambda: sd.use_route("unfused"), lambda: sd.use_backend("reference")])
def test_without_our_convolutions_the_samples_are_exact(context):
    model, x = nn.Sequential(nn.Dropout(0.1), nn.Conv2d(256, 256, 1)), torch.randn(1, 256, 8, 8)
    with context():
        assert_same(fast(model).sample(x), sd.MonteCarlo(model, seed=0).sample(x))


def test_hooks_see_no_extra_pass():
    model, x, seen = mlp(), tokens(), []
    model[4].register_forward_hook(lambda *_: seen.append(1))
    mc = fast(model, 5)
    mc.sample(x)
    assert len(seen) == 5
    assert "because it has opaque parts" in mc.explain(x)


def test_tiled_takes_the_option():
    model = nn.Sequential(
        nn.Conv2d(1, 256, 1), nn.Dropout(0.1), nn.Conv2d(256, 256, 1), nn.ReLU(), nn.Conv2d(256, 3, 1)
    )
    x, exact = torch.randn(1, 1, 20, 20), sd.MonteCarlo(model, seed=0, task="segmentation")
    ours, theirs = (mc.tiled(x, 12, progress=False) for mc in (fast(model, task="segmentation"), exact))
    assert 0 < (ours.mean - theirs.mean).norm() < 0.35 * (theirs.variance.sum() / 30).sqrt()


def test_an_unknown_precision_is_named():
    with pytest.raises(ValueError, match=r"precision.*int8"):
        sd.MonteCarlo(mlp(), precision="int8")


def test_flips_share_one_check(checks):
    """Their shares of 30 samples differ: 8, 8, 7 and 7."""
    layers = [part for _ in range(3) for part in (nn.Dropout(0.1), nn.Conv2d(128, 128, 1), nn.ReLU())]
    mc, x = fast(nn.Sequential(*layers), augment="flips"), torch.randn(1, 128, 8, 8)
    mc(x)
    assert formats_of(mc, x)
    assert len(checks) == 1
