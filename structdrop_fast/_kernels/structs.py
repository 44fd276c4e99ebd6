"""The structs of csrc/common/mask.h, for ctypes. A struct holds bare pointers: its tensors must outlive the call.

Each is filled once, and a call sets the pointers in a copy of it, so threads can share a launch.
"""

import ctypes
import math
from collections.abc import Callable
from ctypes import POINTER, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from .._keys import Mask
from .._keys.fusion import Operands
from .._keys.strata import least_prime
from .descriptions import Drop

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


class MaskStruct(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "samples examples channels"),
        *fields(c_int64 * 3, "size block"),
        *fields(c_int64, "coupled shared site_word threshold strata prime pitch"),
        ("scale", c_double),
        *fields(c_void_p, "scales state offsets"),
    )

    @staticmethod
    def of(mask: Mask) -> "MaskStruct":
        stream = (mask.coupled, mask.shared, mask.site_word, mask.threshold, mask.strata, least_prime(mask.strata))
        shape = mask.samples, mask.examples, mask.channels, mask.size, mask.block
        return MaskStruct(*shape, *stream, mask.pitch, mask.scale)

    def bound(self, state: Tensor | None, scales: Tensor | None = None) -> "ctypes._Pointer[MaskStruct]":
        assert state is not None
        mask = MaskStruct.from_buffer_copy(self)
        mask.state, mask.scales = state.data_ptr(), address(scales)
        if state.numel() > 3:
            mask.offsets = mask.state + 3 * state.itemsize
        return ctypes.pointer(mask)


PROLOGUE_FIELDS = (*fields(c_void_p, "in_scale in_shift"), ("in_activation", c_int64))


class DropStruct(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "x out"),
        *fields(c_int64, "dtype channels_last rows in_rows channels cells"),
        *PROLOGUE_FIELDS,
        ("mask", POINTER(MaskStruct)),
    )


def drop_struct(drop: Drop) -> Callable[[Tensor, Tensor, bool, Operands], DropStruct]:
    """A function from the arguments of a mask kernel to its struct."""
    (rows, channels, *space), prologue = drop.shape, drop.prologue
    filled = DropStruct(None, None, DTYPES[drop.x.dtype], 0, rows, 0, channels, math.prod(space))
    filled.in_activation, mask = prologue.activation, prologue.mask and MaskStruct.of(prologue.mask)

    def bind(x: Tensor, out: Tensor, channels_last: bool, operands: Operands) -> DropStruct:
        job = DropStruct.from_buffer_copy(filled)
        job.x, job.out, job.channels_last, job.in_rows = x.data_ptr(), out.data_ptr(), channels_last, x.shape[0]
        if prologue.norm:
            job.in_scale, job.in_shift = address(operands.in_scale), address(operands.in_shift)
        if mask is not None:
            job.mask = mask.bound(operands.state, operands.mask_scales)
        return job

    return bind
