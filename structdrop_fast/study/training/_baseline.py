"""Monte Carlo dropout as it is written without this package, to compare speed with."""

import copy
import importlib

import torch
from torch import Tensor, nn

from ...models._preact_resnet import Residual
from ...nn import DropBlock2d, DropChannel2d, DropConv2d, DropLayer, Dropout, StochasticDepth
from ...nn._masks import MaskLayer


def plain_copy(model: nn.Module) -> nn.Module:
    """A channels-last copy of a `preact_resnet` in torch's layers, with dropout on and BatchNorm in eval mode.

    Block and layer dropout are torchvision's; without it they raise ImportError.
    """
    return _plain(copy.deepcopy(model).eval()).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


@torch.inference_mode()
def mean_of_passes(model: nn.Module, x: Tensor, *, samples: int) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    return torch.stack([model(x).softmax(1) for _ in range(samples)]).mean(0)


def _plain(module: nn.Module) -> nn.Module:
    if isinstance(module, MaskLayer):
        return _plain_mask(module)
    if isinstance(module, DropConv2d):
        conv = nn.Conv2d(module.in_channels, module.out_channels, 1, device="meta")
        for name in ("weight", "bias", "kernel_size", "stride", "padding"):
            setattr(conv, name, getattr(module, name))
        return conv if module.dropout is None else nn.Sequential(_plain_mask(module.dropout), conv)
    if isinstance(module, DropLayer):
        mask = [_plain_mask(module.dropout)] if module.sample_at_test else []
        shortcut = None if module.shortcut is None else _plain(module.shortcut)
        return Residual(nn.Sequential(_plain(module.branch), *mask), shortcut=shortcut)
    for name, child in module.named_children():
        setattr(module, name, _plain(child))
    return module


def _plain_mask(layer: MaskLayer) -> nn.Module:
    match layer:
        case Dropout():
            return nn.Dropout(layer.p)
        case DropChannel2d():
            return nn.Dropout2d(layer.p)
        case DropBlock2d():
            return _DropBlock(layer.p, layer.block_size)
        case StochasticDepth():
            return importlib.import_module("torchvision.ops").StochasticDepth(layer.p, layer.mode)
    raise TypeError(f"there is no plain layer for {layer!r}")


class _DropBlock(nn.Module):
    """torchvision's DropBlock, which fails on a 2x2 map. A block that covers the whole map is channel dropout."""

    def __init__(self, p: float, block_size: int) -> None:
        super().__init__()
        self.blocks = importlib.import_module("torchvision.ops").DropBlock2d(p, block_size)
        self.channels = nn.Dropout2d(p)

    def forward(self, input: Tensor) -> Tensor:
        return self.channels(input) if max(input.shape[2:]) <= self.blocks.block_size else self.blocks(input)
