"""Functional dropout: all that is not one of the known layers."""

import copy
import json
import pickle
import threading

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from monai.networks.layers import DropPath
from monai.networks.nets.efficientnet import MBConvBlock
from support import assert_matches_plain_passes, assert_mean, assert_same, plain_pass, relative_error
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from torchvision.models.swin_transformer import ShiftedWindowAttention
from torchvision.ops import stochastic_depth

import structdrop_fast as sd
from structdrop_fast._keys import Draw
from structdrop_fast._ops import drop_attention, rate_tensor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
attend, modes = F.scaled_dot_product_attention, torch._C._len_torch_function_stack


class Calls(nn.Module):
    def __init__(self, function, p=0.5):
        super().__init__()
        self.function, self.p, self.use, self.unused = function, p, True, False

    def forward(self, *args):
        return self.function(self, *args)


def masked(x, p=0.5, function=sd.reference.dropout, **key):
    return function(x, p, key=sd.Key(0, **key))


def masked_weights(weights, **key):
    return drop_attention(weights, rate_tensor(0.5), Draw.of(sd.Key(0, **key), len(weights), weights.device))


def sampled(model, *args, **kwargs):
    return plain_pass(model, *args, sample=0, **kwargs)


def helper(x, rate, training):
    return F.dropout(x, rate if training else 0.0)


def by_statement(m, x):
    if m.training:
        x = F.dropout(x, m.p)
    return x


def by_early_return(m, x):
    if not m.training or m.p == 0:
        return x
    return F.dropout(x, m.p, True)


def by_variables(m, x):
    rate, flag = 0.0, m.training
    if m.training:
        rate = m.p
    return F.dropout(x, rate, flag)


def among_other_uses(m, x):
    noise = 1.0 if m.training else 0.0
    if m.training:
        x = x + 1
    x = x if m.training is False else -x
    x = torch.batch_norm(x, None, None, x.new_zeros(4), x.new_ones(4), m.training, 0.1, 0.0, False)
    return F.dropout(
        F.batch_norm(x + noise, x.new_zeros(4), x.new_ones(4), training=m.training, eps=1e-30), m.p, m.training
    )


def in_a_loop(m, x):
    for last in (False, True):
        if m.training and last:  # as LayerDrop
            continue
        rate = m.p if m.training else 0.0
        x = torch.neg(F.dropout(x, rate) if last else x)
    return x


def among_handed_uses(x, rate, training):
    if training:
        x = x + 1
    return F.dropout(x, rate) if training else x


def by_identity(x, training):
    return x if training is False else x + 1


def with_rate(x, rate, **_):
    return F.dropout(x, rate)


def by_keywords(m, x):
    options = {"dropout": m.p if m.training else 0.0}
    return (lambda x, dropout: F.dropout(x, dropout))(x, **options)


def by_position(m, x):
    dropout_p = m.p
    return with_rate(x, dropout_p if m.training else 0.0)


def in_both_arms(m, x):
    if m.training and m.p > 0:
        return torch.clone(F.dropout(x, float(m.p)))
    return torch.clone(x)


def with_other_decisions(m, x):
    repeats = 3 if m.training else 1
    if repeats > 1:
        x = x * 2
    with torch.set_grad_enabled(m.training):
        return F.dropout(by_identity(x, m.training) + torch.zeros(1, requires_grad=m.training), m.p, m.training)


