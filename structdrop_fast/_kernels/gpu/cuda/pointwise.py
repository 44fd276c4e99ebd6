"""The launcher of csrc/cuda/pointwise.cu."""

import ctypes
import math

from torch import Tensor

from ...._ir.activations import ACTIVATIONS
from ...._ir.ops import FusedOp
from ...._keys import Mask
from ...structs import DTYPES, MaskStruct
from ..instructions import Arguments, Code, CodeKernel, Op
from . import library
from .library import InstructionStruct, PointwiseStruct


def prepare(op: FusedOp, code: Code, drawn: Mask | None) -> CodeKernel:
    examples, channels, cells, mask = op.examples, op.channels, math.prod(op.size), drawn and MaskStruct.of(drawn)
    filled = PointwiseStruct(op.samples, examples, channels, cells, len(code))
    for at, do in enumerate(code):
        line = 1 if not do.channels else -(-channels // 32) if do.op == Op.DROP else channels
        example = line * (cells if do.cells else 1)
        steps = example * (examples if do.examples else 1) * do.samples, example * do.examples, line * do.cells
        filled.code[at] = InstructionStruct(None, *steps, 0.0, do.op, ACTIVATIONS[do.activation].number, 0, do.channels)

    def kernel(arguments: Arguments, state: Tensor | None) -> None:
        job, x = PointwiseStruct.from_buffer_copy(filled), arguments[0]
        for instruction, argument in zip(job.code, arguments, strict=False):
            if isinstance(argument, Tensor):
                instruction.data, instruction.dtype = argument.data_ptr(), DTYPES.get(argument.dtype, 0)
            else:
                instruction.number = argument
        if mask is not None:
            job.mask = mask.bound(state)
        assert isinstance(x, Tensor)
        library.launch("sd_pointwise", x, ctypes.byref(job))

    return kernel
