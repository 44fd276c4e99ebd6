"""A quick comparison of a backend with the reference, on one device.

Inputs are small integers and scales are powers of two, so every result is exact in any order of summation. Nothing is
drawn from torch's generators.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._keys import Activation, Draw, Mask, MaskSpec
from . import gradients, reference

if TYPE_CHECKING:
    from . import Backend

SAMPLES = 2


class Case(NamedTuple):
    spec: MaskSpec
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    derived: bool = False  # also check the count and the gradients


CASES = (
    Case(MaskSpec("block", 2, 3), (2, 64, 9, 8), torch.bfloat16, True, derived=True),
    Case(MaskSpec("element"), (3, 40, 12), torch.float32, False),
    Case(MaskSpec("channel", 2), (3, 5, 3, 3), torch.float16, False),
)


def failure(backend: "Backend", device: torch.device) -> str | None:
    """How the backend fails on `device`, or None if it agrees with the reference."""
    for case in CASES:
        expected = _results(reference, case, torch.device("cpu"))
        try:
            actual = _results(backend, case, device)
        except torch.OutOfMemoryError:
            raise  # says nothing about the backend
        except Exception as error:
            return f"it raised {type(error).__name__}: {error}"
        for name, result in expected.items():
            if not torch.equal(actual[name], result):
                return f"its {name} for {case.spec.kind} dropout in {case.dtype} differs from the reference"
    return None


def _results(backend: "Backend", case: Case, device: torch.device) -> dict[str, Tensor]:
    def batch(samples: int, period: int) -> Tensor:
        values = _pattern((samples * case.shape[0], *case.shape[1:]), period, case.dtype, device)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if case.channels_last else values

    draw = Draw(torch.tensor([-0x0123456789ABCDEF, 3, 5], device=device), 0x80070001, False)
    mask = Mask.of(case.spec, 0.3, draw, case.shape, SAMPLES)._replace(scale=2.0)
    scale, shift = (_pattern(case.shape[1:2], period, torch.float32, device) for period in (5, 3))
    activation = Activation(scale, shift, True)
    x, out = batch(1, 7), batch(SAMPLES, 13)
    backend.drop(x, out, case.channels_last, mask, activation, None)
    results = {"output": out}
    if case.derived:
        to_x = batch(1, 13)
        sums = gradients.drop_backward(backend, batch(SAMPLES, 11), x, to_x, case.channels_last, mask, activation, None)
        assert sums is not None
        results |= {"count": backend.count_dropped(mask), "input gradient": to_x, "BatchNorm gradient": sums}
    return {name: result.cpu() for name, result in results.items()}


def _pattern(shape: tuple[int, ...], period: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.arange(math.prod(shape), device="cpu") % period - period // 2).view(shape).to(device, dtype)
