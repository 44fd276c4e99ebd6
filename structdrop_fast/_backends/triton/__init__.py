"""The kernels in Triton. This module imports without Triton; the launchers need it.

plan, conv_plan, kept_plan                    choose tiles
words, apply, backward, conv, kept, moments   launch the kernels
*_kernels, stream, strata, philox, gemm       device code
"""

import torch
from torch import Tensor

from ..._keys import Activation, Mask

NAME = "triton"


def missing() -> str | None:
    try:
        import triton.language  # noqa: F401
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if not torch.cuda.is_available() and not _interpreted():
        return "there is no CUDA device, and TRITON_INTERPRET=1 is not set"
    return None


def describe() -> str:
    import triton

    return f"Triton {triton.__version__}, {'in its interpreter' if _interpreted() else 'for CUDA tensors'}"


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and missing() is None and _interpreted())


def drop(
    x: Tensor, out: Tensor, channels_last: bool, mask: Mask | None, activation: Activation, scales: Tensor | None
) -> None:
    from . import apply

    apply.drop(x, out, channels_last, mask, activation, scales)


def count_dropped(mask: Mask) -> Tensor:
    from . import words

    return words.count_dropped(mask)


def _interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)
