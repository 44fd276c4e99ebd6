"""`MonteCarlo` against the best CPU engines, on the networks that people sample."""

from collections.abc import Callable
from pathlib import Path

import pytest
import torch

import structdrop_fast as sd

from . import checks, engines, networks, peers
from .field import NETWORKS
from .race import Race
from .report import OURS

SAMPLES, CHUNK = 30, 3


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_field(run: Callable, record: Callable, tiny: bool, tmp_path: Path, name: str, precision: str) -> None:
    """With "fast", the peers may be narrow too."""
    entry, samples = NETWORKS[name], 2 * CHUNK if tiny else SAMPLES
    model, x = entry.build(tiny)
    mc = sd.MonteCarlo(model, samples, task=entry.task, precision=precision)
    theirs = networks.with_dropout_on(model).to(memory_format=peers.channels_last(x))
    exported = engines.export(model, torch.cat([x] * CHUNK), tmp_path / "model.onnx")
    contenders = {
        OURS: lambda: mc(x),
        **peers.eager(theirs, x, samples, (1, CHUNK)),
        "ONNX Runtime": peers.in_chunks(engines.onnx_runtime(exported), x, samples, CHUNK, dense=True),
        "OpenVINO": peers.in_chunks(engines.openvino(exported), x, samples, CHUNK, dense=True),
    }
    if precision == "fast":
        narrow = engines.narrow(exported, torch.cat([x] * CHUNK))
        contenders |= {peer: peers.in_chunks(call, x, samples, CHUNK, dense=True) for peer, call in narrow.items()}
    if not tiny:
        torch.compiler.reset()
        contenders["torch.compile"] = peers.compiled(theirs, x, samples, CHUNK, fullgraph=False)
    race = Race(f"{name}, {'x'.join(map(str, x.shape[2:] or x.shape[1:]))}, {precision}", contenders, finalists=2)
    run(race, 3)
    race.row.notes.append(checks.planned(mc, x, "cpu"))
    # Eager PyTorch defines the distribution. An engine that strays from it gets a note, and its time counts.
    checks.same_distribution(race, samples, known_wrong=("ONNX Runtime", "OpenVINO", "torch.compile"))
    record(race.row)
