"""Cases for the kernels of chains, and their comparison with the reference on the CPU."""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import torch

from structdrop_fast._kernels import Activation, Workspace
from structdrop_fast._kernels.chain import dispatch
from structdrop_fast._kernels.chain.descriptions import Chain
from structdrop_fast._kernels.chain.launches import Context
from structdrop_fast._keys import Mask, MaskSpec
from structdrop_fast._keys.chain import Activate, Add, Multiply, Normalise, Operand, Store, operands_of
from structdrop_fast.reference._chain import run_chain
from structdrop_fast.reference._masks import dropped_cells

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ELEMENT, CHANNEL, LAYER = MaskSpec("element"), MaskSpec("channel"), MaskSpec.layer("row")
BLOCK = MaskSpec("block", block_size=2)
STATE = (-0x123456789ABCDEF, (1 << 24) - 1, (1 << 32) - 2)  # the sample and the example both wrap
VECTOR, RELU = Operand(FP32), Activate(Activation.RELU)
GUARD, SENTINEL = 1 << 14, 77


def residual(dtype, samples=True):
    return Add(Operand(dtype, samples, True, True))


class Case(NamedTuple):
    shape: tuple[int, ...]  # of one sample
    links: tuple  # with specs for masks
    dtype: torch.dtype = BF16
    samples: int = 2
    fans_out: bool = False
    shared: bool = False
    strata: int = 0
    examples: tuple[int, ...] = ()  # the draw's offsets
    offset: int = 0  # values from an aligned address
    centre: float = 0.0  # of the input

    def chain(self, device):
        def link(at, of):
            is_mask = isinstance(of, MaskSpec)
            return (
                Mask.of(of, 0.3, self.shape, self.samples, 0x90000000 + at, self.shared, self.strata) if is_mask else of
            )

        links = (*[link(at, of) for at, of in enumerate(self.links)], Store(self.dtype))
        return Chain(self.shape, self.samples, self.dtype, torch.device(device), links, self.fans_out)


def block_end(dtype, spec):
    return LAYER, residual(dtype), Store(dtype), Multiply(VECTOR), Add(VECTOR), RELU, Store(FP32), spec


EVERY_OPERAND = (
    Multiply(Operand(BF16, True, True)),
    Add(Operand(FP16, False, False, True)),
    Multiply(Operand(FP32, True, True, True, False)),
    Add(Operand(BF16, channels=False)),
    Add(Operand(FP32, True, False, True)),
    Multiply(Operand(FP16, True)),
    Add(Operand(FP32, False, True)),
    Multiply(-1.5),
)
CASES = {
    "element": Case((3, 136, 5, 3), block_end(BF16, ELEMENT)),
    "channel": Case((5, 72, 7), block_end(FP16, CHANNEL), FP16),
    "block": Case((2, 64, 9, 8), block_end(FP32, BLOCK), FP32),
    "block-3d-odd": Case((2, 35, 3, 4, 3), block_end(BF16, BLOCK)),
    "narrow": Case((3, 3, 5, 5), block_end(FP16, ELEMENT), FP16),
    "one-channel": Case((40, 1), (ELEMENT,), FP32),
    "unaligned": Case((2, 32, 6), (residual(BF16), ELEMENT), offset=1),
    "fans-out": Case((3, 40, 4, 4), (CHANNEL, residual(BF16, False), BLOCK), samples=3, fans_out=True),
    "two-stored": Case((2, 40, 4, 4), (ELEMENT, BLOCK, BLOCK._replace(couple_channels=True))),
    "shared": Case((3, 40, 4, 4), (LAYER, CHANNEL, BLOCK), shared=True),
    "stratified": Case((2, 8, 4), (CHANNEL, ELEMENT), strata=6),
    "listed": Case((3, 40, 4, 4), (CHANNEL, BLOCK), examples=(9, 0, 4)),
    "operands": Case((3, 40, 3, 3), EVERY_OPERAND, FP32),
    "operands-odd": Case((3, 5, 3, 3), EVERY_OPERAND, FP32),
    "slopes": Case((2, 16, 5), (Activate(Activation.PRELU, Operand(BF16)),)),
    **{a.name: Case((2, 24, 9), (Multiply(4.0), Activate(a, -0.3)), FP32, 1) for a in list(Activation)[1:]},
}
NORMS = {
    "group": Case((2, 40, 5, 7), (Add(VECTOR), Normalise(4, 1e-5), ELEMENT)),
    "group-of-a-sum": Case((2, 96, 3, 3), (ELEMENT, residual(FP32), Store(FP32), Normalise(32, 1e-3)), FP32),
    "one-group": Case((1, 136, 5), (Normalise(1, 1e-5),), FP16, fans_out=True),
    "instance-in-spans": Case((1, 35, 3, 9, 11), (Normalise(35, 1e-5),), FP32),
    "group-in-spans": Case((2, 80, 17, 16), (Normalise(8, 1e-5),), FP32, 1),
    "pixel": Case((2, 72, 3, 7), (residual(BF16), Normalise(None, 1e-6), Multiply(VECTOR))),
    "group-far-from-0": Case((1, 8, 40, 60), (Normalise(2, 1e-5),), FP32, 1, centre=300),
    "pixel-far-from-0": Case((1, 200, 5), (Normalise(None, 1e-5),), FP32, 1, centre=300),
}


