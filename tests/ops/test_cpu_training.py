"""Training on the CPU kernels: both gradients of the fused convolution, and the branch that DropLayer skips."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from strategies import conv_cases
from support import assert_same, channels_last, check_gradients, relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

import structdrop_fast as sd
from structdrop_fast._kernels.cpu import library
from structdrop_fast._keys import MaskSpec

BLOCK = MaskSpec.block(2, 3, 0.0, False, "expected", False)


@pytest.fixture
def launched(monkeypatch):
    """The names of the convolution kernels that ran."""
    names, run = [], library.launch

    def record(name, *arguments):
        names.extend([name] * name.startswith(("sd_pipeline", "sd_conv")))
        run(name, *arguments)

    monkeypatch.setattr(library, "launch", record)
    return names


@given(conv_cases())
def test_gradients_of_random_cases(instruction_set, case):
    check_gradients(*case)


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (1, 1), (1, 2)])
@pytest.mark.parametrize(("shape", "out_channels"), [((3, 40, 67, 51), 24), ((9, 256, 4, 4), 200)])
def test_threads_change_no_bit_of_a_gradient(threads, taps, stride, shape, out_channels):
    results = []
    for count in (1, 5):
        threads(count)
        torch.manual_seed(0)
        results.append(check_gradients(shape, out_channels, taps, stride, (1, 1), BLOCK, sd.Key(1), {"shared"}))
    for alone, shared in zip(*results, strict=True):
        assert_same(shared, alone)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dropout", [None, sd.DropBlock2d(0.2, 3)])
def test_a_layer_trains_on_the_kernels_and_saves_no_mask(launched, layout, dropout):
    layer = sd.DropConv2d(32, 32, 3, padding=1, dropout=dropout).to(memory_format=layout)
    x = torch.randn(4, 32, 16, 16).contiguous(memory_format=layout).requires_grad_()
    upstream, saved, results = torch.randn(x.shape), [], []
    for backend in ("reference", "cpu"):
        torch.manual_seed(0)
        saved.clear()
        with (
            sd.use_backend(backend),
            torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        ):
            y = layer(x)
        results.append([y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], upstream)])
    assert launched == ["sd_pipeline", "sd_pipeline", "sd_conv_weight_gradient"]
    assert {t.data_ptr() for t in saved if t.numel() > 8} == {x.data_ptr(), layer.weight.data_ptr()}
    for expected, actual in zip(*results, strict=True):
        assert actual.stride() == expected.stride()
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("dims", "taps", "side"), [(1, 7, 129), (1, 1, 40), (3, 3, 13), (3, 1, 6)])
def test_1d_and_3d_layers_train_on_the_kernels(launched, instruction_set, dims, taps, side, stride):
    dropout = getattr(sd, f"DropBlock{dims}d")(0.2, 2)
    layer = getattr(sd, f"DropConv{dims}d")(24, 19, taps, stride, taps // 2, dropout=dropout)
    x, results = torch.randn(1, 24, *[side] * dims, requires_grad=True), []
    for backend in ("reference", "cpu"):
        torch.manual_seed(0)
        with sd.use_backend(backend):
            y = layer(x)
        results.append([y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], torch.randn(y.shape))])
    assert launched == ["sd_pipeline", "sd_pipeline", "sd_conv_weight_gradient"]
    for expected, actual in zip(*results, strict=True):
        assert relative_error(actual, expected) < 1e-5


def test_a_dropped_nan_reaches_no_gradient(launched):
    x, weight = channels_last(torch.randn(4, 16, 16, 16)), torch.randn(16, 16, 3, 3, requires_grad=True)
    layer = sd.DropConv2d(16, 16, 3, padding=1, bias=False, dropout=sd.Dropout(0.3))
    with sd.sampling(layer, seed=0):
        dropped = layer.dropout(torch.ones_like(x)) == 0
    x = x.masked_fill(dropped, torch.nan).requires_grad_()
    with sd.sampling(layer, seed=0):
        y = torch.func.functional_call(layer, {"weight": weight}, x)
    y.sum().backward()
    assert "sd_conv_weight_gradient" in launched
    assert weight.grad.isfinite().all()
    assert x.grad[dropped].eq(0).all()


def test_any_padding_at_stride_2(launched):
    layer = sd.DropConv2d(16, 16, 3, 2).to(memory_format=torch.channels_last)
    x = torch.randn(4, 16, 33, 33, requires_grad=True)
    (actual,) = torch.autograd.grad(layer(x).sum(), x)
    assert launched == ["sd_pipeline", "sd_pipeline", "sd_conv_weight_gradient"]
    torch.testing.assert_close(actual, torch.autograd.grad(F.conv2d(x, layer.weight, None, 2).sum(), x)[0])


def test_a_small_network_converges_alike_on_kernels_and_reference(launched):
    torch.manual_seed(0)
    labels = torch.arange(32) % 4
    images = channels_last(torch.randn(4, 3, 1, 1)[labels] + 2 * torch.randn(32, 3, 8, 8))
    start = sd.models.preact_resnet(18, 4, dropout="block", p=0.1, width=8)
    del start.stage3, start.stage4
    start.head.bn, start.head.linear = nn.BatchNorm2d(16), nn.Linear(16, 4)
    curves = []
    for backend in ("reference", "cpu"):
        model = copy.deepcopy(start)
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.05, 0.9), []
        torch.manual_seed(1)
        with sd.use_backend(backend):
            for _ in range(25):
                optimiser.zero_grad()
                losses.append(F.cross_entropy(model(images), labels))
                losses[-1].backward()
                optimiser.step()
        curves.append(torch.stack(losses).detach())
    assert set(launched) == {"sd_pipeline", "sd_conv_weight_gradient"}
    assert curves[1][-5:].mean() < curves[1][0] / 2
    # The masks are the same, so the runs part only as rounding moves a ReLU's input across zero.
    torch.testing.assert_close(curves[1][:3], curves[0][:3], rtol=1e-4, atol=0)
    torch.testing.assert_close(curves[1], curves[0], rtol=0.05, atol=0)


@pytest.mark.parametrize("context", [lambda: sd.use_route("unfused"), lambda: sd.use_backend("reference")])
def test_checkpointing_an_unmasked_layer_inside_a_context(context):
    layer, x = sd.DropConv2d(16, 16, 3), torch.randn(2, 16, 10, 10, requires_grad=True)
    with context():
        y = checkpoint(layer, x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(layer.eval()(x).sum(), x))


@pytest.mark.parametrize("dropout", [None, sd.Dropout(0.2)])
def test_batched_gradients(dropout):
    x = channels_last(torch.randn(2, 16, 6, 6)).requires_grad_()
    y, upstream = sd.DropConv2d(16, 16, 3, dropout=dropout)(x), torch.randn(3, 2, 16, 4, 4)
    each = torch.stack([torch.autograd.grad(y, x, one, retain_graph=True)[0] for one in upstream])
    torch.testing.assert_close(torch.autograd.grad(y, x, upstream, is_grads_batched=True)[0], each)


def test_a_weights_gradient_has_its_strides():
    layer = sd.DropConv2d(16, 32, 1, 2).to(memory_format=torch.channels_last)
    (gradient,) = torch.autograd.grad(layer(torch.randn(2, 16, 6, 6)).sum(), layer.weight)
    assert gradient.stride() == layer.weight.stride()


def counted_block(mode, p=0.5):
    layer = sd.DropLayer(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)), p, mode=mode)
    return layer, layer.branch[1].num_batches_tracked


def test_batch_mode_skips_just_the_dropped_branches():
    (layer, runs), x, kept = counted_block("batch"), torch.randn(4, 3, 2, 2), 0
    branch = copy.deepcopy(layer.branch)(x)
    for seed in range(20):
        torch.manual_seed(seed)
        expected = x + layer.dropout(branch)
        torch.manual_seed(seed)
        assert_same(layer(x).detach(), expected.detach())
        kept += not expected.equal(x)
    assert 0 < runs == kept < 20


def test_a_skipped_block_is_a_new_tensor_with_a_backward_pass():
    (layer, runs), x = counted_block("batch", 1.0), torch.ones(4, 3, 2, 2)
    layer(x).mul_(2).sum().backward()
    assert all(parameter.grad is None for parameter in layer.parameters())
    assert x.eq(1).all()
    layer(x.requires_grad_()).sum().backward()
    assert x.grad.eq(1).all()
    assert runs == 0


def test_a_replaced_or_hooked_mask_layer_is_called():
    (layer, runs), x, calls = counted_block("batch", 1.0), torch.randn(4, 3, 2, 2), []
    layer.dropout.register_forward_hook(lambda *_: calls.append(1))
    layer(x)
    layer.dropout = nn.Identity()
    assert not layer(x).equal(x)
    assert (calls, runs) == ([1], 2)


def test_row_mode_and_sampling_never_skip():
    x = torch.randn(4, 3, 2, 2)
    layer, runs = counted_block("row", 1.0)
    layer(x)
    assert runs == 1
    layer, _ = counted_block("batch", 1.0)
    calls = []
    layer.branch.register_forward_hook(lambda *_: calls.append(1))
    with sd.sampling(layer, seed=0):
        layer(x)
    assert calls


@pytest.mark.parametrize("seed", range(4))
def test_checkpointing_skips_the_same_branches(seed):
    (layer, _), x = counted_block("batch"), torch.randn(4, 3, 2, 2, requires_grad=True)
    gradients = []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=False)):
        torch.manual_seed(seed)
        gradients += torch.autograd.grad(run(x).square().sum(), x)
    assert_same(*gradients)
