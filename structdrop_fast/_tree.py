"""Inputs and outputs as trees: tuples, lists, dicts and dataclasses with tensors at the leaves."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from torch import Size, Tensor, nn
from torch.utils import _pytree

Tree: TypeAlias = Any  # its type is the model's own, which a checker cannot follow
Args: TypeAlias = Sequence[Any]  # of a call
Kwargs: TypeAlias = dict[str, Any]
Inputs: TypeAlias = tuple[tuple[Any, ...], Kwargs]  # of a model: `model(*inputs[0], **inputs[1])`

_LEAVES = (Tensor, int, float, str, type(None), nn.Module, Size)


def tree_map(function: Callable[[Tree], object], tree: Tree, is_leaf: Callable[[Tree], bool] | None = None) -> Tree:
    """A tree of the same structure, with `function` of each leaf."""
    if (is_leaf is not None and is_leaf(tree)) or (opened := _open(tree)) is None:
        return function(tree)
    parts, _, rebuild = opened
    return rebuild([tree_map(function, part, is_leaf) for part in parts])


def flatten(tree: Tree, found: list[Tree]) -> Hashable:
    """Add the leaves to `found`. The result is equal for trees of the same structure."""
    if (opened := _open(tree)) is None:
        found.append(tree)
        return None
    parts, keys, _ = opened
    return tree.__class__, repr(keys), *[flatten(part, found) for part in parts]


def leaves(tree: Tree, kind: type = object) -> list[Tree]:
    if (opened := _open(tree)) is None:
        return [tree] if isinstance(tree, kind) else []
    return [leaf for part in opened[0] for leaf in leaves(part, kind)]


def replace(tree: Tree, kind: type, values: Iterable[object]) -> Tree:
    """`tree` with `values` in the places of `leaves(tree, kind)`."""
    remaining = iter(values)
    return tree_map(lambda leaf: next(remaining) if isinstance(leaf, kind) else leaf, tree)


def _open(tree: Tree) -> tuple[Iterable[Tree], object, Callable[[list[Tree]], Tree]] | None:
    """A container's parts, its keys, and how to make another like it."""
    if type(tree) in (tuple, list):
        return tree, None, type(tree)
    if type(tree) is dict:
        return tree.values(), list(tree), lambda parts: dict(zip(tree, parts, strict=True))
    if isinstance(tree, _LEAVES):
        return None
    if isinstance(tree, tuple) and hasattr(
        tree, "_make"
    ):  # its constructor may test the parts, as PackedSequence's does
        return tree, None, tree._make
    if (known := _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(tree))) is not None:
        parts, keys = known.flatten_fn(tree)
        return parts, keys, lambda parts: known.unflatten_fn(parts, keys)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = [field.name for field in dataclasses.fields(tree)]
        return [getattr(tree, name) for name in names], None, functools.partial(_with_fields, tree, names)
    return None


def _with_fields(like: object, names: list[str], parts: list[Tree]) -> object:
    result = copy.copy(like)
    for name, part in zip(names, parts, strict=True):
        object.__setattr__(result, name, part)
    return result
