"""Which reduction each tensor in a model's output gets."""

import dataclasses
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from ... import _tree
from ..._keys import check_choice
from ..._tree import Tree
from ...metrics._temperature import check_temperature
from .._prediction import Prediction
from .gaussian import LogVariances, is_pair
from .moments import JOINT, Moments

# One value for the whole output, or a dict or tuple with one for each part.
Names: TypeAlias = "str | Mapping[Tree, Names] | Sequence[Names] | None"
Axes: TypeAlias = "int | Mapping[Tree, Axes] | Sequence[Axes] | None"

LINKS = {
    "classification": "softmax",
    "segmentation": "softmax",
    "multilabel": "sigmoid",
    "regression": "identity",
    "gaussian": "identity",
}
_OF_PROBABILITIES = {"softmax": "categorical", "sigmoid": "bernoulli", "identity": "identity"}


@dataclasses.dataclass(frozen=True)
class Task:
    """The options that say what a model returns."""

    task: Names
    class_axis: Axes = 1
    outputs: Names = "logits"
    by_example: bool = False  # results are joined or stopped by example, which a scalar such as a loss cannot be
    temperature: float = 1.0

    def __post_init__(self) -> None:
        for name in _values(self.task):
            check_choice("task", name, tuple(LINKS))
        for name in _values(self.outputs):
            check_choice("outputs", name, ("logits", "probabilities"))
        for axis in _values(self.class_axis):
            if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
                raise TypeError(f"class_axis must be an integer, got {axis!r}")
            if axis == 0:
                raise ValueError("class_axis cannot be 0, the axis of the examples")
        if check_temperature(self.temperature) != 1 and all(LINKS[name] == "identity" for name in _values(self.task)):
            raise ValueError(f"temperature={self.temperature} divides logits, and task={self.task!r} has none")

    def as_json(self) -> dict[str, str | float]:
        """The task, and the other options where they are not the defaults."""
        names = [name for name in ("class_axis", "outputs") if getattr(self, name) != getattr(Task, name)]
        texts: dict[str, str | float] = {name: str(getattr(self, name)) for name in ("task", *names)}
        return texts if self.temperature == 1 else texts | {"temperature": float(self.temperature)}


class Head(NamedTuple):
    """A tensor of the output that is reduced."""

    chunk: Tensor
    path: str
    task: str
    class_axis: int
    outputs: str
    log_variance: bool = False  # the second of a "gaussian" pair

    @property
    def link(self) -> str:
        return LINKS[self.task] if self.outputs == "logits" else _OF_PROBABILITIES[LINKS[self.task]]


def reducers(task: Task, chunk: Tree) -> list[Moments | None]:
    """For each tensor in a chunk of the output, its reduction, or None if it gets none."""

    def reducer(head: Head) -> Moments:
        kind = LogVariances if head.log_variance else Moments
        return kind(head.chunk, head.link, check_head(head), task.temperature)

    return [head and reducer(head) for head in heads(task, chunk)]


def heads(task: Task, chunk: Tree) -> list[Head | None]:
    """For each tensor in a chunk of the output, its options, or None if it is left out."""
    # Views, since one tensor may stand in two places with different tasks.
    tensors = [tensor.detach() for tensor in _tree.leaves(chunk, Tensor)]
    only_scalars = all(tensor.dim() == 1 for tensor in tensors if tensor.is_floating_point())
    found: dict[int, Head] = {}

    def visit(node: Tree, path: str, named: bool, options: dict[str, Tree]) -> None:
        name = options["task"]
        if name is None:
            return
        if name == "gaussian" and is_pair(node) and isinstance(node[0], Tensor):
            if node[0].shape != node[1].shape:
                shapes = " and ".join(str(tuple(part.shape[1:])) for part in node)
                raise ValueError(f"the mean and log-variance in {path} have the shapes {shapes}; use expand_as(mean)")
            for number, part in enumerate(node):
                found[id(part)] = Head(part, f"{path}[{number}]", name, 1, "logits", log_variance=number == 1)
            return
        parts = {} if isinstance(node, Tensor) else children(node)
        spread = {option: _spread(option, value, node, parts, path) for option, value in options.items()}
        if isinstance(node, Tensor):
            loss = node.dim() == 1 and not only_scalars and (task.by_example or name != "regression")
            if isinstance(name, str) and (named or (node.is_floating_point() and not loss)):
                if name == "gaussian":
                    raise ValueError(f"task='gaussian' needs a tuple (mean, log-variance), but {path} is not in one")
                found[id(node)] = Head(
                    node, path, name, int(options["class_axis"] or 1), options["outputs"] or "logits"
                )
        elif not parts:  # perhaps a container that only torch knows how to open
            for number, part in enumerate(_tree.leaves(node, Tensor)):
                visit(part, f"{path}[{number}]", False, options)
        for key, part in parts.items():
            visit(part, f"{path}[{key!r}]", _is_nested(name), {option: spread[option].get(key) for option in spread})

    options = {"task": task.task, "class_axis": task.class_axis, "outputs": task.outputs}
    visit(_tree.replace(chunk, Tensor, tensors), "the model's output", True, options)
    if not found:
        raise ValueError(f"task={task.task!r} finds no floating-point tensor in the model's output; sample() takes any")
    return [found.pop(id(tensor), None) for tensor in tensors]  # `visit` is a cycle, and must not keep the chunk


