"""The public layers on a GPU."""

import itertools

import pytest
import torch
from gpu_cases import DEVICE, ON_GPU, images, interpreted, needs_device, needs_gpu, network, never_waiting
from support import LAYERS, assert_same, relative_error

import structdrop_fast as sd
from structdrop_fast._kernels.target import ALGORITHMS

pytestmark = needs_device


def step(module, x, inputs=()):
    """The output, and the gradients of half its squared norm."""
    x = x.detach().requires_grad_()
    y = module(x)
    return y.detach(), *torch.autograd.grad(y, (x, *inputs), y.detach())


@interpreted
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32] if ON_GPU else [torch.bfloat16])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_and_its_gradient_are_the_references(backend, kind, dtype):
    layer, x = LAYERS[kind](0.3), images(dtype=dtype)
    with sd.sampling(layer, seed=5, sample=3, first_example=7):
        results = step(layer, x)
        with sd.use_backend("reference"):
            expected = step(layer, x.cpu())
    assert_same([t.cpu() for t in results], list(expected))


@pytest.mark.parametrize("samples", [1, 8, 30, 114, 2**14] if ON_GPU else [8])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_stratified_layer_and_its_gradient_are_the_references(backend, kind, samples):
    layer, x = LAYERS[kind](0.3), images().repeat(1, 9, 1, 1)
    with sd.sampling(layer, seed=5, sample=samples - 1, stratified=True, samples=samples):
        results = step(layer, x)
        with sd.use_backend("reference"):
            expected = step(layer, x.cpu())
    assert_same([t.cpu() for t in results], list(expected))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_networks_gradients_are_the_references(backend, algorithm):
    model, x = network(), images()
    with sd.use_route(algorithm), sd.sampling(model, seed=1):
        results = [t.cpu() for t in step(model, x, model.parameters())]
    with sd.use_backend("reference"), sd.sampling(model.cpu(), seed=1):
        expected = step(model, x.cpu(), model.parameters())
    assert max(map(relative_error, results, expected)) < 1e-4


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_training_step_under_autocast_never_waits(backend, algorithm):
    model, x = network().train(), images()
    with sd.use_route(algorithm), torch.autocast(DEVICE.type, torch.bfloat16):
        step(model, x, model.parameters())
        with never_waiting():
            y, *gradients = step(model, x, model.parameters())
    assert y.dtype == torch.bfloat16
    assert all(gradient.dtype == torch.float32 and gradient.isfinite().all() for gradient in gradients)


def assert_replays_like_eager_steps(module, x):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(module, x)
    with torch.cuda.graph(graph, stream=stream):
        results = step(module, x)

    torch.manual_seed(1)
    replays = []
    for _ in range(3):
        graph.replay()
        replays.append([t.clone() for t in results])
    assert not any(a[0].equal(b[0]) for a, b in itertools.combinations(replays, 2))
    torch.manual_seed(1)
    for replay in replays:
        torch.testing.assert_close(replay, list(step(module, x)))


@needs_gpu
@pytest.mark.parametrize("kind", LAYERS)
def test_a_graph_round_a_layer_draws_at_each_replay(backend, kind):
    assert_replays_like_eager_steps(LAYERS[kind](0.3), images(64))


@needs_gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_graph_round_a_network_draws_at_each_replay(backend, algorithm):
    with sd.use_route(algorithm):
        assert_replays_like_eager_steps(network().train(), images())


@needs_gpu
def test_a_layer_under_reduce_overhead_is_not_autotuned_in_the_warm_up(monkeypatch):
    monkeypatch.setenv("STRUCTDROP_AUTOTUNE", "now")
    monkeypatch.setattr("structdrop_fast._kernels.autotune.Meter.tune", None)
    layer = sd.DropConv2d(8, 16, 3, dropout=sd.DropChannel2d(0.3)).to(DEVICE, memory_format=torch.channels_last)
    compiled, x = torch.compile(layer, mode="reduce-overhead"), images()
    with torch.no_grad():
        results = [compiled(x).clone() for _ in range(4)]
    assert not any(a.equal(b) for a, b in itertools.combinations(results, 2))
