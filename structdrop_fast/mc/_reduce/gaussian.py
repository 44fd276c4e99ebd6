"""task="gaussian": a mean and its noise are reduced apart, and their results are then joined."""

import dataclasses

import torch
from torch import Tensor

from ... import _tree
from ..._tree import Tree
from .._prediction import Prediction
from .moments import Moments

# What the second tensor of a pair may hold, and the way from there to a variance.
NOISES = {"log_variance": torch.exp, "variance": torch.positive, "std": torch.square}


class _Aleatoric(Prediction):
    """The second of a pair. Its `mean` becomes the `aleatoric_variance` of the first."""


class Noise(Moments):
    def __init__(self, chunk: Tensor, outputs: str) -> None:
        super().__init__(chunk, "identity")
        self._as_variance = NOISES[outputs]

    def add(self, chunk: Tensor) -> None:
        super().add(self._as_variance(chunk.double()))

    def standard_error(self) -> Tensor:
        """Zeros, since a tolerance is about the mean alone."""
        return torch.zeros_like(super().standard_error())

    def result(self) -> Prediction:
        return _Aleatoric(**vars(super().result()))


def is_pair(node: object, kind: type = Tensor) -> bool:
    return isinstance(node, (tuple, list)) and len(node) == 2 and isinstance(node[1], kind)


def join_pairs(results: Tree) -> Tree:
    """One `Prediction` in place of each mean and its noise."""

    def join(node: Tree) -> Tree:
        return dataclasses.replace(node[0], aleatoric_variance=node[1].mean) if is_pair(node, _Aleatoric) else node

    return _tree.tree_map(join, results, lambda node: isinstance(node, Prediction) or is_pair(node, _Aleatoric))
