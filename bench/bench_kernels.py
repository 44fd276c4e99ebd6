"""Each kind of CPU layer beside PyTorch's own, both from a channel mask to the end of the layer.

Both leave the result channels-last. `MonteCarlo.sample` would copy it to the default layout as well.
"""

from collections.abc import Callable

import pytest
import torch
from torch import nn

import structdrop_fast as sd

from . import networks, peers
from .race import Race
from .report import OURS

SAMPLES = 12
# The layers, and an example's shape.
KERNELS: dict[str, tuple[Callable[[], list[nn.Module]], tuple[int, ...]]] = {
    "1x1": (lambda: [nn.Conv2d(256, 256, 1), nn.BatchNorm2d(256), nn.ReLU()], (256, 28, 28)),
    "3x3": (lambda: [nn.Conv2d(128, 128, 3, padding=1), nn.ReLU()], (128, 28, 28)),
    "3x3, stride 2": (lambda: [nn.Conv2d(64, 128, 3, 2, 1)], (64, 56, 56)),
    "3x3, dilated": (lambda: [nn.Conv2d(128, 128, 3, padding=2, dilation=2)], (128, 32, 32)),
    "3x3, 8 groups": (lambda: [nn.Conv2d(128, 128, 3, padding=1, groups=8)], (128, 28, 28)),
    "7x7, stride 2": (lambda: [nn.Conv2d(3, 64, 7, 2, 3)], (3, 112, 112)),
    "depthwise 3x3, SiLU": (lambda: [nn.Conv2d(144, 144, 3, padding=1, groups=144), nn.SiLU()], (144, 56, 56)),
    "depthwise 7x7": (lambda: [nn.Conv2d(96, 96, 7, padding=3, groups=96)], (96, 56, 56)),
    "transposed": (lambda: [nn.ConvTranspose2d(64, 32, 3, 2, 1, 1)], (64, 32, 32)),
    "1d": (lambda: [nn.Conv1d(64, 64, 7, padding=3), nn.LeakyReLU()], (64, 2048)),
    "3d": (lambda: [nn.Conv3d(32, 32, 3, padding=1), nn.InstanceNorm3d(32), nn.PReLU()], (32, 16, 16, 16)),
    "linear, GELU": (lambda: [nn.LayerNorm(192), nn.Linear(192, 768), nn.GELU()], (256, 192)),
    "GroupNorm": (lambda: [nn.GroupNorm(8, 64), nn.SiLU()], (64, 56, 56)),
    "max pooling": (lambda: [nn.MaxPool2d(3, 2, 1)], (64, 56, 56)),
    "upsampling": (lambda: [nn.Upsample(scale_factor=2), nn.Conv2d(32, 16, 3, padding=1)], (32, 56, 56)),
}
AFTER_A_CONVOLUTION = ("GroupNorm", "max pooling")  # only a convolution shows a plan which axis has the channels


@pytest.mark.parametrize("name", KERNELS)
def test_kernel(run: Callable, record: Callable, tiny: bool, name: str) -> None:
    layers, shape = KERNELS[name]
    samples, x = 2 if tiny else SAMPLES, torch.randn(1, *shape)
    layout, model = peers.channels_last(x), nn.Sequential(networks.CHANNEL_DROPOUT[x.dim()](0.05), *layers()).eval()
    theirs = torch.no_grad()(networks.with_dropout_on(model).to(memory_format=layout))
    x, many = (torch.cat([x] * count).contiguous(memory_format=layout) for count in (1, samples))
    if name in AFTER_A_CONVOLUTION:
        model.insert(0, nn.Conv2d(shape[0], shape[0], 1, groups=shape[0]))  # it is shared, and costs next to nothing
    mc = sd.MonteCarlo(model, samples)
    _, key, settings, _ = mc._options()
    chunks = torch.no_grad()(lambda: list(mc._engine.chunks(model, ((x,), {}), key, settings)))
    race = Race(name, {OURS: chunks, "PyTorch": lambda: theirs(many)})
    run(race, 15)
    assert all("  [" in line for line in mc.explain(x).partition("for each sample:\n")[2].splitlines())
    record(race.row)
