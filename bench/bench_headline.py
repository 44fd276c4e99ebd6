"""30 samples of a ResNet: `MonteCarlo` against the best that PyTorch offers, and the libraries that are installed."""

import importlib.util
from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn

import structdrop_fast as sd
from structdrop_fast.study.training._baseline import plain_copy

from . import checks, networks, peers
from .race import Call, Race
from .report import OURS

RATES = {"element": 0.1, "channel": 0.1, "block": 0.1, "layer": 0.25}
SAMPLES = 30
# By the number of images: the samples in each of the peers' passes, eager and compiled. They are fastest at
# 20 to 100 rows in a pass.
CHUNKS = {1: ((1, 10, 30), (30,)), 8: ((1, 3, 10), (10,)), 64: ((1,), (1,))}


@pytest.fixture
def compete(run: Callable, record: Callable, tiny: bool) -> Callable[..., None]:
    def compete(
        job: str, model: nn.Module, plain: nn.Module, x: Tensor, chunks: tuple, known_wrong: tuple = (), **others: Call
    ) -> None:
        mc = sd.MonteCarlo(model, SAMPLES)
        torch.compiler.reset()
        contenders = {OURS: lambda: mc(x), **peers.eager(plain, x, SAMPLES, chunks[0]), **others}
        for chunk in chunks[1]:
            compiled = peers.compiled(plain, x, SAMPLES, chunk, backend="eager" if tiny else "inductor")
            contenders[f"torch.compile, frozen, chunks of {chunk}"] = compiled
        race = Race(f"{job}, {len(x)} of {x.shape[2]}x{x.shape[3]}", contenders, finalists=2 if others else 1)
        run(race, 3 if len(x) > 8 else 5)
        race.row.notes.append(checks.planned(mc, x, "cpu"))
        checks.same_distribution(race, SAMPLES, known_wrong)
        record(race.row)

    return compete


def _libraries(kind: str, plain: nn.Module, x: Tensor) -> dict[str, Call]:
    """baal and torch-uncertainty switch on torch's own dropout layers only, so they cannot sample the other kinds."""
    found = {}
    if importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxscript"):
        found["ONNX Runtime, chunks of 3"] = peers.onnx_runtime(plain, x, SAMPLES, 3)
    for name, make in (("baal", peers.baal), ("torch_uncertainty", peers.torch_uncertainty)):
        if kind in ("element", "channel") and importlib.util.find_spec(name):
            found[f"{name}, looped"] = make(plain, x, SAMPLES, batched=False)
    return found


@pytest.mark.parametrize("images", CHUNKS, ids="{}_images".format)
@pytest.mark.parametrize("kind", RATES)
def test_headline(compete: Callable, tiny: bool, kind: str, images: int) -> None:
    model = sd.models.preact_resnet(18, 10, dropout=kind, p=RATES[kind], width=8 if tiny else 64)
    model, x = networks.settled(model, 32), networks.images(min(images, 2) if tiny else images, 32)
    plain = plain_copy(model)
    others = _libraries(kind, plain, x) if images == 8 else {}
    compete(f"PreAct-ResNet-18, {kind}", model, plain, x, CHUNKS[images], **others)


@pytest.mark.parametrize("images", [1, 8], ids="{}_images".format)
def test_bottlenecks_at_32(compete: Callable, tiny: bool, images: int) -> None:
    model = networks.settled(sd.models.preact_resnet(50, 10, dropout="channel", p=0.1, width=8 if tiny else 64), 32)
    chunks = ((1, 10, 30), (30,)) if images == 1 else ((1, 3), (1,))
    compete("PreAct-ResNet-50, channel", model, plain_copy(model), networks.images(images, 32), chunks)


def test_bottlenecks_at_224(compete: Callable, tiny: bool) -> None:
    size = 64 if tiny else 224
    model = networks.settled(networks.channel_dropout_throughout(networks.from_torchvision("resnet50")), size)
    x = networks.images(1, size)
    plain = networks.with_dropout_on(model)
    # Compiled with freezing, this network's mean disagrees with eager PyTorch's as it does with ours.
    compete("torchvision ResNet-50, channel", model, plain, x, ((1, 3, 10), (3,)), known_wrong=("torch.compile",))
