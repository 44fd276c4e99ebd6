"""A quick comparison of a backend with the reference, on one device. Nothing is drawn from torch's generators."""

import functools
import math
import warnings

import torch
from torch import Tensor

from .._ir.cores import Attention, Heads, TensorType
from .._ir.ops import FusedOp, Input, Pipeline
from .._ir.steps import Activate, Add, Drop, Multiply, Normalise, Operand, Store
from .._keys import Mask, MaskSpec
from .._warn import is_strict, last_words
from ..reference import _masks
from ..reference.fused import evaluate
from .checks import mask_launch, mask_op
from .target import Context, Target
from .workspace import Workspace

SAMPLES = 2
MASK_CASES = (  # the last field says whether the case is channels-last
    (MaskSpec("block", 2, 3, count_kept=True), (2, 64, 9, 8), torch.bfloat16, True),
    (MaskSpec("element"), (3, 40, 12), torch.float32, False),
    (MaskSpec("channel", 2), (3, 5, 3, 3), torch.float16, False),
)


@functools.cache
def failure(target: Target, device: torch.device, masks: bool = True, kernel: str | None = None) -> str | None:
    """How the backend fails on `device`, or None if it agrees with the reference. It warns of a failure, once.

    Without `masks` it leaves out the mask kernels, each of which Triton would have to compile. With a `kernel`,
    "token" or "attention", it checks that one alone.
    """
    state = torch.tensor([-0x0123456789ABCDEF, 3, 5], device="cpu")
    try:
        if kernel:
            _compare_op(target, {"token": _token_op, "attention": _attention_op}[kernel](device), state)
            return None
        for case in MASK_CASES * masks:
            _compare_mask(target, device, state, *case)
        _compare_steps(target, device, state)
    except torch.OutOfMemoryError:
        raise  # says nothing about the backend
    except Exception as error:
        if is_strict():
            raise
        part = f"{kernel} kernel" if kernel else f"{target.name} backend"
        reason = f"the {part} failed its self-check on {device}: {last_words(error)}"
        warnings.warn(f"{reason}; structdrop_fast will not use it there", stacklevel=2)
        return reason
    return None


def _compare_mask(
    target: Target,
    device: torch.device,
    state: Tensor,
    spec: MaskSpec,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    last: bool,
) -> None:
    mask, x = Mask.of(spec, 0.3, shape, SAMPLES, 0x80070001), pattern(shape, 7, dtype)
    expected, layout = _masks.drop(x, mask, state), torch.channels_last if last else torch.contiguous_format
    x, out = x.to(device, memory_format=layout), torch.empty_like(expected, device=device, memory_format=layout)
    actual = mask_launch(target, mask_op(TensorType.of(x), mask))(x, out, state.to(device))
    if not torch.equal(actual.cpu(), expected):
        raise ValueError(f"{spec.kind} dropout in {dtype} differs from the reference")


def _compare_steps(target: Target, device: torch.device, state: Tensor) -> None:
    """One op with every kind of step. Its words come from the launch for all masks, and its vectors from the fold."""
    shape, half, vector = (3, 72, 5, 6), torch.bfloat16, Operand(torch.float32)
    specs = MaskSpec.layer("row"), MaskSpec("block", 2, 2), MaskSpec("channel", 2)
    rows, blocks, channels = (Drop(Mask.of(s, 0.3, shape, SAMPLES, 0x80070001 + n)) for n, s in enumerate(specs))
    steps = (Multiply(vector), Add(vector), rows, Add(Operand(half, True, True, True)), Store(half), Normalise(6, 1e-5))
    last = (blocks, Activate("gelu"), channels, Store(torch.float32))
    op = FusedOp((Input(shape[1], half, False),), shape[2:], shape[0], device, (), None, (*steps, *last), SAMPLES)
    if target.rejects(op):
        return
    tensors = [pattern(argument.shape, 5 + 2 * n, argument.dtype) for n, argument in enumerate(op.arguments)]
    given = [x.to(device) for x in tensors]
    if fold := target.fold_norms():  # with a mean of 0 and a variance of 1, it changes nothing
        weight, bias = given[1].flatten(), given[2].flatten()
        given[1:3] = fold([weight * 0, weight * 0 + 0.5, weight, bias], weight * 0 + 0.5, [len(weight)])
    context = Context(Workspace(), state.to(device), target.bind_words(op.masks, device)(state.to(device)))
    actual = target.bind(target.plan(Pipeline.of(op)))(given, context)
    for ours, exact in zip(actual, evaluate(op, tensors, state), strict=True):
        torch.testing.assert_close(ours.cpu(), exact, rtol=max(1e-4, 2 * torch.finfo(exact.dtype).eps), atol=1e-4)


def _token_op(device: torch.device) -> FusedOp:
    """The end of a transformer's branch: a mask, the residual and a LayerNorm."""
    half, mask = torch.bfloat16, Mask.of(MaskSpec("element"), 0.3, (3, 37, 72), SAMPLES, 0x80070001)
    steps = Drop(mask, True), Add(Operand(half, True, True, True)), Store(half), Normalise(None, 1e-5), Store(half)
    return FusedOp((Input(72, half),), (37,), 3, device, (), None, steps, SAMPLES)


def _attention_op(device: torch.device) -> FusedOp:
    """Two heads of 64, over several tiles of queries and of keys."""
    half, tokens = torch.bfloat16, 70
    heads = Heads(tokens * 128, 0, 2, 64, 128, 64, True)
    mask = Mask.of(MaskSpec("attention"), 0.3, (1, tokens, tokens, 2), SAMPLES, 0x80070001)
    core = Attention(heads, heads, heads, tokens, 0.125, safe=True, mask=mask)
    return FusedOp((Input(128, half),), (tokens,), 1, device, (), core, (Store(half),), SAMPLES)


def _compare_op(target: Target, op: FusedOp, state: Tensor) -> None:
    """To two roundings of the largest value."""
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(a.shape, generator=generator, dtype=a.dtype, device="cpu") for a in op.arguments]
    context = Context(Workspace(), state.to(op.device))
    actual = target.bind(target.plan(Pipeline.of(op)))([x.to(op.device) for x in tensors], context)
    for ours, exact in zip(actual, evaluate(op, tensors, state), strict=True):
        bound = 2 * torch.finfo(exact.dtype).eps * float(exact.abs().max())
        torch.testing.assert_close(ours.cpu(), exact, rtol=0, atol=bound)


def pattern(shape: tuple[int, ...], period: int, dtype: torch.dtype) -> Tensor:
    return (torch.arange(math.prod(shape), device="cpu") % period - period // 2).view(shape).to(dtype)