SPELLINGS = {
    "flag": lambda m, x: F.dropout(x, m.p, m.training),
    "in place": lambda m, x: F.dropout(x.clone(), p=m.p, training=m.training, inplace=True),
    "builtin": lambda m, x: torch.dropout(x, m.p, m.training),
    "builtin in place": lambda m, x: torch.dropout_(x.clone(), m.p, m.training),
    "native": lambda m, x: torch.native_dropout(x, m.p, m.training)[0],
    "rate": lambda m, x: F.dropout(x, 0.0 if not m.training else m.p),
    "product": lambda m, x: F.dropout(x, m.p * m.training),
    "and": lambda m, x: F.dropout(x, m.p, m.training and m.use),
    "or": lambda m, x: F.dropout(x, m.p, training=m.training or m.unused),
    "expression": lambda m, x: F.dropout(x, m.p) if m.training else x,
    "statement": by_statement,
    "early return": by_early_return,
    "variables": by_variables,
    "helper": lambda m, x: helper(x, m.p, m.training),
    "among other uses": among_other_uses,
    "in a loop": in_a_loop,
    "among handed uses": lambda m, x: among_handed_uses(x, m.p, m.training),
    "keywords": by_keywords,
    "position": by_position,
    "both arms": in_both_arms,
    "other decisions": with_other_decisions,
    "no source": eval("lambda m, x: F.dropout(x, m.p if m.training else 0.0)"),
    "always on": lambda m, x: F.dropout(x, m.p),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_samples_at_the_rate_of_training(name):
    model, x = Calls(SPELLINGS[name]), torch.randn(3, 4, 5)
    mc = sd.MonteCarlo(model, 2, seed=0)
    for model.p in (0.5, 0.2):
        assert_same(sampled(model, x), masked(x, model.p))
        torch.testing.assert_close(mc.sample(x)[1], masked(x, model.p, sample=1))
    assert "opaque:" not in mc.explain(x)
    assert model.training is True
    assert not hasattr(nn.Module, "training")


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "always on"])
def test_each_spelling_can_be_left_off(name):
    x = torch.ones(3, 4, 5)
    mc = sd.MonteCarlo(nn.Sequential(sd.Dropout(), Calls(SPELLINGS[name])), 2, seed=0, functional=False)
    torch.testing.assert_close(mc.sample(x)[0], masked(x))


@pytest.mark.parametrize("functional", [False, True])
def test_what_training_leaves_off_stays_off(functional):
    model, x = nn.Sequential(sd.Dropout(), Calls(lambda m, x: F.dropout(x, 0.5, False))), torch.ones(3, 8)
    assert_same(sd.MonteCarlo(model, 1, seed=0, functional=functional).sample(x)[0], masked(x))
    assert_same(sampled(Calls(lambda m, x: F.dropout(x, 0.5, m.training and m.unused)), x), x)


def test_a_layer_behind_a_test_of_the_flag():
    model, x = Calls(lambda m, x: m.layer(x) if m.training else x), torch.ones(3, 8)
    model.layer = nn.Dropout()
    assert_same(sampled(model, x), masked(x))
    assert_matches_plain_passes(model, x)


def noisy(m, x):
    if m.training:
        x = F.dropout(x + 1, m.p)
    return x


def test_dropout_that_cannot_be_told_from_other_training_code_is_refused():
    model, x = nn.Sequential(sd.Dropout(), Calls(noisy)), torch.ones(3, 8)
    with pytest.raises(ValueError, match=r"line \d+ of .*test_functional.py.*extra_layers=\[Calls\].*functional=False"):
        sd.MonteCarlo(model)(x)
    assert_same(sampled(model, x, functional=False), masked(x))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_channel_forms(dims):
    model = Calls(lambda m, x: getattr(F, f"dropout{dims}d")(x, m.p, m.training))
    x = torch.randn(3, 8, *[2] * dims)
    assert_same(sampled(model, x), masked(x, function=getattr(sd.reference, f"drop_channel{dims}d")))
    assert_matches_plain_passes(model, x)


@pytest.mark.parametrize(
    ("builtin", "function"),
    [
        (lambda m, x: torch.feature_dropout(x, m.p, m.training), F.dropout2d),
        (lambda m, x: torch.alpha_dropout_(x.clone(), m.p, m.training), F.alpha_dropout),
        (lambda m, x: torch.feature_alpha_dropout(x, m.p, m.training), F.feature_alpha_dropout),
    ],
)
def test_builtins_mask_as_their_functions(builtin, function):
    x = torch.randn(3, 4, 5, 5)
    samples = sd.MonteCarlo(Calls(builtin), 2, seed=0).sample(x)
    torch.testing.assert_close(samples[0], sampled(Calls(lambda m, x: function(x, m.p, True)), x))
    assert not torch.equal(*samples)


