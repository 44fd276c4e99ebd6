"""PreAct-ResNet-18, 8 images of 32x32, 30 samples: `MonteCarlo` against the best that PyTorch offers."""

from collections.abc import Callable

import pytest
import torch

import structdrop_fast as sd
from structdrop_fast.study._baseline import plain_copy

from . import checks, peers
from .networks import settled
from .race import Race
from .report import OURS

RATES = {"element": 0.1, "channel": 0.1, "block": 0.1, "layer": 0.25}
SAMPLES = 30
EAGER_CHUNKS = (1, 3, 10, 30)
COMPILED_CHUNKS = (3,)  # each is a compilation for each kind


@pytest.mark.parametrize("kind", RATES)
def test_headline(run: Callable, record: Callable, tiny: bool, kind: str) -> None:
    images, width = (2, 4) if tiny else (8, 64)
    model = settled(sd.models.preact_resnet(18, 10, dropout=kind, p=RATES[kind], width=width), 32)
    x = torch.randn(images, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    mc, plain = sd.MonteCarlo(model, SAMPLES), plain_copy(model)

    torch.compiler.reset()
    contenders = {OURS: lambda: mc(x), **peers.eager(plain, x, SAMPLES, EAGER_CHUNKS)}
    for chunk in COMPILED_CHUNKS:
        compiled = peers.compiled(plain, x, SAMPLES, chunk, backend="eager" if tiny else "inductor")
        contenders[f"torch.compile, frozen, chunks of {chunk}"] = compiled
    race = Race(f"PreAct-ResNet-18, {kind}, {images} images", contenders, finalists=2)
    run(race, 5)
    race.row.notes.append(checks.planned(mc, x, "cpu"))
    checks.same_distribution(race, SAMPLES)
    record(race.row)
