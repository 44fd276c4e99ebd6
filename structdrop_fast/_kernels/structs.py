"""The structs of csrc/common, for ctypes. A struct holds bare pointers: its tensors must outlive the call.

Each is filled once, and a call sets the pointers in a copy of it, so threads can share a launch.
"""

import ctypes
import math
from collections.abc import Callable
from ctypes import POINTER, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from .._ir.activations import ACTIVATIONS
from .._ir.ops import FusedOp
from .._keys import Mask
from .._keys.strata import least_prime

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}


class Struct(ctypes.Structure):
    """A subclass such as `MaskStruct` mirrors the C++ struct `Mask`."""


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


def check_layouts(library: ctypes.CDLL) -> None:
    """Raise OSError unless the library was built with the structs and the activations that Python has."""
    library.sd_layouts.restype = ctypes.c_char_p
    ours = {"activations": f"activations: {' '.join(ACTIVATIONS)}"}
    for mirror in Struct.__subclasses__():
        name, names = mirror.__name__.removesuffix("Struct"), [field[0] for field in mirror._fields_]
        numbers = [ctypes.sizeof(mirror), *[getattr(mirror, field).offset for field in names]]
        ours[name] = f"{name}: {', '.join(names)}: {' '.join(map(str, numbers))}"
    for line in library.sd_layouts().decode().splitlines():
        if line != (expected := ours.get(line.partition(":")[0])):
            raise OSError(f"it was built from other sources: it has {line!r}, and Python {expected!r}")


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


class MaskStruct(Struct):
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


class DropStruct(Struct):
    _fields_ = (
        *fields(c_void_p, "x out"),
        *fields(c_int64, "dtype channels_last rows in_rows channels cells"),
        ("mask", POINTER(MaskStruct)),
    )


def drop_struct(op: FusedOp) -> Callable[[Tensor, Tensor, bool, Tensor, Tensor | None], DropStruct]:
    """A function from the arguments of a `MaskKernel` to its struct."""
    mask, dtype, sizes = MaskStruct.of(op.masks[0]), DTYPES[op.dtype], (op.channels, math.prod(op.size))
    return lambda x, out, channels_last, state, scales: DropStruct(
        x.data_ptr(), out.data_ptr(), dtype, channels_last, out.shape[0], x.shape[0], *sizes, mask.bound(state, scales)
    )
