"""The launcher of the CPU's reduction of logits."""

import ctypes
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from ..structs import fields
from . import library


class _MomentsStruct(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "logits mean squares entropies"),
        *fields(c_int64, "samples rows classes cells"),
        ("steps", c_int64 * 4),
        ("earlier", c_int64),
    )


def add_softmax(mean: Tensor, squares: Tensor, entropies: Tensor, earlier: int, logits: Tensor) -> None:
    """Add non-empty float32 `logits` of (samples, rows, classes, cells), with any strides, to the running sums."""
    _, rows, _, cells = logits.shape
    shapes = (logits.shape[1:], logits.shape[1:], (rows, 1, cells))
    sums = (mean, squares, entropies)
    fit = all(
        x.shape == shape and x.dtype == torch.float64 and x.is_contiguous()
        for x, shape in zip(sums, shapes, strict=True)
    )
    if not fit or logits.dtype != torch.float32 or not all(x.is_cpu for x in (logits, *sums)):
        raise ValueError(f"{logits.dtype} logits of shape {tuple(logits.shape)} do not fit sums of {tuple(mean.shape)}")
    job = _MomentsStruct(*(x.data_ptr() for x in (logits, *sums)), *logits.shape, logits.stride(), earlier)
    library.launch("sd_add_softmax", ctypes.byref(job))
