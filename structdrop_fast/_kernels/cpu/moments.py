"""The launcher of the CPU's reduction of logits."""

import ctypes
import math

import torch
from torch import Tensor

from ..._ir.cores import three_axes
from ..._ir.ops import FusedOp
from ..checks import check
from . import library
from .structs import MomentsStruct


def add_softmax(
    mean: Tensor, squares: Tensor, entropies: Tensor | None, earlier: int, logits: Tensor, resize: FusedOp | None = None
) -> None:
    """Add non-empty float32 `logits` of (samples, rows, classes, cells), with any strides, to the running sums.

    With `resize`, the logits are that op's input, with the classes last in memory.
    """
    (samples, rows, classes, cells), cpu = logits.shape, torch.device("cpu")
    check("the model's output", logits, logits.shape, torch.float32, cpu)
    job = MomentsStruct(logits.data_ptr(), samples=samples, rows=rows, classes=classes)
    job.steps, job.earlier = logits.stride(), earlier
    job.cells = cells if resize is None else math.prod(resize.size)
    if resize is not None and (small := resize.inputs[0].resize):
        if math.prod(small.size) != cells or not logits.mT.is_contiguous():
            raise ValueError("the logits must be the dense input of their resize")
        job.mode, job.small, job.size = 1 + small.align_corners, three_axes(small.size), three_axes(resize.size)
    for name, x, width in (("mean", mean, classes), ("squares", squares, classes), ("entropies", entropies, 1)):
        if not (x := check("a running sum", x, (rows, width, job.cells), torch.float64, cpu)).is_contiguous():
            raise ValueError("the running sums must be contiguous")
        setattr(job, name, x.data_ptr())
    library.launch("sd_add_softmax", ctypes.byref(job))
