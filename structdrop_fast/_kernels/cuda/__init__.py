"""Launchers for the CUDA kernels. All memory comes from torch, and nothing waits for the device."""

import ctypes
import functools

import torch
from torch import Tensor

from ..._keys import Mask
from ..._keys.fusion import Activation, Operands
from .. import structs
from ..descriptions import Conv, Drop, Kernel, lacks
from ..structs import MaskStruct, address
from . import library, support
from .chain import prepare_chain  # noqa: F401
from .support import missing

NAME = "cuda"
ACTIVATIONS = (Activation.RELU, Activation.SILU)


def describe() -> str:
    versions = library.versions()
    targets = ", ".join([*map(support.sm, versions.architectures), "PTX"])
    return f"CUDA {support.dotted(versions.toolkit)} kernels ({targets}), for {support.sm(support.OLDEST)} and newer"


@functools.cache
def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and missing() is None and support.unsupported(device.index) is None


def supports(description: Drop | Conv) -> str | None:
    return "the CUDA kernels have no convolution" if isinstance(description, Conv) else lacks(description, ACTIVATIONS)


def prepare(description: Drop | Conv) -> Kernel:
    assert isinstance(description, Drop)
    struct, mask = structs.drop_struct(description), description.prologue.mask
    words = 0 if mask is None else library.current().sd_scratch_words(ctypes.byref(MaskStruct.of(mask)))

    def kernel(x: Tensor, out: Tensor, channels_last: bool, operands: Operands) -> None:
        job, scratch = struct(x, out, channels_last, operands), _scratch(x, words)
        library.launch("sd_drop", x, ctypes.byref(job), address(scratch))

    return kernel


def count_dropped(mask: Mask, state: Tensor) -> Tensor:
    counts, job = state.new_zeros(mask.samples), MaskStruct.of(mask).bound(state)
    scratch = _scratch(counts, library.current().sd_scratch_words(job))
    library.launch("sd_count_dropped", counts, job, counts.data_ptr(), address(scratch))
    return counts


def _scratch(like: Tensor, words: int) -> Tensor | None:
    """Memory that may be freed once the launch is queued: torch reuses it only for later work on the same stream."""
    return like.new_empty(words, dtype=torch.int32) if words else None
