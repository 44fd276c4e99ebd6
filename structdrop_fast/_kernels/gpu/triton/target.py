"""The Triton kernels as a target."""

import torch
from torch import Tensor

from ...._ir.ops import FusedOp
from ...._keys import Mask
from ...target import MaskKernel
from ..instructions import Code, CodeKernel
from ..target import Gpu


class Triton(Gpu):
    name = "triton"

    def missing(self) -> str | None:
        try:
            import triton.language  # noqa: F401
        except ImportError as error:
            return f"Triton cannot be imported ({error})"
        if not torch.cuda.is_available() and not _interpreted():
            return "there is no CUDA device, and TRITON_INTERPRET=1 is not set"
        return None

    def describe(self) -> str:
        import triton

        return f"Triton {triton.__version__}, {'in its interpreter' if _interpreted() else 'for CUDA tensors'}"

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cuda" or (device.type == "cpu" and self.missing() is None and _interpreted())

    def bind_code(self, op: FusedOp, code: Code, drawn: Mask | None) -> CodeKernel:
        from .pointwise import launch

        return launch.prepare(op, code, drawn)

    def bind_mask(self, op: FusedOp) -> MaskKernel:
        from .mask import apply

        return apply.prepare(op)

    def count_dropped(self, mask: Mask, state: Tensor) -> Tensor:
        from .mask import words

        return words.count_dropped(mask, state)


def _interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


TARGET = Triton()
