"""Results as tables of text, for the terminal."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..storage._results import ActiveCurve, Results

# For each key of a row in results.json: its column's heading, the factor, and the format.
_COLUMNS = {
    "p": ("p", 1, "g"),
    "members": ("members", 1, "d"),
    "accuracy": ("accuracy %", 100, ".2f"),
    "nll": ("NLL", 1, ".3f"),
    "brier": ("Brier", 1, ".4f"),
    "ece": ("ECE %", 100, ".2f"),
    "auroc": ("AUROC", 1, ".3f"),
    "risk": ("risk %", 100, "g"),
    "coverage": ("coverage %", 100, ".1f"),
    "error": ("wrong %", 100, ".2f"),
    "rmse": ("RMSE", 1, ".4g"),
    "width": ("width", 1, ".4g"),
    "kappa": ("kappa", 1, ".3f"),
    "member_error": ("one member", 1, ".4f"),
    "ensemble_error": ("all", 1, ".4f"),
    "floor": ("floor", 1, ".4f"),
    "enough_members": ("members to 1% of it", 1, "d"),
    "test_entropy": ("test", 1, ".3f"),
    "unfamiliar_entropy": ("unfamiliar", 1, ".3f"),
}


def summary(results: Results) -> str:
    shifted, tuned = results.get("shifted", []), results.get("settings", {}).get("tuned")
    shifts = {name: [row for row in shifted if row["shift"] == name] for name in (row["shift"] for row in shifted)}
    tables = [
        _methods("Test set", results.get("methods", []), "p", "accuracy", "nll", "brier", "ece"),
        _methods("Intervals", results.get("intervals", []), "rmse", "coverage", "width"),
        _methods("Referral", results.get("referral", []), "risk", "coverage", "error", "auroc"),
        f"Tuned: {tuned}\n" if tuned else "",
        *(_methods(f"Shift: {name}", rows, "accuracy", "nll", "ece", "auroc") for name, rows in shifts.items()),
        _methods("Agreement", results.get("agreement", []), "p", "members", "kappa"),
        _methods("Brier", results.get("ambiguity", []), "member_error", "ensemble_error", "floor", "enough_members"),
        _methods("Entropy", results.get("unfamiliar", []), "test_entropy", "unfamiliar_entropy", "auroc"),
        *(_acquisitions(active["curves"]) for active in results.get("active", [])),
    ]
    return "\n".join(filter(None, tables))


def _methods(title: str, rows: Sequence[Mapping[str, object]], *keys: str) -> str:
    cells = [[str(row["method"]), *(_cell(row[key], *_COLUMNS[key][1:]) for key in keys)] for row in rows]
    return _table([title, *(_COLUMNS[key][0] for key in keys)], cells) if rows else ""


def _cell(figure: object, scale: int, style: str) -> str:
    """A number, None or an `Estimate`."""
    value, error = (figure["value"], figure["standard_error"]) if isinstance(figure, dict) else (figure, None)
    text = format(scale * value, style) if isinstance(value, (int, float)) else "-"
    return text if error is None else f"{text} +- {scale * error:{style}}"


def _acquisitions(curves: Sequence[ActiveCurve]) -> str:
    columns = [[f"{100 * mean:.2f}" for mean in np.mean(curve["accuracy"], 0)] for curve in curves]
    rows = [[f"{count} labels", *cells] for count, *cells in zip(curves[0]["labels"], *columns, strict=True)]
    return _table(["Test accuracy %", *(curve["acquisition"] for curve in curves)], rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, *([f"  {name}", *cells] for name, *cells in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "".join(
        name.ljust(first) + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True)) + "\n"
        for name, *cells in lines
    )
