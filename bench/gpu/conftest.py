import contextlib
from collections.abc import Iterator
from typing import Any

import pytest
import torch

import structdrop_fast as sd

from ..conftest import ROWS
from ..race import Race
from ..report import OURS, Row
from .common import DRY, Timed
from .plugin import write_result


@pytest.fixture
def timed(request: pytest.FixtureRequest, benchmark: Any, monkeypatch: pytest.MonkeyPatch) -> Iterator[Timed]:
    """Runs a race, and writes its row when the test ends. Without timing it only compiles."""
    rows: list[Row] = []

    def run(race: Race) -> None:
        for name in race.names():
            try:
                race.warm_up(name, 1 if DRY or benchmark.disabled else 4)
            except Exception as error:
                if name == OURS or name in race.row.yardsticks:
                    raise
                race.withdraw(name)
                what = "is missing" if isinstance(error, ImportError) else "failed"
                race.row.notes.append(f"{name} {what} ({type(error).__name__}: {' '.join(str(error).split())[:300]})")
        benchmark.pedantic(race.time_ours, setup=race.time_others, rounds=1 if DRY else 11)
        rows.append(race.row)

    torch.manual_seed(0)
    monkeypatch.setenv("STRUCTDROP_AUTOTUNE", "never" if DRY else "now")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)  # for every contender, as cuDNN keeps one choice
    with sd.use_backend("triton") if DRY else contextlib.nullcontext():
        yield run
    for row in [] if benchmark.disabled else rows:
        request.config.stash.setdefault(ROWS, []).append(row)
        write_result(vars(row) | {"time_over_ours": {name: row.ratio(name) for name in row.seconds}})
