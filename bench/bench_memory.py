"""The peak working memory of `predict`, as the samples and the examples grow tenfold. It needs Linux.

Run `python -m bench.bench_memory`. Each row has its own process, and its results go to disk.
"""

import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import structdrop_fast as sd

MIB = 1 << 20
BATCH, WIDTH, CLASSES = 8, 32, 21
ROWS = [(30, 32), (300, 32), (30, 320)]  # samples, examples


def resident(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def measure(samples: int, examples: int, side: int, budget: int) -> int:
    """The peak of resident memory, over that of a process that has loaded the model and all the code."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for channels in (3, WIDTH, WIDTH):
        layers += [nn.Conv2d(channels, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH), nn.ReLU(), sd.DropChannel2d(0.1)]
    model = nn.Sequential(*layers, nn.Conv2d(WIDTH, CLASSES, 1))
    mc = sd.MonteCarlo(model, samples, seed=0, task="segmentation", memory_budget=budget)
    mc.predict([torch.randn(1, 3, 4, 4)], progress=False)
    before = resident("VmRSS")
    batches = (torch.randn(BATCH, 3, side, side) for _ in range(examples // BATCH))
    with tempfile.TemporaryDirectory() as folder:
        mc.predict(batches, directory=Path(folder, "results"), progress=False)
    return resident("VmHWM") - before


def run(side: int = 64, budget: int = 256 * MIB) -> list[int]:
    print("\n| Samples | Examples | Peak working memory | All the samples would take |\n|---|---|---|---|")
    peaks = []
    for samples, examples in ROWS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks.append(pool.submit(measure, samples, examples, side, budget).result())
        logits = 4 * samples * examples * CLASSES * side**2
        print(f"| {samples} | {examples} | {peaks[-1] / MIB:.0f} MiB | {logits / MIB:.0f} MiB |", flush=True)
    return peaks


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_is_flat(tiny: bool, capsys: pytest.CaptureFixture) -> None:
    side, budget = (16, 16 * MIB) if tiny else (64, 256 * MIB)
    with capsys.disabled():
        first, *others = run(side, budget)
    assert max(others) < first + budget  # more samples may fill the budget better


if __name__ == "__main__":
    run()
