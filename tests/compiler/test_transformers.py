"""Attention as libraries write it, tokens that nothing reads, and bilinear decoders."""

import math

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from support import assert_matches_plain_passes, assert_same, plain_pass, relative_error
from torch import nn

import structdrop_fast as sd
from structdrop_fast._compiler.resized import Resized
from structdrop_fast._kernels.cpu import library, pipeline
from structdrop_fast._kernels.cpu.layer import Kind

SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "vocab_size": 50}


class Model(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *args):
        return self.function(self, *args)


@pytest.fixture
def ran():
    token = pipeline.profile.set(rows := [])
    yield rows
    pipeline.profile.reset(token)


def check(model, *args, attention=None, **kwargs):
    """Against plain passes. Returns the steps for each sample."""
    mc = sd.MonteCarlo(model.eval(), 3, seed=0)
    samples = mc.sample(*args, **kwargs)
    for t in range(3):
        assert relative_error(samples[t], plain_pass(model, *args, sample=t, functional=True, **kwargs)) < 2e-5
    text = mc.explain(*args, **kwargs)
    assert "opaque:" not in text
    if attention is not None:
        assert (
            sum(
                "attention" in line.partition("  [cpu kernel")[0].split("  ")[-1]
                for line in text.splitlines()
                if "[cpu" in line
            )
            == attention
        )
        assert "bmm" not in text
    return text.partition("computed for each sample")[2]


def padded(lengths, left=False):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return torch.randint(1, 50, mask.shape), mask.flip(1) if left else mask


def written_out(m, x, mask, how):
    q, k, v = m.qkv(m.first(x)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
    return m.out(how(m, q, k, v, mask[:, None, None].bool()).transpose(1, 2).flatten(2))


FORMS = {
    "sdpa": lambda m, q, k, v, seen: F.scaled_dot_product_attention(q, k, v),
    "boolean": lambda m, q, k, v, seen: F.scaled_dot_product_attention(q, k, v, seen, scale=0.2),
    "causal": lambda m, q, k, v, seen: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "dropout": lambda m, q, k, v, seen: F.scaled_dot_product_attention(q, k, v, seen, 0.3 if m.training else 0.0),
    "grouped": lambda m, q, k, v, seen: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True),
    "rotated": lambda m, q, k, v, seen: F.scaled_dot_product_attention(
        q.cos(), k.flip(-1), v[..., :11, :].contiguous()
    ),
    "module": lambda m, q, k, v, seen: m.drop((q * 0.3 @ k.mT).softmax(-1)) @ v,
    "filled": lambda m, q, k, v, seen: m.drop((q @ k.mT / math.sqrt(8)).masked_fill(~seen, -1e9).softmax(-1)) @ v,
    "added": lambda m, q, k, v, seen: (
        F.dropout((q @ k.mT + seen.log() + torch.eye(11)).softmax(-1), 0.2, m.training) @ v
    ),
    "bias first": lambda m, q, k, v, seen: m.drop((seen.log() + q @ k.mT).softmax(-1)) @ v,
    "by head": lambda m, q, k, v, seen: (q @ k.mT * torch.arange(4.0)[:, None, None] + seen.log()).softmax(-1) @ v,
    "alibi": lambda m, q, k, v, seen: (
        torch.baddbmm(torch.arange(11.0), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.3).view(3, 4, 11, 11).softmax(-1)
        @ v
    ),
    "einsum": lambda m, q, k, v, seen: torch.einsum(
        "bhxy,bhyd->bhxd", m.drop(torch.einsum("bhxd,bhyd->bhxy", q, k).softmax(-1)), v
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_of_attention(name):
    parts = {"first": nn.Dropout(0.1), "qkv": nn.Linear(16, 96), "out": nn.Linear(32, 5), "drop": nn.Dropout(0.2)}
    model = Model(lambda m, x, mask: written_out(m, x, mask, FORMS[name]), **parts)
    check(model, torch.randn(3, 11, 16), padded([11, 4, 7])[1], attention=1)


def test_weights_that_the_model_returns_are_left_to_pytorch():
    def forward(m, x):
        weights = m.drop((x @ x.mT).softmax(-1))
        return torch.cat([weights @ x, weights], -1)

    assert "bmm" in check(Model(forward, drop=nn.Dropout(0.2)), torch.randn(2, 3, 5, 4))


@pytest.mark.parametrize("options", [{"batch_first": True}, {"batch_first": True, "norm_first": True}, {}])
def test_torchs_encoder(options):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, **options), 2, enable_nested_tensor=False)
    steps = check(encoder, torch.randn(3, 3, 32), src_key_padding_mask=padded([3, 1, 2])[1] == 0, attention=2)
    assert not options or all("[" in line for line in steps.splitlines()[1:] if line.startswith("  "))