def test_the_numbering_is_pinned():
    """Two stochastic layers, then the index in `modules()`: sites 2 + 2 and 2 + 4."""

    def twice(m, x):
        return torch.cat([F.dropout(x, p, m.training) for p in (0.5, 0.0, 0.5)][::2])

    parts = nn.ModuleList([nn.Dropout(), Calls(twice), sd.Dropout(), Calls(SPELLINGS["flag"])])
    vars(parts)["forward"] = lambda x: torch.cat([part(x) for part in parts])
    x = torch.ones(1, 32)
    rows = sampled(parts, x)
    keys = [(0, 0), (4, 0), (4, 1), (1, 0), (6, 0)]
    assert_same(rows, torch.cat([masked(x, site=site, call=call) for site, call in keys]))
    assert_same(rows[[0, 3]], plain_pass(parts, x, sample=0, functional=False)[[0, 3]])
    kept = [sum(int(value > 0) << bit for bit, value in enumerate(row)) for row in rows]
    assert kept == [0x6627E8D5, 0x3EF835B0, 0x256FC8F9, 0xE6073E71, 0x25626057]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.arange(20).view(4, 5) % 7 < 2},
        {"attn_mask": torch.arange(4).view(4, 1).expand(4, 5) > 0},  # a query that sees nothing
        {"attn_mask": torch.linspace(-2, 2, 20).view(4, 5)},
        {"attn_mask": causal_lower_right(4, 5)},
        {"enable_gqa": True},
    ],
)
def test_attention_masks_the_weights_that_torch_computes(options):
    model = Calls(lambda m, *qkv: attend(*qkv, dropout_p=m.p if m.training else 0.0, **options))
    heads = 2 if "enable_gqa" in options else 4
    q, k, v = torch.randn(3, 4, 4, 6), torch.randn(3, heads, 5, 6), torch.randn(3, heads, 5, 7)
    weights = attend(q, k, torch.eye(5).expand(3, heads, 5, 5), **options)
    torch.testing.assert_close(sampled(model, q, k, v), masked_weights(weights) @ v.repeat_interleave(4 // heads, 1))
    with torch.autocast("cpu"):
        assert sampled(model, q, k, v).dtype == torch.bfloat16


@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead_attention(batch_first):
    model, x = nn.MultiheadAttention(8, 2, 0.5, batch_first=batch_first).eval(), torch.randn(4, 4, 8)
    options = {"key_padding_mask": torch.eye(4, dtype=torch.bool), "average_attn_weights": False}
    y, weights = sampled(model, x, x, x, first_example=3, **options)
    torch.testing.assert_close(weights, masked_weights(model(x, x, x, **options)[1], first_example=3))
    torch.testing.assert_close(sampled(model, x, x, x, first_example=3, need_weights=False, **options)[0], y)
    mc = sd.MonteCarlo(model, 2, seed=0)
    torch.testing.assert_close(mc.sample(x, x, x, first_example=3, **options)[0][0], y)
    assert "opaque:" not in mc.explain(x, x, x, **options)


@pytest.mark.parametrize(
    ("weights", "is_attention"),
    [
        (lambda x: x.softmax(-1), True),
        (lambda x: F.softmax(x.double(), dim=3).to(x.dtype).contiguous(), True),
        (lambda x: torch.softmax(x, -1, torch.float64).type_as(x), True),
        (lambda x: x.softmax(1), False),
        (lambda x: x[0, 0].softmax(-1), False),
        (lambda x: x.softmax(-1) + 1, False),
    ],
)
def test_attention_that_is_written_out_gets_attentions_masks(weights, is_attention):
    model, x = Calls(lambda m, x: F.dropout(weights(x), m.p, m.training)), torch.randn(2, 3, 4, 5)
    assert_same(sampled(model, x), (masked_weights if is_attention else masked)(weights(x)))


def padded_sentences(lengths):
    words = torch.arange(max(lengths))
    mask = words < torch.tensor(lengths)[:, None]
    return {"input_ids": (words * 7 + torch.tensor(lengths)[:, None]) % 99 * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["DistilBERT", "T5"])
def test_padding_changes_no_prediction(name, attention):
    model, _, field = distilbert(attention) if name == "DistilBERT" else t5(attention)
    mc, lengths = sd.MonteCarlo(model, 3, seed=0), [5, 40, 9, 5, 33, 9, 5, 9]
    together = mc.sample(**padded_sentences(lengths))[field]
    for number, length in enumerate(lengths):
        alone = mc.sample(**padded_sentences([length]), first_example=number)[field][:, 0]
        assert relative_error(together[:, number, :length], alone) < 1e-4


def encoder(p=0.3):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, p, batch_first=True), 2)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"stratified": True}, {"masks": "shared"}])
def test_plans_stay_whole(options):
    explanation = assert_matches_plain_passes(encoder(), torch.randn(3, 5, 8), **options)
    assert (explanation.count("element mask"), explanation.count("attention mask")) == (6, 2)


