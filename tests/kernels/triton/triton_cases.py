"""What the Triton backend's tests share: inputs, masks and a comparison with the reference on the CPU."""

import contextlib
import math
from unittest import mock

import pytest
import torch

pytest.importorskip("triton.language")

from calls import DropCall

from structdrop_fast import use_backend
from structdrop_fast._kernels.gpu.triton.mask import apply_kernels, word_kernels
from structdrop_fast._kernels.gpu.triton.target import TARGET as TRITON
from structdrop_fast._keys import Mask, MaskSpec

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
KERNELS = {
    "drop": apply_kernels.drop_kernel,
    "draw": word_kernels.draw_kernel,
    "spread": word_kernels.spread_kernel,
    "count": word_kernels.count_kernel,
}
GUARD = 1 << 14  # values on each side of an output: as many as the largest tile has
SENTINEL = 77
STATE = (-0x123456789ABCDEF, 5, 11)

ELEMENT = MaskSpec("element")
CHANNEL = MaskSpec("channel")
LAYER = MaskSpec.layer("row")

needs_backend = pytest.mark.skipif(TRITON.missing() is not None, reason=str(TRITON.missing()))


def block(size, **options):
    return MaskSpec("block", block_size=size, **options)


def make_mask(spec, shape, p=0.3, *, samples=1, shared=False, state=STATE, site=0x90000003, strata=0):
    return DropCall(Mask.of(spec, p, shape, samples, site, shared, strata), torch.tensor(state))


def make_input(shape, dtype=torch.float32):
    """Normal values, with every seventh one special."""
    x = torch.randn(math.prod(shape), dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(dtype)
    limits = torch.finfo(dtype)
    for index, value in enumerate([math.nan, math.inf, -math.inf, -0.0, limits.max, limits.tiny / 4]):
        x[7 * index + 3 :: 42] = value
    return x.view(shape)


def guarded(shape, dtype, channels_last, offset=0):
    """A dense tensor inside a larger one, and the bands on either side of it."""
    start, end = GUARD + offset, GUARD + offset + math.prod(shape)
    memory = torch.full((end + GUARD,), SENTINEL, dtype=dtype, device=DEVICE)
    inner = memory[start:end]
    inner = inner.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else inner.view(shape)
    return inner, (memory[:start], memory[end:])


@contextlib.contextmanager
def launched():
    """The names of the kernels that run in this context, in order."""
    names = []
    with contextlib.ExitStack() as stack:
        for name, kernel in KERNELS.items():
            hooks = [lambda *args, name=name, **options: names.append(name)]
            stack.enter_context(mock.patch.object(kernel, "pre_run_hooks", hooks))
        yield names


def assert_same_bits(actual, expected):
    """Equal to the bit, the sign of zero included, except that any NaN stands for another."""
    actual = actual.cpu()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(actual.isnan(), expected.isnan())
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    actual, expected = (y.masked_fill(y.isnan(), 0).view(integer) for y in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_drop(x, call, *, channels_last, inplace=False, offset=0):
    """Compare the backend with the reference. Returns the result and the kernels that made it."""
    expected = call.expected(x)
    source, bands = guarded(x.shape, x.dtype, channels_last, offset)
    source.copy_(x)
    out, bands = (source, bands) if inplace else guarded(expected.shape, x.dtype, channels_last, offset)
    with use_backend("triton"), launched() as kernels:
        call.to(DEVICE).run(source, out)
    assert kernels[-1:] == ["drop"]
    assert_same_bits(out, expected)
    assert all((band == SENTINEL).all() for band in bands)
    if not inplace:
        assert_same_bits(source, x)
    return out, kernels
