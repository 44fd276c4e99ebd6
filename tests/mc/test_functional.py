"""`functional=True`: dropout that is not a module."""

import copy
import json
import pickle
import threading
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from support import assert_matches_plain_passes, assert_mean, assert_same, plain_pass, relative_error
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from torchvision.models.swin_transformer import ShiftedWindowAttention

import structdrop_fast as sd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
attend = F.scaled_dot_product_attention


class Calls(nn.Module):
    def __init__(self, function, p=0.5):
        super().__init__()
        self.function, self.p, self.use, self.unused = function, p, True, False

    def forward(self, *args):
        return self.function(self, *args)


def masked(x, p=0.5, function=sd.reference.dropout, **key):
    return function(x, p, key=sd.Key(0, **key))


def sampled(model, *args, **kwargs):
    return plain_pass(model, *args, sample=0, functional=True, **kwargs)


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


SPELLINGS = {
    "flag": lambda m, x: F.dropout(x, m.p, m.training),
    "in place": lambda m, x: F.dropout(x.clone(), p=m.p, training=m.training, inplace=True),
    "builtin": lambda m, x: torch.dropout(x, m.p, m.training),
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
    "always on": lambda m, x: F.dropout(x, m.p),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_samples_at_the_rate_of_training(name):
    model, x = Calls(SPELLINGS[name]), torch.randn(3, 4, 5)
    mc = sd.MonteCarlo(model, 2, seed=0, functional=True)
    for model.p in (0.5, 0.2):
        assert_same(sampled(model, x), masked(x, model.p))
        torch.testing.assert_close(mc.sample(x)[1], masked(x, model.p, sample=1))
    assert "opaque:" not in mc.explain(x)
    assert model.training is True
    assert not hasattr(nn.Module, "training")


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name not in ("always on", "helper")])
def test_the_default_warns_once_of_each_spelling(name):
    x = torch.ones(3, 4, 5)
    mc = sd.MonteCarlo(nn.Sequential(sd.Dropout(), Calls(SPELLINGS[name])), 2, seed=0)
    with pytest.warns(UserWarning, match=r"not sampled: .* in Calls \(1\)\. Pass functional=True") as caught:
        torch.testing.assert_close(mc.sample(x)[0], masked(x))
    assert [warning.filename for warning in caught] == [__file__]
    mc.sample(x[:2])
    assert "functional=True" in mc.explain(x)
    sd.MonteCarlo(nn.Sequential(sd.Dropout(), Calls(SPELLINGS[name], p=0.0)), 2).sample(x)


@pytest.mark.parametrize("functional", [False, True])
def test_what_training_leaves_off_stays_off(functional):
    model, x = nn.Sequential(sd.Dropout(), Calls(lambda m, x: F.dropout(x, 0.5, False))), torch.ones(3, 8)
    assert_same(sd.MonteCarlo(model, 1, seed=0, functional=functional).sample(x)[0], masked(x))
    assert_same(sampled(Calls(lambda m, x: F.dropout(x, 0.5, m.training and m.unused)), x), x)


def test_alpha_dropout_has_no_mask_and_says_so():
    model = nn.Sequential(sd.Dropout(), Calls(lambda m, x: F.alpha_dropout(x, 0.5, m.training)))
    with pytest.warns(UserWarning, match=r"Calls \(1\)\.$"):
        assert_same(sd.MonteCarlo(model, 1, seed=0, functional=True).sample(torch.ones(9))[0], masked(torch.ones(9)))


def test_attention_without_source_is_not_silent():
    function = eval("lambda m, x: F.scaled_dot_product_attention(x, x, x, None, m.p if m.training else 0.0)")
    with pytest.warns(UserWarning, match="source"):
        sampled(Calls(function), torch.ones(1, 2, 3))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_channel_forms(dims):
    model = Calls(lambda m, x: getattr(F, f"dropout{dims}d")(x, m.p, m.training))
    x = torch.randn(3, 8, *[2] * dims)
    assert_same(sampled(model, x), masked(x, function=getattr(sd.reference, f"drop_channel{dims}d")))
    assert_matches_plain_passes(model, x, functional=True)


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
    assert_same(rows[[0, 3]], plain_pass(parts, x, sample=0)[[0, 3]])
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
    torch.testing.assert_close(sampled(model, q, k, v), masked(weights) @ v.repeat_interleave(4 // heads, 1))
    with torch.autocast("cpu"):
        assert sampled(model, q, k, v).dtype == torch.bfloat16


@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead_attention(batch_first):
    model, x = nn.MultiheadAttention(8, 2, 0.5, batch_first=batch_first).eval(), torch.randn(4, 4, 8)
    options = {"key_padding_mask": torch.eye(4, dtype=torch.bool), "average_attn_weights": False}
    y, weights = sampled(model, x, x, x, first_example=3, **options)
    torch.testing.assert_close(weights, masked(model(x, x, x, **options)[1], first_example=3))
    torch.testing.assert_close(sampled(model, x, x, x, first_example=3, need_weights=False, **options)[0], y)
    mc = sd.MonteCarlo(model, 2, seed=0, functional=True)
    torch.testing.assert_close(mc.sample(x, x, x, first_example=3, **options)[0][0], y)
    assert "opaque:" not in mc.explain(x, x, x, **options)


def encoder(p=0.3):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, p, batch_first=True), 2)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"stratified": True}, {"masks": "shared"}])
def test_plans_stay_whole(options):
    explanation = assert_matches_plain_passes(encoder(), torch.randn(3, 5, 8), functional=True, **options)
    assert explanation.count("element mask") == 8


