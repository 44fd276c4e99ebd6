"""A chain as instructions. Each takes one argument: a number, or a dense (samples, examples, cells, channels)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from ..._keys import Mask
from ..._keys.chain import Activate, Add, Multiply, Normalise, Operand, Store
from .descriptions import Chain


class Op(IntEnum):
    """Numbered as in csrc/cuda/chain.cu."""

    LOAD = 0
    MULTIPLY = 1
    ADD = 2
    ACTIVATE = 3
    DROP = 4  # where a bit of its words is set; without the axis of the channels, where the one word is not 0
    DRAW = 5  # and drop, by the one mask that the kernel draws itself
    STORE = 6


@dataclass(frozen=True)
class Instruction:
    """Plain numbers, as Triton compiles them in. The axes are those along which the argument varies."""

    op: int
    activation: int = 0
    tensor: bool = False
    samples: bool = False
    examples: bool = False
    cells: bool = False
    channels: bool = False

    @staticmethod
    def of(op: Op, operand: Operand | float = 0.0, activation: int = 0) -> "Instruction":
        if not isinstance(operand, Operand):
            return Instruction(int(op), int(activation))
        axes = operand.samples, operand.examples, operand.cells, operand.channels
        return Instruction(int(op), int(activation), True, *axes)


Code = tuple[Instruction, ...]
Arguments = Sequence[Tensor | float]
ChainKernel = Callable[[Arguments, Tensor | None], None]  # takes the state too


def assemble(chain: Chain, drawn: Mask | None = None) -> Code:
    """It starts by loading the input. A mask's scale, and a norm's scale and shift, are instructions of their own."""
    code = [Instruction.of(Op.LOAD, chain.input)]
    for link in chain.links:
        match link:
            case Multiply(operand):
                code += [Instruction.of(Op.MULTIPLY, operand)]
            case Add(operand):
                code += [Instruction.of(Op.ADD, operand)]
            case Activate(activation, slope):
                code += [Instruction.of(Op.ACTIVATE, slope, activation)]
            case Mask():
                code += [Instruction.of(Op.DRAW) if link == drawn else drop_by(link), Instruction.of(Op.MULTIPLY)]
            case Normalise():
                code += [Instruction.of(op, statistic_of(link)) for op in (Op.MULTIPLY, Op.ADD)]
            case Store(dtype):
                code += [Instruction.of(Op.STORE, Operand(dtype, True, True, True))]
    return tuple(code)


def drop_by(mask: Mask) -> Instruction:
    """Reads the result of `dropped_words`."""
    return Instruction.of(Op.DROP, Operand(torch.int32, True, not mask.shared, not covers_map(mask), not mask.coupled))


def covers_map(mask: Mask) -> bool:
    """Channel and layer masks have few words, which a plan draws for all its kernels at once."""
    return mask.block == mask.size


def statistic_of(norm: Normalise) -> Operand:
    return Operand(torch.float32, True, True, norm.groups is None, norm.groups is not None)
