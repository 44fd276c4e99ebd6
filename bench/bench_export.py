"""An exported predictor in ONNX Runtime, against plain runs of the same network there."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor, nn

import structdrop_fast as sd

from . import engines, networks
from .race import Call, Race
from .report import OURS

SAMPLES = 30
PLAIN = "one plain run"


def _in_onnx_runtime(program: torch.export.ExportedProgram, x: Tensor) -> Call:
    converted: Any = torch.onnx.export(program, verbose=False)
    run = engines.onnx_runtime(converted.model_proto.SerializeToString())
    return lambda: run(x)


@pytest.mark.parametrize("batch", ["fixed", "dynamic"])
@pytest.mark.parametrize("where", ["throughout", "in the head"])
def test_export(run: Callable, record: Callable, tiny: bool, where: str, batch: str) -> None:
    size = 32 if tiny else 224
    model = networks.settled(networks.from_torchvision("resnet18"), size).to(memory_format=torch.contiguous_format)
    if where == "throughout":
        networks.channel_dropout_throughout(model).eval()
    else:
        model.fc = nn.Sequential(nn.Dropout(0.5), model.fc).eval()
    x, mc = torch.randn(1, 3, size, size), sd.MonteCarlo(model, SAMPLES, seed=0)
    example, shapes = (x, None) if batch == "fixed" else (torch.cat([x, x]), ({0: torch.export.Dim("batch")},))
    programs = {
        OURS: mc.export(example, dynamic_shapes=shapes),
        PLAIN: torch.export.export(model, (example,), dynamic_shapes=shapes),
    }
    contenders = {name: _in_onnx_runtime(program, x) for name, program in programs.items()}
    race = Race(f"resnet18 in ONNX Runtime, dropout {where}, {batch} batch", contenders, yardsticks=(PLAIN,))
    run(race, 7)
    torch.testing.assert_close(race.latest[OURS], mc(x).mean, rtol=0, atol=1e-4)
    race.row.notes.append(f"{SAMPLES} samples cost {1 / race.row.ratio(PLAIN):.2f} plain runs")
    record(race.row)