def reference_words(mask, state):
    cells = dropped_cells(mask, state).flatten(2).unflatten(0, (mask.samples, -1)).mT.long()
    cells = cells[:, : 1 if mask.shared else None, : 1 if mask.block == mask.size else None]
    bits = torch.nn.functional.pad(cells, (0, -mask.drawn_channels % 32)).unflatten(-1, (-1, 32))
    return (bits << torch.arange(32)).sum(-1).int().contiguous()


def operands(case, chain):
    """The input and the operands. Without a norm to spread them, the input has NaN and infinities."""
    generator = torch.Generator().manual_seed(0)
    types = [chain.input, *operands_of(chain.links)]
    x, *others = (torch.randn(of.shape(chain.samples, chain.shape), generator=generator).to(of.dtype) for of in types)
    for index, value in enumerate([] if chain.norm else [math.nan, -0.0, -1e4, 1e3]):
        x.view(-1)[7 * index + 3 :: 42] = value
    return [x + case.centre, *others]


def among_nans(x, device, offset=0):
    """Channels-last inside a larger tensor, so that a stray load spoils the result."""
    memory = torch.full((x.numel() + 2 * GUARD,), math.nan, dtype=x.dtype, device=device)
    inner = memory[GUARD + offset :][: x.numel()]
    return inner.view(x.movedim(1, -1).shape).movedim(-1, 1).copy_(x)


@contextlib.contextmanager
def guarded_results():
    """Puts all that `torch.empty` makes between bands, which must stay as they are."""
    bands = []

    def empty(*shape, **options):
        shape = shape if isinstance(shape[0], int) else shape[0]
        memory = torch.full((math.prod(shape) + 2 * GUARD,), SENTINEL, **options)
        bands.extend([memory[:GUARD], memory[-GUARD:]])
        return memory[GUARD:-GUARD].view(shape)

    with mock.patch("torch.empty", empty):
        yield
    assert bands
    assert all((band == SENTINEL).all() for band in bands)


def prepared(case, backend, device, stored_words=False):
    """A function that runs the case. With `stored_words` it needs no Triton."""
    chain, state = case.chain(device), torch.tensor((*STATE, *case.examples))
    tensors = [among_nans(x, device, case.offset) for x in operands(case, chain)]
    launch = dispatch.on_backend(backend, chain)

    def run():
        on_device = state.to(device)
        if stored_words:
            words = {mask: reference_words(mask, state) for mask in chain.masks}
        else:
            words = dispatch.prepare_words(chain.masks, chain.device)(on_device)
        return launch.run(tensors, Context(Workspace(), on_device, words))

    return run


def check(case, backend, device, stored_words=False):
    run, chain = prepared(case, backend, device, stored_words), case.chain("cpu")
    with guarded_results():
        actual = run()
    x, *others = operands(case, chain)
    links = [Store(torch.float64) if isinstance(link, Store) else link for link in chain.links]
    exact = run_chain(x.double(), case.samples, case.shape[0], links, others, torch.tensor((*STATE, *case.examples)))
    assert [y.dtype for y in actual] == chain.results
    for y, expected in zip(actual, exact, strict=True):
        # One rounding to the result's type, after a few in float32 of values as large as the input's.
        error = 8 * torch.finfo(FP32).eps
        rtol, atol = max(error, torch.finfo(y.dtype).eps), error * (8 + case.centre)
        torch.testing.assert_close(y.cpu().double(), expected, rtol=rtol, atol=atol, equal_nan=True)


def assert_repeats(run, times=100):
    """A race between threads or programs shows as other bits in some run."""

    def bits():
        return [y.contiguous().view(torch.uint8) for y in run()]

    first = bits()
    assert all(all(map(torch.equal, first, bits())) for _ in range(times - 1))
