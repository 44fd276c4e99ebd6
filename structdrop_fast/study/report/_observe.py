"""One pass over labelled data: what a predictor and its plain model say, and the least certain examples."""

import inspect
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from ... import _tree
from ..._tree import Inputs, Tree
from ...mc import DeepEnsemble, MonteCarlo, Prediction
from ...mc._dataset.batches import Batches, InputFinder, Selector
from ...mc._dataset.ranks import Ranks
from ...mc._reduce.tasks import children
from ...mc._runtime.read import Reading
from ...mc._tune.data import fitted, labels_of
from ...metrics._inputs import Table, fits
from ._examples import Gallery

_VALUES = 2**21  # of pixels' or tokens' probabilities, that are kept of all the examples together
_LEAST_POSITIONS = 16  # of an example


class Rows(NamedTuple):
    """One for each labelled example, token or pixel. For regression, `mean` and `plain` are (value, variance)."""

    mean: Tensor  # (n, classes)
    plain: Tensor
    information: Tensor  # (n,); for regression, each row's output
    labels: Tensor
    owners: Tensor  # each row's example


class Observer(NamedTuple):
    predictor: MonteCarlo | DeepEnsemble
    inputs: Selector
    labels: Selector
    ignore_index: int | None
    tile: int | Sequence[int] | None

    def __call__(self, loader: Iterable[object], gallery: Gallery, progress: bool) -> tuple[Rows, int, bool]:
        """The rows, the number of examples, and whether it is a regression."""
        from tqdm.auto import tqdm  # it looks for a notebook on import

        first = self.predictor._members()[0] if isinstance(self.predictor, DeepEnsemble) else self.predictor
        plain = DeepEnsemble([first._module()], task=first.task, class_axis=first.class_axis, outputs=first.outputs)
        model, parts, done = self.predictor._module(), list[Rows](), 0
        find, device = InputFinder(model, self.inputs), next((weight.device for weight in model.parameters()), None)
        examples = operator.length_hint(getattr(loader, "dataset", None)) or 1000
        batches = Batches(iter(loader) if isinstance(loader, DataLoader) else loader, find, Ranks(False, None))
        for batch in tqdm(batches, "report", operator.length_hint(loader) or None, unit="batch", disable=not progress):
            key, labels = labels_of(batch.content, find.latest, self.labels)
            args, kwargs = find.latest
            inputs = args, {name: value for name, value in kwargs.items() if name != key}
            inputs = _tree.replace(inputs, Tensor, [x.to(device) for x in _tree.leaves(inputs, Tensor)])
            reading = Reading(joined=True, unpadded=find.unpadded(batch.content))
            ours = self._predict(self.predictor, inputs, done, reading)
            theirs = self._predict(plain, inputs, done, reading)
            generator, share = torch.Generator().manual_seed(done), _VALUES / examples / ours.mean[0].numel()
            labels, found = (self._of_values if ours.entropy is None else self._of_classes)(ours, theirs, labels)
            for rows in found:
                kept = torch.rand(len(rows.labels), generator=generator) < max(
                    share, _LEAST_POSITIONS / labels[0].numel()
                )
                parts.append(Rows(*(x[kept] for x in rows._replace(owners=rows.owners + done))))
            gallery.add(done, batch.content, inputs, ours, labels)
            done += batch.rows
        if not parts:
            raise ValueError("the loader gave no labelled examples; is it empty, or an iterator that has been used up?")
        classes = max(part.mean.shape[1] for part in parts)  # an answer's classes are the positions of its text
        columns = ([F.pad(x, (0, classes - x.shape[1])) if x.dim() > 1 else x for x in part] for part in parts)
        return Rows(*map(torch.cat, zip(*columns, strict=True))), done, ours.entropy is None

    def _predict(self, source: MonteCarlo | DeepEnsemble, inputs: Inputs, first: int, reading: Reading) -> Prediction:
        """Of several outputs, "logits", "out" or the first."""
        if self.tile is None:
            output = source._reduce(inputs, source.seed, first, reading)
        else:
            args, kwargs = inputs
            named = dict(zip(inspect.signature(source._module().forward).parameters, args, strict=False))
            output = source.tiled(named | kwargs if kwargs else args, self.tile, progress=False, shard=False)
        parts, found = children(output), list[Tree]()
        _tree.tree_map(
            found.append, [parts.get("logits"), parts.get("out"), output], lambda x: isinstance(x, Prediction)
        )
        return next(x for x in found if isinstance(x, Prediction)).to("cpu")

    def _of_classes(self, ours: Prediction, theirs: Prediction, labels: Tensor) -> tuple[Tensor, Iterator[Rows]]:
        table, plain = (Table("the prediction", each, kind="any") for each in (ours, theirs))
        labels = (
            labels.reshape(table.shape)
            if fits(labels.shape, table.shape)
            else fitted(labels, ours.mean, table.class_axis)
        )
        information = ours.mutual_information
        assert information is not None
        both = zip(table.labelled(labels, self.ignore_index), plain.labelled(labels, self.ignore_index), strict=True)
        return labels, (
            Rows(a.probs.float(), b.probs.float(), information[a.tile].flatten()[a.kept], a.labels, a.images)
            for a, b in both
        )

    def _of_values(self, ours: Prediction, theirs: Prediction, targets: Tensor) -> tuple[Tensor, Iterator[Rows]]:
        if not fits(targets.shape, shape := ours.mean.shape):
            raise ValueError(f"the targets must have the output's shape {tuple(shape)}, got {tuple(targets.shape)}")
        targets = targets.reshape(shape).double()
        places = (targets != (math.nan if self.ignore_index is None else self.ignore_index)).nonzero(as_tuple=True)
        pairs = (torch.stack([p.mean, p._total_variance()], -1)[places].double() for p in (ours, theirs))
        outputs = places[1] if len(shape) in (2, 4, 5) else places[0] * 0
        return targets, iter([Rows(next(pairs), next(pairs), outputs, targets[places], places[0])])
