"""Writing a folder's results.json and report.html."""

from pathlib import Path

import torch

from ..._files import atomic
from ..._version import __version__
from ..storage import _locks
from ..storage._formats import Format
from ..storage._results import Active, Results
from ._page import render

FORMAT = Format[Results]("results")
RESULTS = "results.json"
REPORT = "report.html"
_ACTIVE = "active.json"  # apart from the results, as it may come before the study ends


def publish(folder: Path, results: Results, page: str | None = None) -> None:
    """Without a `page`, it is that of a study."""
    with _locks.lock(folder):
        _write(folder, {"software": {"structdrop_fast": __version__, "torch": torch.__version__}, **results}, page)


def add_active(study: Path, active: Active) -> None:
    """Shows these curves in a study's report, now if it has one, and whenever it is written again.

    They replace any earlier ones with the same kind and rate of dropout.
    """
    with _locks.lock(study):
        with FORMAT.reading(study / _ACTIVE):
            runs = {(run["settings"]["dropout"], run["settings"]["p"]): run for run in [*_added(study), active]}
        FORMAT.save(study / _ACTIVE, {"active": list(runs.values())})
        if (study / RESULTS).exists():
            with FORMAT.reading(study / RESULTS):
                _write(study, FORMAT.load(study / RESULTS))


def write_report(results: Results, path: Path, page: str | None = None) -> None:
    with atomic(path) as file:
        file.write((page or render("study.html", results=results)).encode())


def _added(folder: Path) -> list[Active]:
    if not (folder / _ACTIVE).exists():
        return []
    with FORMAT.reading(folder / _ACTIVE):
        runs = FORMAT.load(folder / _ACTIVE)["active"]
        return [Active(settings=run["settings"], data=run["data"], curves=run["curves"]) for run in runs]


def _write(folder: Path, results: Results, page: str | None = None) -> None:
    if added := _added(folder):
        results = {**results, "active": added}
    FORMAT.save(folder / RESULTS, results)
    write_report(results, folder / REPORT, page)
    print(f"Report: {folder / REPORT}")
