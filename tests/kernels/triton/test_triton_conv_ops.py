"""The Triton convolution behind the public interface: autograd, torch.compile, MonteCarlo and autotuning."""

import contextlib
import json
import threading

import pytest
import torch
from support import plain_pass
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
from structdrop_fast._kernels import autotune_cache, autotune_case
from structdrop_fast._kernels.gpu.triton.conv import masked
from structdrop_fast._keys import Draw, MaskSpec
from structdrop_fast._ops import rate_tensor

pytestmark = [needs_backend, pytest.mark.usefixtures("untuned")]

KERNELS_OF = {"fused": ["conv", "input", "weight"], "unfused": []}
both_algorithms = pytest.mark.parametrize("algorithm", KERNELS_OF)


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


@both_algorithms
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_forced_algorithm_covers_a_later_backward_pass_in_another_thread(algorithm, layout):
    inputs, results = operands(layout=layout), []
    with launched() as kernels:
        with sd.use_route(algorithm):
            y = masked_conv(*inputs)
        thread = threading.Thread(target=lambda: results.extend(with_gradients(y, inputs)))
        thread.start()
        thread.join()
    assert kernels == KERNELS_OF[algorithm]
    assert all(t.is_contiguous(memory_format=layout) for t in results[:2])
    assert_like_reference(results, inputs)


def test_a_forced_algorithm_outlasts_checkpointing():
    inputs = operands()
    with sd.use_route("fused"):
        y = checkpoint(masked_conv, *inputs, use_reentrant=False)
    with sd.use_route("unfused"), launched() as kernels:
        results = with_gradients(y, inputs)
    assert kernels == ["input", "weight"]
    assert_like_reference(results, inputs)


def test_the_default_layout_is_not_transposed_or_timed(times):
    inputs = operands(layout=torch.contiguous_format)
    with launched() as kernels:
        assert_like_reference(with_gradients(masked_conv(*inputs), inputs), inputs)
    assert kernels == []


@both_algorithms
def test_training_under_autocast(algorithm):
    inputs = operands(torch.float32)
    with launched() as kernels:
        with sd.use_route(algorithm), torch.autocast(DEVICE.type, torch.bfloat16):
            y = masked_conv(*inputs)
        results = with_gradients(y, inputs)
    assert kernels == KERNELS_OF[algorithm]
    assert_like_reference(results, inputs, torch.autocast(DEVICE.type, torch.bfloat16))


