"""How near the headline job comes to the machine's limits, and what a second thread gains."""

import ctypes
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import structdrop_fast as sd
from structdrop_fast._kernels import ConvLaunch, Operands, Workspace

from . import networks
from .race import Call, Race
from .report import OURS

SAMPLES = 30
_COPIED = 1 << 28  # bytes in one copy: more than any cache holds


def _job(tiny: bool) -> Call:
    """Element dropout lets the kernels skip nothing, so their work can be counted from the shapes."""
    model = networks.settled(sd.models.preact_resnet(18, 10, dropout="element", p=0.1, width=8 if tiny else 64), 32)
    mc, x = sd.MonteCarlo(model, SAMPLES), networks.images(8, 32)
    return lambda: mc(x)


def _work(job: Call, monkeypatch: pytest.MonkeyPatch) -> tuple[int, int]:
    """The multiplications of the job's fused convolutions, and the bytes of their operands and results."""
    counts, launch = [], ConvLaunch.__call__

    def counted(self: ConvLaunch, x: Tensor, weight: Tensor, operands: Operands, workspace: Workspace) -> Tensor:
        out = launch(self, x, weight, operands, workspace)
        if self.fused:
            rows, _, height, width = out.shape
            tiles, strided = -(-height // 4) * -(-width // 4), self.description.geometry.stride != (1, 1)
            products = height * width if weight.shape[2] == 1 else tiles * (81 if strided else 36)
            moved = [t.nbytes for t in (x, weight, out, operands.residual) if t is not None]
            counts.append((rows * products * weight.shape[0] * weight.shape[1], sum(moved)))
        return out

    job()
    with monkeypatch.context() as patch:
        patch.setattr(ConvLaunch, "__call__", counted)
        job()
    return sum(count[0] for count in counts), sum(count[1] for count in counts)


def _multiplier(folder: Path) -> Callable[[int, int], float]:
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run(["c++", *flags, Path(__file__).with_name("peak.cpp"), "-o", folder / "peak.so"], check=True)
    multiply = ctypes.CDLL(str(folder / "peak.so")).multiply
    multiply.argtypes, multiply.restype = [ctypes.c_int64, ctypes.c_int], ctypes.c_float
    return multiply


def test_floor(run: Callable, record: Callable, tiny: bool, monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    job, multiply = _job(tiny), _multiplier(tmp_path)
    products, moved = _work(job, monkeypatch)
    source, target = torch.ones(_COPIED // 4), torch.zeros(_COPIED // 4)
    yardsticks = {
        "its multiplications, in registers": lambda: multiply(products, torch.get_num_threads()),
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
