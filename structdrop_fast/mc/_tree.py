"""Inputs and outputs as trees: tuples, lists, dicts and dataclasses with tensors at the leaves."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from torch.utils import _pytree

Tree: TypeAlias = Any  # its type is the model's own, which a checker cannot follow


def tree_map(function: Callable[[Tree], object], tree: object) -> Tree:
    """A tree of the same structure, with `function` of each leaf."""

    def visit(leaf: object) -> object:
        if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
            return function(leaf)
        result = copy.copy(leaf)
        for field in dataclasses.fields(leaf):
            object.__setattr__(result, field.name, tree_map(function, getattr(leaf, field.name)))
        return result

    return _pytree.tree_map(visit, tree)


def leaves(tree: object, kind: type = object) -> list[Tree]:
    found: list[object] = []
    tree_map(found.append, tree)
    return [leaf for leaf in found if isinstance(leaf, kind)]


def replace(tree: object, kind: type, values: Iterable[object]) -> Tree:
    """`tree` with `values` in the places of `leaves(tree, kind)`."""
    remaining = iter(values)
    return tree_map(lambda leaf: next(remaining) if isinstance(leaf, kind) else leaf, tree)
