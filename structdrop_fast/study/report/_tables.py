"""The report's tables and lists, as HTML. A missing section gives an empty string."""

import html
import math
import statistics
from collections.abc import Iterable, Sequence

from .._errors import printable
from ..storage._results import ActiveCurve, Agreement, Ambiguity, Data, Estimate, Method, Settings, Shifted
from ._looks import Look, look
from ._svg import swatch

_UNDEFINED, _MINUS = "\N{EN DASH}", "\N{MINUS SIGN}"
_SHOWN_CLASSES = 20


def escape(text: object) -> str:
    return html.escape(printable(str(text)))


def name(style: Look) -> str:
    return f'<span class="name">{swatch(style)}{escape(style.label)}</span>'


def measures(rows: Sequence[Method]) -> str:
    columns = [
        [name(look(row["method"])) + _details(row) for row in rows],
        _estimates([row["accuracy"] for row in rows], 100, 2, highest=True),
        _estimates([row["nll"] for row in rows], 1, 3),
        _estimates([row["brier"] for row in rows], 1, 4),
        _estimates([row["ece"] for row in rows], 100, 2),
    ]
    return _table(["Method", "Accuracy (%)", "NLL", "Brier", "ECE (%)"], zip(*columns, strict=True))


def shifted(rows: Sequence[Shifted]) -> str:
    tables = []
    for shift in dict.fromkeys(row["shift"] for row in rows):
        part = [row for row in rows if row["shift"] == shift]
        columns = [
            [name(look(row["method"])) for row in part],
            _estimates([row["accuracy"] for row in part], 100, 2, highest=True),
            _estimates([row["nll"] for row in part], 1, 3),
            _estimates([row["ece"] for row in part], 100, 2),
            [_number(row["auroc"], 1, 3) for row in part],
        ]
        header = [escape(f"Shift: {shift}"), "Accuracy (%)", "NLL", "ECE (%)", "AUROC"]
        tables.append(_table(header, zip(*columns, strict=True)))
    return "".join(tables)


def calibration(rows: Sequence[Method]) -> str:
    cells = []
    for row in rows:
        parts = row["calibration"]
        terms = (parts["squared_error"], parts["resolution"], parts["label_variance"], parts["within_bins"])
        cells.append([name(look(row["method"])), *(_number(x, 1, 4) for x in (parts["calibration_error"], *terms))])
    terms_header = ["= Squared error", "+ Resolution", f"{_MINUS} Label variance", f"{_MINUS} Within bins"]
    return _table(["Method", "Calibration error", *terms_header], cells)


def ambiguity(rows: Sequence[Ambiguity]) -> str:
    cells = (
        [
            _group(row),
            *(_number(x, 1, 4) for x in (row["member_error"], row["ambiguity"], row["ensemble_error"], row["floor"])),
            _number(row["enough_members"], 1, 0),
        ]
        for row in rows
    )
    return _table(["Method", "One member", f"{_MINUS} Ambiguity", "= Their mean", "Floor", "Enough members"], cells)


def agreement(rows: Sequence[Agreement]) -> str:
    cells = []
    for row in rows:
        likeness = (_number(x, 1, 3) for x in (row["kappa"], row["correlation"]))
        cells.append([_group(row), *likeness, _number(row["member_accuracy"], 100, 2)])
    return _table(["Method", "Kappa", "Error correlation", "Member accuracy (%)"], cells)


def acquisitions(curves: Sequence[ActiveCurve]) -> str:
    rows = []
    for curve in curves:
        repeats = curve["accuracy"]
        first, last = [repeat[0] for repeat in repeats], [repeat[-1] for repeat in repeats]
        rises = [end / start - 1 for start, end in zip(first, last, strict=True)] if all(first) else []
        count = f"{len(repeats)} repeat{'s' * (len(repeats) > 1)}"
        details = [f"{curve['labels'][0]:,} to {curve['labels'][-1]:,} labels", count]
        rows.append([name(look(curve["acquisition"])) + _small(details), *map(_mean, (first, last, rises))])
    return _table(["Acquisition", "First round (%)", "Last round (%)", "Relative rise (%)"], rows)


def settings(values: Settings, data: Data | None) -> str:
    items = _data(data) if data else []
    for key, value in values.items():
        if value is not None:
            text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
            items.append((key.replace("_", " "), text or "none"))
    entries = (
        f"<div{' class=wide' if len(value) > 40 else ''}><dt>{escape(key)}</dt><dd>{escape(value)}</dd></div>"
        for key, value in items
    )
    return f"<dl>{''.join(entries)}</dl>" if items else ""


def _data(data: Data) -> list[tuple[str, str]]:
    classes = data["classes"]
    names = ", ".join(classes[:_SHOWN_CLASSES]) + (", \N{HORIZONTAL ELLIPSIS}" if len(classes) > _SHOWN_CLASSES else "")
    counts = {"training": data["train"], "validation": data["validation"], "test": data["test"]}
    counts["unfamiliar"] = data["unfamiliar"]
    return [
        (f"{len(classes)} classes", names),
        ("image shape", " \N{MULTIPLICATION SIGN} ".join(map(str, data["image_shape"]))),
        *((f"{part} images", f"{count:,}") for part, count in counts.items() if count),
    ]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"<tr><th scope=row>{first}{''.join(f'<td>{cell}' for cell in rest)}" for first, *rest in rows]
    head = "".join(f"<th scope=col>{title}" for title in header)
    body = "\n".join(lines)
    return f"<div class=scroll><table><thead><tr>{head}<tbody>\n{body}\n</table></div>" if lines else ""


def _details(row: Method) -> str:
    parts = _rate(row["p"])
    if row["members"] > 1:
        parts.append(f"{row['members']} {'networks' if row['method'] == 'ensemble' else 'samples'}")
    if row["temperature"] is not None:
        parts.append(f"logits / {row['temperature']:.2f}")
    return _small(parts)


def _rate(p: float | None) -> list[str]:
    return [] if p is None else [f"p = {p:g}"]


def _group(row: Agreement | Ambiguity) -> str:
    return name(look(row["method"])) + _small([*_rate(row["p"]), f"{row['members']} members"])


def _small(parts: Sequence[str]) -> str:
    return f" <small>{', '.join(f'<span>{escape(part)}</span>' for part in parts)}</small>" if parts else ""


def _estimates(column: Sequence[Estimate], scale: int, digits: int, *, highest: bool = False) -> list[str]:
    """The best is bold, and so is any that prints the same."""
    values = [item["value"] for item in column if item["value"] is not None]
    best = _number((max if highest else min)(values), scale, digits) if len(values) > 1 else None
    cells = []
    for item in column:
        text = _number(item["value"], scale, digits)
        error = None if item["value"] is None else item["standard_error"]
        cells.append((f"<b>{text}</b>" if text == best else text) + _error(error, scale, digits))
    return cells


def _mean(fractions: Sequence[float]) -> str:
    if not fractions:
        return _UNDEFINED
    spread = statistics.stdev(fractions) if len(fractions) > 1 else None
    return _number(statistics.fmean(fractions), 100, 1) + _error(spread, 100, 1)


def _error(error: float | None, scale: int, digits: int) -> str:
    return "" if error is None else f" <small>± {_number(error, scale, digits)}</small>"


def _number(value: float | None, scale: int, digits: int) -> str:
    return _UNDEFINED if value is None or not math.isfinite(value) else f"{scale * value:.{digits}f}"
