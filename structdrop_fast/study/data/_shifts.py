"""Images as a worse camera would take them, to see how uncertainty holds up away from the training data."""

import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ._sets import Images

SHIFTS = ("noise", "blur")
_NOISE = 0.08  # its standard deviation, where white is 1
_BLUR = 1 / 32  # its standard deviation, as a share of the shorter side; at least a pixel
_ROWS = 256


def shifted(images: Images) -> dict[str, Images]:
    """By the names in `SHIFTS`. The noise is the same in every run."""
    generator, sigma = torch.Generator().manual_seed(0), max(1, _BLUR * min(images.pixels.shape[2:]))
    changes = (lambda x: x + _NOISE * torch.randn(x.shape, generator=generator), lambda x: _blurred(x, sigma))
    sets = {}
    for name, change in zip(SHIFTS, changes, strict=True):
        parts = [(255 * change(part / 255)).round().clamp(0, 255).byte() for part in images.pixels.split(_ROWS)]
        sets[name] = dataclasses.replace(images, pixels=torch.cat(parts).contiguous(memory_format=torch.channels_last))
    return sets


def _blurred(images: Tensor, sigma: float) -> Tensor:
    radius = math.ceil(3 * sigma)
    taps = (-0.5 * (torch.arange(-radius, radius + 1) / sigma).square()).softmax(0)
    planes = F.pad(images.reshape(-1, 1, *images.shape[2:]), [radius] * 4, mode="replicate")
    return F.conv2d(F.conv2d(planes, taps.view(1, 1, -1, 1)), taps.view(1, 1, 1, -1)).reshape(images.shape)
