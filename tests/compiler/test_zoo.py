"""Other people's models, against plain passes on the reference backend."""

import pytest
import timm
import torch
from support import assert_matches_plain_passes, calibrated, plain_pass, relative_error
from torch import nn
from torchvision import models

import structdrop_fast as sd


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = self.pair(3, 16), self.pair(16, 32), self.pair(32, 16)
        self.grow, self.head = nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv2d(16, 4, 1)

    @staticmethod
    def pair(channels, width):
        layers = [(nn.Conv2d(c, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(True)) for c in (channels, width)]
        return nn.Sequential(*layers[0], *layers[1])

    def forward(self, x):
        skip = self.down(x)
        y = self.grow(self.middle(nn.functional.max_pool2d(skip, 2)))
        y = nn.functional.pad(y, [0, skip.size(3) - y.size(3), 0, skip.size(2) - y.size(2)])
        return self.head(self.up(torch.cat([skip, y], dim=1)))


def convnext():
    sizes = [models.convnext.CNBlockConfig(16, 32, 2), models.convnext.CNBlockConfig(32, None, 2)]
    return models.ConvNeXt(sizes, stochastic_depth_prob=0.3, layer_scale=1.0)


VIT = {"img_size": 64, "dynamic_img_size": False}
CASES = {
    "resnet, channel": (models.resnet18, "channel"),
    "resnet, layer": (models.resnet18, "layer"),
    "efficientnet as it is": (models.efficientnet_b0, None),
    "convnext, block": (convnext, "block"),
    "densenet, element": (lambda: models.DenseNet(8, (2, 3), 16), "element"),
    "timm resnet as it is": (lambda: timm.create_model("resnet14t", drop_block_rate=0.05, drop_path_rate=0.2), None),
    "timm resnet, channel": (lambda: timm.create_model("resnet10t"), "channel"),
    "timm vit as it is": (lambda: timm.create_model("test_vit", **VIT, proj_drop_rate=0.1, drop_rate=0.1), None),
    "timm vit, layer": (lambda: timm.create_model("test_vit", **VIT), "layer"),
    "u-net, block": (UNet, "block"),
}


@pytest.mark.parametrize("name", CASES)
def test_model(name):
    make, kind = CASES[name]
    model, x = calibrated(make(), torch.randn(8, 3, 64, 64)), torch.randn(2, 3, 64, 64)
    if kind is not None:
        sd.add_dropout(model, kind, p=0.4 if kind == "layer" else 0.1)
    assert_matches_plain_passes(model, x)
    assert relative_error(*(plain_pass(model, x, sample=t) for t in (0, 1))) > 1e-2


def test_lraspp():
    model = models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    model, x = (
        sd.add_dropout(calibrated(model, torch.randn(8, 3, 65, 49)), "channel", p=0.05),
        torch.randn(2, 3, 65, 49),
    )
    mc = sd.MonteCarlo(model, 3, seed=0, task="segmentation")
    assert relative_error(mc.sample(x)["out"][2], plain_pass(model, x, sample=2)["out"]) < 1e-4
    assert mc(x)["out"].entropy.shape == (2, 65, 49)
    assert "plain passes" not in mc.explain(x)
