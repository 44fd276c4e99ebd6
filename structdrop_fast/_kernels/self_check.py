"""A quick comparison of a backend with the reference, on one device.

Inputs are small integers and scales are powers of two, so every result is exact in any order of summation. Nothing is
drawn from torch's generators.
"""

import math

import torch
from torch import Tensor

from .._keys import Mask, MaskSpec
from .._keys.fusion import Activation, Norm, Operands, Prologue, TensorType
from . import reference
from .descriptions import Backend, Drop

SAMPLES = 2
CASES = (  # the last field says whether the case is channels-last, and counted too
    (MaskSpec("block", 2, 3), (2, 64, 9, 8), torch.bfloat16, True),
    (MaskSpec("element"), (3, 40, 12), torch.float32, False),
    (MaskSpec("channel", 2), (3, 5, 3, 3), torch.float16, False),
)


def failure(backend: Backend, device: torch.device) -> str | None:
    """How the backend fails on `device`, or None if it agrees with the reference."""
    for case in CASES:
        expected = _results(reference, torch.device("cpu"), *case)
        try:
            actual = _results(backend, device, *case)
        except torch.OutOfMemoryError:
            raise  # says nothing about the backend
        except Exception as error:
            return f"it raised {type(error).__name__}: {error}"
        for name, result in expected.items():
            if not torch.equal(actual[name], result):
                return f"its {name} for {case[0].kind} dropout in {case[2]} differs from the reference"
    return None


def _results(
    backend: Backend, device: torch.device, spec: MaskSpec, shape: tuple[int, ...], dtype: torch.dtype, last: bool
) -> dict[str, Tensor]:
    def batch(samples: int, period: int) -> Tensor:
        values = pattern((samples * shape[0], *shape[1:]), period, dtype, device)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if last else values

    state = torch.tensor([-0x0123456789ABCDEF, 3, 5], device=device)
    mask = Mask.of(spec, 0.3, shape, SAMPLES, 0x80070001)._replace(scale=2.0)
    scale, shift = (pattern(shape[1:2], period, torch.float32, device) for period in (5, 3))
    x, out = batch(1, 7), batch(SAMPLES, 13)
    kernel = backend.prepare(Drop(TensorType.of(x), Prologue(Norm.BATCH, Activation.RELU, mask)))
    kernel(x, out, last, Operands(state, scale, shift))
    return {"output": out.cpu()} | ({"count": backend.count_dropped(mask, state).cpu()} if last else {})


def pattern(shape: tuple[int, ...], period: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.arange(math.prod(shape), device="cpu") % period - period // 2).view(shape).to(device, dtype)
