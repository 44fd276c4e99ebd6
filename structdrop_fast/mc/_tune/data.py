"""The labelled examples of a search: read once, shuffled, and split into a part to choose on and one to report on."""

import dataclasses
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import _tree
from ..._tree import Inputs, Tree
from ...nn._modes import eval_mode
from .._dataset.batches import Batches, InputFinder, Selector, describe
from .._dataset.ranks import Ranks
from .._reduce.resolve import Resolver
from .._reduce.tasks import Head, Names, Task, children

_LABEL_KEYS = ("label", "labels", "target", "targets", "y", "mask", "masks", "seg")
_PADDING = torch.iinfo(torch.int64).min  # stands for the label of a padded position
_FEWEST = 4
_BATCH_ROWS, _BATCH_VALUES = 64, 2**20
_PIXELS = 2**16  # of all the examples together. Every sample of these is kept, to fit the temperature on.


class Batch(NamedTuple):
    inputs: Inputs
    labels: Tensor
    first: int = 0  # the number of its first example


class Reader(NamedTuple):
    """Takes the logits and the labels of a few positions in each example, the same for every candidate."""

    class_axis: int
    outputs: str
    ignore_index: int | None
    examples: int

    def positions(self, batch: Batch, output: Tree) -> tuple[Tensor, Tensor]:
        """Indices into the flattened labels of `batch`, and those labels. `output` is that of a plain pass."""
        scores = scores_of(output)
        labels = fitted(batch.labels, scores, self.class_axis).reshape(len(scores), -1)
        valid = (labels != _PADDING) & (labels != (_PADDING if self.ignore_index is None else self.ignore_index))
        last = max(1, scores.shape[self.class_axis] - 1)
        if (outside := labels[valid & ((labels < 0) | (labels > last))]).numel():
            raise ValueError(f"labels must be from 0 to {last}, or equal ignore_index, got {int(outside[0])}")
        # Ignored positions are drawn too and then left out, so that an example weighs as much as it has labels.
        draws = torch.rand(labels.shape, generator=torch.Generator().manual_seed(batch.first), device="cpu")
        draws[labels == _PADDING] = -1
        drawn = draws.topk(min(labels.shape[1], max(64, _PIXELS // self.examples))).indices
        indices = (valid & torch.zeros_like(valid).scatter_(1, drawn, True)).flatten().nonzero()[:, 0]
        return indices, labels.flatten()[indices]

    def check(self, scores: Tensor) -> None:
        if scores.isnan().any() or scores.isposinf().any():
            raise ValueError("the model's output is not finite")

    def logits(self, scores: Tensor, indices: Tensor) -> Tensor:
        """From samples (T, *output's shape) to logits (T, positions, classes), on the CPU."""
        rows = scores.movedim(self.class_axis + (self.class_axis > 0), -1).flatten(1, -2)
        rows = rows[:, indices.to(rows.device)].cpu().float()
        if rows.shape[2] == 1:  # a sigmoid of z is a softmax of (0, z)
            rows = torch.cat([1 - rows if self.outputs == "probabilities" else torch.zeros_like(rows), rows], 2)
        return rows.clamp_(min=torch.finfo().tiny).log_() if self.outputs == "probabilities" else rows


def scores_of(output: Tree) -> Tensor:
    """The part of a model's output that holds the classes."""
    parts = children(output)
    for tensor in _tree.leaves(parts.get("logits", parts.get("out", output)), Tensor):
        if tensor.is_floating_point() and tensor.dim() > 1:
            return tensor
    raise ValueError("tune needs a model that returns class scores, floating-point of shape (batch, classes, ...)")


def task_for(output: Tree, task: str) -> Names:
    """`task` for the scores alone. Another output may be no classes at all, and has no temperature fitted to it."""
    scores = scores_of(output)

    def within(node: Tree) -> Names:
        holders = {key: part for key, part in children(node).items() if id(scores) in map(id, _tree.leaves(part))}
        return {key: within(part) for key, part in holders.items()} or task

    return within(output) if sum(x.is_floating_point() for x in _tree.leaves(output, Tensor)) > 1 else task


@torch.no_grad()
def head_of(model: nn.Module, inputs: Inputs, task: Task) -> Head:
    """The resolved options of the model's scores."""
    device = next((weight.device for weight in model.parameters()), None)
    args, kwargs = _tree.replace(inputs, Tensor, [x[:2].to(device, copy=True) for x in _tree.leaves(inputs, Tensor)])
    with eval_mode(model):
        output = model(*args, **kwargs)
    shape, axis = scores_of(output).shape, task.class_axis if isinstance(task.class_axis, int) else 1
    single = abs(axis) < len(shape) and shape[axis] == 1 and (len(shape) != 3 or task.task != "classification")
    task = dataclasses.replace(task, task=task_for(output, "multilabel" if single else str(task.task)))
    chunk = _tree.replace(output, Tensor, [y[None] for y in _tree.leaves(output, Tensor)])
    head = next(filter(None, Resolver().heads(task, model, (args, kwargs), chunk)))
    if head.task == "multilabel" and not single:
        raise ValueError(f"tune needs logits or a softmax over classes, but {head.path} holds separate probabilities")
    return head._replace(class_axis=axis) if single else head


def split(
    loader: Iterable[object], model: nn.Module, inputs: Selector, labels: Selector, seed: int
) -> tuple[list[Batch], list[Batch]]:
    """Two random halves, as batches on the CPU."""
    examples = list(_examples(loader, model, inputs, labels))
    if len(examples) < _FEWEST:
        raise ValueError(f"tune needs at least {_FEWEST} examples, and the loader gave {len(examples)}")
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed), device="cpu")
    choose, report = ([examples[index] for index in half.tolist()] for half in order.chunk(2))
    return list(_batches(choose, 0)), list(_batches(report, len(choose)))


def _examples(loader: Iterable[object], model: nn.Module, inputs: Selector, labels: Selector) -> Iterator[Batch]:
    """Each example as a batch of one."""
    loader = iter(loader) if isinstance(loader, torch.utils.data.DataLoader) else loader  # so that it may shuffle
    find = InputFinder(model, inputs)
    for batch in Batches(loader, find, Ranks(False, None)):
        assert batch.inputs is not None
        key, targets = labels_of(batch.content, batch.inputs, labels)
        if targets.is_floating_point() and (targets % 1 != 0).any():
            raise ValueError("labels must be class numbers, got fractions; tune serves classification and segmentation")
        targets = targets.to(torch.int64, copy=True)
        if targets.shape[:1] != (batch.rows,):
            raise ValueError(f"a batch of {batch.rows} examples has labels of shape {tuple(targets.shape)}")
        unpadded = find.unpadded(batch.content)
        if unpadded is not None and targets.dim() > 1 and targets.squeeze(1).shape == unpadded.shape:
            targets[~unpadded.view_as(targets)] = _PADDING
        args, kwargs = batch.inputs
        given = args, {name: value for name, value in kwargs.items() if name != key}
        tensors = [x.detach().to("cpu", copy=True) for x in _tree.leaves(given, Tensor)]
        if any(x.shape[:1] != (batch.rows,) for x in tensors):
            shapes = [tuple(x.shape) for x in tensors]
            raise ValueError(f"tune shuffles the examples, so every input must have them on axis 0; got {shapes}")
        for row in range(batch.rows):
            yield Batch(_tree.replace(given, Tensor, [x[row, None] for x in tensors]), targets[row, None])


def labels_of(batch: Tree, inputs: Inputs, selector: Selector) -> tuple[object, Tensor]:
    """Their key in the batch, and the labels on the CPU."""
    key = selector
    if key is None and isinstance(batch, Mapping):
        key = next((key for key in _LABEL_KEYS if key in batch), None)
    elif key is None and isinstance(batch, (tuple, list)) and len(batch) > 1:
        given = set(map(id, _tree.leaves(inputs)))
        free = [place for place, item in enumerate(batch) if given.isdisjoint(map(id, _tree.leaves(item)))]
        free = [place for place in free if place] or free  # item 0 may be an input that was converted
        key = free[0] if free else None
        if not all(isinstance(leaf, str) for place in free[1:] for leaf in _tree.leaves(batch[place])):
            raise ValueError(
                f"the batch is {describe(batch)}, and any of the items {free} could be the labels; "
                f"say which, as in labels={key}"
            )
    if key is None:
        raise ValueError("there are no labels in the batch; yield (inputs, labels), or point to them with labels=")
    try:
        found = key(batch) if callable(key) else batch[key]
        labels = torch.as_tensor(found).detach().as_subclass(Tensor).cpu()
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"the batch has no class numbers at {key!r} ({error}); see labels=") from error
    return key, labels


