"""Results as tables of text, for the terminal."""

import statistics
from collections.abc import Sequence

from ..storage._results import ActiveCurve, Estimate, Results


def summary(results: Results) -> str:
    methods = [
        [
            row["method"],
            _number(row["p"], "g"),
            _estimate(row["accuracy"], 100, ".2f"),
            _estimate(row["nll"], 1, ".3f"),
            _estimate(row["brier"], 1, ".4f"),
            _estimate(row["ece"], 100, ".2f"),
        ]
        for row in results.get("methods", [])
    ]
    agreement = [
        [row["method"], _number(row["p"], "g"), str(row["members"]), _number(row["kappa"], ".3f")]
        for row in results.get("agreement", [])
    ]
    ambiguity = [
        [
            row["method"],
            *(f"{error:.4f}" for error in (row["member_error"], row["ensemble_error"], row["floor"])),
            _number(row["enough_members"], "d"),
        ]
        for row in results.get("ambiguity", [])
    ]
    unfamiliar = [
        [row["method"], f"{row['test_entropy']:.3f}", f"{row['unfamiliar_entropy']:.3f}", f"{row['auroc']:.3f}"]
        for row in results.get("unfamiliar", [])
    ]
    shifted: dict[str, list[list[str]]] = {}
    for row in results.get("shifted", []):
        cells = [
            _estimate(row["accuracy"], 100, ".2f"),
            _estimate(row["nll"], 1, ".3f"),
            _estimate(row["ece"], 100, ".2f"),
        ]
        shifted.setdefault(row["shift"], []).append([row["method"], *cells, _number(row["auroc"], ".3f")])
    tables = [
        _table(["Test set", "p", "accuracy %", "NLL", "Brier", "ECE %"], methods),
        *(_table([f"Shift: {name}", "accuracy %", "NLL", "ECE %", "AUROC"], rows) for name, rows in shifted.items()),
        _table(["Agreement", "p", "members", "kappa"], agreement),
        _table(["Brier", "one member", "all", "floor", "members to 1% of it"], ambiguity),
        _table(["Entropy", "test", "unfamiliar", "AUROC"], unfamiliar),
        *(_acquisitions(active["curves"]) for active in results.get("active", [])),
    ]
    if tuned := results.get("settings", {}).get("tuned"):
        tables.insert(1, f"Tuned: {tuned}\n")
    return "\n".join(table for table in tables if table)


def _acquisitions(curves: Sequence[ActiveCurve]) -> str:
    columns = [
        [f"{100 * statistics.fmean(repeats):.2f}" for repeats in zip(*curve["accuracy"], strict=True)]
        for curve in curves
    ]
    rows = [[f"{count} labels", *cells] for count, *cells in zip(curves[0]["labels"], *columns, strict=True)]
    return _table(["Test accuracy %", *(curve["acquisition"] for curve in curves)], rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    lines = [header, *([f"  {name}", *cells] for name, *cells in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "".join(
        name.ljust(first) + "".join(cell.rjust(width + 3) for cell, width in zip(cells, widths, strict=True)) + "\n"
        for name, *cells in lines
    )


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _estimate(estimate: Estimate, scale: int, style: str) -> str:
    value, error = (None if x is None else scale * x for x in (estimate["value"], estimate["standard_error"]))
    return _number(value, style) + ("" if error is None else f" +- {error:{style}}")
