"""One `Prediction` from those of an ensemble's members, each with the same weight."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._prediction import Prediction
from .moments import JOINT, Moments, statistics
from .tasks import Head


def pooled(parts: Sequence[Prediction], head: Head, exported: bool = False) -> Prediction:
    """The variance and the mutual information are those between the members' means, plus the mean of their own."""

    def stack(name: str) -> Tensor:
        return torch.stack([getattr(part, name).to(parts[0].mean.device) for part in parts])

    means, link = stack("mean"), head._replace(outputs="probabilities").link
    axis = head.class_axis % (means.dim() - 1) if link in JOINT else 1
    if exported:
        result = statistics(means, link, axis, 1)
    else:
        moments = Moments(means, link, axis)
        moments.add(means)
        result = moments.result()
    result.variance = result.variance + stack("variance").mean(0)
    if result.mutual_information is not None:
        result.mutual_information = result.mutual_information + stack("mutual_information").mean(0)
    if link in JOINT and result.variation_ratio is not None:
        result.variation_ratio = result.variation_ratio * (result.mean.amax(axis) != 0)  # padding stays 0
    if parts[0].aleatoric_variance is not None:
        result.aleatoric_variance = stack("aleatoric_variance").mean(0)
    if parts[0].volumes is not None:
        result.volumes = torch.cat([part.volumes.to(means.device) for part in parts if part.volumes is not None], 1)
    result.samples = stack("samples").sum(0)
    largest = result.variance[..., None].flatten(min(1, result.variance.dim())).amax(-1)
    result.standard_error = (largest / (result.samples - 1)).sqrt().masked_fill(result.samples < 2, math.inf)
    return result
