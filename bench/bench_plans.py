"""What plans cost: recording them, finding them again, and their opaque parts."""

import contextlib
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor, nn

import structdrop_fast as sd
from structdrop_fast._compiler.executable import Executable

from . import networks
from .race import Race
from .report import OURS, Row

SAMPLES = 30
PLAIN = "one plain pass"


class _Branch(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x if x[0, 0] > 0 else x + 1


class _Noise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + torch.randn_like(x) if self.training else x


@torch.library.custom_op("bench_plans::twice", mutates_args=())
def _twice(x: Tensor) -> Tensor:
    return 2 * x


class _Unknown(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _twice(x)


def _hooked() -> nn.Module:
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, y: 2 * y)
    return layer


HEADS = {"hook": _hooked, "branch": _Branch, "unknown op": _Unknown, "extra layer": _Noise}


def _network(name: str, size: int) -> nn.Module:
    if name == "resnet50":
        return networks.settled(networks.channel_dropout_throughout(networks.from_torchvision(name)), size)
    return sd.models.preact_resnet(18, 10, dropout="channel").eval()


@pytest.mark.parametrize("head", HEADS)
def test_opaque_head(run: Callable, record: Callable, tiny: bool, head: str) -> None:
    size = 32 if tiny else 224
    model, x = networks.settled(networks.from_torchvision("resnet18"), size), networks.images(1, size)
    model.fc = nn.Sequential(nn.Dropout(0.5), HEADS[head](), model.fc).eval()
    mc = sd.MonteCarlo(model, SAMPLES, extra_layers=[_Noise] * (head == "extra layer"))
    race = Race(
        f"resnet18, {head} in the head",
        {OURS: lambda: mc(x), PLAIN: torch.no_grad()(lambda: model(x))},
        yardsticks=(PLAIN,),
    )
    run(race, 11)
    race.row.notes.append(f"{SAMPLES} samples cost {1 / race.row.ratio(PLAIN):.2f} plain passes")
    record(race.row)


@pytest.mark.parametrize(("name", "images", "size"), [("preact18", 8, 32), ("preact18", 1, 32), ("resnet50", 1, 224)])
def test_new_plan(run: Callable, record: Callable, tiny: bool, name: str, images: int, size: int) -> None:
    size, samples = (32, 1) if tiny else (size, 2)  # few, so that their noise does not hide the difference
    model, x = _network(name, size), networks.images(images, size)
    mc = sd.MonteCarlo(model, samples)

    def plain() -> Tensor:
        with torch.no_grad(), sd.sampling(model, seed=0):
            return model(x)

    contenders = {OURS: lambda: sd.MonteCarlo(model, samples)(x), "a later call": lambda: mc(x), PLAIN: plain}
    race = Race(f"{name}, a new plan, {images} of {size}x{size}", contenders, yardsticks=("a later call", PLAIN))
    run(race, 7)
    extra = (race.row.median(OURS) - race.row.median("a later call")) / race.row.median(PLAIN)
    race.row.notes.append(f"the first call adds {extra:.1f} plain passes")
    record(race.row)


class _Launched(BaseException):
    pass


@pytest.mark.parametrize("name", ["preact18", "resnet50"])
def test_before_the_first_launch(benchmark: Any, record: Callable, tiny: bool, name: str) -> None:
    mc, x = sd.MonteCarlo(_network(name, 32), 2, seed=0), networks.images(1, 32)

    def until_launch(after_a_call: bool) -> float:
        ends: list[float] = []

        def launch(*_: object) -> None:
            ends.append(time.perf_counter())
            raise _Launched

        with mock.patch.object(Executable, "__call__", launch), contextlib.suppress(_Launched):
            if after_a_call:
                torch.ones(1 << 22).sum()  # as a network does, this sweeps the interpreter out of the caches
            start = time.perf_counter()
            mc(x)
        return ends[0] - start

    benchmark.pedantic(mc, (x,), rounds=2)
    warm, cold = ([until_launch(swept) for _ in range(2 if tiny else 101)] for swept in (False, True))
    record(Row(f"{name}, Python before the first launch", {OURS: warm, "on cold caches": cold}, ("on cold caches",)))


def test_many_lengths(benchmark: Any, record: Callable, tiny: bool) -> None:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    config = DistilBertConfig(vocab_size=1000, dim=128, n_layers=2, n_heads=4, hidden_dim=512)
    model, times, peaks = DistilBertForSequenceClassification(config).eval(), {OURS: [], "plain passes": []}, []
    mc = sd.MonteCarlo(model, SAMPLES)

    def sweep() -> None:
        for length in range(3 if tiny else 208, 0 if tiny else 8, -1):
            tokens, start = torch.randint(1000, (1, length)), time.perf_counter()
            mc(tokens)
            middle = time.perf_counter()
            with torch.no_grad(), sd.sampling(model):
                sum(model(tokens).logits.softmax(1) for _ in range(SAMPLES))
            times[OURS].append(middle - start)
            times["plain passes"].append(time.perf_counter() - middle)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)

    benchmark.pedantic(sweep, rounds=1)
    note = f"peak memory grew by {peaks[-1] - peaks[len(peaks) // 10]:.0f} MiB after the first tenth"
    record(
        Row(
            f"a small DistilBERT, {len(peaks)} lengths",
            {k: [statistics.fmean(t)] for k, t in times.items()},
            (),
            [note],
        )
    )
