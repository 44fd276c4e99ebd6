"""The Triton convolution behind the public interface: autograd, torch.compile, MonteCarlo and real trials."""

import contextlib
import json
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from triton_cases import DEVICE, block, needs_backend
from triton_conv_cases import (
    EVERYTHING,
    Case,
    assert_computes,
    assert_error_rule,
    launched,
    make_conv,
)

import structdrop_fast as sd
from structdrop_fast._kernels import route_cache, timing
from structdrop_fast._kernels.pins import use_route
from structdrop_fast._kernels.triton.conv import (
    launch,
)
from structdrop_fast._keys import Draw, MaskSpec
from structdrop_fast._ops import rate_tensor

pytestmark = [needs_backend, pytest.mark.usefixtures("fresh_routes")]

KERNELS_OF = {"fused": ["conv", "input", "weight"], "unfused": []}
both_routes = pytest.mark.parametrize("route", KERNELS_OF)


def operands(dtype=torch.float16, layout=torch.channels_last):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((2, 16, 4, 5), (8, 16, 1, 1), (8,)))
    return [t.to(DEVICE, dtype).requires_grad_() for t in (x.contiguous(memory_format=layout), weight, bias)]


def masked_conv(x, weight, bias, ops=sd.functional):
    return ops.drop_conv2d(x, weight, bias, kind="block", p=0.3, block_size=2, key=sd.Key(3))


def with_gradients(y, inputs):
    upstream = torch.arange(y.numel(), device=DEVICE).view(y.shape) % 17 / 8 - 1
    return y, *torch.autograd.grad(y, inputs, upstream.to(y.dtype))


def assert_like_reference(results, inputs, context=None):
    exact_inputs = [t.detach().double().requires_grad_() for t in inputs]
    with context or contextlib.nullcontext():
        y = masked_conv(*inputs, sd.reference)
    exact = with_gradients(masked_conv(*exact_inputs, sd.reference), exact_inputs)
    for three in zip(results, with_gradients(y, inputs), exact, strict=True):
        assert_error_rule(*three)


@both_routes
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_pin_covers_a_later_backward_pass_in_another_thread(route, layout):
    inputs, results = operands(layout=layout), []
    with launched() as kernels:
        with use_route(route):
            y = masked_conv(*inputs)
        thread = threading.Thread(target=lambda: results.extend(with_gradients(y, inputs)))
        thread.start()
        thread.join()
    assert kernels == KERNELS_OF[route]
    assert all(t.is_contiguous(memory_format=layout) for t in results[:2])
    assert_like_reference(results, inputs)


def test_a_pin_outlasts_checkpointing():
    inputs = operands()
    with use_route("fused"):
        y = checkpoint(masked_conv, *inputs, use_reentrant=False)
    with use_route("unfused"), launched() as kernels:
        results = with_gradients(y, inputs)
    assert kernels == ["input", "weight"]
    assert_like_reference(results, inputs)


def test_the_default_layout_is_not_transposed_or_tried():
    inputs = operands(layout=torch.contiguous_format)
    with launched() as kernels:
        assert_like_reference(with_gradients(masked_conv(*inputs), inputs), inputs)
    assert kernels == []


@both_routes
def test_training_under_autocast(route):
    inputs = operands(torch.float32)
    with launched() as kernels:
        with use_route(route), torch.autocast(DEVICE.type, torch.bfloat16):
            y = masked_conv(*inputs)
        results = with_gradients(y, inputs)
    assert kernels == KERNELS_OF[route]
    assert_like_reference(results, inputs, torch.autocast(DEVICE.type, torch.bfloat16))


def test_double_backward():
    def penalty_gradients(inputs, ops):
        (to_x,) = torch.autograd.grad(masked_conv(*inputs, ops).square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(to_x.square().sum(), inputs)

    with use_route("fused"), launched() as kernels:
        actual = penalty_gradients(operands(torch.float32), sd.functional)
    assert kernels == KERNELS_OF["fused"]
    plain, exact = (penalty_gradients(operands(dtype), sd.reference) for dtype in (torch.float32, torch.float64))
    for three in zip(actual, plain, exact, strict=True):
        assert_error_rule(*three)


def test_one_compiled_graph_obeys_each_calls_pin():
    layer = sd.DropConv2d(16, 8, 1, dropout=sd.DropBlock2d(0.3, 2)).to(DEVICE)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    inputs = [operands(torch.float32)[0], *layer.parameters()]
    for route, expected_kernels in KERNELS_OF.items():
        results = []
        for run in (compiled, layer):
            torch.manual_seed(0)
            with launched() as kernels:
                with use_route(route):
                    y = run(inputs[0])
                results.append(with_gradients(y, inputs))
            assert kernels == expected_kernels
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["drop_conv2d_input_gradient", "drop_conv2d_weight_gradient"])
def test_the_gradient_ops_are_registered_rightly(name):
    x, weight, _ = (t.detach() for t in operands())
    mask = (rate_tensor(0.3), *Draw.of(sd.Key(0), 2, DEVICE), *MaskSpec("channel", 2))
    arguments = (x[:, :8], x, weight, [1, 1], [0, 0], [1, 1], 1, *mask)
    op = getattr(torch.ops.structdrop, name).default
    with use_route("fused"):
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
        with pytest.raises(ValueError, match="gradient must be"):
            op(x, *arguments[1:])


