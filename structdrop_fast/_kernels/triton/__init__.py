"""The kernels in Triton. This module imports without Triton; the launchers need it.

In each folder *plan chooses tiles, *_kernels and what they import are device code, and the rest launches it.
"""

import torch
from torch import Tensor

from ..._keys import Mask
from ..._keys.fusion import Activation
from ..chain.code import ChainKernel, Code
from ..chain.descriptions import Chain
from ..descriptions import Conv, Drop, Kernel, lacks
from .conv import conv_plan

NAME = "triton"
ACTIVATIONS = (Activation.RELU, Activation.SILU)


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


def supports(description: Drop | Conv) -> str | None:
    reason = (missing() or conv_plan.unsupported(description)) if isinstance(description, Conv) else None
    return reason or lacks(description, ACTIVATIONS)


def prepare(description: Drop | Conv) -> Kernel:
    from .conv import launch
    from .mask import apply

    return apply.prepare(description) if isinstance(description, Drop) else launch.JOBS[description.job](description)


def prepare_chain(chain: Chain, code: Code, drawn: Mask | None) -> ChainKernel:
    from .chain import launch

    return launch.prepare(chain, code, drawn)


def count_dropped(mask: Mask, state: Tensor) -> Tensor:
    from .mask import words

    return words.count_dropped(mask, state)


def _interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)
