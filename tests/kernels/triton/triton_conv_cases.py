"""What the tests of the Triton convolution share: calls, guard bands and the error rule."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from calls import ConvCall, DropCall
from torch import Tensor
from triton_cases import DEVICE, LAYER, SENTINEL, STATE, guarded

from structdrop_fast._kernels import Activation, ConvGeometry
from structdrop_fast._kernels import triton as backend
from structdrop_fast._kernels.triton.conv import (
    chained_kernels,
    conv_kernels,
    gradient_kernels,
    kept,
    kept_kernels,
)
from structdrop_fast._keys import Mask, MaskSpec

KERNELS = {
    "conv": conv_kernels.conv_kernel,
    "gathered": chained_kernels.gathered_conv_kernel,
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


def make_conv(case: Case, dtype: torch.dtype = torch.float32, weight_dtype: torch.dtype | None = None) -> ConvCall:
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
    weight = among_nans((weight / math.sqrt(weight[0].numel())).to(weight_dtype or dtype))
    geometry = ConvGeometry((case.stride, case.stride), case.padding)
    out_shape = geometry.output_shape(x.shape, weight.shape)
    return ConvCall(
        x,
        weight,
        geometry,
        DropCall(
            mask(case.spec, case.shape, 0.3, 1),
            torch.tensor(STATE, device=DEVICE),
            vector("norm", channels),
            vector("norm", channels),
            Activation("relu" in parts),
        ),
        vector("scale", case.out_channels),
        vector("shift", case.out_channels),
        mask(LAYER, (examples, *out_shape[1:]), 0.4, 3) if "rows" in parts else None,
        among_nans(torch.randn(out_shape, generator=generator).to(dtype)) if "residual" in parts else None,
        Activation("clip" in parts),
    )


def among_nans(values: Tensor) -> Tensor:
    inner, bands = guarded(values.shape, values.dtype, channels_last=True)
    for band in bands:
        band.fill_(math.nan)
    return inner.copy_(values)


@contextlib.contextmanager
def guarded_output(shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool = True) -> Iterator[Tensor]:
    """A tensor of NaN, on either side of which nothing may be written."""
    out, bands = guarded(shape, dtype, channels_last)
    yield out.fill_(math.nan)
    assert all((band == SENTINEL).all() for band in bands)


@contextlib.contextmanager
def guarded_parts() -> Iterator[None]:
    """Puts guard bands around the buffer of partial sums that the weight gradient's launcher makes."""
    new_empty, shapes = Tensor.new_empty, []

    def make(self: Tensor, shape: Any, **options: Any) -> Tensor:
        if "dtype" not in options:  # the interpreter's own call
            return new_empty(self, shape, **options)
        shapes.append(shape)
        return stack.enter_context(guarded_output(shape, options["dtype"], channels_last=False))

    with contextlib.ExitStack() as stack, mock.patch.object(Tensor, "new_empty", make):
        yield
    assert len(shapes) == 1


@contextlib.contextmanager
def guarded_buffers() -> Iterator[None]:
    """Puts guard bands around the lists and copies of kept channels. What is not written in a copy is NaN."""
    new_empty, bands = Tensor.new_empty, []

    def make(self: Tensor, shape: Any, **options: Any) -> Tensor:
        if sys._getframe(1).f_globals is not vars(kept):  # the interpreter's own call
            return new_empty(self, shape, **options)
        buffer, around = guarded(shape, options.get("dtype", self.dtype), channels_last=False)
        bands.extend(around)
        return buffer.fill_(math.nan) if buffer.is_floating_point() else buffer

    with mock.patch.object(Tensor, "new_empty", make):
        yield
    assert len(bands) == 8
    assert all((band == SENTINEL).all() for band in bands)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    flags = torch.backends.cudnn.conv
    before, flags.fp32_precision = flags.fp32_precision, "ieee"
    try:
        yield
    finally:
        flags.fp32_precision = before


@contextlib.contextmanager
def launched() -> Iterator[list[str]]:
    """The names of the convolution's kernels that run in this context, in order."""
    names: list[str] = []
    with contextlib.ExitStack() as stack:
        for name, kernel in KERNELS.items():
            hooks = [lambda *args, name=name, **options: names.append(name)]
            stack.enter_context(mock.patch.object(kernel, "pre_run_hooks", hooks))
        yield names


def run_kernel(conv: ConvCall, x: Tensor, weight: Tensor, y: Tensor, **options: Any) -> None:
    """Launch the kernel of `conv` on these tensors, one of which it writes."""
    mask, operands = conv.before.mask, conv.operands
    if mask is not None and mask.eps is not None:
        operands = operands._replace(mask_scales=mask.counted_scales(backend.count_dropped(mask, operands.state)))
    backend.prepare(conv.description(**options))(x, weight, y, operands)


def assert_error_rule(actual: Tensor, plain: Tensor, exact: Tensor) -> None:
    """Against float64, `actual` errs at most twice as much as plain PyTorch: at its worst, and in the mean square."""
    assert (actual.shape, actual.dtype, actual.device.type) == (plain.shape, plain.dtype, DEVICE.type)
    assert exact.abs().max() > 0
    ours, theirs = ((y.detach().double() - exact.detach()).abs() for y in (actual, plain))
    assert ours.max() <= 2 * theirs.max()
    assert ours.norm() <= 2 * theirs.norm()


def assert_computes(actual: Tensor, conv: ConvCall) -> None:
    assert_error_rule(actual, conv.expected(), conv.double().expected())


def counting(module: Any, name: str) -> contextlib.AbstractContextManager[Callable[..., Any]]:
    return mock.patch.object(module, name, wraps=getattr(module, name))