@pytest.mark.usefixtures("stops_from_eight")
def test_an_examples_masks_follow_its_number():
    mc, x = sd.MonteCarlo(encoder(), 12, seed=0, task="regression"), torch.randn(4, 5, 8)
    torch.testing.assert_close(mc.sample(x[2:], first_example=2), mc.sample(x)[:, 2:])
    mc.tolerance = 0.3
    prediction = mc(x)
    for example, count in enumerate(prediction.samples):
        torch.testing.assert_close(prediction.mean[example], mc.sample(x)[:count, example].mean(0))


def reads_between(m, x):
    x = m.inner(F.dropout(x, m.p, m.training))
    return F.dropout(m.last(F.dropout(x, m.p, m.training)), m.p, m.training)


@pytest.mark.filterwarnings("ignore:most of the work")
@pytest.mark.parametrize("opaque", ["read", "hook", "dropout in a hook", "dropout in a global hook"])
def test_opaque_parts_keep_the_numbering(opaque, request):
    model = Calls(reads_between, 0.1)
    model.inner = encoder()
    model.last = Calls(lambda m, x: F.dropout(x + (x.max().item() if opaque == "read" else 1), m.p, m.training))
    if opaque == "hook":
        model.inner.layers[0].self_attn.register_forward_hook(lambda *_: None)
    elif opaque == "dropout in a hook":
        model.last.register_forward_hook(lambda m, _, y: F.dropout(y, 0.2, m.training))
    elif opaque != "read":
        hook = nn.modules.module.register_module_forward_pre_hook(
            lambda m, x: F.dropout(x[0], 0.2, m.training) if m is model.last else None
        )
        request.addfinalizer(hook.remove)
    explanation = assert_matches_plain_passes(model, torch.randn(3, 5, 8), planned=False)
    assert "plain passes" not in explanation


def distilbert(attention):
    options = {"attention_dropout": 0.4, "dropout": 0.0, "seq_classif_dropout": 0.01, "initializer_range": 0.5}
    config = hf.DistilBertConfig(
        vocab_size=99, dim=16, n_layers=2, n_heads=2, hidden_dim=16, attn_implementation=attention, **options
    )
    return hf.DistilBertForSequenceClassification(config), torch.randint(99, (1, 6)), "logits"


def bart(layerdrop=0.0):
    sizes = {f"encoder_{name}": 2 for name in ("layers", "attention_heads", "ffn_dim")}
    config = hf.BartConfig(
        vocab_size=99, d_model=8, attention_dropout=0.3, init_std=0.5, encoder_layerdrop=layerdrop, **sizes
    )
    return hf.models.bart.modeling_bart.BartEncoder(config), torch.randint(99, (1, 6)), "last_hidden_state"


def vit():
    options = {"img_size": 32, "embed_dim": 12, "depth": 2, "num_classes": 3, "attn_drop_rate": 0.4, "drop_rate": 0.01}
    return timm.create_model("vit_tiny_patch16_224", **options), torch.randn(1, 3, 32, 32), None


def image_model(kind, config, size=8, **options):
    model = kind(config(num_labels=3, initializer_range=0.5, **options))
    return model, torch.randn(1, 3, size, size), "logits"


def t5(attention):
    config = hf.T5Config(vocab_size=99, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, dropout_rate=0.3)
    config._attn_implementation = attention
    return hf.T5EncoderModel(config), torch.randint(99, (1, 6)), "last_hidden_state"


class MyDropPath(nn.Module):
    def forward(self, x):
        return x * (0.7 + torch.rand(len(x), 1, dtype=x.dtype)).floor() / 0.7 if self.training else x


class GaussianDropout(nn.Module):
    def forward(self, x):
        if self.training is False:
            return x
        return x * (1 + torch.randn_like(x)) + torch.empty_like(x).normal_(1, std=2) * torch.empty_like(x).uniform_(-1)


def alone(model, *shape):
    return model, torch.randn(1, *shape), None