@pytest.mark.usefixtures("stops_from_eight")
def test_an_examples_masks_follow_its_number():
    mc, x = sd.MonteCarlo(encoder(), 12, seed=0, functional=True, task="regression"), torch.randn(4, 5, 8)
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
    explanation = assert_matches_plain_passes(model, torch.randn(3, 5, 8), planned=False, functional=True)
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


LIBRARIES = {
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
    mc = sd.MonteCarlo(model, 2, seed=0, functional=True)
    with torch.no_grad():
        outputs = mc.sample(x), sampled(model, x), model.train()(x)
    ours, plain, trained = (y[field] if field else y for y in outputs)
    assert relative_error(ours[0], plain) < 1e-4
    assert_mean(ours[1] - trained, 0)
    assert_mean((ours[1] - trained.mean(0)).square() - (trained - trained.mean(0)).square(), 0)
    explanation = mc.explain(x)
    assert "opaque:" not in explanation
    assert "not sampled" not in explanation

    mc.functional = False
    with pytest.warns(UserWarning, match="functional=True") as caught:
        mc.sample(x[:2])
    assert len(caught) == 1


def test_layerdrop_stays_off():
    (model, x, field), (other, *_) = bart(), bart(layerdrop=1.0)
    other.load_state_dict(model.state_dict())
    assert_same(sampled(other, x)[field], sampled(model, x)[field])


@pytest.mark.parametrize("function", [lambda y: y + y.max().item(), lambda y: y.to_sparse().to_dense()])
@pytest.mark.parametrize("recorded", [True, False])
def test_the_default_warns_of_a_model_that_has_no_plan(function, recorded, monkeypatch):
    if not recorded:
        monkeypatch.setattr("structdrop_fast._compiler.capture.cache.record", None)
    mc = sd.MonteCarlo(nn.Sequential(encoder(), Calls(lambda m, y: function(y))), 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            mc.sample(torch.ones(2, 3, 8))
    assert sum("MultiheadAttention (0.layers.0.self_attn and 1 more)" in str(w.message) for w in caught) == 1


def test_only_this_model_in_this_thread_samples():
    model, other, x, found = Calls(SPELLINGS["rate"]), Calls(SPELLINGS["flag"]).eval(), torch.ones(4, 8), []
    with sd.sampling(model, seed=0, functional=True):
        thread = threading.Thread(target=lambda: found.append(model(x)))
        thread.start()
        thread.join()
        with sd.sampling(model, seed=0):
            found.append(model(x))
        assert_same(torch.stack([*found, other(x)]), x.expand(3, 4, 8))
        assert model.training is False
        for _ in range(2):
            assert_same(model(x), masked(x))


def test_gradients_and_unseeded_masks():
    model, x = Calls(SPELLINGS["flag"]), torch.ones(4, 32, requires_grad=True)
    with sd.sampling(model, functional=True):
        y = model(x)
        assert_same(torch.autograd.grad(y.sum(), x)[0], y)
        assert not torch.equal(y, model(x))
        with pytest.raises(RuntimeError, match="checkpointing"):
            checkpoint(model, x, use_reentrant=False).square().sum().backward()


def test_predict_records_the_option(tmp_path):
    mc, x = sd.MonteCarlo(encoder(), 2, seed=0, functional=True, task="regression"), torch.randn(4, 5, 8)
    mc.predict(x.split(2), directory=tmp_path / "out", progress=False)
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["functional"] is True
    torch.testing.assert_close(sd.load_prediction(tmp_path / "out").mean, mc(x).mean)


def test_pickles_and_bad_input():
    mc = sd.MonteCarlo(encoder(), functional=True)
    assert pickle.loads(pickle.dumps(mc)).functional
    del mc.functional  # as a release pickled it
    assert copy.deepcopy(mc).functional is False
    with pytest.raises(TypeError, match=r"functional .*'yes'"):
        sd.MonteCarlo(encoder(), functional="yes")
