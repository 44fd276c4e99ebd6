"""Launchers for the C++ kernels."""

import ctypes

import torch
from torch import Tensor

from ..._keys import Activation, Mask
from .. import structs, unbuilt
from . import library

NAME = "cpu"


def missing() -> str | None:
    if not library.path_of("baseline").exists():
        return unbuilt.advice("C++", "install GCC or Clang")
    try:
        library.current()
    except (OSError, AttributeError) as error:
        return f"the C++ kernels do not load ({error}); reinstall the package"
    return None


def describe() -> str:
    threads = torch.get_num_threads() if library.current().sd_is_threaded() else "1 (built without OpenMP)"
    return f"C++ kernels, {library.instruction_set()}, threads: {threads}"


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu"


def drop(
    x: Tensor, out: Tensor, channels_last: bool, mask: Mask | None, activation: Activation, scales: Tensor | None
) -> None:
    job = structs.drop_struct(x, out, channels_last, mask, activation, scales)
    library.check(library.current().sd_drop(ctypes.byref(job), torch.get_num_threads()))


def count_dropped(mask: Mask) -> Tensor:
    counts = mask.draw.state.new_empty(mask.samples)
    job = structs.mask_pointer(mask, None)
    library.check(library.current().sd_count_dropped(job, counts.data_ptr(), torch.get_num_threads()))
    return counts
