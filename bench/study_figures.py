"""The figures of docs/calibration.md, and the numbers there that a study's report lacks.

Run `python -m bench.study_figures STUDY TEST.npz FOLDER` on a finished `structdrop study`. The file holds the test
images' `labels`, numbered as the study's classes are. The figures go into the folder.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from matplotlib.lines import Line2D
from torch import Tensor

import structdrop_fast as sd
from structdrop_fast.study.report import _figures, _publish, _svg
from structdrop_fast.study.training import _outputs

LEGEND_ROW = 0.3  # inches


def document(chart: _svg.Chart) -> str:
    """All the panels and the legend, as the text of an SVG file."""
    count = len(chart.panels)
    columns = math.ceil(count / math.ceil(count / (4 if chart.small else 2)))
    entries = 3 * columns
    with _svg.styled("figure"):
        below = LEGEND_ROW * math.ceil(len(chart.legend) / entries)
        figure = _svg.lay_out(chart.panels, chart.small, columns=columns, below=below)
        if chart.legend:
            lines = [Line2D([], [], color=item.colour, marker=item.marker, markersize=5) for item in chart.legend]
            labels = [item.label for item in chart.legend]
            figure.legend(lines, labels, loc="lower center", ncols=entries, frameon=False, borderaxespad=0.1)
        return _svg.svg_text(figure)


def noise_floor(probs: Tensor, draws: int = 200) -> float:
    """The mean ECE against labels drawn from these very probabilities."""
    labels = torch.multinomial(probs, draws, replacement=True, generator=torch.Generator().manual_seed(0))
    return sum(sd.metrics.ece(probs, drawn) for drawn in labels.T) / draws


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("study", "test", "folder"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    results = _publish.FORMAT.load(args.study / _publish.RESULTS)
    args.folder.mkdir(parents=True, exist_ok=True)
    charts = {
        "reliability": _figures.reliability(results["methods"]),
        "members": _figures.members(results["against_members"]),
    }
    for name, chart in charts.items():
        (args.folder / f"{name}.svg").write_text(document(chart), encoding="utf-8")

    labels = torch.from_numpy(np.load(args.test)["labels"])
    for network in sorted(args.study.glob("networks/*")):
        outputs = _outputs.load(network)
        probs = outputs["logits"]["test"].double().softmax(1)
        scores = sd.metrics.Scores().update(probs, labels)
        print(
            f"{network.name}, one pass: accuracy {scores.accuracy():.2%}, confidence {probs.amax(1).mean():.2%}, "
            f"NLL {scores.nll():.3f}, ECE {scores.ece():.2%}"
        )
        if outputs["members"] is not None:
            kappas = [
                sd.metrics.interrater_agreement(five, labels) for five in outputs["members"].split(5) if len(five) == 5
            ]
            print(f"  kappa of each five samples: {' '.join(f'{kappa:.3f}' for kappa in kappas)}")
            print(f"  ECE of their mean, were it perfectly calibrated: {noise_floor(outputs['means']['test']):.2%}")


if __name__ == "__main__":
    main()
