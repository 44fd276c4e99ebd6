"""What each task makes of the samples, against its formulas in float64."""

import dataclasses
import math
from typing import NamedTuple

import pytest
import torch
from support import DTYPES, assert_same, channels_last
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import structdrop_fast as sd
from structdrop_fast.mc._reduce import moments as _moments


def formulas(samples, task):
    x = samples.double()
    if task == "regression":
        return sd.Prediction(x.mean(0), x.var(0, correction=0))
    p = torch.stack([x.sigmoid(), (-x).sigmoid()], 2) if task == "multilabel" else x.softmax(2)
    mean, variance = p.mean(0), p.var(0, correction=0)
    entropy = torch.special.entr(mean).sum(1)
    rest = entropy, entropy - torch.special.entr(p).sum(2).mean(0), 1 - mean.amax(1)
    return (
        sd.Prediction(mean[:, 0], variance[:, 0], *rest)
        if task == "multilabel"
        else sd.Prediction(mean, variance, *rest)
    )


def assert_follows(prediction, samples, task):
    dtype = torch.promote_types(samples.dtype, torch.float32)
    assert {x.dtype for name, x in vars(prediction).items() if x is not None and name != "samples"} == {dtype}
    error = 8 * torch.finfo(dtype).eps  # the results are of the order of 1, and take a few roundings
    expected, count, rows = vars(formulas(samples, task)), len(samples), samples.shape[1:2]
    largest = expected["variance"].reshape(*rows, -1).amax(-1)
    expected |= {"samples": torch.full(rows, count), "standard_error": (largest / (count - 1)).sqrt()}
    torch.testing.assert_close(vars(prediction), expected, check_dtype=False, rtol=error, atol=error)


def reduce(samples, link, chunk_size):
    moments = _moments.Moments(samples, link)
    for chunk in samples.split(chunk_size):
        moments.add(chunk)
    return moments.result()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("task", "shape"),
    [
        ("classification", (5, 7)),
        ("segmentation", (2, 3, 17)),
        ("segmentation", (2, 3, 5, 7)),
        ("segmentation", (2, 2, 3, 4, 5)),
        ("multilabel", (5,)),
        ("multilabel", (5, 7)),
        ("multilabel", (2, 1, 5, 7)),
        ("regression", (5,)),
        ("regression", (2, 3, 5, 7)),
    ],
)
def test_tasks_follow_their_formulas(task, shape, dtype):
    mc, x = sd.MonteCarlo(sd.Dropout(0.3), 10, seed=0, task=task, chunk_size=3), 3 * torch.randn(shape).to(dtype)
    assert_follows(mc(x), mc.sample(x), task)
    assert mc(x[:0]).mean.shape == (0, *shape[1:])


@pytest.mark.parametrize(
    ("task", "link"), [("segmentation", "softmax"), ("multilabel", "sigmoid"), ("regression", "identity")]
)
@pytest.mark.parametrize("block", [1, 100, 700])
def test_blocks_and_strides_do_not_show(monkeypatch, threads, task, link, block):
    threads(1)
    monkeypatch.setattr(_moments, "_CPU_BLOCK", block)
    whole = channels_last(torch.randn(5 * 3, 3, 4, 7, dtype=torch.float64)).unflatten(0, (5, 3))
    before = whole.clone()
    for samples in (whole, whole[..., 1:], whole[:1].expand_as(whole)):
        assert_follows(reduce(samples, link, 4), samples, task)
    assert_same(whole, before)


def test_temporaries_do_not_grow_with_the_output(threads):
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not any(value.alias_info for value in function._schema.returns):
                self.values = max(self.values, result.numel())
            return result

    threads(1)
    chunk = channels_last(torch.randn(3, 5, 300, 300)).unsqueeze(1)
    moments = _moments.Moments(chunk, "softmax")
    with sd.use_backend("reference"), Largest() as largest:  # the C++ kernel has none
        moments.add(chunk)
    assert 0 < largest.values <= _moments._CPU_BLOCK


@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
def test_regression_far_from_zero_loses_no_precision(chunk_size):
    noise = torch.randint(-8, 9, (1000, 4), dtype=torch.float64) / 8
    prediction = reduce(noise + 1e9, "identity", chunk_size)
    # The mean is rounded to 1.2e-7 at each step. Sums of x and x^2 would be out by hundreds.
    torch.testing.assert_close(prediction.variance, noise.var(0, correction=0), rtol=1e-6, atol=0)


