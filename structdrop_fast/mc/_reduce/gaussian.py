"""task="gaussian": a mean and a log-variance are reduced apart, and their results are then joined."""

import dataclasses

import torch
from torch import Tensor

from ... import _tree
from ..._tree import Tree
from .._prediction import Prediction
from .moments import Moments


class _Noise(Prediction):
    """Its `mean` is the aleatoric variance of the `Prediction` before it."""


class LogVariances(Moments):
    def add(self, chunk: Tensor) -> None:
        super().add(chunk.double().exp())

    def standard_error(self) -> Tensor:
        """Zeros, since a tolerance is about the mean alone."""
        return torch.zeros_like(super().standard_error())

    def result(self) -> Prediction:
        return _Noise(**vars(super().result()))


def is_pair(node: Tree, kind: type = Tensor) -> bool:
    return isinstance(node, (tuple, list)) and len(node) == 2 and isinstance(node[1], kind)


def join_pairs(results: Tree) -> Tree:
    """One `Prediction` in place of each mean and log-variance."""

    def join(node: Tree) -> Tree:
        return dataclasses.replace(node[0], aleatoric_variance=node[1].mean) if is_pair(node, _Noise) else node

    return _tree.tree_map(join, results, lambda node: isinstance(node, Prediction) or is_pair(node, _Noise))