def _batches(examples: list[Batch], first: int) -> Iterator[Batch]:
    """Examples of one shape go together. The shapes take turns, so that the first batches are a fair sample."""
    groups: dict[Hashable, list[Batch]] = {}
    for example in examples:
        leaves: list[object] = []
        structure = _tree.flatten(example, leaves)
        kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves]
        groups.setdefault((structure, *kinds), []).append(example)
    pieces = []
    for group in groups.values():
        values = sum(x.numel() for x in _tree.leaves(group[0], Tensor))
        size = max(1, min(_BATCH_ROWS, _BATCH_VALUES // values))
        pieces.append([group[start : start + size] for start in range(0, len(group), size)])
    for piece in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*pieces))):
        columns = zip(*(_tree.leaves(example.inputs, Tensor) for example in piece), strict=True)
        inputs = _tree.replace(piece[0].inputs, Tensor, map(torch.cat, columns))
        yield Batch(inputs, torch.cat([example.labels for example in piece]), first)
        first += len(piece)


def fitted(labels: Tensor, scores: Tensor, class_axis: int) -> Tensor:
    """The labels in the shape of `scores` without its classes. They may have an axis of 1, or a finer grid."""
    shape = scores.select(class_axis, 0).shape
    if labels.dim() == scores.dim():
        labels = labels.squeeze(class_axis)
    if labels.shape == shape:
        return labels
    if labels.dim() == len(shape) > 2 and class_axis == 1 and all(map(operator.ge, labels.shape, shape)):
        return F.interpolate(labels[:, None].float(), shape[1:], mode="nearest-exact")[:, 0].long()
    raise ValueError(
        f"labels must be class numbers of shape {tuple(shape)}, for an output of shape {tuple(scores.shape)} with "
        f"class_axis={class_axis}; got shape {tuple(labels.shape)}"
    )
