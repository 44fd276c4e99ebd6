"""Models of Hugging Face, MONAI, timm and segmentation-models-pytorch are planned whole, as their users write them."""

import copy

import monai
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import transformers as hf
from support import calibrated, plain_pass, relative_error

import structdrop_fast as sd
from structdrop_fast import _tree
from structdrop_fast._compiler.capture import cache

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


def image(*shape):
    return lambda: {"args": [torch.randn(shape or (2, 3, 64, 64))]}


def text():
    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[0, int(torch.randint(3, 8, ())) :] = 0
    return {"input_ids": torch.randint(99, (2, 9)), "attention_mask": mask}


def scan():
    return {"args": [monai.data.MetaTensor(torch.randn(1, 1, 32, 32, 32), affine=torch.diag(torch.rand(4)))]}


def hf_resnet():
    config = hf.ResNetConfig(depths=[1, 2], hidden_sizes=[32, 64], embedding_size=16)
    return sd.add_dropout(hf.ResNetForImageClassification(config), "channel")


def segformer():
    config = hf.SegformerConfig(depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], hidden_dropout_prob=0.1)
    return hf.SegformerForSemanticSegmentation(config)


def distilbert():
    config = hf.DistilBertConfig(vocab_size=99, dim=32, n_layers=2, n_heads=2, hidden_dim=48)
    return hf.DistilBertForSequenceClassification(config)


def basic_unet():
    return monai.networks.nets.BasicUNet(features=(4, 4, 8, 8, 8, 4), dropout=0.1)


CASES = {
    "ResNet": (hf_resnet, image()),
    "ViT": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=64, hidden_dropout_prob=0.1)),
        image(),
    ),
    "SegFormer": (segformer, image()),
    "DistilBERT": (distilbert, text),
    "BERT": (lambda: hf.BertForTokenClassification(hf.BertConfig(**SMALL, vocab_size=99)), text),
    "BasicUNet": (basic_unet, image(1, 1, 32, 32, 32)),
    "BasicUNet on a MetaTensor": (basic_unet, scan),
    "SegResNet": (lambda: monai.networks.nets.SegResNet(2, in_channels=3, dropout_prob=0.2), image()),
    "DeepLabV3+": (lambda: smp.DeepLabV3Plus("resnet18", encoder_weights=None, classes=3), image()),
    "tf_efficientnet_b0": (
        lambda: timm.create_model("tf_efficientnet_b0", drop_path_rate=0.3, drop_rate=0.2),
        image(8, 3, 96, 96),
    ),
    "timm's feature hooks": (
        lambda: timm.create_model("resnet10t", features_only=True, feature_cls="hook", drop_block_rate=0.3),
        image(),
    ),
    "TransformerEncoderLayer": (lambda: torch.nn.TransformerEncoderLayer(16, 2, 24), image(5, 2, 16)),
}


@pytest.mark.parametrize("name", CASES)
def test_model(name, monkeypatch):
    make, inputs = CASES[name]
    model, given = make(), inputs()
    calibrated(model, *given.pop("args", ()), **given)
    mc, twin = sd.MonteCarlo(model, 3, seed=0), copy.deepcopy(model)
    for _ in range(2):
        given = inputs()
        args = given.pop("args", ())
        samples = _tree.leaves(mc.sample(*args, **given), torch.Tensor)[-1]
        for t in (0, 2):
            expected = _tree.leaves(plain_pass(twin, *args, sample=t, **given), torch.Tensor)[-1]
            assert relative_error(samples[t], expected) < 1e-4
        assert relative_error(samples[0], samples[2]) > 1e-3
        monkeypatch.setattr(cache, "record", None)  # the plan serves the next input too
        assert "opaque:" not in mc.explain(*args, **given)


@pytest.mark.parametrize("answer", [lambda y: None, lambda y: y, lambda y: y * y.affine[0, 0].float()])
def test_a_hook_on_a_meta_tensor_is_a_part_of_its_own_and_sees_each_scans_metadata(answer):
    model, seen = monai.networks.nets.DenseNet(2, 1, 2, 4, 2, (1, 1), dropout_prob=0.2), []
    model.class_layers.relu.register_forward_hook(lambda module, args, y: seen.append(y.affine) or answer(y))
    mc = sd.MonteCarlo(model, 3, seed=0)
    for _ in range(2):
        x = monai.data.MetaTensor(torch.randn(2, 1, 16, 16), affine=torch.diag(torch.rand(4)))
        seen.clear()
        samples = mc.sample(x)
        assert [affine.equal(x.affine) for affine in seen] == [True] * 3
        assert relative_error(samples[2], plain_pass(model, x, sample=2)) < 1e-4
    assert "opaque: class_layers.relu, because" in mc.explain(x)