def tiny_network():
    torch.manual_seed(0)
    branch = nn.Sequential(
        nn.BatchNorm2d(8),
        nn.ReLU(),
        sd.DropConv2d(8, 16, 3, padding=1, bias=False, dropout=sd.DropBlock2d(0.2, 2)),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        sd.DropConv2d(16, 8, 1, dropout=sd.DropChannel2d(0.2)),
    )
    model = nn.Sequential(nn.Conv2d(3, 8, 1, 2), sd.DropLayer(branch, 0.4), nn.ReLU(), nn.Flatten())
    for norm in (branch[0], branch[3]):
        norm.running_mean.normal_(0, 0.2)
        norm.running_var.uniform_(0.7, 1.4)
    return model.to(DEVICE).eval(), torch.randn(2, 3, 6, 5).to(DEVICE)


@both_routes
def test_monte_carlo_equals_plain_passes(route):
    def plain_passes(model, x):
        samples = []
        for sample in range(3):
            with torch.no_grad(), sd.use_backend("reference"), sd.sampling(model, seed=0, sample=sample):
                samples.append(model(x))
        return torch.stack(samples)

    model, x = tiny_network()
    mc = sd.MonteCarlo(model, 3, seed=0)
    with use_route(route):
        plan = mc.explain(x)
        with launched() as kernels:
            actual = mc.sample(x)
    assert "plain passes" not in plan
    if route == "fused":
        assert kernels == ["gathered", "conv", "gathered"]
        assert plan.count("[fused convolution") == 3
        assert "skips dropped rows" in plan
    else:
        assert kernels == []
        assert plan.count("PyTorch's convolution: the route is pinned to unfused") == 3
    assert_error_rule(actual, plain_passes(model, x), plain_passes(model.double(), x.double()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_trial_passes_both_routes_once_and_draws_nothing(monkeypatch, dtype):
    times = iter([2.0, 1.0])
    monkeypatch.setattr(timing, "_clock", lambda run, device: lambda: next(times))
    conv = make_conv(Case((2, 16, 4, 4), 8, block(2), 1, 1, (0, 0), EVERYTHING + " fan", 2), dtype)
    generator = torch.cuda if DEVICE.type == "cuda" else torch
    before = generator.get_rng_state()
    with launched() as kernels:
        assert conv.prepare().fused
        assert_computes(conv.run(), conv)
    assert kernels == ["conv", "conv"]
    assert torch.equal(generator.get_rng_state(), before)
    (entry,) = route_cache.folder().iterdir()
    assert json.loads(entry.read_text())["seconds"] == {"unfused": 2.0, "fused": 1.0}


def test_each_gradient_has_a_trial_of_its_own(monkeypatch):
    times = iter([1.0, 2.0, 2.0, 1.0, 1.0, 2.0])
    monkeypatch.setattr(timing, "_clock", lambda run, device: lambda: next(times))
    inputs = operands()
    with_gradients(masked_conv(*inputs), inputs)
    with launched() as kernels:
        assert_like_reference(with_gradients(masked_conv(*inputs), inputs), inputs)
    assert kernels == ["input"]
    assert len(list(route_cache.folder().iterdir())) == 3


def test_a_kernel_wrong_in_one_corner_is_caught_though_the_input_is_zero(monkeypatch):
    def wrong(conv):
        def kernel(x, weight, out, operands):
            launch.output(conv)(x, weight, out, operands)
            out[-1, :, -1, -1] *= 2

        return kernel

    monkeypatch.setitem(launch.JOBS, "convolution", wrong)
    conv = make_conv(Case((2, 16, 4, 4), 8, block(2), 1, 1, (0, 0)), torch.bfloat16)
    conv.x.zero_()
    with pytest.warns(UserWarning, match="drops the fused route .* disagrees"):
        assert "the fused route disagrees" in conv.prepare().note


def test_the_cuda_backend_has_the_triton_convolution_as_a_candidate(monkeypatch):
    monkeypatch.setattr("structdrop_fast._kernels.triton.NAME", "cuda")
    conv = make_conv(Case((2, 16, 4, 4), 8, block(2), 1, 1, (0, 0)), torch.float16)
    with use_route("fused"), launched() as kernels:
        assert_computes(conv.run(), conv)
        monkeypatch.setattr("structdrop_fast._kernels.triton.runs_on", lambda device: True)
        monkeypatch.setattr("structdrop_fast._kernels.triton.missing", lambda: "Triton cannot be imported")
        assert conv.prepare().note == "PyTorch's convolution: Triton cannot be imported"
    assert kernels == ["conv"]


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@both_routes
def test_a_route_never_waits_for_the_device_and_can_be_captured(route):
    conv = make_conv(Case((2, 16, 6, 6), 16, block(2), parts=EVERYTHING + " fan", samples=2), torch.float16)
    graph = torch.cuda.CUDAGraph()
    with use_route(route):
        conv.run()
        with torch.cuda.graph(graph):  # a capture fails at any wait
            y = conv.run()
    conv.before.state.add_(1)
    graph.replay()
    assert_computes(y, conv)
