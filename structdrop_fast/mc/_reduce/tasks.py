"""Which reduction each tensor in a model's output gets."""

import dataclasses
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from ... import _tree
from ..._keys import check_choice
from ..._tree import Tree
from ...metrics._temperature import check_temperature
from .gaussian import NOISES, Noise, is_pair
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
    """The options that say what a model returns, as the user gave them. `Resolver` fills in each None."""

    task: Names
    class_axis: Axes = None
    outputs: Names = None
    by_example: bool = False  # results are joined or stopped by example, which a scalar such as a loss cannot be
    temperature: float = 1.0

    def __post_init__(self) -> None:
        for name in _values(self.task) or [self.task]:
            check_choice("task", name, tuple(LINKS))
        for name in _values(self.outputs):
            check_choice("outputs", name, ("logits", "probabilities", *NOISES))
            if name in NOISES and "gaussian" not in _values(self.task):
                raise ValueError(f"outputs={name!r} is for task='gaussian', got task={self.task!r}")
        for axis in _values(self.class_axis):
            if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
                raise TypeError(f"class_axis must be an integer or None, got {axis!r}")
            if axis == 0:
                raise ValueError("class_axis cannot be 0, the axis of the examples")
        if check_temperature(self.temperature) != 1 and all(LINKS[name] == "identity" for name in _values(self.task)):
            raise ValueError(f"temperature={self.temperature} divides logits, and task={self.task!r} has none")

    @property
    def is_open(self) -> bool:
        """Whether anything may have to be read from the model."""
        given = self.outputs in ("logits", *NOISES) or (self.outputs == "probabilities" and isinstance(self.task, str))
        return self.task != "regression" and not (given and isinstance(self.class_axis, int))

    def as_json(self) -> dict[str, str | float]:
        """The task, and the other options where they are given."""
        options = {"task": self.task, "class_axis": self.class_axis, "outputs": self.outputs}
        texts: dict[str, str | float] = {name: str(value) for name, value in options.items() if value is not None}
        return texts if self.temperature == 1 else texts | {"temperature": float(self.temperature)}


class Head(NamedTuple):
    """The options of one tensor of the output. Until they are resolved, 0 and "" stand for None."""

    keys: tuple[Hashable, ...]  # ("aux", 0) for output["aux"][0]
    task: str
    class_axis: int
    outputs: str
    is_noise: bool = False  # the second of a "gaussian" pair

    @property
    def path(self) -> str:
        return _path(self.keys)

    @property
    def link(self) -> str:
        return _OF_PROBABILITIES[LINKS[self.task]] if self.outputs == "probabilities" else LINKS[self.task]


Heads: TypeAlias = list[Head | None]  # one for each tensor of the output; None if it is left out


def heads_as_json(heads: Heads) -> dict[str, str]:
    """Each option as text, by the outputs' keys if they differ in it. Axis 1 and "logits" go without saying."""
    texts = {}
    for name, usual in {"task": None, "class_axis": 1, "outputs": "logits"}.items():
        values = {".".join(map(str, head.keys)): getattr(head, name) for head in heads if head}
        if (distinct := set(values.values())) != {usual}:
            texts[name] = str(distinct.pop() if len(distinct) == 1 else values)
    return texts


def reducers(heads: Heads, chunk: Tree, temperature: float) -> list[Moments | None]:
    """For each tensor in a chunk of the output, its reduction, or None if it gets none."""

    def reducer(head: Head, y: Tensor) -> Moments:
        axis = check_head(head, y)
        return Noise(y, head.outputs) if head.is_noise else Moments(y, head.link, axis, temperature)

    return [head and reducer(head, y) for head, y in zip(heads, _tree.leaves(chunk, Tensor), strict=True)]


