"""Runs a plan on some rows of its batch, with the masks and the shared values that they have in the whole batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from . import _tree
from ._capture import Unplannable, describe
from ._plain import disagreement
from ._plan import Plan
from ._run import ROWS_ARE_NOT_EXAMPLES, Run
from ._stopping import Watched

_MOST_VERDICTS = 256


class Narrowing(NamedTuple):
    """Cuts the shared values down to some rows, so that the shared steps need not run again."""

    axes: dict[fx.Node, list[int | None]]  # for each leaf of a value, the axis that holds the examples, if any does

    @staticmethod
    def between(whole: Run, single: Run, examples: int) -> "Narrowing":
        """Read the axes off the shared values of a batch and of one example."""
        axes = {}
        for node, value in whole.values.items():
            pairs = zip(_tree.leaves(value), _tree.leaves(single.values[node]), strict=True)
            axes[node] = [_axis(ours, theirs, examples) for ours, theirs in pairs]
        return Narrowing(axes)

    def apply(self, start: Run, rows: Tensor, examples: int) -> Run:
        values = {}
        for node, value in start.values.items():
            pairs = zip(_tree.leaves(value), self.axes[node], strict=True)
            values[node] = _tree.replace(value, object, [_cut(leaf, axis, rows, examples) for leaf, axis in pairs])
        return start.for_rows(values, rows)


class Narrowings:
    """For each kind of batch, how one plan runs some of its rows, or why it cannot. The batch size is no part of it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._verdicts: dict[tuple, Narrowing | str] = {}

    def find(self, start: Run, inputs: Any, watched: Watched) -> Narrowing | str:
        """`start` holds the shared values of `inputs`, a batch of two examples or more."""
        tensors = _tree.leaves(inputs, Tensor)
        batched = [x for x in tensors if x.shape[:1] == (watched.examples,)]
        if self._plan.batch_statistics:
            return f"{self._plan.batch_statistics[0]} normalises over the batch"
        if not batched:
            return "no input has the output's rows"
        shapes = tuple((None, *x.shape[1:]) if x.shape[:1] == (watched.examples,) else x.shape for x in tensors)
        kind = shapes, watched.tensors, start.key.masks
        verdict = self._verdicts.get(kind)
        if verdict is None:
            whole = start.for_rows(start.values, None)
            expected = _watched(self._plan.chunk(whole, 0, 1), watched)
            verdict = self._try(whole, inputs, watched, expected)
            # Equal examples or NaN can hide that rows mix, so such a trial speaks for its own batch only. So can a gate
            # at zero, if the plan has an operation that could mix them.
            telling = any((x != x[-1]).any() for x in batched) and not any(y.isnan().any() for y in expected)
            if telling and (isinstance(verdict, str) or self._plan.rows_stay_apart):
                self._verdicts = dict([*self._verdicts.items(), (kind, verdict)][-_MOST_VERDICTS:])
        return verdict

    def _try(self, whole: Run, inputs: Any, watched: Watched, expected: list[Tensor]) -> Narrowing | str:
        """Compare one sample of the whole batch with that of its last row, and of every other row."""
        plan, examples = self._plan, watched.examples
        if whole.masked_rows - {examples}:
            return ROWS_ARE_NOT_EXAMPLES
        last = _tree.tree_map(lambda x: x[-1:] if isinstance(x, Tensor) and x.shape[:1] == (examples,) else x, inputs)
        try:
            narrowing = Narrowing.between(whole, plan.start(last, whole.key, whole.workspace), examples)
            for rows in dict.fromkeys([(examples - 1,), tuple(range(1, examples, 2))]):
                run = narrowing.apply(whole, torch.tensor(rows, device="cpu"), examples)
                actual = _watched(plan.chunk(run, 0, 1), watched)
                if disagreement(actual, [y[:, rows] for y in expected]):
                    return "an example's output changes when others are left out"
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Unplannable as error:
            return str(error)
        except Exception as error:
            return f"the model fails on a part of its batch ({describe(error)})"
        return narrowing


def _watched(chunk: Any, watched: Watched) -> list[Tensor]:
    return [y for y, reduced in zip(_tree.leaves(chunk, Tensor), watched.tensors, strict=True) if reduced]


def _axis(whole: Any, single: Any, examples: int) -> int | None:
    """The axis of a tensor or a shape that grows with the batch. A number that does has axis 0."""
    ours, theirs = (_sizes(value) for value in (whole, single))
    grows = [axis for axis, (m, n) in enumerate(zip(ours, theirs, strict=False)) if m == n * examples != 0]
    return grows[0] if grows else None


def _sizes(value: Any) -> tuple[int, ...]:
    if isinstance(value, (Tensor, torch.Size)):
        return value.shape if isinstance(value, Tensor) else value
    return (value,) if type(value) is int else ()


def _cut(value: Any, axis: int | None, rows: Tensor, examples: int) -> Any:
    if axis is None:
        return value
    sizes = list(_sizes(value))
    each = sizes[axis] // examples
    if isinstance(value, Tensor):
        index = (rows[:, None] * each + torch.arange(each, device="cpu")).flatten()
        return value[(slice(None),) * axis + (index,)]  # unlike index_select, this keeps the memory format
    sizes[axis] = each * len(rows)
    return torch.Size(sizes) if isinstance(value, torch.Size) else sizes[0]
