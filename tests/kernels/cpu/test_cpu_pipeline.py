"""The CPU's pipelines of layers, as plans use them."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision
from pipeline_cases import Lambda, check_network
from support import assert_matches_plain_passes, assert_same, plain_pass, relative_error
from torch import nn

import structdrop_fast as sd
from structdrop_fast._kernels.cpu import algorithms, library, pipeline
from structdrop_fast._kernels.cpu.layer import Kind
from structdrop_fast._kernels.workspace import BufferPool


@pytest.fixture
def ran():
    token = pipeline.profile.set(rows := [])
    yield rows
    pipeline.profile.reset(token)


def test_random_networks(instruction_set):
    first = 70 * library.INSTRUCTION_SETS.index(instruction_set)
    kinds = {layer.kind for seed in range(first, first + 70) for layer in check_network(seed)[1]}
    assert kinds == set(Kind) - {Kind.ATTENTION}


@pytest.mark.parametrize("seed", range(300, 312))
def test_threads_change_no_bit(threads, seed):
    threads(1)
    alone = check_network(seed)[0]
    for count in (2, 5):
        threads(count)
        assert_same(check_network(seed)[0], alone)


WINOGRAD = {
    "3x3": lambda: nn.Conv2d(16, 16, 3, padding=1),
    "stride 2": lambda: nn.Conv2d(16, 16, 3, 2, 1),
    "transposed": lambda: nn.ConvTranspose2d(16, 16, 3, 2, 1, 1),
    "dilated": lambda: nn.Conv2d(16, 16, 3, padding=2, dilation=2),
    "5x5": lambda: nn.Conv2d(16, 16, 5, padding=2),
    "1d": lambda: nn.Conv1d(16, 16, 7, padding=3),
    "3d": lambda: nn.Conv3d(16, 16, 3, padding=1),
}


@pytest.mark.parametrize("background", [0, 1])
@pytest.mark.parametrize("outlier", [1e4, torch.nan, torch.inf])
@pytest.mark.parametrize("name", WINOGRAD)
def test_an_outlier_spoils_no_more_than_in_a_direct_convolution(name, outlier, background, ran):
    conv = WINOGRAD[name]()
    model, dims = nn.Sequential(sd.Dropout(0.01), conv, nn.Tanh()), len(conv.kernel_size)
    mc = sd.MonteCarlo(model, 2, seed=0)
    with mock.patch.object(algorithms, "_cycles", lambda layer: layer.kind is not Kind.WINOGRAD):
        mc.sample(torch.randn(shape := (1, 16, *[19 if dims < 3 else 11] * dims)))
    for at in range(4, 9):
        x = background * torch.randn(shape)
        x[(0, slice(None), *[at] * dims)] = outlier
        exact = plain_pass(model.double(), x.double(), sample=1)
        model.float()
        with mock.patch.object(algorithms, "_cycles", lambda layer: layer.kind is not Kind.WINOGRAD):
            actual = mc.sample(x)[1].double()
        assert ran[-1][0].kind is Kind.WINOGRAD
        assert_same(actual.isnan(), exact.isnan())
        unsaturated = plain_pass(model[:2], x.nan_to_num(0, 0).abs().gt(100).float(), sample=1) == plain_pass(
            model[:2], 0 * x.nan_to_num(0, 0), sample=1
        )
        assert (actual - exact)[unsaturated].nan_to_num(0).abs().max() < 1e-5


def test_a_norm_keeps_its_variance_far_from_zero():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8), sd.Dropout(0.1), nn.Conv2d(8, 8, 1))
    model[0].bias.data += 100
    x = torch.randn(2, 8, 70, 70)
    mc = sd.MonteCarlo(model, 2, seed=0)
    assert relative_error(mc.sample(x)[1], plain_pass(model, x, sample=1)) < 1e-4
    assert "instance_norm" in mc.explain(x)


@pytest.mark.parametrize("dropout", [nn.Dropout, nn.Dropout2d])
def test_a_shared_layer_computes_the_rows_that_the_first_sample_drops(dropout):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), dropout(0.2), nn.Conv2d(8, 8, 3), sd.StochasticDepth(0.5))
    assert_matches_plain_passes(model, torch.randn(8, 3, 7, 7))


@pytest.mark.parametrize("taps", [(3,), (2, 2), (3, 3)])
def test_channel_dropout_before_as_many_groups_as_taps(instruction_set, taps):
    conv, groups = nn.Conv1d if len(taps) == 1 else nn.Conv2d, math.prod(taps)
    dropout = nn.Dropout1d if len(taps) == 1 else nn.Dropout2d
    model = nn.Sequential(dropout(0.3), conv(8 * groups, 8 * groups, taps, groups=groups))
    assert_matches_plain_passes(model, torch.randn(2, 8 * groups, *[6] * len(taps)))


def test_a_layer_may_compute_the_slopes_of_a_prelu():
    parts = nn.Linear(4, 4), nn.Dropout(0.2)
    model = Lambda(lambda x, slopes, drop: drop(F.prelu(x, slopes(x).view(-1))), *parts)
    assert_matches_plain_passes(model, -torch.rand(1, 4))


NETWORKS = {
    "efficientnet": lambda: torchvision.models.efficientnet_b0(stochastic_depth_prob=0.3),
    "convnext": lambda: torchvision.models.ConvNeXt([torchvision.models.convnext.CNBlockConfig(16, None, 3)], 0.5),
    "densenet": lambda: sd.add_dropout(torchvision.models.DenseNet(8, (2, 2), 16), "channel"),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_chunk_is_one_native_call(name, monkeypatch):
    mc, x, calls, launch = sd.MonteCarlo(NETWORKS[name](), 2, seed=0), torch.randn(1, 3, 64, 64), [], library.launch
    explanation = mc.explain(x)
    monkeypatch.setattr(library, "launch", lambda kernel, *args: calls.append(kernel) or launch(kernel, *args))
    mc.sample(x)
    assert calls == ["sd_pipeline"] * 2  # the shared part, and the chunk
    assert ("band by band" in explanation) == (name == "efficientnet")
    assert ("skips dropped rows" in explanation) == (name != "densenet")


@pytest.mark.parametrize("samples", [1, 30])
def test_work_splits_over_many_threads(threads, ran, samples):
    convs = [nn.Conv2d(32, 256, 1), nn.Conv2d(256, 256, 3, padding=1, groups=256), nn.Conv2d(256, 64, 3, padding=1)]
    model = nn.Sequential(sd.Dropout2d(0.1), *convs, nn.GroupNorm(8, 64), nn.Conv2d(64, 64, 5, 3), nn.MaxPool2d(2))
    threads(16)
    sd.MonteCarlo(model, samples, chunk_size=samples).sample(torch.randn(1, 32, 64 if samples > 1 else 160, 128))
    assert [pieces >= 16 for _, _, pieces in ran] == [
        False,
        *[True] * 4,
        samples > 1,
    ]  # the first runs inside the second


def test_memory_stays_within_the_budget(monkeypatch):
    model = sd.add_dropout(torchvision.models.resnet18(), "channel")
    mc, sizes, empty = sd.MonteCarlo(model, 12, memory_budget=8 << 20), [], BufferPool.empty
    monkeypatch.setattr(
        BufferPool, "empty", lambda pool, count, dtype: sizes.append(4 * count) or empty(pool, count, dtype)
    )
    mc.sample(torch.randn(1, 3, 160, 160))
    assert 1 << 20 < max(sizes) <= 8 << 20


def test_narrow_groups_are_left_to_pytorch():
    model = nn.Sequential(sd.Dropout2d(), nn.Conv2d(16, 16, 3, groups=8), Lambda(lambda x: F.relu(x)))
    assert "its groups have too few channels" in sd.MonteCarlo(model).explain(torch.randn(1, 16, 9, 9))
