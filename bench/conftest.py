from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

import structdrop_fast as sd
from structdrop_fast.study.commands import _info

from .race import Race
from .report import OURS, Row, table

ROWS = pytest.StashKey[list[Row]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tiny", action="store_true", help="run the benchmarks at sizes that only show that they work")


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if rows := config.stash.get(ROWS, []):
        terminalreporter.section("tiny sizes: these times mean nothing" if config.getoption("tiny") else "results")
        terminalreporter.line(f"{_info.report()}\n\n{table(rows)}")


@pytest.fixture
def tiny(request: pytest.FixtureRequest) -> bool:
    return request.config.getoption("tiny")


@pytest.fixture
def record(request: pytest.FixtureRequest, benchmark: Any) -> Iterator[Callable[[Row], None]]:
    """Adds a row to the summary, and to what pytest-benchmark saves."""
    rows: list[Row] = []
    torch.manual_seed(0)
    with sd.use_backend("cpu"):
        yield rows.append
    for row in rows:
        benchmark.extra_info.update(seconds=row.seconds, notes=row.notes)
        for best in row.peers()[:1]:
            benchmark.extra_info.update(best_peer=best, ratio=row.ratio(best))
    request.config.stash.setdefault(ROWS, []).extend(rows)


@pytest.fixture
def run(benchmark: Any, tiny: bool) -> Callable[[Race, int], None]:
    """Runs a race of so many rounds. pytest-benchmark times ours, and the others take their turns in between."""

    def run_race(race: Race, rounds: int) -> None:
        for name in race.names():
            race.warm_up(name, 2 if name == OURS else 1)
        benchmark.pedantic(race.time_ours, setup=race.time_others, rounds=2 if tiny else rounds)

    return run_race
