"""A quick comparison of the kernels of chains with the reference, on one device."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._keys import Mask, MaskSpec
from ..._keys.chain import Activate, Add, Multiply, Normalise, Operand, Store, operands_of
from ..._keys.fusion import Activation
from ...reference._chain import run_chain
from ..self_check import pattern
from ..workspace import Workspace
from .descriptions import Chain
from .launches import Context, Launch

SHAPE, SAMPLES = (3, 72, 5, 6), 2


def failure(prepare: Callable[[Chain], Launch], device: torch.device) -> str | None:
    """How the kernels fail on `device`, or None if they agree with the reference."""
    try:
        _compare(prepare, device)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    return None


def _compare(prepare: Callable[[Chain], Launch], device: torch.device) -> None:
    """One chain with every instruction. Its vectors come from the fold, and its words from the launch for all masks."""
    from ..triton.chain.norms import fold
    from ..triton.mask.words import prepare_maps

    specs = MaskSpec.layer("row"), MaskSpec("block", 2, 2), MaskSpec("channel", 2)
    rows, blocks, channels = (Mask.of(spec, 0.3, SHAPE, SAMPLES, 0x80070001 + n) for n, spec in enumerate(specs))
    vector, residual = Operand(torch.float32), Operand(torch.bfloat16, True, True, True)
    links = (Multiply(vector), Add(vector), rows, Add(residual), Store(torch.bfloat16), Normalise(6, 1e-5))
    chain = Chain(
        SHAPE,
        SAMPLES,
        torch.bfloat16,
        device,
        (*links, blocks, Activate(Activation.GELU), channels, Store(torch.float32)),
        True,
    )

    cpu, state = torch.device("cpu"), torch.tensor([-0x0123456789ABCDEF, 3, 5], device="cpu")
    x = pattern(SHAPE, 7, torch.bfloat16, cpu)
    added = pattern(operands_of(links)[-1].shape(SAMPLES, SHAPE), 11, torch.bfloat16, cpu)
    mean, weight, bias, before = (pattern(SHAPE[1:2], period, torch.float32, cpu) for period in (3, 5, 7, 2))
    three, one = torch.full_like(mean, 3), torch.ones_like(mean)

    def by_channel(*vectors: Tensor) -> list[Tensor]:
        return [v.view(1, -1, 1, 1) for v in vectors]

    operands = [*by_channel(weight / 2, bias + (before - mean) * weight / 2), added]
    expected = run_chain(x, SAMPLES, SHAPE[0], chain.links, operands, state)
    folded = fold([v.to(device) for v in (mean, three, weight, bias, before)], one.to(device), [SHAPE[1]])
    context = Context(Workspace(), state.to(device), prepare_maps([rows, channels], device)(state.to(device)))
    actual = prepare(chain).run([x.to(device), *by_channel(*folded), added.to(device)], context)
    for ours, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), exact, rtol=max(1e-4, 2 * torch.finfo(exact.dtype).eps), atol=1e-4)