def given_heads(task: Task, chunk: Tree) -> Heads:
    """Spreads the options, which may be dicts or tuples, over the tensors in a chunk of the output."""
    # Views, since one tensor may stand in two places with different tasks.
    tensors = [tensor.detach() for tensor in _tree.leaves(chunk, Tensor)]
    only_scalars = all(tensor.dim() == 1 for tensor in tensors if tensor.is_floating_point())
    found: dict[int, Head] = {}

    def visit(node: Tree, keys: tuple[Hashable, ...], named: bool, options: dict[str, Tree]) -> None:
        name, path = options["task"], _path(keys)
        if name is None:
            return
        parts = {} if isinstance(node, Tensor) else children(node)
        spread = {option: _spread(option, value, node, parts, path) for option, value in options.items()}
        if name == "gaussian" and is_pair(node) and isinstance(node[0], Tensor):
            if node[0].shape != node[1].shape:
                shapes = " and ".join(str(tuple(part.shape[1:])) for part in node)
                raise ValueError(f"the mean and variance in {path} have the shapes {shapes}; use expand_as(mean)")
            for number, (key, part) in enumerate(parts.items()):
                found[id(part)] = Head((*keys, number), name, 1, spread["outputs"].get(key) or "", number == 1)
            return
        if isinstance(node, Tensor):
            loss = node.dim() == 1 and not only_scalars and (task.by_example or name != "regression")
            if isinstance(name, str) and (named or (node.is_floating_point() and not loss)):
                if name == "gaussian":
                    raise ValueError(f"task='gaussian' needs a tuple (mean, variance), but {path} is not in one")
                found[id(node)] = Head(keys, name, int(options["class_axis"] or 0), options["outputs"] or "")
        elif not parts:  # perhaps a container that only torch knows how to open
            for number, part in enumerate(_tree.leaves(node, Tensor)):
                visit(part, (*keys, number), False, options)
        for key, part in parts.items():
            visit(part, (*keys, key), _is_nested(name), {option: spread[option].get(key) for option in spread})

    options = {"task": task.task, "class_axis": task.class_axis, "outputs": task.outputs}
    visit(_tree.replace(chunk, Tensor, tensors), (), True, options)
    if not found:
        raise ValueError(f"task={task.task!r} finds no floating-point tensor in the model's output; sample() takes any")
    return [found.pop(id(tensor), None) for tensor in tensors]  # `visit` is a cycle, and must not keep the chunk


def check_head(head: Head, chunk: Tensor) -> int:
    """Refuses a tensor that does not suit its task. Returns the axis of its classes, counted from 0."""
    shape, axis = tuple(chunk.shape[1:]), 1
    needs, fits = {
        "classification": ("of shape (batch, classes, ...)", len(shape) >= 2),
        "segmentation": ("of shape (batch, classes, *space) with 1 to 3 spatial axes", 3 <= len(shape) <= 5),
        "multilabel": ("of shape (batch, ...)", len(shape) >= 1),
    }.get(head.task, ("of any shape", True))
    if head.link in JOINT:
        if fits and abs(head.class_axis) >= len(shape):
            raise ValueError(
                f"class_axis={head.class_axis} is no axis after the first of {head.path}, of shape {shape}"
            )
        axis = head.class_axis % max(1, len(shape))
        needs, fits = f"{needs} and two classes or more on class_axis={head.class_axis}", fits and shape[axis] >= 2
    if not fits or not chunk.is_floating_point():
        needs = f"{'values' if head.link == 'identity' else head.outputs} {needs}"
        hint = "A single logit takes task='multilabel', and a quantity 'regression'. " if not fits else ""
        raise ValueError(
            f"{head.task} needs floating-point {needs}, but {head.path} is {chunk.dtype} of shape {shape}. "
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


def _values(option: object) -> list[Tree]:
    """The plain values in an option, without the Nones."""
    if not _is_nested(option):
        return [] if option is None else [option]
    return [value for part in children(option).values() for value in _values(part)]


def _path(keys: tuple[Hashable, ...]) -> str:
    return "the model's output" + "".join(f"[{key!r}]" for key in keys)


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
