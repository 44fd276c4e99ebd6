"""Finds and loads the build of csrc/cpu that suits this machine."""

import contextlib
import contextvars
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import c_int64, c_uint64, c_void_p
from pathlib import Path

import torch  # loaded first, so that the library shares its OpenMP runtime and threads

from ..._keys import check_choice
from ..structs import check_layouts
from . import structs  # noqa: F401  (the mirrors to check)

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

_ARGUMENTS = {
    **dict.fromkeys(("sd_drop", "sd_add_softmax"), (c_void_p, c_int64)),
    **dict.fromkeys(("sd_pipeline", "sd_conv_weight_gradient"), (c_void_p, c_int64)),
    **dict.fromkeys(("sd_count_dropped", "sd_packed_floats"), (c_void_p, c_void_p, c_int64)),
    "sd_format_cost": (c_int64,),
    "sd_philox": (c_void_p, c_uint64),
}

_chosen: contextvars.ContextVar[ctypes.CDLL | None] = contextvars.ContextVar("structdrop_library", default=None)


def path_of(instruction_set: str) -> Path:
    return Path(__file__).with_name(f"libstructdrop_{instruction_set}.so")


@functools.cache
def load(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    library.sd_format_cost.restype = ctypes.c_double
    check_layouts(library)
    return library


def usable() -> list[str]:
    """The instruction sets that were built and that this CPU runs, slowest first."""
    best = load(path_of("baseline")).sd_best_instruction_set()
    return [name for name in INSTRUCTION_SETS[: best + 1] if path_of(name).exists()]


@functools.cache
def instruction_set() -> str:
    """The best usable instruction set, or the one that STRUCTDROP_ISA names."""
    names = usable()
    return check_choice("STRUCTDROP_ISA", os.environ.get("STRUCTDROP_ISA") or names[-1], names)


@functools.cache
def _default() -> ctypes.CDLL:
    return load(path_of(instruction_set()))


def current() -> ctypes.CDLL:
    return _chosen.get() or _default()


@contextlib.contextmanager
def using(path: Path) -> Iterator[None]:
    """Run on another build: another instruction set, or one with sanitizers."""
    token = _chosen.set(load(path))
    try:
        yield
    finally:
        _chosen.reset(token)


def launch(name: str, *arguments: object) -> None:
    """Call a kernel, with torch's number of threads as its last argument."""
    if getattr(current(), name)(*arguments, torch.get_num_threads()):
        raise MemoryError("the CPU kernels could not allocate their scratch memory")
