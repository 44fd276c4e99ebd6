"""Which reduction each tensor in a model's output gets."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from .._keys import check_choice
from . import _tree
from ._moments import Moments

Task: TypeAlias = "str | Mapping[Any, Task] | Sequence[Task] | None"

LINKS = {"classification": "softmax", "segmentation": "softmax", "multilabel": "sigmoid", "regression": "identity"}


def check_task(task: Task) -> None:
    def names(task: Any) -> list[Any]:
        if isinstance(task, (Mapping, tuple, list)):
            return [name for part in children(task).values() if part is not None for name in names(part)]
        return [task]

    for name in names(task) or [task]:
        check_choice("task", name, tuple(LINKS))


def reducers(task: Task, chunk: Any) -> list[Moments | None]:
    """For each tensor in a chunk of the output, its reduction, or None if it gets none."""
    # Views, since one tensor may stand in two places with different tasks.
    tensors = [tensor.detach() for tensor in _tree.leaves(chunk, Tensor)]
    chosen: dict[int, Moments] = {}

    def visit(task: Task, node: Any, path: str, named: bool) -> None:
        parts = children(node)
        if isinstance(task, str):
            if isinstance(node, Tensor) and (named or node.is_floating_point()):
                _check_output(task, node, path)
                chosen[id(node)] = Moments(node, LINKS[task])
            elif not parts and not isinstance(node, Tensor):  # a container that only torch knows how to open
                parts = dict(enumerate(_tree.leaves(node, Tensor)))
            for key, part in parts.items():
                visit(task, part, f"{path}[{key!r}]", False)
        elif task is not None:
            if not isinstance(task, Mapping):
                if len(task) != len(parts):
                    raise ValueError(f"task has {len(task)} entries for {path}, which has {_contents(node)}")
                task = dict(zip(parts, task, strict=True))
            for key, part_task in task.items():
                if key not in parts:
                    raise ValueError(f"task names {key!r}, but {path} has {_contents(node)}")
                visit(part_task, parts[key], f"{path}[{key!r}]", True)

    visit(task, _tree.replace(chunk, Tensor, tensors), "the model's output", True)
    if not chosen:
        raise ValueError(f"task={task!r} finds no floating-point tensor in the model's output; sample() takes any")
    return [chosen.get(id(tensor)) for tensor in tensors]


def children(node: Any) -> dict[Any, Any]:
    """The parts of a container, by key, field name or index. Anything else has none."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, (tuple, list)):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return {}


def _contents(node: Any) -> str:
    parts = children(node)
    return f"the parts {list(parts)}" if parts else f"no parts: it is a {type(node).__name__}"


def _check_output(task: str, chunk: Tensor, path: str) -> None:
    shape = tuple(chunk.shape[1:])
    needs, fits = {
        "classification": ("logits of shape (batch, classes, ...)", len(shape) >= 2),
        "segmentation": ("logits of shape (batch, classes, *space) with 1 to 3 spatial axes", 3 <= len(shape) <= 5),
        "multilabel": ("logits of shape (batch, ...)", len(shape) >= 1),
        "regression": ("values", True),
    }[task]
    if LINKS[task] == "softmax":
        needs, fits = f"{needs} and two classes or more", fits and shape[1] >= 2
    if not fits or not chunk.is_floating_point():
        hint = "A single logit takes task='multilabel', and a quantity 'regression'. " if not fits else ""
        raise ValueError(
            f"{task} needs floating-point {needs}, but {path} is {chunk.dtype} of shape {shape}. {hint}"
            "A dict or tuple of tasks gives each output its own, or None; sample() takes any output"
        )
