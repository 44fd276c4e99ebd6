"""HTML pages from the Jinja2 templates in templates/. The same values give the same bytes."""

import math
import re

import jinja2

from .._errors import printable
from . import _figures, _svg
from ._styles import style_of


def render(template: str, **values: object) -> str:
    """`render("study.html", results=results)` gives the whole page."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,  # Markup is a subclass, and is kept
        trim_blocks=True,
    )
    environment.globals.update(figures=_figures, svg=_svg, style_of=style_of)
    environment.filters.update(
        number=_number,
        anchor=lambda heading: re.sub("[^a-z0-9]+", "-", heading.lower()),
        headings=re.compile('<section id="(.*)">\n<h2>(.*)</h2>').findall,
    )
    return environment.get_template(template).render(values)


def _number(value: float | None, digits: int, scale: int = 1) -> str:
    return "\N{EN DASH}" if value is None or not math.isfinite(value) else f"{scale * value:.{digits}f}"
