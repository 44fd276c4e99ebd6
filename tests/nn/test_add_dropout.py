"""`add_dropout` and the scheduler."""

import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from support import LAYERS, assert_matches_plain_passes, assert_same, plain_pass, randomise_norms
from torch import nn

import structdrop_fast as sd
from structdrop_fast.nn._masks import MaskLayer


def rates(model):
    return {name.rpartition(".")[0]: m.p for name, m in model.named_modules() if isinstance(m, MaskLayer)}


@pytest.fixture(scope="module")
def original():
    return randomise_norms(torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1], 5)).eval()


@pytest.fixture
def resnet(original):
    return copy.deepcopy(original)


@pytest.mark.parametrize("kind", LAYERS)
def test_keys_parameters_and_the_eval_output_stay(original, resnet, kind):
    before, x = list(resnet.parameters()), torch.randn(8, 3, 32, 32)
    assert sd.add_dropout(resnet, kind, p=0.3) is resnet
    assert all(a is b for a, b in zip(before, resnet.parameters(), strict=True))
    resnet.load_state_dict(original.state_dict())
    original.load_state_dict(resnet.state_dict())
    for model in (resnet, pickle.loads(pickle.dumps(resnet))):
        assert_same(model(x), original(x))
        assert not torch.equal(model.train()(x), model(x))
        model.load_state_dict(original.state_dict())


def test_the_stem_and_the_shortcuts_are_left_out(resnet):
    blocks = ["layer1.0", "layer1.1", "layer2.0", "layer3.0", "layer4.0"]
    assert list(rates(sd.add_dropout(resnet, "channel"))) == [f"{block}.conv{n}" for block in blocks for n in (1, 2)]


def test_branches_that_downsample_drop_in_training_only(resnet):
    sd.add_dropout(resnet, "layer", p=(0, 1))
    assert rates(resnet) == {
        "layer1.0.bn2": 0,
        "layer1.1.bn2": 0.25,
        "layer2.0.bn2": 0.5,
        "layer3.0.bn2": 0.75,
        "layer4.0.bn2": 1,
    }
    assert assert_matches_plain_passes(resnet, torch.randn(4, 3, 32, 32)).count("layer mask") == 1
    block, x = resnet.layer4[0].train(), torch.randn(2, 256, 4, 4)
    assert_same(block(x), block.downsample(x).relu())


@pytest.mark.parametrize(
    "where", ["layer4.*.conv?", ["layer4.0.conv1", "*4.0.conv2"], lambda _, m: m.weight.shape[::3] == (512, 3)]
)
def test_where(resnet, where):
    assert list(rates(sd.add_dropout(resnet, "block", where=where))) == ["layer4.0.conv1", "layer4.0.conv2"]


@pytest.mark.parametrize("kind", ["channel", "layer"])
def test_each_pattern_that_matches_nothing_is_named(resnet, kind):
    expected = rates(sd.add_dropout(copy.deepcopy(resnet), kind, where="layer4.*"))
    with pytest.warns(UserWarning, match=r"matches 'layr3\.\*', 'layer2' in"):
        sd.add_dropout(resnet, kind, where=["layer4.*", "layr3.*", "layer2"])
    assert rates(resnet) == expected


def test_only_a_pattern_without_convolutions_names_linear_layers(resnet):
    for where in ("*", lambda *_: True):
        assert "fc" not in rates(sd.add_dropout(resnet, "block", where=where))
    sd.add_dropout(sd.remove_dropout(resnet), "block", where=["fc", "layer4.*.conv2"])
    assert list(rates(resnet)) == ["layer4.0.conv2", "fc"]
    assert assert_matches_plain_passes(resnet, torch.randn(2, 3, 32, 32)).count("block mask") == 2


def test_attentions_output_projection_is_no_place():
    with pytest.warns(UserWarning, match="out_proj"):  # nn.MultiheadAttention does not call it
        model = sd.add_dropout(nn.TransformerEncoderLayer(4, 2, 4), "channel", where=["linear2", "*.out_proj"])
    assert list(rates(model)) == ["linear2"]


