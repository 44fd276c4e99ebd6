"""Launchers for the CUDA kernels. All memory comes from torch, and nothing waits for the device."""

import ctypes
import functools

import torch
from torch import Tensor

from ..._keys import Activation, Mask
from .. import structs
from ..structs import address
from . import library, support

NAME = "cuda"


def missing() -> str | None:
    return support.missing()


def describe() -> str:
    versions = library.versions()
    targets = ", ".join([*map(support.sm, versions.architectures), "PTX"])
    return f"CUDA {support.dotted(versions.toolkit)} kernels ({targets}), for {support.sm(support.OLDEST)} and newer"


@functools.cache
def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and missing() is None and support.unsupported(device.index) is None


def drop(
    x: Tensor, out: Tensor, channels_last: bool, mask: Mask | None, activation: Activation, scales: Tensor | None
) -> None:
    job = structs.drop_struct(x, out, channels_last, mask, activation, scales)
    scratch = None if mask is None else _scratch(x, library.current().sd_scratch_words(job.mask))
    library.launch("sd_drop", x, ctypes.byref(job), address(scratch))


def count_dropped(mask: Mask) -> Tensor:
    counts = mask.draw.state.new_zeros(mask.samples)
    job = structs.mask_pointer(mask, None)
    scratch = _scratch(counts, library.current().sd_scratch_words(job))
    library.launch("sd_count_dropped", counts, job, counts.data_ptr(), address(scratch))
    return counts


def drop_backward(
    gradient: Tensor,
    x: Tensor,
    to_x: Tensor,
    channels_last: bool,
    mask: Mask | None,
    activation: Activation,
    scales: Tensor | None,
) -> Tensor | None:
    """See `_backends.gradients.drop_backward`."""
    job = structs.drop_struct(x, gradient, channels_last, mask, activation, scales)
    scratch = None if mask is None else _scratch(x, library.current().sd_backward_scratch_words(job.mask))
    parts = None
    if activation.scale is not None:
        count = library.current().sd_backward_parts(ctypes.byref(job), to_x.data_ptr())
        parts = activation.scale.new_empty((count, 2, x.shape[1]))
    library.launch("sd_drop_backward", x, ctypes.byref(job), to_x.data_ptr(), address(parts), address(scratch))
    return None if parts is None else parts.sum(0)


def _scratch(like: Tensor, words: int) -> Tensor | None:
    """Memory that may be freed once the launch is queued: torch reuses it only for later work on the same stream."""
    return like.new_empty(words, dtype=torch.int32) if words else None
