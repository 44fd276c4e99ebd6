"""Writing a folder's results.json and report.html."""

from pathlib import Path
from typing import cast

from . import _files, _locks
from ._report import write_report
from ._results import Active, Results

RESULTS = "results.json"
REPORT = "report.html"
_ACTIVE = "active.json"  # apart from the results, as it may come before the study ends


def publish(folder: Path, results: Results) -> None:
    with _locks.lock(folder):
        _write(folder, results)


def add_active(study: Path, active: Active) -> None:
    """Shows these curves in a study's report, now if it has one, and whenever it is written again."""
    with _locks.lock(study):
        _files.save_json(study / _ACTIVE, "results", {"active": active})
        if (study / RESULTS).exists():
            results = cast(Results, _files.load_json(study / RESULTS, "results"))
            with _files.reading(study / RESULTS, "results"):
                _write(study, results)


def _write(folder: Path, results: Results) -> None:
    if (folder / _ACTIVE).exists():
        with _files.reading(folder / _ACTIVE, "results"):
            results = {**results, "active": _files.load_json(folder / _ACTIVE, "results")["active"]}
    _files.save_json(folder / RESULTS, "results", results)
    write_report(results, folder / REPORT)
    print(f"Report: {folder / REPORT}")
