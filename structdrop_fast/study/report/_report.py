"""`report`: one page on a predictor. What draws the page is imported only when it is called."""

import dataclasses
import html
import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..._files import atomic
from ...mc import DeepEnsemble, MonteCarlo
from ...mc._dataset.batches import Selector
from ...metrics._inputs import check_level
from ..storage._results import Members, Results, Setting
from ._summary import summary

if TYPE_CHECKING:
    from ._examples import Tokenizer


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A self-contained page, which shows in a notebook. `results` has its figures, as plain values."""

    html: str
    results: Results

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page, whole or not at all."""
        with atomic(Path(path)) as file:
            file.write(self.html.encode())

    def __repr__(self) -> str:
        return summary(self.results)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's style and the notebook's stay apart."""
        page = html.escape(self.html.replace("<title>", '<base href="about:srcdoc"><title>', 1))
        return f'<iframe sandbox title="Report" style="width: 100%; height: 48rem; border: 0" srcdoc="{page}"></iframe>'


def report(
    predictor: MonteCarlo | DeepEnsemble | nn.Module,
    loader: Iterable[object],
    *,
    risk: float = 0.05,
    level: float = 0.9,
    title: str | None = None,
    classes: Sequence[str] | None = None,
    tokenizer: "Tokenizer | None" = None,
    tile: int | Sequence[int] | None = None,
    inputs: Selector = None,
    labels: Selector = None,
    groups: Sequence[int] | Tensor | None = None,
    ignore_index: int | None = -100,
    progress: bool = True,
) -> Report:
    """How far a predictor can be trusted, beside its plain model and temperature scaling. It needs matplotlib.

        sd.report(mc, test_loader).save("report.html")

    The page has reliability, risk against coverage, a `Referral`, the coverage of `Conformal` sets by class, and the
    least certain examples or maps. A regression has intervals, with fitted noise in place of the temperature. Of many
    pixels or tokens, a random part is scored. Of several outputs, "logits", "out" or the first counts.

    Args:
        predictor: of an ensemble, the first member is the plain model. A module gets the two baselines alone.
        loader: labelled batches that neither training nor tuning has used.
        risk, level: for the referral, and for the sets or intervals.
        title: the page's heading.
        classes: their names. By default the model's `config.id2label`, or the data set's `classes`.
        tokenizer: decodes the examples that are shown. By default the one of the loader's collator.
        tile: predict in windows of this size, as `tiled` does.
        inputs, labels, ignore_index: as for `tune`.
        groups: a number for each example, such as its patient's. A group counts once in error bars and bounds.
        progress: show a progress bar.
    """
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("sd.report draws with matplotlib: pip install matplotlib")
    from . import _compare
    from ._examples import Gallery
    from ._observe import Observer, Rows
    from ._page import render

    predictor = DeepEnsemble([predictor]) if isinstance(predictor, nn.Module) else predictor
    if not isinstance(predictor, (MonteCarlo, DeepEnsemble)):
        raise TypeError(f"predictor must be a MonteCarlo, a DeepEnsemble or a module, got {type(predictor).__name__}")
    risk, level = check_level(risk, "risk"), check_level(level)
    members = predictor._members() if isinstance(predictor, DeepEnsemble) else [predictor]
    model, samples = members[0]._module(), any(isinstance(member, MonteCarlo) for member in members)
    tokenizer = getattr(getattr(loader, "collate_fn", None), "tokenizer", None) if tokenizer is None else tokenizer
    gallery = Gallery(_names(model, loader) if classes is None else list(map(str, classes)), tokenizer)
    with torch.no_grad():
        rows, count, regression = Observer(predictor, inputs, labels, ignore_index, tile)(loader, gallery, progress)
        finite = torch.cat([rows.mean, rows.plain], 1).isfinite().all(1)
        failed, rows = len(rows.owners[~finite].unique()), Rows(*(x[finite] for x in rows))
        if groups is not None:
            if (groups := torch.as_tensor(groups).cpu()).shape != (count,):
                raise ValueError(f"groups must have a number for each of {count} examples, got {tuple(groups.shape)}")
            rows = rows._replace(owners=groups[rows.owners])
        head: Members | None = {"method": "samples" if samples else "ensemble", "p": None, "members": predictor.samples}
        head = head if samples or len(members) > 1 else None
        results = (
            _compare.values(rows, head, level)
            if regression
            else _compare.classes(rows, head, risk, level, gallery.name)
        )
    settings: dict[str, Setting] = {"predictor": repr(predictor), "examples": count, "labels_scored": len(rows.labels)}
    results["settings"] = settings | ({"examples_not_finite": failed} if failed else {})
    title = f"Uncertainty of {type(model).__name__}" if title is None else str(title)
    return Report(render("predictor.html", title=title, results=results, examples=gallery.examples), results)


def _names(model: nn.Module, loader: object) -> list[str]:
    named = getattr(getattr(model, "config", None), "id2label", None)
    if isinstance(named, Mapping) and named.get(0) != "LABEL_0":
        return [str(named.get(number, number)) for number in range(len(named))]
    data = getattr(loader, "dataset", None)
    names = getattr(getattr(data, "dataset", data), "classes", None)  # a Subset has its data set's
    return list(map(str, names)) if isinstance(names, (list, tuple)) else []
