"""The networks that are timed. They are untrained, and channels-last for every contender."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from structdrop_fast.nn._sites import stochastic_layers

CHANNEL_DROPOUT = {3: nn.Dropout1d, 4: nn.Dropout2d, 5: nn.Dropout3d}  # by the axes of a batch


def images(count: int, size: int) -> Tensor:
    return torch.randn(count, 3, size, size).contiguous(memory_format=torch.channels_last)


def settle(model: nn.Module, batch: Tensor) -> nn.Module:
    """The model in eval mode, with BatchNorm statistics as training leaves them, or values would fade or explode."""
    for module in model.train().modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0
    with torch.no_grad():
        model(batch)
    return model.eval()


def settled(model: nn.Module, size: int) -> nn.Module:
    return settle(model, torch.randn(8, 3, size, size)).to(memory_format=torch.channels_last)


def with_dropout_on(model: nn.Module) -> nn.Module:
    """A copy for the peers, of a model in torch's and torchvision's layers."""
    model = copy.deepcopy(model).eval()
    for layer in stochastic_layers(model):
        layer.train()
    return model


def channel_dropout_throughout(model: nn.Module, p: float = 0.05) -> nn.Module:
    """Put torch's channel dropout before every convolution but the stem, the shortcuts and those of gates."""
    convs = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    for name, conv in convs[1:]:
        if not {"downsample", "shortcut", "fc1", "fc2"}.intersection(name.split(".")):
            model.set_submodule(name, nn.Sequential(CHANNEL_DROPOUT[conv.weight.dim()](p), conv))
    return model


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128), classes: int = 4) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_two_convolutions, (3, *widths), widths))
        self.up = nn.ModuleList(_two_convolutions(a + b, b) for a, b in zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return self.head(x)


def _two_convolutions(channels: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs in (channels, width):
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def from_torchvision(name: str, **options: object) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, weights=None, **options)


def _from_timm(name: str, **options: object) -> nn.Module:
    import timm

    return timm.create_model(name, **options)


# Each takes the side of an image. Dropout and stochastic depth that a network already has sample too.
ZOO: dict[str, Callable[[int], nn.Module]] = {
    "resnet18": lambda _: channel_dropout_throughout(from_torchvision("resnet18")),
    "efficientnet_b0": lambda _: channel_dropout_throughout(from_torchvision("efficientnet_b0")),
    "convnext_tiny": lambda _: channel_dropout_throughout(from_torchvision("convnext_tiny")),
    "densenet121": lambda _: channel_dropout_throughout(from_torchvision("densenet121")),
    "lraspp": lambda _: channel_dropout_throughout(
        from_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None)
    ),
    "timm_resnet50": lambda _: channel_dropout_throughout(_from_timm("resnet50", zero_init_last=False)),
    "timm_vit_tiny": lambda size: _from_timm("vit_tiny_patch16_224", img_size=size, proj_drop_rate=0.1),
    "unet": lambda _: channel_dropout_throughout(UNet()),
}
SEGMENTERS = ("lraspp", "unet")
