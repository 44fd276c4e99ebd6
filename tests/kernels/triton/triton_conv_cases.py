"""What the tests of the Triton convolution share: calls, guard bands and the error rule."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import pointwise_cases
import torch
from calls import ConvCall, DropCall, Geometry, OpCall
from torch import Tensor
from triton_cases import DEVICE, LAYER, STATE

from structdrop_fast._kernels import select
from structdrop_fast._kernels.gpu.triton.conv import gradient_kernels, kept_kernels, masked_kernels, plain_kernels
from structdrop_fast._keys import Mask, MaskSpec

KERNELS = {
    "conv": masked_kernels.conv_kernel,
    "gathered": plain_kernels.gathered_conv_kernel,
    "list": kept_kernels.list_kernel,
    "pack": kept_kernels.pack_kernel,
    "input": gradient_kernels.input_gradient_kernel,
    "weight": gradient_kernels.weight_gradient_kernel,
}
EVERYTHING = "norm relu scale shift rows residual clip"


class Case(NamedTuple):
    shape: tuple[int, int, int, int]  # of one sample's input
    out_channels: int
    spec: MaskSpec | None
    taps: int = 3
    stride: int = 1
    padding: tuple[int, int] = (1, 1)
    parts: str = ""  # those of EVERYTHING, "fan" for an input and a residual of one sample, and "shared" masks
    samples: int = 1
    strata: int = 0


def make_conv(case: Case, dtype: torch.dtype = torch.float32) -> ConvCall:
    """A call on DEVICE whose operands lie between bands of NaN, so that a stray load spoils the result."""
    generator = torch.Generator().manual_seed(0)
    parts, (examples, channels, *size) = case.parts.split(), case.shape
    rows = examples if "fan" in parts else case.samples * examples

    def vector(part: str, length: int) -> Tensor | None:
        return among_nans(torch.randn(1, length, generator=generator))[0] if part in parts else None

    def mask(spec: MaskSpec | None, shape: tuple[int, ...], p: float, site: int) -> Mask | None:
        return spec and Mask.of(spec, p, shape, case.samples, site, "shared" in parts, case.strata)

    x = among_nans(torch.randn(rows, channels, *size, generator=generator).to(dtype))
    weight = torch.randn(case.out_channels, channels, case.taps, case.taps, generator=generator)
    weight = among_nans((weight / math.sqrt(weight[0].numel())).to(dtype))
    geometry = Geometry((case.stride, case.stride), case.padding)
    out_shape = (rows, case.out_channels, *geometry.core(x, weight).window.out_size)
    return ConvCall(
        x,
        weight,
        geometry,
        DropCall(
            mask(case.spec, case.shape, 0.3, 1),
            torch.tensor(STATE, device=DEVICE),
            vector("norm", channels),
            vector("norm", channels),
            "relu" if "relu" in parts else "identity",
        ),
        vector("scale", case.out_channels),
        vector("shift", case.out_channels),
        mask(LAYER, (examples, *out_shape[1:]), 0.4, 3) if "rows" in parts else None,
        among_nans(torch.randn(out_shape, generator=generator).to(dtype)) if "residual" in parts else None,
        "relu" if "clip" in parts else "identity",
    )


def among_nans(values: Tensor) -> Tensor:
    return pointwise_cases.among_nans(values, DEVICE, channels_last=True)


@contextlib.contextmanager
def launched() -> Iterator[list[str]]:
    """The names of the convolution's kernels that run in this context, in order."""
    names: list[str] = []
    with contextlib.ExitStack() as stack:
        for name, kernel in KERNELS.items():
            hooks = [lambda *args, name=name, **options: names.append(name)]
            stack.enter_context(mock.patch.object(kernel, "pre_run_hooks", hooks))
        yield names


def run_fused(call: OpCall, kernels: list[str], skips_channels: bool = False) -> Tensor:
    """The result of exactly these kernels, in guarded memory."""
    kernel = select.bind(call.schedule("fused")._replace(details=skips_channels))
    with pointwise_cases.guarded_memory(), launched() as names:
        (result,) = call.launch(kernel)
    assert names == kernels
    return result


def assert_error_rule(actual: Tensor, plain: Tensor, exact: Tensor) -> None:
    """Against float64, `actual` errs at most twice as much as plain PyTorch: at its worst, and in the mean square."""
    assert (actual.shape, actual.dtype, actual.device.type) == (plain.shape, plain.dtype, DEVICE.type)
    assert exact.abs().max() > 0
    ours, theirs = ((y.detach().double() - exact.detach()).abs() for y in (actual, plain))
    assert ours.max() <= 2 * theirs.max()
    assert ours.norm() <= 2 * theirs.norm()


def assert_computes(actual: Tensor, conv: ConvCall) -> None:
    assert_error_rule(actual, conv.expected(conv.x.dtype), conv.expected())


def counting(module: Any, name: str) -> contextlib.AbstractContextManager[Callable[..., Any]]:
    return mock.patch.object(module, name, wraps=getattr(module, name))
