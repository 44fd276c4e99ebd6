"""Derivatives, op registration and torch.compile."""

import pytest
import torch
from support import CPU, LAYERS, assert_same, channels_last
from torch import nn
from torch.utils.checkpoint import checkpoint

import structdrop_fast as sd
from structdrop_fast._keys import Draw
from structdrop_fast._ops import rate_tensor

KEY = sd.Key(11)
FUNCTIONS = {
    "element": lambda x: sd.functional.dropout(x, 0.3, key=KEY),
    "in place": lambda x: sd.functional.dropout(x * 1, 0.3, inplace=True, key=KEY),
    "channel": lambda x: sd.functional.drop_channel2d(x, 0.3, key=KEY),
    "block": lambda x: sd.functional.drop_block2d(x, 0.3, 2, normalize="batch", key=KEY),
    "layer": lambda x: sd.functional.stochastic_depth(x, 0.3, key=KEY),
}
kinds = pytest.mark.parametrize("kind", LAYERS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradcheck(name):
    x = torch.randn(3, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(FUNCTIONS[name], x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(FUNCTIONS[name], x, fast_mode=True)


@kinds
def test_gradcheck_of_the_convolution(kind):
    def conv(x, weight, bias):
        return sd.functional.drop_conv2d(x, weight, bias, 2, 1, kind=kind, p=0.3, block_size=2, key=KEY)

    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 2, 4, 3), (2, 2, 3, 3), (2,)]
    ]
    assert torch.autograd.gradcheck(conv, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(conv, inputs, fast_mode=True)


@pytest.mark.parametrize("last", [False, True])
def test_opcheck(last):
    mask = (rate_tensor(0.3), *Draw.of(KEY, 2, CPU), *sd.DropBlock2d(0.3, 2)._spec())
    x = torch.randn(8, 8, 16, 16)
    x = channels_last(x) if last else x
    torch.library.opcheck(torch.ops.structdrop.drop_.default, (x.clone(), *mask))
    torch.library.opcheck(torch.ops.structdrop.drop.default, (x.requires_grad_(), *mask))
    operands = (x, torch.randn(4, 8, 3, 3, requires_grad=True), torch.randn(4, requires_grad=True))
    torch.library.opcheck(torch.ops.structdrop.drop_conv2d.default, (*operands, [1, 1], [1, 1], [1, 1], 1, *mask))


@kinds
def test_backward_keeps_only_the_key(kind):
    x, saved = torch.ones(8, 16, 8, 8, requires_grad=True), []
    conv = sd.DropConv2d(16, 4, 3, dropout=LAYERS[kind](0.3))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        LAYERS[kind](0.3)(x)
        assert sum(t.numel() for t in saved) == 4
        conv(x)
    assert {t.data_ptr() for t in saved if t.numel() > 3} == {x.data_ptr(), conv.weight.data_ptr()}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_output_gradient(name):
    x = torch.randn(4, 6, 5, 5, requires_grad=True)
    big = torch.randn(4, 12, 5, 5)
    for gradient in (big[:, ::2], big[:, :6].transpose(2, 3), big[:1, :1].expand_as(x), channels_last(big[:, :6])):
        assert_same(torch.autograd.grad(FUNCTIONS[name](x), x, gradient)[0], FUNCTIONS[name](gradient.contiguous()))


@pytest.mark.parametrize("grad_mode", [True, False])
def test_in_place_on_a_saved_tensor_is_autograds_error(grad_mode):
    y = torch.ones(50, requires_grad=True).exp()
    with torch.set_grad_enabled(grad_mode):
        assert sd.Dropout(inplace=True)(y) is y
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_in_place_on_a_leaf_is_refused_before_it_is_overwritten():
    x = torch.ones(50, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        sd.Dropout(inplace=True)(x)
    assert x.all()


@kinds
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask(kind, reentrant):
    x, layer = torch.ones(16, 4, 6, 6, requires_grad=True), LAYERS[kind](0.4)
    y = checkpoint(layer, x, use_reentrant=reentrant)
    y.sum().backward()
    assert_same(x.grad, y.detach())


class Twice(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x * 1), self.layer(x * 1)


@pytest.mark.parametrize("kind", [*LAYERS, "in place"])
def test_compiled_layers_draw_for_each_call(kind):
    layer = sd.Dropout(0.4, inplace=True) if kind == "in place" else LAYERS[kind](0.4)
    model = torch.compile(Twice(layer), fullgraph=True, backend="inductor" if kind == "block" else "aot_eager")
    x = torch.ones(32, 4, 6, 6, requires_grad=True)
    first, second = model(x)
    assert not torch.equal(first, second)
    assert not torch.equal(first, model(x)[0])
    assert_same(torch.autograd.grad((first + second).sum(), x)[0], (first + second).detach())


def test_a_new_rate_does_not_recompile():
    conv = sd.DropConv2d(8, 8, 1, bias=False, dropout=sd.Dropout(0.1))
    nn.init.dirac_(conv.weight)
    model, x = torch.compile(conv, fullgraph=True, backend="aot_eager"), torch.ones(64, 8, 16, 16)
    model(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for conv.dropout.p in (0.2, 0.5, 1.0):
            y = model(x)
            assert y.isfinite().all()
            assert abs((y == 0).float().mean() - conv.dropout.p) < 0.01


@kinds
def test_function_transforms(kind):
    layer, x = LAYERS[kind](0.4), torch.ones(32, 4, 5, 5)
    gradient, (_, y) = torch.func.grad_and_value(lambda x: ((y := layer(x)).sum(), y), has_aux=True)(x)
    assert_same(gradient, y)
    assert_same(*torch.func.jvp(layer, (x,), (x,)))
    assert_same(*torch.vmap(layer, randomness="same")(x.expand(2, *x.shape)))
    assert not torch.equal(*torch.vmap(layer, randomness="different")(x.expand(2, *x.shape)))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(layer)(x[None])


def test_backward_takes_the_backend_of_its_forward_pass(monkeypatch):
    x = torch.ones(4, 8, 3, 3, requires_grad=True)
    with sd.use_backend("reference"):
        y = sd.DropConv2d(8, 8, 1, dropout=sd.Dropout())(sd.Dropout()(x))
    monkeypatch.setattr("structdrop_fast._kernels.cpu.library.launch", None)
    y.sum().backward()
    assert x.grad.any()
