"""Loads the build of csrc/cuda, and calls its launchers."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...structs import MaskStruct, Struct, check_layouts, fields
from ..instructions import MOST_STEPS

PATH = Path(__file__).with_name("libstructdrop_cuda.so")

_SIGNATURES: dict[str, tuple[type, list[type]]] = {
    "sd_drop": (c_int, [c_void_p] * 3),
    "sd_pointwise": (c_int, [c_void_p] * 2),
    "sd_count_dropped": (c_int, [c_void_p] * 4),
    "sd_scratch_words": (c_int64, [c_void_p]),
    "sd_architectures": (c_char_p, []),
    "sd_runtime_version": (c_int, []),
    "sd_driver_version": (c_int, []),
    "sd_error_text": (c_char_p, [c_int]),
}


class InstructionStruct(Struct):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int64, "sample_step example_step cell_step"),
        ("number", c_float),
        *fields(c_int32, "op activation dtype by_channel"),
    )


class PointwiseStruct(Struct):
    _fields_ = (
        *fields(c_int64, "samples examples channels cells length"),
        ("mask", POINTER(MaskStruct)),
        ("code", InstructionStruct * (2 * MOST_STEPS)),
    )


class Versions(NamedTuple):
    """Each is (major, minor)."""

    toolkit: tuple[int, int]  # that built the library
    driver: tuple[int, int]  # the newest toolkit that it supports
    architectures: tuple[tuple[int, int], ...]  # that have machine code


@functools.cache
def load(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    check_layouts(library)
    return library


def current() -> ctypes.CDLL:
    return load(PATH)


def versions() -> Versions:
    library = current()
    toolkit, driver = (divmod(v // 10, 100) for v in (library.sd_runtime_version(), library.sd_driver_version()))
    names = library.sd_architectures().decode().split("_")
    return Versions(toolkit, driver, tuple(divmod(int(name), 10) for name in names if name.isdigit()))


def launch(name: str, like: Tensor, *arguments: object) -> None:
    """Call a launcher on the device of `like`, with torch's current stream there as its last argument."""
    library = current()
    with torch.cuda.device_of(like):
        status = getattr(library, name)(*arguments, torch.cuda.current_stream(like.device).cuda_stream)
    if status:
        raise RuntimeError(f"{name} could not launch on {like.device}: {library.sd_error_text(status).decode()}")
