"""A study's results as one HTML file that needs no network and no script."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..._files import atomic
from ..storage._results import Results
from . import _figures, _svg
from . import _tables as tables

_Row = TypeVar("_Row")

_CSS = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 60rem; margin: 0 auto;
  padding: 1.5rem 1rem 4rem; }
h1 { font-size: 1.7rem; line-height: 1.2; margin: 0.5rem 0; overflow-wrap: anywhere; }
h2 { font-size: 1.2rem; margin: 2.5rem 0 0.8rem; padding-top: 1rem; border-top: 1px solid #ddd; }
nav, .legend { display: flex; flex-wrap: wrap; gap: 0.2rem 1.2rem; font-size: 0.9rem; }
a { color: #005a8e; }
p { color: #444; font-size: 0.9rem; max-width: 48rem; }
small, dt { color: #5c5c5c; font-size: 0.8rem; font-weight: normal; }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(8.5rem, 1fr)); gap: 0.5rem 1rem; }
dd { margin: 0; overflow-wrap: anywhere; }
.wide { grid-column: 1 / -1; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: 0.4rem 0.6rem; border-bottom: 1px solid #e6e6e6; text-align: right; vertical-align: baseline; }
th:first-child { text-align: left; padding-left: 0; }
thead th { font-size: 0.9rem; border-color: #888; vertical-align: bottom; }
tbody th { font-weight: normal; }
td, .name, small span { white-space: nowrap; }
.swatch { width: 0.9em; height: 0.9em; margin-right: 0.35em; vertical-align: -0.1em; }
.legend { margin-bottom: 0.5rem; }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: 0.8rem; }
.panels.small { grid-template-columns: repeat(auto-fill, minmax(min(16rem, 100%), 1fr)); }
.panels svg { width: 100%; max-width: 30rem; break-inside: avoid; }
.panels.small svg { max-width: 19rem; }
.panels + .scroll { margin-top: 1rem; }
@media (max-width: 40rem) {
  table, thead th { font-size: 0.8rem; }
  th, td { padding: 0.4rem 0.2rem; }
  small { display: block; font-size: 0.68rem; }
}
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"

_MEASURES = (
    "Higher accuracy is better, and lower NLL, Brier score and expected calibration error (ECE); the best of each is "
    "bold. After ± is the standard deviation over bootstrap resamples of the test set, which leaves out the variation "
    "between training runs. The Brier score is summed over classes, and ECE has 20 equal bins. A dash is "
    "undefined or infinite."
)
_RELIABILITY = (
    "A calibrated model lies on the zero line; below it the model is overconfident, and above it underconfident. "
    "Bars are 95% intervals, and larger markers hold more of the test images. "
    f"A bin of fewer than {_figures.SPARSE_BIN} images is pooled with its neighbours here, though not in the ECE."
)
_CALIBRATION = (
    "The squared gap between confidence and accuracy, and its parts. The squared error is that of the confidence as a "
    "forecast of being right, and the label variance is that of being right. Resolution is the variance of the bins' "
    "accuracies, and the last column is what binning hides."
)
_RISK = (
    "Set aside the test images that a model is least confident of. Coverage is the share that is kept, and risk is the "
    "error rate among those. A lower curve is better; its area is the mean risk over all coverages."
)
_AMBIGUITY = (
    "These are Brier scores. Averaging takes the members' spread, their ambiguity, off their mean score. The "
    "correlation of their errors predicts the floor that ever more members approach, and how many are enough to come "
    "within 1% of it."
)
_AGREEMENT = (
    "Kappa is 1 when the members are right on the same images, and 0 when they are right independently. At equal "
    "member accuracy, a lower kappa or correlation means more diverse members, and more to gain by averaging them."
)
_MEMBERS = (
    "Each line scores the mean prediction of so many dropout samples or, for the ensemble, networks. Where a line "
    "levels off, more members only cost time."
)
_RATES = (
    "Each point is a network trained at that rate. A ring marks the chosen rate, the one with the lowest validation "
    "NLL; the test set plays no part in the choice."
)
_UNFAMILIAR = (
    "A model should be less sure of images from outside its classes, so a longer line to the right is better. AUROC "
    "is the chance that an unfamiliar image has a higher entropy than a test image: 0.5 is a guess, and 1 is perfect."
)
_SHIFTED = (
    "The test images as they are, with Gaussian noise, and blurred. Every choice was made on clean images. "
    "AUROC is the chance that a wrong prediction has a higher entropy than a right one."
)
_ACTIVE = (
    "An acquisition function saves labels where its line is above that of random choice. Lines are means over the "
    "repeats, and bands run from the lowest repeat to the highest. A gain is measured from the mean of random "
    "choice. The table gives test accuracy and its rise as a share of the first round's, with the standard deviation "
    "over repeats after ±; one repeat shows no spread."
)


def write_report(results: Results, path: Path) -> None:
    """Writes the report on whichever sections `results` has. The same results give the same bytes."""
    with atomic(path) as file:
        file.write(_page(results).encode())


def _page(results: Results) -> str:
    active = results.get("active")
    data = results.get("data") or (active[0]["data"] if active else None)
    subject = "Active learning" if active and not results.get("methods") else "Calibration"
    title = tables.escape(f"{subject} on {data['name']}" if data else subject)
    sections = [section for section in _sections(results) if section[1]]
    links = "".join(f'<a href="#{_anchor(heading)}">{heading}</a>' for heading, _, _ in sections)
    body = "".join(
        f'<section id="{_anchor(heading)}">\n<h2>{heading}</h2>\n{content}\n{note and f"<p>{note}</p>"}</section>\n'
        for heading, content, note in sections
    )
    return f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{title}</title>
<style>{_CSS}</style>
<h1>{title}</h1>
<nav>{links}</nav>
{body or "<p>There are no results.</p>"}</html>
"""