def test_multi_head_attention_across_two_sequences():
    attention = nn.MultiheadAttention(32, 4, 0.2, kdim=12, vdim=12, batch_first=True)
    model = Model(lambda m, x, memory: m.attention(x, memory, memory)[0], attention=attention)
    check(model, torch.randn(2, 5, 32), torch.randn(2, 9, 12), attention=1)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_text_classifier_computes_no_padding_and_last_one_token(implementation, ran, monkeypatch):
    bert = transformers.BertForSequenceClassification(
        transformers.BertConfig(**SMALL, attn_implementation=implementation)
    )
    model, inputs = Model(lambda m, *inputs: m.bert(*inputs).logits, bert=bert), padded([40, 9, 17])
    steps = check(model, *inputs, attention=2)
    assert all("skips unread tokens" in line for line in steps.splitlines() if "encoder.layer" in line)

    mc, calls, launch = sd.MonteCarlo(model, 3, seed=0), [], library.launch
    mc.sample(*inputs)
    ran.clear()
    monkeypatch.setattr(library, "launch", lambda kernel, *args: calls.append(kernel) or launch(kernel, *args))
    other = padded([3, 40, 30])
    assert relative_error(mc.sample(*other)[2], plain_pass(model, *other, sample=2, functional=True)) < 2e-5
    kinds = [layer.kind for layer, _, _ in ran if layer.rows == 9]
    assert kinds.count(Kind.ATTENTION) == 2
    assert len(calls) <= 5  # the embeddings, the whole encoder, and the head on either side of its tanh


def test_a_tagger_computes_every_token():
    bert = transformers.BertForTokenClassification(transformers.BertConfig(**SMALL))
    check(Model(lambda m, *inputs: m.bert(*inputs).logits, bert=bert), *padded([12, 5]), attention=2)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_a_decoders_next_token(name, left):
    options = (
        {"num_key_value_heads": 2, "attention_dropout": 0.2}
        if name == "Llama"
        else {"bos_token_id": 0, "eos_token_id": 0}
    )
    decoder = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{name}Config")(**SMALL, **options))
    model = Model(lambda m, ids, mask: m.decoder(ids, attention_mask=mask).logits[:, -1], decoder=decoder)
    steps = check(model, *padded([9, 6 if left else 9], left), attention=2)
    assert "skips unread tokens" in next(line for line in steps.splitlines() if "lm_head" in line)


def test_a_vision_transformer_skips_dropped_branches():
    options = {
        "img_size": 48,
        "depth": 3,
        "num_classes": 5,
        "drop_path_rate": 0.4,
        "proj_drop_rate": 0.1,
        "attn_drop_rate": 0.1,
    }
    steps = check(timm.create_model("vit_tiny_patch16_224", **options), torch.randn(2, 3, 48, 48), attention=3)
    assert all("skips dropped rows" in line for line in steps.splitlines() if "blocks.2" in line and "addmm" in line)


def test_windows():
    options = {
        "img_size": 32,
        "window_size": 4,
        "embed_dim": 12,
        "depths": (2,),
        "num_heads": (3,),
        "attn_drop_rate": 0.1,
    }
    check(
        timm.models.SwinTransformer(**options, proj_drop_rate=0.1, num_classes=5),
        torch.randn(2, 3, 32, 32),
        attention=2,
    )


def test_a_segformer_multiplies_on_its_small_maps(ran):
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], decoder_hidden_size=128, hidden_dropout_prob=0.1
    )
    model = Model(lambda m, x: m.net(x).logits, net=transformers.SegformerForSemanticSegmentation(config))
    assert "upsample_bilinear2d\n" not in check(model, torch.randn(1, 3, 64, 64), attention=4)
    large = {
        (layer.in_channels, layer.out_channels)
        for layer, _, _ in ran
        if layer.weight is not None and math.prod(layer.size) == 256
    }
    assert (8, 128) in large
    assert not {(512, 128), (128, 128)} & large


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("dims", [2, 3])
def test_a_linear_upsampling_is_the_next_convolutions_addressing(dims, corners):
    conv, up = (
        getattr(nn, f"Conv{dims}d"),
        nn.Upsample(scale_factor=2, mode="bilinear" if dims == 2 else "trilinear", align_corners=corners),
    )
    parts = {"drop": nn.Dropout(0.2), "down": conv(8, 16, 2, 2), "up": up, "merge": conv(24, 8, 3, padding=1)}
    model = Model(lambda m, x: m.merge(torch.cat([m.up(m.down(m.drop(x))), x], 1)), **parts)
    assert f"linear{dims}d + cat + conv{dims}d  [fused" in assert_matches_plain_passes(
        model, torch.randn(2, 8, *[6] * dims)
    )


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0, "chunk_size": 2}])
@pytest.mark.parametrize(("size", "mode"), [((13, 22), "bilinear"), ((6, 9, 10), "trilinear")])
def test_full_logits_never_reach_memory(instruction_set, ran, monkeypatch, size, mode, options):
    conv = getattr(nn, f"Conv{len(size)}d")(4, 11, 3)
    model, x = nn.Sequential(nn.Dropout(0.3), conv, nn.Upsample(size, mode=mode)), torch.randn(2, 4, *[6] * len(size))
    mc = sd.MonteCarlo(model, 5, seed=0, task="segmentation", **options)
    first, probabilities = mc(x), (mc.sample(x) / mc.temperature).softmax(2)
    ran.clear()
    monkeypatch.setattr(Resized, "whole", None)
    assert_same(vars(later := mc(x)), vars(first))
    assert all(layer.kind is not Kind.MAP for layer, _, _ in ran)
    torch.testing.assert_close(
        (later.mean, later.variance), (probabilities.mean(0), probabilities.var(0, correction=0))
    )


def test_other_tasks_get_the_resized_values():
    model, x = (
        nn.Sequential(nn.Dropout(0.3), nn.Conv2d(4, 3, 3), nn.Upsample((9, 9), mode="bilinear")),
        torch.randn(2, 4, 6, 6),
    )
    mc = sd.MonteCarlo(model, 5, seed=0, task="regression")
    torch.testing.assert_close(mc(x).mean, mc.sample(x).mean(0))
