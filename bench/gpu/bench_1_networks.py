"""Whole networks."""

import pytest
from torch import nn

import structdrop_fast as sd
from structdrop_fast.study.training._baseline import plain_copy

from ..networks import channel_dropout_throughout, from_torchvision, settled, with_dropout_on
from .common import DRY, Timed, maps, needs_device
from .networks import UNet3d, race_network

pytestmark = needs_device


@pytest.mark.parametrize("images", [2] if DRY else [256, 1])
def test_preact_resnet18(timed: Timed, images: int) -> None:
    """With channel dropout: the one structured kind that baal and torch-uncertainty both sample."""
    model, size = sd.models.preact_resnet(18, 10, dropout="channel", p=0.1, width=8 if DRY else 64), 4 if DRY else 32
    if DRY:  # as much of it as the interpreter has time for
        model = nn.Sequential(model.stem, model.stage1.block1, sd.models.preact_resnet(18, 10, width=1).head)
    model = settled(model, size)
    race_network("PreAct-ResNet-18", model, plain_copy(model), maps(images, 3, size, size), timed, libraries=True)


@pytest.mark.skipif(DRY, reason="too large for the interpreter")
@pytest.mark.parametrize("images", [8, 1])
def test_resnet50(timed: Timed, images: int) -> None:
    model = settled(channel_dropout_throughout(from_torchvision("resnet50")), 224)
    race_network("ResNet-50", model, with_dropout_on(model), maps(images, 3, 224, 224), timed)


def test_unet3d(timed: Timed) -> None:
    model, size = (UNet3d((2,)), 4) if DRY else (UNet3d(), 64)
    race_network("3d U-Net", model.eval(), with_dropout_on(model), maps(1, 1, size, size, size), timed)
