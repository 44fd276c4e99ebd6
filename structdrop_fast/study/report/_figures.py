"""What a study's figures show. Each is a few panels and a legend; `_svg` lays them out."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..storage._results import ActiveCurve, Bin, Intervals, MembersCurve, Method, RateCurve, RiskCurve, Unfamiliar
from ._styles import Style, style_of
from ._svg import Chart, Panel

SPARSE_BIN = 30  # a point of a reliability diagram stands for at least so many images, if there are that many


class Point(NamedTuple):
    """Of a reliability diagram, in percent. `low` and `high` bound the gap."""

    images: int
    confidence: float
    gap: float
    low: float
    high: float


def reliability_points(bins: Sequence[Bin]) -> list[Point]:
    """Sparse bins are pooled with their neighbours: alone they would be noise, and left out they would hide images."""
    groups: list[list[Bin]] = []
    pending: list[Bin] = []
    for item in bins:
        pending.append(item)
        if sum(each["count"] for each in pending) >= SPARSE_BIN:
            groups.append(pending)
            pending = []
    if groups:
        groups[-1] += pending
    elif any(each["count"] for each in pending):
        groups = [pending]
    return [_point(group) for group in groups]


def _point(bins: Sequence[Bin]) -> Point:
    n = sum(item["count"] for item in bins)
    confidence = sum(item["count"] * item["confidence"] for item in bins) / n
    accuracy = sum(item["count"] * item["accuracy"] for item in bins) / n
    z = 1.96  # Wilson's 95% interval, which stays wide when a few images are all right or all wrong
    units = sum(item.get("groups", item["count"]) for item in bins)  # an image's pixels count once
    centre = (accuracy + z**2 / (2 * units)) / (1 + z**2 / units)
    half = z * math.sqrt(accuracy * (1 - accuracy) / units + z**2 / (4 * units**2)) / (1 + z**2 / units)
    gap, low, high = (100 * (value - confidence) for value in (accuracy, centre - half, centre + half))
    return Point(n, 100 * confidence, gap, low, high)


def reliability(rows: list[Method]) -> Chart:
    diagrams = [(row, points) for row in rows if (points := reliability_points(row["reliability"]))]
    every = [point for _, points in diagrams for point in points]
    return Chart([_reliability_panel(row, points, every) for row, points in diagrams], [], small=True)


def _reliability_panel(row: Method, points: list[Point], every: list[Point]) -> Panel:
    style, ece = style_of(row["method"]), row["ece"]["value"]

    def draw(axes: Axes) -> None:
        images, confidence, gap, low, high = np.array(points).T
        axes.axhline(0, color="0.35", linewidth=0.8)
        axes.vlines(confidence, low, high, color=style.colour, linewidth=1, alpha=0.55)
        axes.plot(confidence, gap, color=style.colour, linewidth=1)
        axes.scatter(confidence, gap, 8 + 60 * images / images.sum(), style.colour, marker=style.marker, zorder=3)
        # All the diagrams share their scales.
        axes.set_xlim(min(80, *(point.confidence for point in every)) - 4, 104)
        axes.set_ylim(min(-5, *(point.low for point in every)) - 2, max(5, *(point.high for point in every)) + 2)
        axes.set_xticks([tick for tick in range(0, 101, 20) if tick >= axes.get_xlim()[0]])

    title = style.label if ece is None else f"{style.label}, ECE {ece:.2%}"
    return Panel(title, "Confidence (%)", "Accuracy \N{MINUS SIGN} confidence (%)", draw)


def risks(curves: list[RiskCurve]) -> Chart:
    def draw(axes: Axes) -> None:
        for curve in curves:
            _line(axes, [100 * x for x in curve["coverage"]], 100 * np.array(curve["risk"]), style_of(curve["method"]))

    panel = Panel("Errors among the most confident", "Coverage (%)", "Risk (%)", draw)
    styles = [(style_of(curve["method"]), curve["area"]) for curve in curves]
    return Chart([panel], [style._replace(label=f"{style.label}, area {area:.2%}") for style, area in styles])


def intervals(rows: list[Intervals], curves: list[RiskCurve]) -> Chart:
    def covered(axes: Axes) -> None:
        axes.plot([0, 100], [0, 100], color="0.35", linewidth=0.8)
        for row in rows:
            _line(axes, [100 * x for x in row["levels"]], 100 * np.array(row["covered"]), style_of(row["method"]))

    def errors(axes: Axes) -> None:
        for curve in curves:
            _line(axes, [100 * x for x in curve["coverage"]], np.sqrt(curve["risk"]), style_of(curve["method"]))

    panels = [
        Panel("Reliability", "Level (%)", "Targets covered (%)", covered),
        Panel("Error among the most certain", "Coverage (%)", "RMSE", errors),
    ]
    return Chart(panels, [style_of(row["method"]) for row in rows])


def members(curves: list[MembersCurve]) -> Chart:
    def draw(values: list[list[float]], axes: Axes) -> None:
        for curve, fractions in zip(curves, values, strict=True):
            _line(axes, curve["members"], 100 * np.array(fractions), style_of(curve["method"]))
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))

    panels = [
        Panel("Test accuracy", "Members", "Accuracy (%)", partial(draw, [curve["accuracy"] for curve in curves])),
        Panel("Test ECE", "Members", "ECE (%)", partial(draw, [curve["ece"] for curve in curves])),
    ]
    return Chart(panels, [style_of(curve["method"]) for curve in curves])


def rates(curves: list[RateCurve]) -> Chart:
    def panel(title: str, label: str, scale: int, measure: Callable[[RateCurve], Sequence[float | None]]) -> Panel:
        def draw(axes: Axes) -> None:
            for curve in curves:
                style, values = style_of(curve["method"]), scale * np.array(measure(curve), float)  # None leaves a gap
                _line(axes, curve["p"], values, style)
                chosen = values[np.isclose(curve["p"], curve["chosen"])]
                axes.plot([curve["chosen"]] * len(chosen), chosen, "o", color=style.colour, fillstyle="none", ms=12)
            if len(ticks := sorted({p for curve in curves for p in curve["p"]})) <= 7:
                axes.set_xticks(ticks, [f"{p:g}" for p in ticks])
            axes.margins(0.08)

        return Panel(title, "Dropout rate p", label, draw)

    panels = [
        panel("Validation NLL", "NLL (nats)", 1, lambda curve: curve["validation_nll"]),
        panel("Test NLL", "NLL (nats)", 1, lambda curve: curve["test_nll"]),
        panel("Validation accuracy", "Accuracy (%)", 100, lambda curve: curve["validation_accuracy"]),
        panel("Test accuracy", "Accuracy (%)", 100, lambda curve: curve["test_accuracy"]),
    ]
    return Chart(panels, [style_of(curve["method"]) for curve in curves])


def unfamiliar(rows: list[Unfamiliar]) -> Chart:
    panels = [
        Panel("Test (hollow) and unfamiliar (solid)", "Mean entropy (nats)", None, partial(_entropies, rows)),
        Panel("Telling them apart by entropy", "AUROC", None, partial(_aurocs, rows)),
    ]
    return Chart(panels, [])


def _entropies(rows: list[Unfamiliar], axes: Axes) -> None:
    for place, row in enumerate(rows):
        style, known, unknown = style_of(row["method"]), row["test_entropy"], row["unfamiliar_entropy"]
        axes.plot([known, unknown], [place, place], color=style.colour, linewidth=1.2)
        axes.plot(known, place, marker=style.marker, color=style.colour, markerfacecolor="white", ms=7, clip_on=False)
        axes.plot(unknown, place, marker=style.marker, color=style.colour, ms=7)
    axes.set_xlim(left=0)
    _name_rows(axes, rows)


def _aurocs(rows: list[Unfamiliar], axes: Axes) -> None:
    for place, row in enumerate(rows):
        style, auroc = style_of(row["method"]), row["auroc"]
        axes.plot([0.5, auroc], [place, place], color=style.colour, linewidth=1.2)
        axes.plot(auroc, place, marker=style.marker, color=style.colour, ms=7, clip_on=False)
        axes.annotate(f"{auroc:.3f}", (auroc, place), (7, -3), textcoords="offset points", fontsize=9)
    axes.axvline(0.5, color="0.35", linewidth=0.8)
    axes.set_xlim(min(0.5, *(row["auroc"] for row in rows)) - 0.02, 1.08)
    _name_rows(axes, rows)


def _name_rows(axes: Axes, rows: list[Unfamiliar]) -> None:
    axes.set_yticks(range(len(rows)), [style_of(row["method"]).label for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.yaxis.grid(False)


def learning(curves: list[ActiveCurve]) -> Chart:
    panels = [Panel("Test accuracy", "Labelled images", "Accuracy (%)", partial(_learning, curves))]
    random = next((curve for curve in curves if curve["acquisition"] == "random"), None)
    if random is not None and (gains := _gains(curves, random)):
        panels.append(Panel("Gain over random", "Labelled images", "Accuracy (points)", partial(_learning, gains)))
    return Chart(panels, [style_of(curve["acquisition"]) for curve in curves])


def progress(curve: ActiveCurve) -> list[tuple[float, float | None]]:
    """The first accuracy, the last, and the relative rise: each as its mean and standard deviation over the repeats."""
    first, last = np.array(curve["accuracy"])[:, [0, -1]].T
    rise = last / np.where(first > 0, first, np.nan) - 1
    return [(x.mean(), x.std(ddof=1) if len(x) > 1 and np.isfinite(x).all() else None) for x in (first, last, rise)]


def _gains(curves: list[ActiveCurve], random: ActiveCurve) -> list[ActiveCurve]:
    """Each repeat less random's mean. Random stays in, since its own spread is the yardstick."""
    mean = np.mean(random["accuracy"], 0)
    alike = (curve for curve in curves if curve["labels"] == random["labels"])
    gains: list[ActiveCurve] = [{**curve, "accuracy": (curve["accuracy"] - mean).tolist()} for curve in alike]
    return gains if len(gains) > 1 else []


def _learning(curves: list[ActiveCurve], axes: Axes) -> None:
    for curve in curves:
        style, repeats = style_of(curve["acquisition"]), 100 * np.array(curve["accuracy"])
        _line(axes, curve["labels"], repeats.mean(0), style)
        axes.fill_between(curve["labels"], repeats.min(0), repeats.max(0), color=style.colour, alpha=0.13, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def _line(axes: Axes, x: Sequence[float], y: np.ndarray, style: Style) -> None:
    every = math.ceil(len(x) / 12) or 1
    axes.plot(x, y, color=style.colour, marker=style.marker, markevery=every, markersize=4.5, linewidth=1.4)
