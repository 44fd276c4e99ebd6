"""`DropConv1d` and `DropConv3d`, and their functions."""

import copy
import pickle

import pytest
import torch
from support import assert_matches_plain_passes, assert_same, channels_last, relative_error
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import structdrop_fast as sd

pytestmark = pytest.mark.parametrize("dims", [1, 3])
kinds = pytest.mark.parametrize("kind", ["element", "channel", "block", "layer"])


def mask_layer(dims, kind):
    if kind in ("element", "layer"):
        return sd.Dropout(0.3) if kind == "element" else sd.StochasticDepth(0.3)
    return getattr(sd, f"Drop{kind.title()}{dims}d")(0.3, *[2] * (kind == "block"))


def drop_conv(dims, kind, **options):
    return getattr(sd, f"DropConv{dims}d")(4, 6, dropout=mask_layer(dims, kind), **{"kernel_size": 3} | options)


def batch(dims):
    return torch.randn(5, 4, *(7, 5, 6)[:dims])


@kinds
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "padding": "same", "bias": False},
        {"kernel_size": 1, "stride": 2, "bias": False},
        {"kernel_size": 2, "groups": 2, "dilation": 2},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
    ],
)
def test_it_is_a_mask_and_then_a_convolution(dims, kind, last, options):
    ours, plain = drop_conv(dims, kind, **options), getattr(nn, f"Conv{dims}d")(4, 6, **options)
    plain.load_state_dict(ours.state_dict())
    x, results = (channels_last(batch(dims)) if last else batch(dims)).requires_grad_(), []
    for model, backend in ((ours, "cpu"), (nn.Sequential(mask_layer(dims, kind), plain), "reference")):
        with sd.use_backend(backend), sd.sampling(model, seed=1):
            y = model(x).relu_()
            results.append([y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])])
    assert results[0][0].stride() == results[1][0].stride()
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual.detach(), expected.detach()) < 1e-5
    assert_same(ours.eval()(x), plain(x))


@kinds
@pytest.mark.parametrize("batched", [False, True])
def test_the_function_and_its_derivatives(dims, kind, batched):
    def conv(*operands, module=sd.functional):
        return getattr(module, f"drop_conv{dims}d")(*operands, 2, 1, kind=kind, p=0.3, block_size=2, key=sd.Key(5))

    shapes = [(*[3] * batched, 2, *[3] * dims), (2, 2, *[2] * dims), (2,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert_same(conv(*inputs), conv(*inputs, module=sd.reference))
    assert torch.autograd.gradcheck(conv, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(conv, inputs, fast_mode=True)


@kinds
def test_backward_keeps_only_the_key(dims, kind):
    conv, x, saved = drop_conv(dims, kind), batch(dims).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        conv(x)
    assert {t.data_ptr() for t in saved if t.numel() > 3} == {x.data_ptr(), conv.weight.data_ptr()}


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "dilation": 2, "bias": False}])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_single_large_example(dims, options, create_graph):
    conv, x, results = drop_conv(dims, "block", **options), torch.randn(1, 4, *(17, 16, 19)[:dims]), []
    for dtype in (torch.float32, torch.float64):
        x = x.detach().to(dtype).requires_grad_()
        with sd.sampling(conv.to(dtype), seed=1):
            y = conv(x).mul_(2)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *conv.parameters()], create_graph=create_graph)])
    for actual, expected in zip(*results, strict=True):
        assert actual.stride() == expected.stride()
        assert relative_error(actual.detach(), expected.detach()) < 1e-5


def test_in_pytorch(dims):
    model, x = nn.Sequential(drop_conv(dims, "channel")), batch(dims)

    def gradient(run):
        torch.manual_seed(0)
        return torch.autograd.grad(run(x).square().sum(), model[0].weight)[0]

    compiled, traced = torch.compile(model, fullgraph=True, backend="aot_eager"), fx.symbolic_trace(model)
    for run in (compiled, traced, lambda x: checkpoint(model, x, use_reentrant=False)):
        torch.testing.assert_close(gradient(run), gradient(model))
    with torch.autocast("cpu"):
        assert model(x).dtype == torch.bfloat16
    assert model(x[:0]).shape[:2] == (0, 6)
    assert copy.deepcopy(model).to("meta")(x.to("meta")).is_meta
    assert "channel mask" in assert_matches_plain_passes(pickle.loads(pickle.dumps(model)), x)


def test_add_dropout_takes_the_place_of_its_own_and_leaves_torchs_layers_their_class(dims):
    model = nn.Sequential(drop_conv(dims, "element"), getattr(nn, f"Conv{dims}d")(6, 2, 1))
    own = model[0].dropout
    sd.add_dropout(model, "channel", where="*")
    assert [name for name, _ in model.named_modules()] == ["", "0", "0.dropout", "1", "1.input_dropout"]
    assert model[0].dropout is not own
    assert sd.remove_dropout(model)[0].dropout is own


def test_errors(dims):
    with pytest.raises(RuntimeError, match="channels"):
        drop_conv(dims, "element")(batch(dims)[:, :3])
    with pytest.raises(RuntimeError, match=f"conv{dims}d"):
        drop_conv(dims, "element")(torch.ones([4] * 6))
    with pytest.raises(TypeError, match=r"dropout .*0\.1"):
        getattr(sd, f"DropConv{dims}d")(1, 1, 1, dropout=0.1)
    with pytest.raises(ValueError, match=r"kind .*'row'"):
        getattr(sd.functional, f"drop_conv{dims}d")(batch(dims), torch.ones(1), kind="row", p=0.1)
