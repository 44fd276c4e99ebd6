"""The CUDA kernels as a target: the mask kernel and the pointwise one. Fused ops also need Triton."""

import ctypes
import functools

import torch
from torch import Tensor

from ...._ir.ops import FusedOp
from ...._keys import Mask
from ... import self_check
from ...structs import MaskStruct, address, drop_struct
from ...target import MaskKernel, capturing
from ..instructions import Code, CodeKernel
from ..target import Gpu
from ..triton.target import TARGET as TRITON
from . import library, pointwise, support


class Cuda(Gpu):
    name = "cuda"

    def missing(self) -> str | None:
        return support.missing()

    def describe(self) -> str:
        versions = library.versions()
        targets = ", ".join([*map(support.sm, versions.architectures), "PTX"])
        return (
            f"CUDA {support.dotted(versions.toolkit)} kernels ({targets}), for {support.sm(support.OLDEST)} and newer"
        )

    def runs_on(self, device: torch.device) -> bool:
        return _runs_on(device)

    def lacks_triton(self, device: torch.device) -> str | None:
        return _lacks_triton(device)

    def bind_code(self, op: FusedOp, code: Code, drawn: Mask | None) -> CodeKernel:
        return pointwise.prepare(op, code, drawn)

    def bind_mask(self, op: FusedOp) -> MaskKernel:
        struct, words = drop_struct(op), library.current().sd_scratch_words(ctypes.byref(MaskStruct.of(op.masks[0])))

        def kernel(x: Tensor, out: Tensor, channels_last: bool, state: Tensor, scales: Tensor | None) -> None:
            job, scratch = struct(x, out, channels_last, state, scales), _scratch(x, words)
            library.launch("sd_drop", x, ctypes.byref(job), address(scratch))

        return kernel

    def count_dropped(self, mask: Mask, state: Tensor) -> Tensor:
        counts, job = state.new_zeros(mask.samples), MaskStruct.of(mask).bound(state)
        scratch = _scratch(counts, library.current().sd_scratch_words(job))
        library.launch("sd_count_dropped", counts, job, counts.data_ptr(), address(scratch))
        return counts


@functools.cache
def _runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and support.missing() is None and support.unsupported(device.index) is None


_triton_failures: dict[torch.device, str | None] = {}


def _lacks_triton(device: torch.device) -> str | None:
    """Triton can import and still fail, as it does without a C compiler. Its self-check waits for the device."""
    if device not in _triton_failures:
        if capturing(device):
            return "Triton has not had its self-check, which a graph capture forbids"
        _triton_failures[device] = TRITON.missing() or self_check.failure(TRITON, device, masks=False)
    return _triton_failures[device]


def _scratch(like: Tensor, words: int) -> Tensor | None:
    """Memory that may be freed once the launch is queued: torch reuses it only for later work on the same stream."""
    return like.new_empty(words, dtype=torch.int32) if words else None


TARGET = Cuda()
