"""The demo's picture: for each set of images, some of them, the calibration, and the errors among the confident."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from torch import Tensor

from ... import metrics
from ..._files import atomic
from ._styles import style_of

_STYLES = tuple(map(style_of, ("deterministic", "temperature", "tuned", "channel")))
_SHOWN = 16
_GROUPS = 8  # of equally many images, by confidence


def draw(sets: Mapping[str, tuple[Tensor, Tensor, Mapping[str, Tensor]]], path: Path, description: str) -> None:
    """By its title, each set has its images (N, H, W), its labels, and the probabilities of four methods."""
    figure = Figure(figsize=(11, 3.5 * len(sets)), layout="constrained")
    rows = figure.subplots(len(sets), 3, width_ratios=(2, 3, 3), squeeze=False)
    for (samples, reliability, risks), (title, (images, labels, methods)) in zip(rows, sets.items(), strict=True):
        framed = F.pad(images[:_SHOWN], [2] * 4, value=float(images.min()))
        samples.imshow(torch.cat([torch.cat(list(row), 1) for row in framed.split(4)]).numpy(), cmap="gray_r")
        samples.set(title=title, xticks=[], yticks=[])
        reliability.axline((1, 1), slope=1, color="#bbbbbb", linestyle="--")
        risks.axvline(0.1, color="#bbbbbb", linestyle="--")
        for (name, probs), style in zip(methods.items(), _STYLES, strict=True):
            confidence, wrong = probs.amax(1), (probs.argmax(1) != labels).double()
            groups = confidence.argsort().chunk(_GROUPS)
            points = [(float(confidence[group].mean()), 1 - float(wrong[group].mean())) for group in groups]
            reliability.plot(*zip(*points, strict=True), color=style.colour, marker=style.marker, label=name)
            curve = metrics.risk_coverage(-confidence, wrong)
            risks.plot(1 - curve.coverage.numpy(), curve.risk.numpy(), color=style.colour)
        reliability.set(title="Below the line is overconfident", xlabel="Confidence", ylabel="Accuracy")
        risks.set(title="Errors left; lower is better", xlabel="Least certain images set aside", ylabel="Error rate")
        risks.set(xlim=(0, 0.5), ylim=(0, None))
        for axes in (reliability, risks):
            axes.spines[["top", "right"]].set_visible(False)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
                axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))
    figure.legend(*rows[0, 1].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    with atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120, metadata={"Description": description})
