"""Inputs and outputs as trees: tuples, lists, dicts and dataclasses with tensors at the leaves."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch.utils import _pytree


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure, with `function` of each leaf."""

    def visit(leaf: Any) -> Any:
        if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
            return function(leaf)
        result = copy.copy(leaf)
        for field in dataclasses.fields(leaf):
            object.__setattr__(result, field.name, tree_map(function, getattr(leaf, field.name)))
        return result

    return _pytree.tree_map(visit, tree)


def leaves(tree: Any, kind: type = object) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return [leaf for leaf in found if isinstance(leaf, kind)]


def replace(tree: Any, kind: type, values: list[Any]) -> Any:
    """`tree` with `values` in the places of `leaves(tree, kind)`."""
    remaining = iter(values)
    return tree_map(lambda leaf: next(remaining) if isinstance(leaf, kind) else leaf, tree)
