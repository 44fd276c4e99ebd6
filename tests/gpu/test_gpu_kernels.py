"""The CUDA pointwise kernel against the reference, and every kernel against itself: a race shows as other bits."""

import json
from dataclasses import replace

import pointwise_cases
import pytest
import torch
from gpu_cases import DEVICE, SAMPLES, images, needs_gpu, network
from pointwise_cases import CASES, NORMS, assert_repeats
from support import LAYERS

import structdrop_fast as sd
from structdrop_fast._ir.cores import Conv, TensorType, Window
from structdrop_fast._ir.ops import Pipeline
from structdrop_fast._kernels import autotune, autotune_cache, select
from structdrop_fast._kernels.target import ALGORITHMS

pytestmark = needs_gpu


@pytest.mark.parametrize("name", CASES | NORMS)
def test_the_cuda_pointwise_kernel(name):
    pointwise_cases.check((CASES | NORMS)[name], "cuda", DEVICE)


@pytest.mark.parametrize("name", ["element", "channel", "block", "group-in-spans", "instance-in-spans", "pixel"])
def test_steps_give_the_same_bits_100_times(backend, name):
    case = (CASES | NORMS)[name]
    assert_repeats(pointwise_cases.prepared(case._replace(shape=(64, *case.shape[1:])), backend, DEVICE))


@pytest.mark.parametrize("kind", LAYERS)
def test_a_mask_gives_the_same_bits_100_times(backend, kind):
    layer, x = LAYERS[kind](0.3), images(256, 32)

    def run():
        torch.manual_seed(0)
        return [layer(x)]

    assert_repeats(run)


def test_a_masked_convolution_and_its_gradients_give_the_same_bits_100_times():
    layer = sd.DropConv2d(128, 128, 3, padding=1, bias=False, dropout=sd.DropBlock2d(0.2, 3))
    x = torch.randn(64, 128, 32, 32).to(DEVICE, torch.bfloat16, memory_format=torch.channels_last).requires_grad_()
    layer.to(DEVICE, x.dtype, memory_format=torch.channels_last)

    def run():
        torch.manual_seed(0)
        y = layer(x)
        return [y.detach(), *torch.autograd.grad(y, (x, layer.weight), x.detach())]

    with sd.use_route("fused"):
        assert_repeats(run)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_whole_call_gives_the_same_bits_100_times(algorithm):
    mc, x = sd.MonteCarlo(network(64, dtype=torch.bfloat16), SAMPLES, seed=0), images(64, 32, dtype=torch.bfloat16)
    with sd.use_route(algorithm):
        mc(x), mc(x)
        assert_repeats(lambda: [y for y in vars(mc(x)).values() if y is not None])


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=str)
def test_predict_copies_ahead_from_a_loader_that_reuses_its_memory(device):
    mc, x = sd.MonteCarlo(network(), SAMPLES, seed=0), images(40)
    buffer = torch.empty_like(x[:8], device=device, pin_memory=device == "cpu")
    whole = mc.predict((buffer.copy_(part) for part in x.split(8)), progress=False)
    torch.testing.assert_close(
        whole.mean, mc(x).mean.cpu(), rtol=1e-2, atol=1e-4
    )  # in TF32, by algorithms of their own


def test_autotuning_checks_and_times_both_pointwise_kernels_and_both_convolutions(monkeypatch, tmp_path):
    monkeypatch.setenv("STRUCTDROP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "_choices", {})
    steps, weight = CASES["block"].op(DEVICE), TensorType.of(torch.empty(64, 64, 1, 1, device=DEVICE))
    conv = replace(steps, core=Conv(weight, Window.of([1], [1], [1], [0], steps.size)))
    schedules = [select.plan(Pipeline.of(op)) for op in (steps, conv)]
    autotune.Meter(schedules).tune(select.bind_unchecked)
    timed = [json.loads(path.read_text())["seconds"] for path in autotune_cache.folder().iterdir()]
    assert sorted(map(len, timed)) == [2, 3]
    assert all(0 < seconds < 1e-2 for entry in timed for seconds in entry.values())
    assert not any(select.plan(schedule.pipeline).rivals for schedule in schedules)
