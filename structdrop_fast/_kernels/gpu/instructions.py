"""Steps as instructions for GPU kernels. Each takes a number, or a dense (samples, examples, cells, channels)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from ..._ir.ops import FusedOp
from ..._ir.steps import Activate, Add, Drop, Multiply, Normalise, Operand, Store
from ..._keys import Mask
from ..target import Context

MOST_STEPS = 16


class Op(IntEnum):
    """Numbered as in csrc/cuda/pointwise.cu."""

    LOAD = 0
    MULTIPLY = 1
    ADD = 2
    ACTIVATE = 3
    DROP = 4  # where a bit of its words is set; without the axis of the channels, where the one word is not 0
    DRAW = 5  # and drop, by the one mask that the kernel draws itself
    STORE = 6
    NORMALISE = 7  # over the channels, with this eps; only in Triton's token kernel


@dataclass(frozen=True)
class Instruction:
    """Plain values, as Triton compiles them in. The axes are those along which the argument varies."""

    op: int
    activation: str = "identity"
    tensor: bool = False
    samples: bool = False
    examples: bool = False
    cells: bool = False
    channels: bool = False

    @staticmethod
    def of(op: Op, operand: Operand | float = 0.0, activation: str = "identity") -> "Instruction":
        if not isinstance(operand, Operand):
            return Instruction(int(op), activation)
        return Instruction(
            int(op), activation, True, operand.samples, operand.examples, operand.cells, operand.channels
        )


Code = tuple[Instruction, ...]
Arguments = Sequence[Tensor | float]
CodeKernel = Callable[[Arguments, Tensor | None], None]  # takes the state too


def assemble(op: FusedOp, drawn: Mask | None = None) -> Code:
    """It starts by loading the input. A mask's scale, and a group norm's scale and shift, are instructions too."""
    code = [Instruction.of(Op.LOAD, Operand(op.dtype, op.inputs[0].sampled, True, True))]
    for step in op.epilogue:
        match step:
            case Multiply(operand):
                code += [Instruction.of(Op.MULTIPLY, operand)]
            case Add(operand):
                code += [Instruction.of(Op.ADD, operand)]
            case Activate(name, slope):
                code += [Instruction.of(Op.ACTIVATE, slope, name)]
            case Drop(mask):
                code += [Instruction.of(Op.DRAW) if mask == drawn else drop_by(mask), Instruction.of(Op.MULTIPLY)]
            case Normalise(None):
                code += [Instruction.of(Op.NORMALISE)]
            case Normalise():
                statistic = Operand(torch.float32, True, True)
                code += [Instruction.of(kind, statistic) for kind in (Op.MULTIPLY, Op.ADD)]
            case Store(dtype):
                code += [Instruction.of(Op.STORE, Operand(dtype, True, True, True))]
    return tuple(code)


def drop_by(mask: Mask) -> Instruction:
    """Reads the result of `dropped_words`."""
    return Instruction.of(Op.DROP, Operand(torch.int32, True, not mask.shared, not mask.covers_map, not mask.coupled))


def words_of(mask: Mask, context: Context) -> Tensor:
    from .triton.mask.words import dropped_words

    assert context.state is not None
    return context.words[mask] if mask in context.words else dropped_words(mask, context.state)


def norm_of(op: FusedOp) -> Normalise | None:
    return next((step for step in op.epilogue if isinstance(step, Normalise)), None)


def transposed_masks(op: FusedOp) -> list[Mask]:
    return [step.mask for step in op.epilogue if isinstance(step, Drop) and step.transposed]


def by_token(op: FusedOp) -> bool:
    """Whether its epilogue needs the token kernel, for a LayerNorm or for a transposed mask."""
    return bool(transposed_masks(op)) or any(isinstance(s, Normalise) and s.groups is None for s in op.epilogue)