@pytest.mark.parametrize("shape", [(40,), (5, 40), (5, 9, 40), (5, 7, 6, 40)])
@pytest.mark.parametrize("kind", ["channel", "block"])
def test_before_a_linear_layer_the_features_are_the_channels(kind, shape):
    model, x = nn.Sequential(nn.Linear(40, 40, bias=False)), torch.randn(shape)
    nn.init.eye_(model[0].weight)
    sd.add_dropout(model, kind, 0.3, where="0")
    first = torch.atleast_2d(x).movedim(-1, 1)
    first = first if first.dim() > 2 else first[..., None]
    drop = getattr(sd.reference, f"drop_{kind}{first.dim() - 2}d")
    expected = drop(first, 0.3, *[3] * (kind == "block"), key=sd.Key(0)).movedim(1, -1).reshape(shape)
    assert_same(plain_pass(model, x, sample=0), expected)
    assert_matches_plain_passes(model, x)
    assert not torch.equal(model(x), model(x))
    assert_same(model.eval()(x), x)


@pytest.mark.parametrize("kind", ["element", "layer"])
def test_a_second_call_replaces_the_first(resnet, kind):
    x, once = torch.randn(4, 3, 32, 32), sd.add_dropout(copy.deepcopy(resnet), kind, p=0.3)
    twice = sd.add_dropout(sd.add_dropout(resnet, kind, p=0.9), kind, p=0.3)
    assert_same(*(sd.MonteCarlo(model, 2, seed=0).sample(x) for model in (once, twice)))


def test_a_models_own_stochastic_depth_is_used():
    model = sd.add_dropout(timm.create_model("test_vit", drop_path_rate=0.1), "layer", p=0.3)
    assert model.blocks[-1].drop_path2.drop_prob == 0.3
    assert list(rates(model)) == ["blocks.0.drop_path1", "blocks.0.drop_path2"]  # timm put Identity there


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("kind", ["channel", "block"])
def test_any_convolution(dims, kind):
    conv, transposed = getattr(nn, f"Conv{dims}d"), getattr(nn, f"ConvTranspose{dims}d")
    model = sd.add_dropout(nn.Sequential(conv(2, 4, 1), conv(4, 4, 3), transposed(4, 2, 2, 2)), kind, p=0.3)
    assert assert_matches_plain_passes(model, torch.randn(2, 2, *[6] * dims)).count(f"{kind} mask") == 2
    assert model[2](input=torch.ones(1, 4, *[2] * dims)).shape == (1, 2, *[4] * dims)


class Block(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.gain, self.finish = (
            nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)),
            nn.Parameter(torch.ones(4)),
            finish,
        )

    def forward(self, x, unused=None):
        return x + self.finish(self.gain * self.body(x))


