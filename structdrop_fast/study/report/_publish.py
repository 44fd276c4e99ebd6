"""Writing a folder's results.json and report.html."""

from pathlib import Path
from typing import cast

import torch

from ..._version import __version__
from ..storage import _formats, _locks
from ..storage._results import Active, Results
from ._page import write_report

RESULTS = "results.json"
REPORT = "report.html"
_ACTIVE = "active.json"  # apart from the results, as it may come before the study ends


def publish(folder: Path, results: Results) -> None:
    with _locks.lock(folder):
        _write(folder, {"software": {"structdrop_fast": __version__, "torch": torch.__version__}, **results})


def add_active(study: Path, active: Active) -> None:
    """Shows these curves in a study's report, now if it has one, and whenever it is written again.

    They replace any earlier ones with the same kind and rate of dropout.
    """
    with _locks.lock(study):
        with _formats.reading(study / _ACTIVE, "results"):
            runs = {(run["settings"]["dropout"], run["settings"]["p"]): run for run in [*_added(study), active]}
        _formats.save_json(study / _ACTIVE, "results", {"active": list(runs.values())})
        if (study / RESULTS).exists():
            results = cast(Results, _formats.load_json(study / RESULTS, "results"))
            with _formats.reading(study / RESULTS, "results"):
                _write(study, results)


def _added(folder: Path) -> list[Active]:
    if not (folder / _ACTIVE).exists():
        return []
    with _formats.reading(folder / _ACTIVE, "results"):
        runs = _formats.load_json(folder / _ACTIVE, "results")["active"]
        return [Active(settings=run["settings"], data=run["data"], curves=run["curves"]) for run in runs]


def _write(folder: Path, results: Results) -> None:
    if added := _added(folder):
        results = {**results, "active": added}
    _formats.save_json(folder / RESULTS, "results", results)
    write_report(results, folder / REPORT)
    print(f"Report: {folder / REPORT}")
