"""Equal bins of confidence. Bin k holds (k / bins, (k + 1) / bins], and the first holds 0 too."""

import torch
from torch import Tensor

from .._keys import check_int


def check_bins(bins: int) -> int:
    return check_int("bins", bins, 1, 10**6)


def bin_edges(bins: int) -> Tensor:
    return torch.arange(bins + 1, dtype=torch.float64, device="cpu") / bins


def bin_of(confidence: Tensor, bins: int) -> Tensor:
    return torch.bucketize(confidence.contiguous(), bin_edges(bins)[1:-1])


def sum_by_bin(values: Tensor, index: Tensor, bins: int) -> Tensor:
    """Sums (..., n) into (..., bins)."""
    return values.new_zeros(*values.shape[:-1], bins).scatter_add_(-1, index.expand_as(values), values)