class Untraceable(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if x.sum() > -1e9 else x


def test_branches_are_found_in_a_model_that_cannot_be_traced():
    model, x = Untraceable(Block(F.relu), Block(torch.cos)), torch.randn(3, 4)
    with pytest.warns(UserWarning, match="left out the branches of '1.body.1'"):
        sd.add_dropout(model, "layer", p=1)
    assert list(rates(model)) == ["0.body.1"]
    assert_same(model[0](x), x)


def test_branches_can_be_named_where_none_is_found():
    model = Untraceable(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    with pytest.raises(ValueError, match="no convolution to mask; use kind='layer'"):
        sd.add_dropout(model, "channel")
    with pytest.raises(ValueError, match="no residual branch"):
        sd.add_dropout(model, "layer")
    assert list(rates(sd.add_dropout(model, "layer", where="0*"))) == ["0.1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "row"}, "kind .*'row'"),
        ({"p": (0.1, 2)}, "p .*2"),
        ({"p": (0.1,)}, "pair"),
        ({"block_size": 0}, "block_size .*0"),
        ({"where": 3}, "where .*3"),
        ({"where": "bn1"}, "no convolution matches"),
        ({"kind": "layer", "where": "fc"}, "no residual branch matches.*layer1.0.bn2"),
    ],
)
def test_bad_options_change_nothing(resnet, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sd.add_dropout(resnet, **{"kind": "block", **options})
    assert not rates(resnet)


def test_the_scheduler_ramps_without_recompiling():
    torch.compiler.reset()
    model = nn.Sequential(sd.Dropout(0.8), sd.Dropout(0))
    scheduler, compiled, x = sd.DropoutScheduler(model, 4), torch.compile(model, backend="aot_eager"), torch.ones(9999)
    assert_same(compiled(x), x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for p in (0.2, 0.4, 0.6, 0.8, 0.8):
            scheduler.step()
            assert model[0].p == pytest.approx(p)
            assert abs((compiled(x) == 0).float().mean() - p) < 0.025


def test_the_scheduler_resumes(tmp_path):
    first, second = sd.Dropout(0.8), sd.Dropout(0.1)
    scheduler = sd.DropoutScheduler(first, 4)
    scheduler.step()
    torch.save(scheduler.state_dict(), tmp_path / "state")
    resumed = sd.DropoutScheduler(second, 99)
    resumed.load_state_dict(torch.load(tmp_path / "state"))
    resumed.step()
    assert second.p == 0.4
    with pytest.raises(ValueError, match="1 dropout layers"):
        sd.DropoutScheduler(nn.Sequential(first, second), 4).load_state_dict(scheduler.state_dict())
    with pytest.raises(ValueError, match="convert"):
        sd.DropoutScheduler(nn.Dropout(), 4)


@pytest.mark.parametrize(
    ("make", "rate_of"),
    [
        (
            lambda: torchvision.models.VisionTransformer(16, 8, 2, 2, 8, 16),
            "encoder.layers.encoder_layer_1.dropout.output_dropout",
        ),
        (lambda: torchvision.models.SwinTransformer([2, 2], 8, [2], [2], [4, 4]), "features.1.0.stochastic_depth"),
    ],
)
def test_transformers_branches_are_found_and_survive_converting(make, rate_of):
    model = sd.convert(sd.add_dropout(make(), "layer", p=0.3))
    assert model.get_submodule(rate_of).p == 0.3
    assert model(torch.randn(2, 3, 16, 16)).shape == (2, 1000)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(("batch_first", "shape"), [(True, (16, 5, 8)), (False, (5, 16, 8)), (False, (5, 8))])
def test_a_transformer_encoder_drops_each_branch_for_whole_sequences(batch_first, shape, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=batch_first, norm_first=norm_first)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval(), torch.randn(shape)
    before = model(x)
    sd.add_dropout(model, "layer", p=0.5)
    assert list(rates(model)) == [f"layers.{depth}.dropout{end}" for depth in (0, 1) for end in (1, 2)]
    assert_same(model(x), before)
    assert_matches_plain_passes(model, x)
    factors = model.train().layers[0].dropout1(torch.ones(shape))
    sequences = factors[None] if len(shape) == 2 else factors if batch_first else factors.transpose(0, 1)
    assert_same(sequences, sequences[:, :1, :1].expand_as(sequences))
    assert len(shape) == 2 or set(sequences.unique().tolist()) == {0, 2}
    assert not rates(sd.remove_dropout(model))


def test_places_in_torchs_transformers():
    assert len(rates(sd.add_dropout(nn.Transformer(8, 2, 1, 1, 8, batch_first=True), "layer"))) == 5
    named = sd.add_dropout(nn.TransformerEncoderLayer(8, 2, 8), "layer", where="linear2")
    assert list(rates(named)) == ["linear2"]
    mixed = sd.add_dropout(nn.Sequential(Block(F.relu), nn.TransformerEncoderLayer(4, 2, 8)), "layer")
    assert list(rates(mixed)) == ["0.body.1", "1.dropout1", "1.dropout2"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_ghostnets_branches_end_in_blocks():
    model = sd.add_dropout(timm.create_model("ghostnet_050"), "layer", p=1)
    blocks = {name: block for name, block in model.named_modules() if hasattr(block, "ghost2")}
    assert list(rates(model)) == [f"{name}.ghost2" for name in blocks]
    for block in blocks.values():
        x = torch.randn(2, block.ghost1.primary_conv[0].in_channels, 4, 4)
        assert_same(block(x), block.shortcut(x))
        assert torch.equal(plain_pass(block, x, sample=0), block.eval().shortcut(x)) == (block.stride == 1)
