"""`MonteCarlo` on other people's networks, in their own dropout layers, against the best eager way."""

import concurrent.futures
import gc
import multiprocessing
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import nn

import structdrop_fast as sd

from . import checks, networks, peers
from .race import Race
from .report import OURS, Row

SAMPLES = 30


@pytest.mark.parametrize("name", networks.ZOO)
def test_dropout_throughout(run: Callable, record: Callable, tiny: bool, name: str) -> None:
    size, samples, chunks = (64, 4, (1, 4)) if tiny else (96, SAMPLES, (1, 5, SAMPLES))
    model, x = networks.settled(networks.ZOO[name](size), size), networks.images(2, size)
    mc = sd.MonteCarlo(model, samples, task="segmentation" if name in networks.SEGMENTERS else "classification")
    contenders = {OURS: lambda: mc(x), **peers.eager(networks.with_dropout_on(model), x, samples, chunks)}
    race = Race(f"{name}, {len(x)} images of {size}x{size}", contenders, finalists=1)
    run(race, 5)
    race.row.notes.append(checks.planned(mc, x, "cpu"))
    checks.same_distribution(race, samples)
    record(race.row)


@pytest.mark.parametrize("images", [1, 8])
def test_dropout_in_the_head(run: Callable, record: Callable, tiny: bool, images: int) -> None:
    size = 32 if tiny else 224
    model, x = networks.settled(networks.from_torchvision("resnet18"), size), networks.images(images, size)
    model.fc = nn.Sequential(nn.Dropout(0.5), model.fc).eval()
    mc = sd.MonteCarlo(model, SAMPLES)
    contenders = {OURS: lambda: mc(x), "one plain pass": peers.in_chunks(model, x, 1, 1)}
    race = Race(f"resnet18, head only, {images} of {size}x{size}", contenders, yardsticks=("one plain pass",))
    run(race, 11)
    cost = f"{SAMPLES} samples cost {1 / race.row.ratio('one plain pass'):.2f} plain passes"
    race.row.notes += [cost, checks.planned(mc, x, "cpu")]
    assert race.latest[OURS].variance.max() > 0
    record(race.row)


def _first_and_later_call(size: int, samples: int, threads: int) -> tuple[float, float]:
    torch.set_num_threads(threads)
    model = networks.channel_dropout_throughout(networks.from_torchvision("resnet50"))
    model, x = networks.settled(model, size), networks.images(1, size)
    mc = sd.MonteCarlo(model, samples)
    first, later = timeit.repeat(lambda: mc(x), gc.enable, repeat=2, number=1)
    checks.planned(mc, x, "cpu")
    return first, later


def test_first_call(benchmark: Any, record: Callable, tiny: bool) -> None:
    """Each round is a new process, so that the first call also pays for what it imports."""
    size, samples, rounds = (32, 2, 1) if tiny else (224, SAMPLES, 3)
    times = []

    def in_a_new_process() -> None:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            times.append(pool.submit(_first_and_later_call, size, samples, torch.get_num_threads()).result())

    benchmark.pedantic(in_a_new_process, rounds=rounds)
    first, later = map(list, zip(*times, strict=True))
    note = f"the first call adds {statistics.median(a - b for a, b in times):.2f} s"
    job = f"resnet50, first call, 1 of {size}x{size}"
    record(Row(job, {OURS: first, "ours, second call": later}, ("ours, second call",), [note]))
