"""How unsure a prediction is, for each example. These need no labels, and batches do not affect each other."""

import torch
from torch import Tensor

from ._inputs import Probs, Table, Values


def entropy(probs: Probs, *, class_axis: int = 1) -> Tensor:
    """The entropy in nats of probabilities (N, classes, *space), as float64 (N, *space) on the CPU."""
    return Table("probs", probs, class_axis).map(entropy_of)


def mutual_information(member_probs: Values, *, class_axis: int = 1) -> Tensor:
    """BALD: the entropy of the members' mean minus their mean entropy. (T, N, classes, *space) gives (N, *space)."""
    return Table("member_probs", member_probs, class_axis, members=True).map(information_of)


def variation_ratio(probs: Probs, *, class_axis: int = 1) -> Tensor:
    """One minus the largest probability. (N, classes, *space) gives (N, *space)."""
    return Table("probs", probs, class_axis).map(lambda chunk: 1 - chunk.amax(-1))


def entropy_of(probs: Tensor) -> Tensor:
    return probs.clamp_min(torch.finfo(probs.dtype).tiny).log_().mul_(probs).sum(-1).abs_()


def information_of(members: Tensor) -> Tensor:
    return (entropy_of(mean_of(members)) - mean_of(entropy_of(members))).clamp_min_(0)


def mean_of(members: Tensor) -> Tensor:
    """The mean over axis 0, exact where the members are equal."""
    return (members - members[0]).mean(0).add_(members[0])
