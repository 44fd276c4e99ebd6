"""Finds the arguments of an op's instructions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..._ir.ops import FusedOp
from ..._ir.steps import Drop, Normalise, Operand, Store
from ..._keys import Mask
from ..target import Context
from .instructions import Arguments, Op, assemble, norm_of, words_of

Statistics = Callable[[Arguments, Context], Sequence[Tensor]]  # from `norm_code`'s arguments to a scale and a shift


class Binder:
    """Finds the arguments for the code of an op without a core. That draws its masks' words, and sums for its norm."""

    def __init__(self, op: FusedOp, drawn: Mask | None = None) -> None:
        self._op, self._drawn, self.code = op, drawn, assemble(op, drawn)
        norm = norm_of(op)
        before = assemble(replace(op, epilogue=op.epilogue[: op.epilogue.index(norm)])) if norm else ()
        self._summed = [at for at, instruction in enumerate(before) if instruction.op != Op.STORE]
        self.norm_code = tuple(before[at] for at in self._summed)  # computes the norm's input, and stores nothing

    def __call__(
        self, x: Tensor | None, operands: Sequence[Tensor], context: Context, statistics: Statistics | None = None
    ) -> tuple[Arguments, list[Tensor]]:
        """The arguments, and the results among them. A kernel that computes the input itself needs no `x`."""
        op, dense, tensors, results = self._op, context.workspace.contiguous, iter(operands), []
        arguments: list[Tensor | float] = [0.0 if x is None else dense(x)]
        for step in op.epilogue:
            if isinstance(step, Drop):
                arguments += [0.0 if step.mask == self._drawn else words_of(step.mask, context), float(step.mask.scale)]
            elif isinstance(step, Normalise) and step.groups is None:
                arguments.append(float(step.eps))
            elif isinstance(step, Normalise):
                from .triton.pointwise.norms import scale_and_shift

                summed = tuple(arguments[at] for at in self._summed)
                arguments += (statistics or partial(scale_and_shift, op, step, self.norm_code))(summed, context)
            elif isinstance(step, Store):
                results.append(torch.empty(op.result_shape, dtype=step.dtype, device=op.device))
                arguments.append(results[-1])
            else:
                arguments.append(dense(next(tensors)) if isinstance(step.operand, Operand) else float(step.operand))
        return arguments, results
