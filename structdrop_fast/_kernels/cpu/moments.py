"""The launcher of the CPU's reduction of logits."""

import ctypes

import torch
from torch import Tensor

from ..checks import check
from . import library
from .structs import MomentsStruct


def add_softmax(mean: Tensor, squares: Tensor, entropies: Tensor, earlier: int, logits: Tensor) -> None:
    """Add non-empty float32 `logits` of (samples, rows, classes, cells), with any strides, to the running sums."""
    (_, rows, classes, cells), sums, cpu = logits.shape, (mean, squares, entropies), torch.device("cpu")
    check("the model's output", logits, logits.shape, torch.float32, cpu)
    for x, width in zip(sums, (classes, classes, 1), strict=True):
        if not check("a running sum", x, (rows, width, cells), torch.float64, cpu).is_contiguous():
            raise ValueError("the running sums must be contiguous")
    job = MomentsStruct(*(x.data_ptr() for x in (logits, *sums)), *logits.shape, logits.stride(), earlier)
    library.launch("sd_add_softmax", ctypes.byref(job))
