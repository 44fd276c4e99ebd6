"""A training step of PreAct-ResNet-18 and of a 3d U-Net, against the same networks in other libraries' layers."""

import functools
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import structdrop_fast as sd
from structdrop_fast.study.training._baseline import plain_copy

from . import networks
from .bench_memory import MIB, resident
from .race import Call, Race
from .report import OURS

PEER = "PyTorch"


def _step(name: str, kind: str, tiny: bool) -> Call:
    """Forward, backward and SGD with momentum. It returns the loss."""
    torch.manual_seed(0)
    batch, width = (4, 16) if tiny else (64, 64)
    model = sd.models.preact_resnet(18, 10, dropout=kind, p=0.1, width=width).to(memory_format=torch.channels_last)
    model = model if name == OURS else plain_copy(model).train()
    return _stepper(model, networks.images(batch, 32), torch.randint(10, (batch,)))


def _unet3d_step(name: str, tiny: bool) -> Call:
    """MONAI's U-Net with its own dropout, and channel dropout before every convolution of more than one channel."""
    from monai.networks.nets import UNet

    torch.manual_seed(0)
    model, size = UNet(3, 1, 3, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, dropout=0.1), 32 if tiny else 64
    for place, conv in list(model.named_modules()):
        if isinstance(conv, nn.Conv3d) and conv.in_channels > 1:
            options = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding
            ours = sd.DropConv3d(*options, dropout=sd.DropChannel3d(0.05))
            ours.load_state_dict(conv.state_dict())
            model.set_submodule(place, ours if name == OURS else nn.Sequential(nn.Dropout3d(0.05), conv))
    x = torch.randn(1, 1, size, size, size)
    return _stepper(sd.convert(model) if name == OURS else model, x, (x[:, 0] > 0).long())


def _stepper(model: nn.Module, x: Tensor, labels: Tensor) -> Call:
    optimiser = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)

    def step() -> float:
        optimiser.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def _peak_memory(name: str, kind: str, tiny: bool) -> int:
    """The peak of resident memory in two steps, over that of a process that has loaded the model and all the code."""
    _step(name, kind, True)()
    step = _step(name, kind, tiny)
    before = resident("VmRSS")
    step(), step()
    return resident("VmHWM") - before


@pytest.mark.parametrize("kind", ["channel", "block", "unet3d"])
def test_step(run: Callable, record: Callable, tiny: bool, kind: str) -> None:
    make = (
        functools.partial(_unet3d_step, tiny=tiny)
        if kind == "unet3d"
        else functools.partial(_step, kind=kind, tiny=tiny)
    )
    race = Race(f"training step, {kind}", {name: make(name) for name in (OURS, PEER)})
    run(race, 9)
    assert race.first[OURS] == pytest.approx(race.first[PEER], rel=0.25)
    assert tiny or all(race.latest[name] < race.first[name] for name in (OURS, PEER))
    record(race.row)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("kind", ["channel", "block"])
def test_peak_memory(tiny: bool, kind: str, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture) -> None:
    # By default glibc keeps freed tensors' pages, in holes whose total differs by 100 MiB from run to run.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    peaks = {}
    for name in (OURS, PEER):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[name] = round(pool.submit(_peak_memory, name, kind, tiny).result() / MIB)
    with capsys.disabled():
        print(f"\n- training step, {kind}: peak memory in MiB: {peaks}")
    assert tiny or peaks[OURS] < peaks[PEER]
