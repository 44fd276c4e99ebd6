"""Cases for the GPU mask kernels, and their comparison with the reference on the CPU."""

import math
from typing import NamedTuple

import torch
from calls import DropCall

from structdrop_fast import use_backend
from structdrop_fast._kernels import select
from structdrop_fast._keys import Mask, MaskSpec

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
ELEMENT, CHANNEL, LAYER = MaskSpec("element"), MaskSpec("channel"), MaskSpec.layer("row")
STATE = (-0x123456789ABCDEF, (1 << 24) - 2, (1 << 32) - 2)  # the sample and the example both wrap
GUARD = 64
SENTINEL = 77


def block(size, **options):
    return MaskSpec("block", block_size=size, **options)


class Case(NamedTuple):
    spec: MaskSpec
    shape: tuple[int, ...]  # of one sample
    channels_last: bool
    dtype: torch.dtype = torch.bfloat16
    samples: int = 1
    fan_out: bool = True
    p: float = 0.3
    shared: bool = False
    offset: int = 0  # values from an aligned address
    inplace: bool = False
    examples: tuple[int, ...] = ()  # the draw's offsets
    strata: int = 0

    def call(self, device="cpu", state=STATE):
        mask = Mask.of(self.spec, self.p, self.shape, self.samples, 0x90000003, self.shared, self.strata)
        return DropCall(mask, torch.tensor((*state, *self.examples), device=device))

    def rows(self, of_input):
        return self.shape[0] * (1 if of_input and self.fan_out else self.samples)


def _cases():
    for last in (False, True):
        yield f"{last=}", {
            "element": Case(ELEMENT, (3, 72, 5, 8), last, samples=3),
            "element-in-place": Case(ELEMENT, (2, 33, 7), last, inplace=True),
            "element-unshared-input": Case(ELEMENT, (2, 16, 8), last, samples=3, fan_out=False),
            "element-shared-mask": Case(ELEMENT, (3, 8, 8), last, samples=2, shared=True),
            "element-never": Case(ELEMENT, (2, 8, 8), last, p=0.0),
            "element-always": Case(ELEMENT, (2, 8, 8), last, p=1.0),
            "element-unaligned": Case(ELEMENT, (2, 32, 8), last, offset=1),
            "element-half-aligned": Case(ELEMENT, (2, 32, 8), last, offset=4),
            "element-many-groups": Case(ELEMENT, (1, 2200, 2), last, torch.float64),
            "channel": Case(CHANNEL, (9, 168, 3, 4), last, samples=2),
            "channel-large-map": Case(CHANNEL, (2, 8, 20, 20), last, inplace=True),
            "layer": Case(LAYER, (7, 40, 6), last, samples=2, p=0.5),
            "layer-batch": Case(MaskSpec.layer("batch"), (2, 8, 8), last, samples=4, p=0.5),
            "block": Case(block(3), (3, 160, 8, 9), last, samples=2),
            "block-even": Case(block(6), (2, 8, 14, 14), last),
            "block-1d": Case(block(19), (3, 5, 151), last),
            "block-3d": Case(block(3), (2, 40, 5, 4, 6), last),
            "block-clipped": Case(block(5), (3, 8, 3, 16), last),
            "block-coupled": Case(block(2, couple_channels=True), (2, 72, 8, 8), last, samples=2),
            "block-counted": Case(block(2, count_kept=True, eps=1e-6), (2, 40, 6, 8), last, samples=3),
        }  # fmt: skip
        for dtype in DTYPES:
            yield f"{last=}-{dtype}", {
                "vectors": Case(block(2), (2, 40, 4, 6), last, dtype, samples=2),
                "odd": Case(block(2), (2, 35, 3, 7), last, dtype, samples=2),
                "by-four": Case(ELEMENT, (2, 12, 20), last, dtype),
            }  # fmt: skip
    yield "once", {
        "one-value": Case(ELEMENT, (1, 1), False),
        "listed-element": Case(ELEMENT, (3, 8, 5), True, samples=2, examples=(9, 0, 4)),
        "listed-channel": Case(CHANNEL, (3, 8, 5), False, samples=2, examples=(9, 0, 4)),
        "listed-block": Case(block(3), (3, 8, 4, 5), True, samples=2, examples=(9, 0, 4)),
        "one-channel": Case(ELEMENT, (301, 1), False),
        "flat": Case(ELEMENT, (5, 136), False, samples=2),
        "longest-halo": Case(block(2), (1, 8, 2, 1023), True),
        "stored": Case(block(2), (1, 40, 2, 1027), True, samples=2),
        "stored-3d": Case(block(5, couple_channels=True, count_kept=True), (1, 3, 6, 16, 17), False, p=0.6),
        "long-axis": Case(block(3), (2, 1, (1 << 15) + 8), False),
    }  # fmt: skip
    yield "stratified", {
        "element": Case(ELEMENT, (3, 72, 5, 8), True, samples=3, strata=30),
        "element-shared-mask": Case(ELEMENT, (3, 9, 8), False, samples=2, shared=True, strata=1 << 14),
        "element-always": Case(ELEMENT, (2, 8, 8), False, p=1.0, strata=1),
        "channel": Case(CHANNEL, (3, 40, 3, 4), False, samples=2, examples=(9, 0, 4), strata=32),
        "layer": Case(LAYER, (7, 40, 6), True, samples=2, p=0.5, strata=7),
        "block": Case(block(3), (3, 40, 8, 9), True, samples=2, strata=8),
        "counted": Case(block(2, count_kept=True, couple_channels=True), (2, 4, 6, 8), False, samples=3, strata=4),
        "stored": Case(block(2), (1, 3, 2, 1027), False, strata=114),
    }  # fmt: skip


