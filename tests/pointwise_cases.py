"""Cases for the GPU's pointwise kernels, and their comparison with the reference on the CPU."""

import contextlib
import math
import sys
from typing import NamedTuple
from unittest import mock

import torch
from calls import OpCall

from structdrop_fast._ir.activations import ACTIVATIONS
from structdrop_fast._ir.ops import FusedOp, Input, Pipeline
from structdrop_fast._ir.steps import Activate, Add, Drop, Multiply, Normalise, Operand, Store
from structdrop_fast._kernels import select
from structdrop_fast._kernels.target import Context
from structdrop_fast._kernels.workspace import Workspace
from structdrop_fast._keys import Mask, MaskSpec
from structdrop_fast.reference._masks import dropped_cells

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ELEMENT, CHANNEL, LAYER = MaskSpec("element"), MaskSpec("channel"), MaskSpec.layer("row")
BLOCK = MaskSpec("block", block_size=2)
STATE = (-0x123456789ABCDEF, (1 << 24) - 1, (1 << 32) - 2)  # the sample and the example both wrap
VECTOR, RELU = Operand(FP32), Activate("relu")
GUARD, SENTINEL, REPEATS = 1 << 14, 77, 100


def residual(dtype, samples=True):
    return Add(Operand(dtype, samples, True, True))


class Case(NamedTuple):
    shape: tuple[int, ...]  # of one sample
    steps: tuple  # with specs for masks
    dtype: torch.dtype = BF16
    samples: int = 2
    fans_out: bool = False
    shared: bool = False
    strata: int = 0
    examples: tuple[int, ...] = ()  # the draw's offsets
    offset: int = 0  # values from an aligned address
    centre: float = 0.0  # of the input

    def op(self, device):
        def mask(spec, at):
            return Drop(Mask.of(spec, 0.3, self.shape, self.samples, 0x90000000 + at, self.shared, self.strata))

        steps = (
            *[mask(of, at) if isinstance(of, MaskSpec) else of for at, of in enumerate(self.steps)],
            Store(self.dtype),
        )
        source, size = Input(self.shape[1], self.dtype, not self.fans_out), self.shape[2:]
        return FusedOp((source,), size, self.shape[0], torch.device(device), (), None, steps, self.samples)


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
    "slopes": Case((2, 16, 5), (Activate("prelu", Operand(BF16)),)),
    **{a: Case((2, 24, 9), (Multiply(4.0), Activate(a, -0.3)), FP32, 1) for a in list(ACTIVATIONS)[1:]},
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


def operands(case):
    """The input and the operands. Without a norm to spread them, the input has NaN and infinities."""
    generator, normalises = torch.Generator().manual_seed(0), any(isinstance(s, Normalise) for s in case.steps)
    x, *others = (torch.randn(a.shape, generator=generator).to(a.dtype) for a in case.op("cpu").arguments)
    for index, value in enumerate([] if normalises else [math.nan, -0.0, -1e4, 1e3]):
        x.view(-1)[7 * index + 3 :: 42] = value
    return [x + case.centre, *others]


def among_nans(x, device, offset=0, channels_last=False):
    """Inside a larger tensor, so that a stray load spoils the result."""
    memory = torch.full((x.numel() + 2 * GUARD,), math.nan, dtype=x.dtype, device=device)
    inner = memory[GUARD + offset :][: x.numel()]
    return (inner.view(x.movedim(1, -1).shape).movedim(-1, 1) if channels_last else inner.view(x.shape)).copy_(x)


@contextlib.contextmanager
def guarded_memory():
    """Puts all that launchers allocate between bands, which must stay as they are. What is not written is NaN."""
    bands, empty, new_empty = [], torch.empty, torch.Tensor.new_empty

    def guarded(allocate, *arguments, **options):
        made = allocate(*arguments, **options)
        if not sys._getframe(2).f_globals["__name__"].startswith("structdrop_fast._kernels.gpu"):
            return made
        memory = made.new_full((made.numel() + 2 * GUARD,), SENTINEL)
        bands.extend([memory[:GUARD], memory[-GUARD:]])
        return memory[GUARD:-GUARD].view(made.shape).fill_(math.nan if made.is_floating_point() else SENTINEL)

    with (
        mock.patch("torch.empty", lambda *arguments, **options: guarded(empty, *arguments, **options)),
        mock.patch("torch.Tensor.new_empty", lambda *arguments, **options: guarded(new_empty, *arguments, **options)),
    ):
        yield
    assert bands
    assert all((band == SENTINEL).all() for band in bands)


def prepared(case, backend, device, stored_words=False):
    """A function that runs the case. With `stored_words` it needs no Triton."""
    op, state, target = case.op(device), torch.tensor((*STATE, *case.examples)), select.load(backend)
    tensors = [among_nans(x, device, case.offset) for x in operands(case)]
    kernel = select.bind(target.plan(Pipeline.of(op)))

    def run():
        on_device = state.to(device)
        if stored_words:
            words = {mask: reference_words(mask, state) for mask in op.masks}
        else:
            words = target.bind_words(op.masks, op.device)(on_device)
        return kernel(tensors, Context(Workspace(), on_device, words))

    return run


def check(case, backend, device, stored_words=False):
    run, call = prepared(case, backend, device, stored_words), OpCall(case.op("cpu"), operands(case))
    with guarded_memory():
        actual = run()
    assert [y.dtype for y in actual] == call.op.results
    for y, expected in zip(actual, call._replace(state=torch.tensor((*STATE, *case.examples))).expected(), strict=True):
        # One rounding to the result's type, after a few in float32 of values as large as the input's.
        error = 8 * torch.finfo(FP32).eps
        rtol, atol = max(error, torch.finfo(y.dtype).eps), error * (8 + case.centre)
        torch.testing.assert_close(y.cpu().double(), expected, rtol=rtol, atol=atol, equal_nan=True)


def assert_repeats(run):
    """A race between threads or programs shows as other bits in some run."""

    def bits():
        return [y.contiguous().view(torch.uint8) for y in run()]

    first = bits()
    assert all(all(map(torch.equal, first, bits())) for _ in range(REPEATS - 1))
