"""How near the headline job comes to the machine's limits, and what a second thread gains."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import structdrop_fast as sd

from . import networks, work
from .race import Call, Race
from .report import OURS

SAMPLES = 30
_COPIED = 1 << 28  # bytes in one copy: more than any cache holds


def _job(tiny: bool) -> Call:
    """Element dropout lets the kernels skip nothing, so their work can be counted from the shapes."""
    model = networks.settled(sd.models.preact_resnet(18, 10, dropout="element", p=0.1, width=8 if tiny else 64), 32)
    mc, x = sd.MonteCarlo(model, SAMPLES), networks.images(8, 32)
    return lambda: mc(x)


def test_floor(run: Callable, record: Callable, tiny: bool, tmp_path: Path) -> None:
    job, multiply = _job(tiny), work.multiplier(tmp_path)
    job()
    layers = [layer for layer, _ in work.layers(job)]
    products, moved = sum(map(work.products, layers)), sum(map(work.traffic, layers))
    source, target = torch.ones(_COPIED // 4), torch.zeros(_COPIED // 4)
    yardsticks = {
        "its multiplications, in registers": lambda: multiply(products),
        "a copy of 256 MiB": lambda: target.copy_(source),
    }
    race = Race("PreAct-ResNet-18, element, 8 of 32x32", {OURS: job, **yardsticks}, yardsticks=tuple(yardsticks))
    run(race, 9)
    arithmetic, copy = map(race.row.median, yardsticks)
    traffic = copy * moved / (2 * _COPIED)  # a copy moves each byte twice
    race.row.notes += [
        f"{products / 1e9:.1f} G products at {products / arithmetic / 1e9:.0f} G/s take {1e3 * arithmetic:.0f} ms",
        f"{moved / 1e9:.2f} GB at {moved / traffic / 1e9:.0f} GB/s take {1e3 * traffic:.0f} ms",
        f"ours reaches {(arithmetic + traffic) / race.row.median(OURS):.0%} of that floor",
    ]
    record(race.row)


def _on_threads(count: int, call: Call) -> Call:
    def run() -> Any:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            return call()
        finally:
            torch.set_num_threads(before)

    return run


def test_threads(run: Callable, record: Callable, tiny: bool) -> None:
    job, channels = _job(tiny), 8 if tiny else 128
    x = torch.randn(24, channels, 16, 16).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(channels, channels, 3, 3).contiguous(memory_format=torch.channels_last)

    def convolutions() -> None:
        for _ in range(40):
            F.conv2d(x, weight, padding=1)

    yardsticks = {
        "ours, one thread": _on_threads(1, job),
        "PyTorch's convolution, two threads": _on_threads(2, convolutions),
        "PyTorch's convolution, one thread": _on_threads(1, convolutions),
    }
    race = Race("two threads against one", {OURS: _on_threads(2, job), **yardsticks}, yardsticks=tuple(yardsticks))
    run(race, 7)
    _, two, one = map(race.row.median, yardsticks)
    race.row.notes.append(f"ours gains {race.row.ratio('ours, one thread'):.2f}, PyTorch's convolution {one / two:.2f}")
    record(race.row)
