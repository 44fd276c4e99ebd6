"""Pre-activation ResNets for small images.

The modules' names are a stored format: checkpoints depend on them.
"""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn

from .._keys import check_int, check_probability
from ..nn import DropBlock2d, DropChannel2d, DropConv2d, DropLayer, Dropout
from ..nn._masks import MaskLayer

KINDS = ("element", "channel", "block", "layer")
_HEAD_P = 0.1
_CONV_MASKS: dict[str | None, Callable[[float], MaskLayer]] = {
    "element": Dropout,
    "channel": DropChannel2d,
    "block": lambda p: DropBlock2d(p, 3),
}

# A branch lists its convolutions as (kernel size, output channels over the stage's width).
_Branch = tuple[tuple[int, int], ...]
_BASIC: _Branch = ((3, 1), (3, 1))
_BOTTLENECK: _Branch = ((1, 1), (3, 1), (1, 4))
_DEPTHS = {
    18: (_BASIC, (2, 2, 2, 2)),
    34: (_BASIC, (3, 4, 6, 3)),
    50: (_BOTTLENECK, (3, 4, 6, 3)),
    101: (_BOTTLENECK, (3, 4, 23, 3)),
    152: (_BOTTLENECK, (3, 8, 36, 3)),
}


def preact_resnet(
    depth: int,
    num_classes: int,
    *,
    dropout: str | None = "channel",
    p: float = 0.15,
    width: int = 64,
    in_channels: int = 3,
) -> nn.Sequential:
    """An untrained pre-activation ResNet with a 3x3 stem, from images of any size to logits.

    Every model has element dropout of 0.1 before its linear layer. The state dict does not depend on `dropout` or `p`.

    Depths 18 and 34 have basic blocks, and the others bottlenecks. The stem has no stride or pooling, which suits small
    images. State-dict keys count from 1: `stem`; `stage2.block2.branch.bn1`, `.conv1`, `.bn2` and `.conv2`, and in a
    bottleneck `.bn3` and `.conv3`; `head.bn` and `head.linear`. A block that changes the map's shape has a 1x1
    `stage2.block1.shortcut`, which shares `stage2.bn` with the branch, in place of `branch.bn1`.

    Every convolution but the stem is a `DropConv2d`. Off its CPU kernels, as under autocast or `torch.compile`, train a
    model narrower than 16 in the contiguous format: torch 2.14's channels-last backward pass of a strided 1x1
    convolution can crash in oneDNN below 8 input channels with AVX2, and below 16 with AVX-512. `structdrop train`
    avoids this by itself.

    Args:
        depth: 18, 34, 50, 101 or 152.
        num_classes: the number of logits.
        dropout: "element", "channel" and "block" (3x3) mask the input of every convolution but the stem and the
            shortcuts. "layer" drops residual branches, those that downsample in training only. None does neither.
        p: the rate of that dropout, the same throughout.
        width: the channels of the stem and the first stage. Each later stage doubles them.
        in_channels: the channels of an image.
    """
    if check_int("depth", depth, 1) not in _DEPTHS:
        raise ValueError(f"depth must be one of {', '.join(map(str, _DEPTHS))}, got {depth}")
    if dropout is not None and dropout not in KINDS:
        raise ValueError(f"dropout must be one of {', '.join(map(repr, KINDS))} or None, got {dropout!r}")
    num_classes = check_int("num_classes", num_classes, 1)
    width = check_int("width", width, 1)
    in_channels = check_int("in_channels", in_channels, 1)
    p = check_probability(p)

    branch, lengths = _DEPTHS[depth]
    model = nn.Sequential(OrderedDict(stem=nn.Conv2d(in_channels, width, 3, padding=1, bias=False)))
    channels = width
    for index, length in enumerate(lengths):
        convs = [(kernel, factor * width * 2**index) for kernel, factor in branch]
        model.add_module(f"stage{index + 1}", _stage(channels, convs, length, 2 if index else 1, dropout, p))
        channels = convs[-1][1]
    head = OrderedDict(
        bn=nn.BatchNorm2d(channels),
        relu=nn.ReLU(inplace=True),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        dropout=Dropout(_HEAD_P),
        linear=nn.Linear(channels, num_classes),
    )
    model.add_module("head", nn.Sequential(head))
    return model


class Residual(nn.Module):
    """shortcut(x) + branch(x): `DropLayer` without the mask, under the same state-dict keys."""

    def __init__(self, branch: nn.Module, *, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.shortcut = shortcut
        self.branch = branch

    def forward(self, input: Tensor) -> Tensor:
        skip = input if self.shortcut is None else self.shortcut(input)
        return skip + self.branch(input)


def _stage(
    channels: int, convs: list[tuple[int, int]], length: int, stride: int, dropout: str | None, p: float
) -> nn.Sequential:
    stage = nn.Sequential()
    out_channels = convs[-1][1]
    for number in range(1, length + 1):
        shortcut = None
        if stride != 1 or channels != out_channels:
            # Both paths of a projection block read the pre-activated input, so its first BatchNorm and ReLU stand
            # before it. Only a stage's first block projects.
            stage.add_module("bn", nn.BatchNorm2d(channels))
            stage.add_module("relu", nn.ReLU(inplace=True))
            shortcut = DropConv2d(channels, out_channels, 1, stride, bias=False)
        branch = _branch(channels, convs, stride, dropout, p, activated=shortcut is not None)
        if dropout == "layer":
            stage.add_module(f"block{number}", DropLayer(branch, p, shortcut=shortcut, sample_at_test=stride == 1))
        else:
            stage.add_module(f"block{number}", Residual(branch, shortcut=shortcut))
        channels, stride = out_channels, 1
    return stage


def _branch(
    channels: int, convs: list[tuple[int, int]], stride: int, dropout: str | None, p: float, *, activated: bool
) -> nn.Sequential:
    """BatchNorm, ReLU, mask and convolution, for each of `convs`. The first 3x3 convolution takes the stride."""
    branch = nn.Sequential()
    strided = [kernel for kernel, _ in convs].index(3) + 1
    for number, (kernel, out_channels) in enumerate(convs, start=1):
        if number > 1 or not activated:
            branch.add_module(f"bn{number}", nn.BatchNorm2d(channels))
            branch.add_module(f"relu{number}", nn.ReLU(inplace=True))
        shape = (channels, out_channels, kernel, stride if number == strided else 1, kernel // 2)
        mask = _CONV_MASKS[dropout](p) if dropout in _CONV_MASKS else None  # without one it still trains on the kernels
        branch.add_module(f"conv{number}", DropConv2d(*shape, bias=False, dropout=mask))
        channels = out_channels
    return branch
