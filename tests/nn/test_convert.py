"""Other libraries' layers: converted, sampled as they are, or reported."""

import copy
import pickle

import pytest
import torch
import torchvision
from support import assert_matches_plain_passes, assert_mean, assert_same
from timm.layers import DropBlock2d, DropPath
from torch import nn

import structdrop_fast as sd
from structdrop_fast.nn._masks import MaskLayer

FOREIGN = [
    (nn.Dropout(0.3, inplace=True), (3, 4)),
    (nn.Dropout1d(0.3), (3, 4)),
    (nn.Dropout2d(0.3), (3, 4, 4)),
    (nn.Dropout2d(0.3), (3, 4)),
    (nn.Dropout3d(0.3), (3, 2, 2, 2)),
    (torchvision.ops.DropBlock2d(0.3, 3), (2, 5, 6)),
    (torchvision.ops.DropBlock3d(0.3, 3), (1, 4, 4, 5)),
    (torchvision.ops.StochasticDepth(0.3, "row"), (3, 2)),
    (DropPath(0.3), (3, 2)),
    (DropPath(0.3, scale_by_keep=False), (3, 2)),
    (DropBlock2d(0.2, 3), (2, 5, 6)),
    (DropBlock2d(0.2, 4, gamma_scale=0.5, couple_channels=False), (2, 5, 6)),
    (DropBlock2d(0.2, 7, scale_by_keep=False), (2, 3, 8)),
    (DropBlock2d(0.1, 7), (2, 4, 4)),
]
foreign = pytest.mark.parametrize(("layer", "shape"), FOREIGN)


@foreign
@pytest.mark.filterwarnings("ignore:dropout2d")
def test_a_converted_layer_has_the_same_distribution(layer, shape):
    ours = sd.convert(layer, normalize="batch")
    assert isinstance(ours, MaskLayer)
    a, b = (each(torch.ones(20000, *shape)).flatten(1) for each in (ours, layer))
    assert_mean(a - b, 0)
    for distance in (0, 1, shape[-1], a.shape[1] // 2):
        assert_mean(
            ((a == 0) & (a == 0).roll(distance, 1)).double() - ((b == 0) & (b == 0).roll(distance, 1)).double(), 0
        )


@pytest.mark.parametrize("block", [3, 4, 9])
def test_timms_blocks_keep_the_mean_under_the_expected_scale(block):
    layer, x = sd.convert(DropBlock2d(0.2, block)), torch.ones(20000, 1, 6, 7, requires_grad=True)
    y = layer(x)
    assert_mean(y.detach().mean((1, 2, 3)), 1)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())


@foreign
def test_converting_changes_no_sample(layer, shape):
    model, x = nn.Sequential(nn.Tanh(), layer, sd.Dropout(0.1)), torch.randn(9, *shape)
    assert_matches_plain_passes(model, x)
    converted = pickle.loads(pickle.dumps(sd.convert(copy.deepcopy(model))))
    assert_same(sd.MonteCarlo(converted, 3, seed=0).sample(x), sd.MonteCarlo(model, 3, seed=0).sample(x))


def test_layers_of_several_libraries_all_sample():
    layers = [nn.Dropout(0.2), torchvision.ops.DropBlock2d(0.2, 3), DropBlock2d(0.2, 3), DropPath(0.2)]
    model = nn.Sequential(*[part for layer in layers for part in (layer, nn.Conv2d(8, 8, 3, padding=1))])
    assert assert_matches_plain_passes(model, torch.randn(4, 8, 12, 12)).count("mask (p=0.2)") == 4


def test_convert_keeps_flags_sharing_hooks_and_keys():
    shared, seen = nn.Dropout(0.2).eval(), []
    model = nn.Sequential(shared, nn.Linear(3, 3), nn.Sequential(shared, DropPath(0.1)))
    handle, keys = shared.register_forward_hook(lambda *_: seen.append(1)), list(model.state_dict())
    assert sd.convert(model) is model
    assert model[0] is model[2][0]
    assert (type(model[0]), model[0].training, model[2][1].training) == (sd.Dropout, False, True)
    assert (list(model.state_dict()), model[2][1].drop_prob) == (keys, 0.1)
    model(torch.ones(1, 3))
    handle.remove()
    model(torch.ones(1, 3))
    assert len(seen) == 2