def predictions_in(task: Task, result: Tree) -> list[tuple[Prediction, Head]]:
    """Each `Prediction` in a predictor's result, with its options. The head's chunk is the mean, as one sample."""

    def visit(node: Tree, path: str, options: dict[str, Tree]) -> Iterator[tuple[Prediction, Head]]:
        if isinstance(node, Prediction):
            axis, outputs = int(options["class_axis"] or 1), options["outputs"] or "logits"
            yield node, Head(node.mean[None], path, options["task"], axis, outputs)
        elif parts := children(node):
            spread = {option: _spread(option, value, node, parts, path) for option, value in options.items()}
            for key, part in parts.items():
                yield from visit(part, f"{path}[{key!r}]", {option: spread[option].get(key) for option in spread})
        elif any(leaf is not None for leaf in _tree.leaves(node)):
            raise TypeError(f"{path} is a {type(node).__name__}; return tuples, lists, dicts or dataclasses")

    options = {"task": task.task, "class_axis": task.class_axis, "outputs": task.outputs}
    return list(visit(result, "the model's output", options))


def check_head(head: Head) -> int:
    """Refuses a tensor that does not suit its task. Returns the axis of its classes, counted from 0."""
    shape, axis = tuple(head.chunk.shape[1:]), 1
    needs, fits = {
        "classification": ("of shape (batch, classes, ...)", len(shape) >= 2),
        "segmentation": ("of shape (batch, classes, *space) with 1 to 3 spatial axes", 3 <= len(shape) <= 5),
        "multilabel": ("of shape (batch, ...)", len(shape) >= 1),
        "regression": ("of any shape", True),
        "gaussian": ("of any shape", True),
    }[head.task]
    if head.link in JOINT:
        if fits and abs(head.class_axis) >= len(shape):
            raise ValueError(
                f"class_axis={head.class_axis} is no axis after the first of {head.path}, of shape {shape}"
            )
        axis = head.class_axis % max(1, len(shape))
        needs, fits = f"{needs} and two classes or more on class_axis={head.class_axis}", fits and shape[axis] >= 2
    if not fits or not head.chunk.is_floating_point():
        needs = f"{'values' if head.link == 'identity' else head.outputs} {needs}"
        hint = "A single logit takes task='multilabel', and a quantity 'regression'. " if not fits else ""
        raise ValueError(
            f"{head.task} needs floating-point {needs}, but {head.path} is {head.chunk.dtype} of shape {shape}. "
            f"{hint}A dict or tuple of tasks gives each output its own, or None; iter_samples() takes any output"
        )
    return axis


def children(node: object) -> dict[Hashable, Tree]:
    """The parts of a container, by key, field name or index. Anything else has none."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, (tuple, list)):
        return dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return {}


def _is_nested(option: object) -> bool:
    return isinstance(option, (Mapping, tuple, list))


def _values(option: object, top: bool = True) -> list[Tree]:
    """The plain values in an option, but for a None inside a dict or tuple. One that has none is its own value."""
    if not _is_nested(option):
        return [] if option is None and not top else [option]
    return [value for part in children(option).values() for value in _values(part, False)] or [option] * top


def _spread(name: str, option: Tree, node: object, parts: dict[Hashable, Tree], path: str) -> Mapping[Hashable, Tree]:
    """An option's value for each of the parts of `node`."""
    if not _is_nested(option):
        return dict.fromkeys(parts, option)
    contents = f"the parts {list(parts)}" if parts else f"no parts: it is a {type(node).__name__}"
    if not isinstance(option, Mapping):
        if len(option) != len(parts):
            raise ValueError(f"{name} has {len(option)} entries for {path}, which has {contents}")
        return dict(zip(parts, option, strict=True))
    for key in option.keys() - parts.keys():
        raise ValueError(f"{name} names {key!r}, but {path} has {contents}")
    return option
