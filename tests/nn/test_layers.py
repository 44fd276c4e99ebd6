"""The layers' behaviour, apart from their statistics and derivatives."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import LAYERS, assert_same, channels_last, relative_error
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

import structdrop_fast as sd

kinds = pytest.mark.parametrize("kind", LAYERS)


@kinds
def test_eval_mode_and_p_0_return_the_input_and_draw_nothing(kind):
    x, state = torch.ones(2, 3, 4, 4), torch.get_rng_state()
    assert LAYERS[kind](0.5).eval()(x) is x
    assert LAYERS[kind](0)(x) is x
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "layer",
    [
        sd.Dropout(1),
        sd.Dropout2d(1),
        sd.StochasticDepth(1),
        sd.DropBlock2d(1, 3, exact_rate=True),
        sd.DropBlock2d(1, 4, eps=0, normalize="batch"),
        sd.DropBlock2d(1 - 1e-9, 4, eps=0, normalize="batch"),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_dropping_everything_gives_zeros(layer, backend):
    x = torch.randn(2, 3, 4, 4, requires_grad=True)
    with sd.use_backend(backend):
        y = layer(x)
        assert_same(y, torch.zeros_like(x))
        assert_same(torch.autograd.grad(y.sum(), x)[0], torch.zeros_like(x))


@kinds
@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4), (2, 3, 0, 4)])
def test_empty_input(kind, shape):
    x = torch.ones(shape, requires_grad=True)
    y = LAYERS[kind](0.5)(x)
    assert y.shape == torch.autograd.grad(y.sum(), x)[0].shape == shape


@pytest.mark.parametrize("shape", [(), (70,), (3, 5), (2, 3, 2, 2, 2, 3)])
def test_element_dropout_takes_any_rank(shape):
    x = torch.randn(shape)
    assert_same(sd.functional.dropout(x, key=sd.Key(1)), sd.reference.dropout(x, key=sd.Key(1)))


@pytest.mark.parametrize("name", ["drop_channel", "drop_block"])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_unbatched_input_is_one_example(name, dims):
    function, args = getattr(sd.functional, f"{name}{dims}d"), (0.4, 2) if name == "drop_block" else (0.4,)
    x = torch.randn(20, *[5] * dims)
    assert_same(function(x, *args, key=sd.Key(2)), function(x[None], *args, key=sd.Key(2))[0])


@kinds
def test_manual_seed_fixes_the_masks_and_each_call_draws_anew(kind):
    layer, x = LAYERS[kind](0.5), torch.ones(64, 8, 4, 4)
    torch.manual_seed(5)
    first, second = layer(x), layer(x)
    torch.manual_seed(5)
    assert_same(layer(channels_last(x)), first)
    assert not torch.equal(first, second)


@kinds
def test_layers_are_found_as_dropout_and_hold_no_state(kind):
    layer = LAYERS[kind](0.25)
    assert isinstance(layer, _DropoutNd)
    assert not isinstance(layer, nn.Dropout)
    assert not layer.state_dict()
    assert not list(layer.buffers())
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        twin.p = 1
        assert (layer.p, repr(twin)) == (0.25, repr(LAYERS[kind](1.0)))
        assert not twin(torch.ones(2, 3, 3, 3)).any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sd.Dropout(-0.1), ValueError, "p .*-0.1"),
        (lambda: sd.Dropout2d(1.5), ValueError, "p .*1.5"),
        (lambda: sd.DropBlock2d(float("nan"), 3), ValueError, "p .*nan"),
        (lambda: sd.Dropout("0.1"), TypeError, "p .*'0.1'"),
        (lambda: setattr(sd.Dropout(), "p", 2), ValueError, "p .*2"),
        (lambda: sd.functional.dropout(torch.ones(1), 1.5, False), ValueError, "p .*1.5"),
        (lambda: sd.DropBlock2d(0.1, 0), ValueError, "block_size .*0"),
        (lambda: sd.DropBlock2d(0.1, 2.5), TypeError, "block_size .*2.5"),
        (lambda: sd.DropBlock2d(0.1, 3, eps=-1), ValueError, "eps .*-1"),
        (lambda: sd.DropBlock2d(0.1, 3, normalize="mean"), ValueError, "normalize .*'mean'"),
        (lambda: sd.StochasticDepth(0.1, "column"), ValueError, "mode .*'column'"),
        (lambda: sd.Dropout()(torch.ones(2, dtype=torch.int64)), TypeError, "input .*int64"),
        (lambda: sd.Dropout()(torch.ones(2, 2).to_sparse()), TypeError, "input .*sparse"),
        (lambda: sd.Dropout()([1.0]), TypeError, "input .*list"),
        (lambda: sd.Dropout2d()(torch.ones(2, 3)), ValueError, r"input .*\(2, 3\)"),
        (lambda: sd.DropBlock1d(0.1, 3)(torch.ones(2, 3, 4, 5)), ValueError, r"input .*\(2, 3, 4, 5\)"),
        (lambda: sd.functional.dropout(torch.ones(2), key=3), TypeError, "key .*3"),
        (lambda: sd.DropLayer(F.relu, 0.1), TypeError, "branch"),
        (lambda: sd.DropConv2d(1, 1, 1, dropout=0.1), TypeError, "dropout .*0.1"),
        (lambda: sd.use_backend("gpu").__enter__(), ValueError, "backend .*'gpu'"),
    ],
)
def test_errors_name_the_argument_and_its_value(call, error, message):
    with pytest.raises(error, match=message):
        call()


def set_rate(layer):
    layer.p = 0.25
    return layer


@pytest.mark.parametrize(
    "make", [set_rate, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), lambda _: sd.Dropout(0.25)]
)
def test_a_layer_made_or_changed_in_inference_mode_trains(make):
    layer, x = sd.Dropout(0.25), torch.ones(99, requires_grad=True)
    with torch.inference_mode():
        layer = make(layer)
    y = layer(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())
    assert_same(y.detach().unique(), torch.tensor([0, 4 / 3]))


def test_a_rate_can_be_a_tensor_without_axes():
    p, x, layer = torch.linspace(0, 1, 5)[1], torch.ones(99), sd.Dropout()
    layer.p = p
    layers = layer, sd.DropBlock2d(p, 3), sd.convert(nn.Dropout(p)), sd.DropLayer(nn.Tanh(), p)
    assert [(type(each.p), each.p) for each in layers] == [(float, 0.25)] * 4
    assert_same(*(sd.functional.dropout(x, rate, key=sd.Key(0)) for rate in (p, 0.25)))
    with pytest.raises(TypeError, match=r"p .*tensor\(\["):
        sd.Dropout(torch.zeros(2))


@pytest.mark.parametrize("shortcut", [None, nn.Tanh()])
def test_drop_layer_adds_the_dropped_branch_to_the_shortcut(shortcut):
    layer, x = sd.DropLayer(nn.Linear(4, 4), 0.25, shortcut=shortcut), torch.randn(50, 4)
    skip = x if shortcut is None else x.tanh()
    with sd.sampling(layer, seed=3):
        assert_same(layer(x), skip + sd.reference.stochastic_depth(layer.branch(x), 0.25, key=sd.Key(3)))
    assert_same(layer.eval()(x), skip + layer.branch(x))
    assert not isinstance(layer, _DropoutNd)


def test_drop_layer_can_stay_off_at_test_time():
    layer, x = sd.DropLayer(nn.Identity(), 1.0, sample_at_test=False), torch.ones(3, 2)
    assert_same(layer(x), x)
    with sd.sampling(layer, seed=0):
        assert_same(layer(x), 2 * x)
    layer.eval().dropout.train()  # as wrappers for MC dropout do
    assert_same(layer(x), 2 * x)


@kinds
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "padding": "same", "bias": False},
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": (2, 5), "groups": 2, "dilation": 2},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
    ],
)
def test_drop_conv_is_a_mask_and_then_a_convolution(kind, last, options):
    fused, plain = sd.DropConv2d(16, 10, dropout=LAYERS[kind](0.3), **options), nn.Conv2d(16, 10, **options)
    plain.load_state_dict(fused.state_dict())
    pair = nn.Sequential(LAYERS[kind](0.3), plain)
    x = torch.randn(8, 16, 16, 15)
    x = (channels_last(x) if last else x).requires_grad_()
    results = []
    for model, backend in ((fused, "cpu"), (pair, "reference")):
        with sd.use_backend(backend), sd.sampling(model, seed=1):
            y = model(x)
            results.append([y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])])
    assert results[0][0].stride() == results[1][0].stride()
    for ours, theirs in zip(*results, strict=True):
        assert relative_error(ours.detach(), theirs.detach()) < 1e-5
    assert_same(fused.eval()(x), plain(x))


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("shape", [(8, 16, 16, 16), (16, 9, 9)])
def test_functional_drop_conv(kind, shape):
    x, weight, bias = torch.randn(shape), torch.randn(12, 16, 3, 3), torch.randn(12)
    ours, theirs = (
        f.drop_conv2d(x, weight, bias, padding=1, kind=kind, p=0.3, key=sd.Key(5))
        for f in (sd.functional, sd.reference)
    )
    assert relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize("size", [1, 16])
def test_drop_convs_output_can_be_changed_in_place(size):
    conv = sd.DropConv2d(8, 8, 1, dropout=sd.Dropout(0.1))
    conv(channels_last(torch.randn(4, 8, size, size))).relu_().sum().backward()
    assert conv.weight.grad.any()


def test_drop_conv_leaves_shape_errors_to_pytorch():
    with pytest.raises(RuntimeError, match="channels"):
        sd.DropConv2d(4, 4, 3, dropout=sd.Dropout())(torch.ones(1, 5, 8, 8))
