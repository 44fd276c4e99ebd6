"""Panels as SVG, one at a time, for a page that reflows them. The bytes are repeatable."""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import Affine2D

from ._styles import Style


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str | None  # None where the rows have names
    draw: Callable[[Axes], None]


class Chart(NamedTuple):
    panels: list[Panel]
    legend: list[Style]
    small: bool = False


# In inches. Fixed margins line the panels up, and draw several times faster than a layout engine.
_SIZE, _SMALL_SIZE = (4.4, 3.1), (3.1, 2.7)
_LEFT, _LEFT_OF_NAMES, _RIGHT, _BOTTOM, _TOP = 0.68, 1.05, 0.17, 0.52, 0.32

_STYLE: dict[str, object] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],  # as wide as each other, so the margins fit both
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "0.6",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
}


def inline(panel: Panel, small: bool, name: str) -> tuple[str, str]:
    """The viewBox and the content of the panel's <svg> element. `name` keeps its ids apart from other panels'."""
    with styled(name):
        head, _, body = svg_text(lay_out([panel], small)).partition(">")
    body = re.sub(r'<g id="[^"]*"', "<g", body)  # the same names in every figure, and never referred to
    return head.partition('viewBox="')[2].partition('"')[0], body.rpartition("</svg>")[0]


def outline(marker: str) -> str:
    """The points of an SVG polygon, about 10 wide, in the shape of a matplotlib marker."""
    style = MarkerStyle(marker)
    (polygon,) = style.get_path().to_polygons(style.get_transform() + Affine2D().scale(10, -10))
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in np.asarray(polygon))


@contextlib.contextmanager
def styled(salt: str) -> Iterator[None]:
    """Sets the user's matplotlibrc aside. Without a salt, ids would be random."""
    with matplotlib.style.context(["default", {**_STYLE, "svg.hashsalt": salt}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        yield


def lay_out(panels: list[Panel], small: bool, *, columns: int = 1, below: float = 0) -> Figure:
    width, height = _SMALL_SIZE if small else _SIZE
    rows = math.ceil(len(panels) / columns)
    across, up = columns * width, rows * height + below
    figure = Figure((across, up))
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        left = _LEFT_OF_NAMES if panel.y_label is None else _LEFT
        x, y = column * width + left, up - (row + 1) * height + _BOTTOM
        axes = figure.add_axes((x / across, y / up, (width - left - _RIGHT) / across, (height - _BOTTOM - _TOP) / up))
        axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
        axes.set_title(panel.title, y=1)  # a given place spares a search for one
        axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
        panel.draw(axes)
    return figure


def svg_text(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    text = buffer.getvalue()
    return text[text.index("<svg") :]