def mbconv():
    block = MBConvBlock(2, 4, 4, 3, 1, [4, 4], 1, 0.5, norm=("group", {"num_groups": 1}), drop_connect_rate=0.3)
    return alone(block, 4, 4, 4)


SMALL = {"depths": [2, 2], "drop_path_rate": 0.5}
LIBRARIES = {
    "T5": lambda: t5("sdpa"),
    "T5, eager": lambda: t5("eager"),
    "Hugging Face's Swin": lambda: image_model(
        hf.SwinForImageClassification, hf.SwinConfig, embed_dim=4, num_heads=[1, 2], window_size=1, **SMALL
    ),
    "ConvNeXt": lambda: image_model(
        hf.ConvNextForImageClassification,
        hf.ConvNextConfig,
        num_stages=2,
        hidden_sizes=[4, 4],
        layer_scale_init_value=1.0,
        **SMALL,
    ),
    "MONAI's DropPath": lambda: alone(DropPath(0.3, scale_by_keep=False), 4),
    "MONAI's drop_connect": mbconv,
    "stochastic_depth": lambda: alone(Calls(lambda m, x: stochastic_depth(x, 0.3, "row", m.training)), 4),
    "a DropPath of one's own": lambda: alone(MyDropPath(), 4),
    "Gaussian dropout": lambda: alone(GaussianDropout(), 4),
    "timm's DropBlock with noise": lambda: alone(timm.layers.DropBlock2d(0.3, 2, with_noise=True), 2, 4, 4),
    "alpha dropout": lambda: alone(nn.Sequential(nn.AlphaDropout(0.3), nn.FeatureAlphaDropout(0.2)), 3, 2),
    "LSTM": lambda: (nn.LSTM(3, 4, 3, batch_first=True, dropout=0.4, bidirectional=True), torch.randn(1, 5, 3), 0),
    "DistilBERT": lambda: distilbert("sdpa"),
    "DistilBERT, eager": lambda: distilbert("eager"),
    "BART": bart,
    "timm's ViT": vit,
    "Swin": lambda: (ShiftedWindowAttention(8, [2, 2], [0, 0], 2, True, True, 0.3, 0.2), torch.randn(1, 2, 2, 8), None),
    "TransformerEncoder": lambda: (encoder(), torch.randn(1, 5, 8), None),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_samples_are_distributed_as_in_training_mode(name):
    model, x, field = LIBRARIES[name]()
    x = x.expand(500, *x.shape[1:])
    mc = sd.MonteCarlo(model, 2, seed=0)
    with torch.no_grad():
        outputs = mc.sample(x), sampled(model, x), model.train()(x)
    ours, plain, trained = (y if field is None else y[field] for y in outputs)
    assert relative_error(ours[0], plain) < 1e-4
    assert_mean(ours[1] - trained, 0)
    assert_mean((ours[1] - trained.mean(0)).square() - (trained - trained.mean(0)).square(), 0)
    explanation = mc.explain(x)
    assert "opaque:" not in explanation
    assert "not sampled" not in explanation


@pytest.mark.parametrize("name", ["a DropPath of one's own", "MONAI's DropPath", "Gaussian dropout", "LSTM"])
def test_other_dropout_follows_the_example_and_is_off_in_a_releases_predictor(name):
    model, x, field = LIBRARIES[name]()
    x, pick = x.expand(6, *x.shape[1:]), (lambda y: y) if field is None else (lambda y: y[field])
    mc = sd.MonteCarlo(nn.Sequential(sd.Dropout(0.1), model), 3, seed=0)
    torch.testing.assert_close(pick(mc.sample(x[2:], first_example=2)), pick(mc.sample(x))[:, 2:])
    del mc._functional_version
    for _ in range(2):
        mc = copy.deepcopy(mc)
        torch.testing.assert_close(pick(mc.sample(x))[0], pick(model.eval()(masked(x, 0.1))))


def test_drop_path_leaves_the_sites_of_layers_alone():
    model, x = nn.Sequential(hf.models.swin.modeling_swin.SwinDropPath(0.3), nn.Dropout()), torch.ones(32, 4)
    assert_same(sampled(model, x), masked(masked(x, 0.3, sd.reference.stochastic_depth, site=1 + 1), site=0))


@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_dropout_masks_what_lies_between_layers(packed):
    model, x = nn.GRU(3, 4, 2, dropout=0.5), torch.randn(5, 2, 3)
    first, second = nn.GRU(3, 4), nn.GRU(4, 4)
    for number, layer in enumerate((first, second)):
        layer.load_state_dict({name[:-1] + "0": w for name, w in model.state_dict().items() if name[-1] == str(number)})
    between, state = first(x)
    between = masked(between.flatten(0, 1)).view(5, 2, 4) if packed else masked(between.transpose(0, 1)).transpose(0, 1)
    y, states = sampled(model, nn.utils.rnn.pack_padded_sequence(x, [5, 5]) if packed else x)
    torch.testing.assert_close(y.data.reshape(5, 2, 4), second(between)[0])
    torch.testing.assert_close(states, torch.cat([state, second(between)[1]]))


def test_layerdrop_stays_off():
    (model, x, field), (other, *_) = bart(), bart(layerdrop=1.0)
    other.load_state_dict(model.state_dict())
    assert_same(sampled(other, x)[field], sampled(model, x)[field])


def test_only_this_model_in_this_thread_samples():
    model, other, x, found = Calls(SPELLINGS["rate"]), Calls(SPELLINGS["flag"]).eval(), torch.ones(4, 8), []
    with sd.sampling(model, seed=0):
        thread = threading.Thread(target=lambda: found.append(model(x)))
        thread.start()
        thread.join()
        with sd.sampling(model, seed=0, functional=False):
            found.append(model(x))
        assert_same(torch.stack([*found, other(x)]), x.expand(3, 4, 8))
        assert model.training is False
        for _ in range(2):
            assert_same(model(x), masked(x))


def test_a_model_without_functional_dropout_runs_under_no_mode():
    depths = []
    model = nn.Sequential(sd.Dropout(), nn.BatchNorm1d(8), Calls(lambda m, x: depths.append(modes()) or x))
    sampled(model, torch.ones(4, 8))
    assert depths == [0]


def test_the_mode_can_start_inside_another():
    model, x = Calls(SPELLINGS["flag"]), torch.ones(4, 8)
    with sd.sampling(model, seed=0):
        with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode():
            assert_same(model(x), masked(x))
        assert_same(model(x), masked(x))
    assert modes() == 0


def test_gradients_and_unseeded_masks():
    model, x = Calls(SPELLINGS["flag"]), torch.ones(4, 32, requires_grad=True)
    with sd.sampling(model):
        y = model(x)
        assert_same(torch.autograd.grad(y.sum(), x)[0], y)
        assert not torch.equal(y, model(x))


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("late", [False, True])
def test_checkpointing_changes_no_gradient(seed, reentrant, late):
    def forward(m, x):
        def segment(x):
            return F.dropout(m.body(x), m.p, m.training).square()

        for _ in range(2):
            x = checkpoint(segment, x, use_reentrant=reentrant) if m.use else segment(x)
        return x

    model, x, gradients = Calls(forward, 0.2), torch.randn(3, 5, 8), []
    model.body = nn.Sequential(encoder(), nn.BatchNorm1d(5), sd.Dropout(0.1))
    for model.use in (False, True):
        torch.manual_seed(0)
        model.zero_grad()
        with sd.sampling(model, seed=seed):
            loss = model(x.clone().requires_grad_()).sum()
            None if late else loss.backward()
        loss.backward() if late else None
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert all(module.training for module in model.modules())
    assert not model.body[1].running_mean.any()


def test_predict_records_the_option(tmp_path):
    mc, x = sd.MonteCarlo(encoder(), 2, seed=0, task="regression"), torch.randn(4, 5, 8)
    mc.predict(x.split(2), directory=tmp_path / "out", progress=False)
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["functional"] is True
    torch.testing.assert_close(sd.load_prediction(tmp_path / "out").mean, mc(x).mean)


def test_pickles_and_bad_input():
    mc = sd.MonteCarlo(encoder())
    assert pickle.loads(pickle.dumps(mc)).functional
    del mc.functional  # as the first release pickled it
    assert copy.deepcopy(mc).functional is False
    with pytest.raises(TypeError, match=r"functional .*'yes'"):
        sd.MonteCarlo(encoder(), functional="yes")