def test_timms_gamma_scale_stays_apart_from_the_rate():
    theirs, x = DropBlock2d(0.1, 3, gamma_scale=2), torch.ones(4000, 1, 8, 8)
    ours = sd.convert(theirs)
    assert (ours.p, ours.drop_prob, ours.gamma_scale) == (0.1, 0.1, 2)
    for name, value in (("drop_prob", 0.1), ("drop_prob", 0.2), ("gamma_scale", 0.5)):
        for layer in (ours, theirs):
            setattr(layer, name, value)
        assert_mean(((ours(x) == 0).double() - (theirs(x) == 0).double()).mean((1, 2, 3)), 0)
    scheduler = sd.DropoutScheduler(ours, 1)
    assert scheduler.state_dict()["rates"] == [0.1]  # stored states have always held the product
    scheduler.load_state_dict(scheduler.state_dict())
    scheduler.step()
    assert ours.p == 0.2


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_tensors(layout):
    parts = [torch.randn(length, 8, requires_grad=True) for length in (3, 7, 5)]
    padded = nn.utils.rnn.pad_sequence(parts, batch_first=True).detach()
    keyed = sd.reference.dropout(padded, 0.3, key=sd.Key(0))

    def run(layer):
        torch.manual_seed(1)
        x = torch.nested.as_nested_tensor(parts, layout=layout)
        y = (layer(x) + 0 * x).to_padded_tensor(0.0)
        return y.detach(), torch.autograd.grad(y.sum(), parts)

    theirs = nn.Dropout(0.3)
    assert_same(run(sd.convert(theirs)), run(theirs))
    for layer in (theirs, sd.convert(theirs)):
        with sd.sampling(layer, seed=0):
            assert_same(run(layer)[0], keyed)
        assert_same(run(layer.eval())[0], padded)


class AlwaysOnDropout(nn.modules.dropout._DropoutNd):
    """As baal's."""

    def forward(self, x):
        return nn.functional.dropout(x, self.p, True)


@pytest.mark.filterwarnings("error")
def test_dropout_that_is_always_on_samples_without_a_warning():
    mc = sd.MonteCarlo(nn.Sequential(nn.Linear(8, 8), AlwaysOnDropout()), 2)
    for _ in range(2):
        assert not torch.equal(*mc.sample(torch.ones(4, 8)))
    assert "not sampled" not in mc.explain(torch.ones(4, 8))


class MyDropPath(nn.Module):
    def forward(self, x):
        return x * torch.rand(len(x), 1) if self.training else x


def test_convert_reports_the_rest():
    model = nn.Sequential(nn.AlphaDropout(0.1), MyDropPath(), DropBlock2d(with_noise=True), nn.AlphaDropout(0))
    with pytest.warns(UserWarning, match=r"AlphaDropout \(0\), MyDropPath \(1\), DropBlock2d \(2\)$"):
        sd.convert(model)
    assert not any(isinstance(layer, MaskLayer) for layer in model)


def test_a_user_can_name_other_layers():
    model, x = nn.Sequential(nn.BatchNorm1d(3), MyDropPath(), sd.Dropout(1e-9)), torch.ones(4, 3)
    assert_same(*sd.MonteCarlo(model, 2, functional=False).sample(x))
    for extra in (MyDropPath, model[1]):
        mc = sd.MonteCarlo(model, 2, seed=0, extra_layers=[extra])
        torch.manual_seed(0)
        samples = mc.sample(x)
        assert not torch.equal(*samples)
        torch.manual_seed(0)
        with sd.sampling(model, seed=0, extra_layers=[extra]):
            assert_same(model(x).detach(), samples[0])
    assert not model[0].running_mean.any()
    with pytest.raises(ValueError, match="not in the model"):
        sd.MonteCarlo(model, extra_layers=[nn.RReLU])(x)


@pytest.mark.parametrize("converted", [False, True])
def test_transformers_sample(converted):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    mc = sd.MonteCarlo(sd.convert(model) if converted else model, 2)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    assert not torch.equal(*mc.sample(torch.randn(2, 5, 8), src_key_padding_mask=padding))
    assert model.use_nested_tensor
