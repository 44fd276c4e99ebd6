"""Launchers for the C++ kernels."""

import ctypes

import torch
from torch import Tensor

from ..._keys import Mask
from ..._keys.fusion import Activation
from .. import structs, unbuilt
from ..descriptions import Conv, Drop, Kernel, lacks
from . import conv, conv_plan, library

NAME = "cpu"
ACTIVATIONS = (Activation.RELU, Activation.SILU)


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


def supports(description: Drop | Conv) -> str | None:
    reason = conv_plan.unsupported(description) if isinstance(description, Conv) else None
    return reason or lacks(description, ACTIVATIONS)


def prepare(description: Drop | Conv) -> Kernel:
    if isinstance(description, Drop):
        struct = structs.drop_struct(description)
        return lambda *arguments: library.launch("sd_drop", ctypes.byref(struct(*arguments)))
    return conv.prepare(description)


def count_dropped(mask: Mask, state: Tensor) -> Tensor:
    counts = state.new_empty(mask.samples)
    library.launch("sd_count_dropped", structs.MaskStruct.of(mask).bound(state), counts.data_ptr())
    return counts
