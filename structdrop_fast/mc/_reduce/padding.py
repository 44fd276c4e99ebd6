"""Keeps a sequence's padding out of a softmax over its positions, and out of results that `predict` joins."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import cast

import torch
from torch import Tensor, nn

from ... import _tree
from ..._tree import Inputs, Tree
from ...nn._structure import structural_copy
from .._dataset.batches import InputFinder, may_be_padded
from .._prediction import Prediction
from .moments import JOINT, Moments
from .tasks import Head, Heads

Axes = list[list[int]]  # for each tensor of the output, those along which the input's positions lie


class Padded(Moments):
    """`classes` marks logits that get no probability, and `positions` those whose results are all 0."""

    def __init__(self, moments: Moments, classes: Tensor | None, positions: Tensor | None) -> None:
        vars(self).update(vars(moments))
        self._classes, self._positions = classes, positions

    def add(self, chunk: Tensor) -> None:
        chunk = chunk if self._classes is None else chunk.masked_fill(self._classes, -math.inf)
        super().add(chunk if self._positions is None else chunk.masked_fill(self._positions, 0))

    def of_rows(self, rows: Tensor) -> Moments:
        return Padded(super().of_rows(rows), *(x if x is None else x[rows] for x in (self._classes, self._positions)))

    def result(self) -> Prediction:
        result, padding = super().result(), self._positions
        if padding is None:
            return result
        for name in ("mean", "entropy", "mutual_information", "variation_ratio"):
            field = getattr(result, name)
            field.masked_fill_(padding if field.dim() == len(self.shape) else torch.squeeze(padding, self._axis), 0)
        return result


@dataclasses.dataclass
class Padding:
    """Of one call. `known` keeps what a shorter input has shown, for later calls."""

    unpadded: Tensor  # booleans (examples, length)
    model: nn.Module
    inputs: Inputs
    zeroed: bool  # whether padded positions get probabilities of 0
    known: dict[Hashable, Axes]

    def applied(self, reducers: list[Moments | None], heads: Heads, chunk: Tree) -> list[Moments | None]:
        tensors = _tree.leaves(chunk, Tensor)
        parts = zip(reducers, heads, self.axes(heads, tensors), tensors, strict=True)
        return [Padded(m, *self.masks(head, axes, y)) if m and head and axes else m for m, head, axes, y in parts]

    def axes(self, heads: Heads, tensors: list[Tensor]) -> Axes:
        rows, length = self.unpadded.shape
        suspects = [
            [axis for axis in range(1, y.dim() - 1) if y.shape[axis + 1] == length and self._matters(head, axis, y)]
            if head and y.shape[1:2] == (rows,)
            else []
            for head, y in zip(heads, tensors, strict=True)
        ]
        if not any(suspects):
            return suspects
        if (kind := (id(self.model), repr(suspects))) not in self.known:
            self.known[kind] = self._shrinking(suspects, heads, tensors)
        return self.known[kind]

    def _matters(self, head: Head, axis: int, chunk: Tensor) -> bool:
        return head.link == "softmax" if _holds_classes(head, axis, chunk) else self.zeroed and head.link != "identity"

    def _shrinking(self, suspects: Axes, heads: Heads, tensors: list[Tensor]) -> Axes:
        """The axes that shrink with the input. Sizes alone cannot tell: 28 labels may meet a batch of 28 tokens."""
        rows, length = self.unpadded.shape
        parts = [x[:1] if x.shape[:1] == (rows,) else x for x in _tree.leaves(self.inputs, Tensor)]
        try:
            short = plain_pass(self.model, halved(_tree.replace(self.inputs, Tensor, parts), length))
            return [[axis for axis in axes if y.shape[axis] != length] for axes, y in zip(suspects, short, strict=True)]
        except (RuntimeError, ValueError, AssertionError, IndexError):  # the model takes one length only
            both = zip(suspects, heads, tensors, strict=True)
            return [
                [axis for axis in axes if head and head.link in JOINT and not _holds_classes(head, axis, y)]
                for axes, head, y in both
            ]

    def masks(self, head: Head, axes: list[int], chunk: Tensor) -> list[Tensor | None]:
        """The `classes` and `positions` of a `Padded`."""
        masks: dict[bool, list[Tensor]] = {True: [], False: []}
        for axis in axes:
            classes = _holds_classes(head, axis, chunk)
            padding = ~self.unpadded & (self.unpadded.any(1, keepdim=True) | (not classes))  # a softmax needs one
            padding = padding.view(*padding.shape, *[1] * (chunk.dim() - 3))
            masks[classes].append(padding.movedim(1, axis).to(chunk.device))
        return [functools.reduce(Tensor.logical_or, own) if own else None for own in masks.values()]


def exported_masking(model: nn.Module, example: Inputs, heads: Heads) -> Callable[[Inputs, list[Tensor]], list[Tensor]]:
    """A traceable function of the inputs and of the samples of each output with a head. It gives padded logits -inf."""
    find = InputFinder(model, None)
    if not may_be_padded(example) or (unpadded := find.unpadded(None, example)) is None:
        return lambda _, stacks: stacks
    padding = Padding(unpadded, model, example, False, {})
    axes = padding.axes(heads, [y[None] for y in plain_pass(model, example)])

    def masked(inputs: Inputs, stacks: list[Tensor]) -> list[Tensor]:
        padding.unpadded = cast(Tensor, find.unpadded(None, inputs))
        parts = zip([(head, own) for head, own in zip(heads, axes, strict=True) if head], stacks, strict=True)
        classes = [(y, padding.masks(head, own, y)[0]) for (head, own), y in parts]
        return [y if mask is None else y.masked_fill(mask, -math.inf) for y, mask in classes]

    return masked


def halved(inputs: Inputs, length: int) -> Tree:
    """The inputs with only the first half of each sequence of that length."""

    def cut(x: Tensor) -> Tensor:
        return x.narrow(x.shape.index(length, 1), 0, (length + 1) // 2) if length in x.shape[1:] else x

    return _tree.replace(inputs, Tensor, map(cut, _tree.leaves(inputs, Tensor)))


@torch.no_grad()
def plain_pass(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """The tensors that the model returns in eval mode. Neither its buffers nor the inputs are written."""
    model = structural_copy(model)
    args, kwargs = _tree.replace(inputs, Tensor, map(torch.clone, _tree.leaves(inputs, Tensor)))
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    return _tree.leaves(torch.func.functional_call(model, buffers, args, kwargs), Tensor)


def _holds_classes(head: Head, axis: int, chunk: Tensor) -> bool:
    return head.link in JOINT and axis == head.class_axis % (chunk.dim() - 1)
