"""`tiled` against MONAI's sliding window in a loop, and its peak memory as the voxels grow tenfold."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from torch import Tensor, nn

import structdrop_fast as sd

from . import networks
from .bench_memory import MIB, resident
from .race import Race
from .report import OURS

SAMPLES = 30


def _unet(channels: tuple[int, ...]) -> nn.Module:
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, channels, (2,) * (len(channels) - 1), num_res_units=2, dropout=0.1).eval()


def test_tiled(run: Callable, record: Callable, tiny: bool) -> None:
    from monai.inferers import sliding_window_inference

    side = 16 if tiny else 64
    model, x = _unet((16, 32, 64, 128)), torch.randn(1, 1, side * 7 // 4, side * 7 // 4, side)
    mc, dropping = sd.MonteCarlo(model, SAMPLES, task="segmentation"), networks.with_dropout_on(model)

    @torch.no_grad()
    def loop(windows: int) -> Tensor:
        each = (sliding_window_inference(x, side, windows, dropping, mode="gaussian") for _ in range(SAMPLES))
        return sum(logits.softmax(1) for logits in each) / SAMPLES

    contenders = {OURS: lambda: mc.tiled(x, side, progress=False).mean}
    contenders |= {f"MONAI in a loop, {n} at a time": lambda n=n: loop(n) for n in (1, 4)}
    race = Race(f"3d U-Net, 4 windows of {side}^3", contenders)
    run(race, 3)
    assert all((mean - race.latest[OURS]).abs().mean() < 0.05 for mean in race.latest.values())
    record(race.row)


def measure(path: Path, side: int) -> int:
    """The peak of resident memory, over that of a process that has loaded the model and all the code.

    The pages of the mapped input count as resident once read. They are the system's file cache, and are left out.
    """
    mc = sd.MonteCarlo(_unet((4, 8)), 4, seed=0, task="segmentation")
    mc.tiled(torch.randn(1, 1, 4, 4, 4), 4, progress=False)
    before = resident("VmRSS")
    mc.tiled(numpy.load(path, mmap_mode="r"), side, directory=path.with_name("maps"), progress=False)
    return resident("VmHWM") - before - path.stat().st_size


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_tiled_memory_is_flat(tiny: bool, capsys: pytest.CaptureFixture) -> None:
    side, peaks = 8 if tiny else 64, []
    for shape in ((2, 2, 2), (4, 4, 5)):
        with tempfile.TemporaryDirectory() as folder:
            x, path = torch.randn(1, 1, *[side * n for n in shape]), Path(folder, "x.npy")
            numpy.save(path, x.numpy())
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peaks.append(pool.submit(measure, path, side).result())
        with capsys.disabled():
            print(f"\n{x.numel()} voxels, {32 * x.numel() / MIB:.0f} MiB of files: a peak of {peaks[-1] / MIB:.0f} MiB")
    assert peaks[1] < 1.25 * peaks[0] + 16 * MIB