CASES = {f"{name}-{group}": case for group, cases in _cases() for name, case in cases.items()}


def placed(case, values, device):
    """`values` in the case's layout inside a larger tensor, and the bands on either side of them."""
    start, end = GUARD + case.offset, GUARD + case.offset + values.numel()
    memory = torch.full((end + GUARD,), SENTINEL, dtype=values.dtype, device=device)
    inner = laid_out(memory[start:end], values.shape, case.channels_last)
    return inner.copy_(values), (memory[:start], memory[end:])


def laid_out(memory, shape, channels_last):
    return memory.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else memory.view(shape)


def awkward_values(shape, dtype, generator):
    """Normal values, with every seventh one special."""
    x = torch.randn(math.prod(shape), dtype=torch.float64, generator=generator).to(dtype)
    limits = torch.finfo(dtype)
    for index, value in enumerate([math.nan, math.inf, -math.inf, -0.0, limits.max, limits.tiny / 4]):
        x[7 * index + 3 :: 42] = value
    return x.view(shape)


def whole_values(shape, dtype, generator):
    """Small integers."""
    return torch.randint(-3, 4, shape, generator=generator).to(dtype)


def assert_same_bits(actual, expected):
    """Equal to the bit, the sign of zero included, except that any NaN stands for another."""
    actual = actual.cpu()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(actual.isnan(), expected.isnan()), "NaNs differ"
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    actual, expected = (y.masked_fill(y.isnan(), 0).view(integer) for y in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_forward(case, name, device):
    generator = torch.Generator().manual_seed(0)
    x = awkward_values((case.rows(True), *case.shape[1:]), case.dtype, generator)
    call = case.call()
    expected = call.expected(x)
    source, bands = placed(case, x, device)
    out, bands = (source, bands) if case.inplace else placed(case, torch.full_like(expected, SENTINEL), device)
    with use_backend(name):
        call.to(device).run(source, out)
    assert_same_bits(out, expected)
    assert all((band == SENTINEL).all() for band in bands)
    if not case.inplace:
        assert_same_bits(source, x)


def check_count(case, name, device):
    expected = case.call().cells().reshape(case.samples, -1).sum(1)
    torch.testing.assert_close(select.load(name).count_dropped(*case.call(device)[:2]).cpu(), expected, rtol=0, atol=0)


# Past 2**31 values, where tiles have their full size. The last examples are compared.
LARGE = {
    "element": Case(ELEMENT, ((1 << 19) + 9, 64, 8, 8), True),
    "channel": Case(CHANNEL, ((1 << 19) + 9, 64, 8, 8), False),
    "block": Case(block(7), (10_703, 64, 56, 56), True),
    "block-widest-window": Case(block(5), (13_315, 32, 20, 252), False),
}


def check_large(case, name, device, allocate):
    examples, *rest = case.shape
    tail = case._replace(shape=(-(-1500 // math.prod(rest[1:])), *rest))
    generator = torch.Generator().manual_seed(2)
    values = whole_values(tail.shape, case.dtype, generator)
    tail_call = tail.call(state=(*STATE[:2], STATE[2] + examples - len(values))).with_mask(scale=2.0)
    x, out = (laid_out(allocate(math.prod(case.shape), case.dtype), case.shape, case.channels_last) for _ in range(2))
    x[-len(values) :] = values.to(device)
    with use_backend(name):
        case.call(device).with_mask(scale=2.0).run(x, out)
    assert_same_bits(out[-len(values) :], tail_call.expected(values))