def _sections(results: Results) -> list[tuple[str, str, str]]:
    """Each one's heading, its content, and how to read it."""
    sections = [
        ("Test results", tables.measures(results.get("methods", [])), _MEASURES),
        ("Reliability", _figure(_figures.reliability, results.get("methods"), "reliability"), _RELIABILITY),
        ("Calibration error", tables.calibration(results.get("methods", [])), _CALIBRATION),
        ("Risk and coverage", _figure(_figures.risks, results.get("risk_coverage"), "risk"), _RISK),
        ("Agreement", tables.agreement(results.get("agreement", [])), _AGREEMENT),
        ("Gain from averaging", tables.ambiguity(results.get("ambiguity", [])), _AMBIGUITY),
        ("Number of members", _figure(_figures.members, results.get("against_members"), "members"), _MEMBERS),
        ("Dropout rate", _figure(_figures.rates, results.get("against_p"), "p"), _rates_note(results)),
        ("Noise and blur", tables.shifted(results.get("shifted", [])), _SHIFTED),
        ("Unfamiliar inputs", _figure(_figures.unfamiliar, results.get("unfamiliar"), "unfamiliar"), _UNFAMILIAR),
    ]
    settings = [("Settings", tables.settings(results.get("settings", {}), results.get("data")), "")]
    for active in results.get("active", []):
        which = tables.escape(f", {active['settings']['dropout']} dropout {active['settings']['p']}")
        curves = [curve for curve in active["curves"] if any(curve["accuracy"])]
        figure = _figure(_figures.learning, curves, _anchor(f"active{which}"))
        sections.append((f"Labels acquired{which}", figure + tables.acquisitions(curves), _ACTIVE))
        settings.append((f"Active learning settings{which}", tables.settings(active["settings"], active["data"]), ""))
    return sections + settings


def _rates_note(results: Results) -> str:
    if diverged := results.get("diverged"):
        return f"{_RATES} These networks diverged, and are left out: {tables.escape(', '.join(diverged))}."
    searched = any(len(curve["p"]) > 1 for curve in results.get("against_p", []))
    return _RATES if searched else f"{_RATES} Only one rate was tried for each method."


def _figure(make: Callable[[list[_Row]], _svg.Chart], rows: list[_Row] | None, name: str) -> str:
    if not rows or not (chart := make(rows)).panels:
        return ""
    legend = f"<div class=legend>{''.join(map(tables.name, chart.legend))}</div>\n" if chart.legend else ""
    return f'{legend}<div class="panels{" small" if chart.small else ""}">\n{"".join(_svg.inline(chart, name))}</div>'


def _anchor(heading: str) -> str:
    return re.sub("[^a-z0-9]+", "-", heading.lower())
