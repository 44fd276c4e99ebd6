"""The structs of csrc/common/mask.h, for ctypes. A struct holds bare pointers: its tensors must outlive the call."""

import ctypes
from ctypes import POINTER, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from .._keys import Activation, Mask
from .._keys.strata import least_prime

_DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


class MaskStruct(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "samples examples channels"),
        *fields(c_int64 * 3, "size block"),
        *fields(c_int64, "coupled shared site threshold strata prime"),
        ("scale", c_double),
        *fields(c_void_p, "scales state offsets"),
    )


class ActivationStruct(ctypes.Structure):
    _fields_ = (*fields(c_void_p, "scale shift"), ("relu", c_int64))


class DropStruct(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "x out"),
        *fields(c_int64, "dtype channels_last rows in_rows channels cells"),
        ("activation", ActivationStruct),
        ("mask", POINTER(MaskStruct)),
    )


def mask_pointer(mask: Mask | None, scales: Tensor | None) -> Any:
    if mask is None:
        return None
    shape = (mask.samples, mask.examples, mask.channels, mask.size, mask.block)
    strata = mask.draw.strata
    stream = (mask.coupled, mask.draw.shared, mask.draw.site, mask.threshold, strata, least_prime(strata))
    pointers = (address(scales), address(mask.draw.state), address(mask.draw.offsets))
    return ctypes.pointer(MaskStruct(*shape, *stream, mask.scale, *pointers))


def activation_struct(activation: Activation) -> ActivationStruct:
    return ActivationStruct(address(activation.scale), address(activation.shift), activation.relu)


def drop_struct(
    x: Tensor, out: Tensor, channels_last: bool, mask: Mask | None, activation: Activation, scales: Tensor | None
) -> DropStruct:
    rows, channels = out.shape[:2]
    shape = (rows, x.shape[0], channels, out.numel() // (rows * channels))
    work = (activation_struct(activation), mask_pointer(mask, scales))
    return DropStruct(x.data_ptr(), out.data_ptr(), _DTYPES[x.dtype], channels_last, *shape, *work)