def test_double_backward():
    def penalty_gradients(inputs, ops):
        (to_x,) = torch.autograd.grad(masked_conv(*inputs, ops).square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(to_x.square().sum(), inputs)

    with sd.use_route("fused"), launched() as kernels:
        actual = penalty_gradients(operands(torch.float32), sd.functional)
    assert kernels == KERNELS_OF["fused"]
    plain, exact = (penalty_gradients(operands(dtype), sd.reference) for dtype in (torch.float32, torch.float64))
    for three in zip(actual, plain, exact, strict=True):
        assert_error_rule(*three)


def test_one_compiled_graph_obeys_each_calls_algorithm():
    layer = sd.DropConv2d(16, 8, 1, dropout=sd.DropBlock2d(0.3, 2)).to(DEVICE)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    inputs = [operands(torch.float32)[0], *layer.parameters()]
    for algorithm, expected_kernels in KERNELS_OF.items():
        results = []
        for run in (compiled, layer):
            torch.manual_seed(0)
            with launched() as kernels:
                with sd.use_route(algorithm):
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
    with sd.use_route("fused"):
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
        with pytest.raises(ValueError, match="does not fit"):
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


@both_algorithms
def test_monte_carlo_equals_plain_passes(algorithm):
    def plain_passes(model, x):
        samples = []
        for sample in range(3):
            with torch.no_grad(), sd.use_backend("reference"), sd.sampling(model, seed=0, sample=sample):
                samples.append(model(x))
        return torch.stack(samples)

    model, x = tiny_network()
    mc = sd.MonteCarlo(model, 3, seed=0)
    with sd.use_route(algorithm):
        plan = mc.explain(x)
        with launched() as kernels:
            actual = mc.sample(x)
    assert "plain passes" not in plan
    if algorithm == "fused":
        assert kernels == ["gathered", "conv", "gathered"]
        assert plan.count("[fused convolution") == 3
        assert "skips dropped rows" in plan
    else:
        assert kernels == []
        assert plan.count("[PyTorch's convolution: the route is set to unfused") == 3
    assert_error_rule(actual, plain_passes(model, x), plain_passes(model.double(), x.double()))


@pytest.fixture
def times(monkeypatch):
    """Autotuning starts at once, and its clock reads this list."""
    times = []
    monkeypatch.setenv("STRUCTDROP_AUTOTUNE", "now")
    monkeypatch.setattr(autotune_case, "_clocks", lambda op: lambda run: lambda: times.pop(0))
    return times


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_layer_and_each_gradient_are_autotuned_once_and_draw_nothing(times, dtype):
    times += [1.0, 2.0, 2.0, 1.0, 1.0, 2.0]
    inputs, generator = operands(dtype), torch.cuda if DEVICE.type == "cuda" else torch
    before = generator.get_rng_state()
    with_gradients(masked_conv(*inputs), inputs)
    with launched() as kernels:
        assert_like_reference(with_gradients(masked_conv(*inputs), inputs), inputs)
    assert kernels == ["input"]
    assert torch.equal(generator.get_rng_state(), before)
    entries = [json.loads(path.read_text())["seconds"] for path in autotune_cache.folder().iterdir()]
    assert sorted(entry["fused on triton"] for entry in entries) == [1.0, 2.0, 2.0]


def test_a_plan_takes_the_kernels_that_autotuning_chooses(times):
    times += [2.0, 1.0] * 3
    model, x = tiny_network()
    mc = sd.MonteCarlo(model, 2, seed=0)
    assert mc.explain(x).count("for long enough to be autotuned]") == 3
    first = mc.sample(x)
    with launched() as kernels:
        torch.testing.assert_close(mc.sample(x), first)
    assert (kernels, times) == (["gathered", "conv", "gathered"], [])


def test_a_kernel_wrong_in_one_corner_is_caught_though_the_input_is_zero(monkeypatch, times):
    def wrong(*description, right=masked.output):
        def kernel(tensors, arguments, context):
            right(*description)(tensors, arguments, context)
            arguments[-1][-1, -1, -1] += 1

        return kernel

    times.append(1.0)
    monkeypatch.setattr(masked, "output", wrong)
    monkeypatch.delenv("STRUCTDROP_STRICT")
    x, weight, bias = (t.detach() * 0 for t in operands())
    with pytest.warns(UserWarning, match="as fused on triton .* disagrees"):
        assert not masked_conv(x, weight, bias).any()


@pytest.mark.parametrize("broken", ["conv_kernel", "pointwise_kernel", "maps_kernel", "fold_kernel", "drop_kernel"])
def test_a_kernel_that_does_not_compile_falls_back_alone(monkeypatch, broken):
    right = type(masked.conv_kernel).run

    def run(kernel, *arguments, **options):
        if kernel.fn.__name__ == broken:
            raise RuntimeError("PassManager::run failed")
        return right(kernel, *arguments, **options)

    model, x = tiny_network()
    model = nn.Sequential(*model[:2], nn.MaxPool2d(1), nn.SiLU())
    mc = sd.MonteCarlo(model, 1, seed=0)
    monkeypatch.setattr(type(masked.conv_kernel), "run", run)
    monkeypatch.delenv("STRUCTDROP_STRICT")
    with sd.use_route("unfused" if broken == "drop_kernel" else "fused"), launched() as kernels:
        with pytest.warns(UserWarning, match=f"slower path for one op, since Triton's {broken} failed"):
            actual = mc.sample(x)
        assert "plain passes" not in mc.explain(x)
    assert ("gathered" in kernels) == (broken != "drop_kernel")
    torch.testing.assert_close(actual[0], plain_pass(model, x, sample=0))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@both_algorithms
def test_an_algorithm_never_waits_for_the_device_and_can_be_captured(algorithm):
    conv = make_conv(Case((2, 16, 6, 6), 16, block(2), parts=EVERYTHING + " fan", samples=2), torch.float16)
    graph = torch.cuda.CUDAGraph()
    with sd.use_route(algorithm):
        conv.run()
        with torch.cuda.graph(graph):  # a capture fails at any wait
            y = conv.run()
    conv.before.state.add_(1)
    graph.replay()
    assert_computes(y, conv)