def test_identical_samples_have_no_variance():
    assert not reduce(torch.randn(1, 9, 5).expand(30, 9, 5), "softmax", 7).variance.any()


def test_sure_labels_keep_their_entropy():
    prediction = reduce(torch.tensor([[[-20, 20, -math.inf, math.inf, 1e4]]]), "sigmoid", 1)
    expected = torch.tensor([[21 * math.exp(-20)] * 2 + [0] * 3])
    torch.testing.assert_close(prediction.entropy, expected, rtol=1e-6, atol=0)
    assert not prediction.mutual_information.any()


def test_nan_stays_in_its_example():
    samples = torch.randn(4, 3, 5)
    samples[2, 1, 0] = math.nan
    for name, value in vars(reduce(samples, "softmax", 3)).items():
        if name in ("samples", "aleatoric_variance", "volumes"):
            continue
        assert value[1].isnan().all()
        assert value[::2].isfinite().all()


def test_an_interval_holds_its_share_of_normal_samples():
    mc, x = (
        sd.MonteCarlo(nn.Sequential(sd.Dropout(), nn.Linear(256, 1)), 2000, seed=0, task="regression"),
        torch.randn(4, 256),
    )
    samples, prediction = mc.sample(x), mc(x)
    for level in (0.5, 0.95):
        low, high = prediction.interval(level, noise=0)
        share = ((low < samples) & (samples < high)).double().mean()
        assert abs(share - level) < 3 * math.sqrt(level * (1 - level) / samples.numel())
    assert_same(prediction.interval(noise=0), prediction.interval(0.95, 0))


def test_bad_intervals():
    x = torch.ones(2, 3)
    for level in (0, 1, 95, math.nan, "0.9"):
        with pytest.raises(ValueError, match=f"level .*{level}"):
            sd.Prediction(x, x).interval(level)
    with pytest.raises(ValueError, match="regression"):
        sd.MonteCarlo(sd.Dropout())(x).interval()


class Pair(NamedTuple):
    tags: object
    depth: object


@dataclasses.dataclass
class Heads:
    main: object
    more: object


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = sd.Dropout()

    def forward(self, x):
        y = self.drop(x)
        return {"heads": Heads(y, Pair(y, y)), "label": y.argmax(1), "rest": [y * 2, None]}


def test_one_task_serves_all_floating_outputs():
    mc, x = sd.MonteCarlo(Mixed(), 5, seed=0), torch.randn(4, 3)
    result, samples = mc(x), mc.sample(x)
    assert result["label"] is None
    assert samples["label"].shape == (5, 4)
    assert_follows(result["heads"].more.depth, samples["heads"].main, "classification")
    assert_follows(result["rest"][0], samples["rest"][0], "classification")


@pytest.mark.parametrize("more", [("multilabel", "regression"), {"depth": "regression", "tags": "multilabel"}])
def test_each_output_can_have_its_own_task(more):
    mc, x = (
        sd.MonteCarlo(Mixed(), 5, seed=0, task={"heads": {"more": more, "main": "classification"}}),
        torch.randn(4, 3),
    )
    result, samples = mc(x), mc.sample(x)["heads"].main
    assert_follows(result["heads"].main, samples, "classification")
    assert_follows(result["heads"].more.tags, samples, "multilabel")
    assert_follows(result["heads"].more.depth, samples, "regression")
    assert result["rest"] == [None, None]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"head": "regression"}, r"names 'head', .*\['heads', 'label', 'rest'\]"),
        (("regression", None), "2 entries .*'label'"),
        ({"label": "regression"}, r"\['label'\] is torch.int64"),
        ({"label": {"x": "regression"}}, "no parts"),
        ({"rest": [None, "regression"]}, "no floating-point tensor"),
        ({"heads": "ranking"}, "task .*'ranking'"),
        ("segmentation", r"spatial axes.*\['main'\] .*\(4, 3\)"),
        (None, "task .*None"),
        ({}, "task .*{}"),
    ],
)
def test_bad_tasks(task, message):
    with pytest.raises(ValueError, match=message):
        sd.MonteCarlo(Mixed(), 2, task=task)(torch.randn(4, 3))


def test_one_channel_segmentation_is_sent_to_multilabel():
    with pytest.raises(ValueError, match=r"\(2, 1, 4, 4\).*multilabel"):
        sd.MonteCarlo(sd.Dropout(), task="segmentation")(torch.ones(2, 1, 4, 4))
