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
FAST = "ours, fast"


@pytest.mark.parametrize("name", NETWORKS)
def test_field(run: Callable, record: Callable, tiny: bool, tmp_path: Path, name: str) -> None:
    """The row sets float32 against float32. Its last note sets precision="fast" against peers in any precision."""
    entry, samples = NETWORKS[name], 2 * CHUNK if tiny else SAMPLES
    model, x = entry.build(tiny)
    mc, fast = (sd.MonteCarlo(model, samples, task=entry.task, precision=p) for p in ("exact", "fast"))
    theirs = networks.with_dropout_on(model).to(memory_format=peers.channels_last(x))
    exported = engines.export(model, torch.cat([x] * CHUNK), tmp_path / "model.onnx")
    contenders = {
        OURS: lambda: mc(x),
        **peers.eager(theirs, x, samples, (1, CHUNK)),
        "ONNX Runtime": peers.in_chunks(engines.onnx_runtime(exported), x, samples, CHUNK, dense=True),
        "OpenVINO": peers.in_chunks(engines.openvino(exported), x, samples, CHUNK, dense=True),
    }
    narrow = engines.narrow(exported, torch.cat([x] * CHUNK))
    contenders |= {peer: peers.in_chunks(call, x, samples, CHUNK, dense=True) for peer, call in narrow.items()}
    contenders[FAST] = lambda: fast(x)
    if not tiny:
        torch.compiler.reset()
        contenders["torch.compile"] = peers.compiled(theirs, x, samples, CHUNK, fullgraph=False)
    race = Race(
        f"{name}, {'x'.join(map(str, x.shape[2:] or x.shape[1:]))}", contenders, yardsticks=(FAST, *narrow), finalists=2
    )
    run(race, 3)
    race.row.notes.append(checks.planned(mc, x, "cpu"))
    # Eager PyTorch defines the distribution. An engine that strays from it gets a note, and its time counts.
    checks.same_distribution(race, samples, known_wrong=("ONNX Runtime", "OpenVINO", "torch.compile"))
    best = min([*race.row.peers(), *narrow], key=race.row.median)
    lead = race.row.median(best) / race.row.median(FAST)
    race.row.notes += [checks.planned(fast, x, "cpu"), f"fast is {lead:.2f} times faster than {best}"]
    record(race.row)
