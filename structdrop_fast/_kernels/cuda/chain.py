"""The launcher of csrc/cuda/chain.cu, with its structs."""

import ctypes
from ctypes import POINTER, c_float, c_int32, c_int64, c_void_p

from torch import Tensor

from ..._keys import Mask
from ..chain.code import Arguments, ChainKernel, Code, Op
from ..chain.descriptions import MOST_LINKS, Chain
from ..structs import DTYPES, MaskStruct, fields
from . import library


class _Instruction(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int64, "sample_step example_step cell_step"),
        ("number", c_float),
        *fields(c_int32, "op activation dtype by_channel"),
    )


class _Chain(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "samples examples channels cells length"),
        ("mask", POINTER(MaskStruct)),
        ("code", _Instruction * (2 * MOST_LINKS)),
    )


def prepare_chain(chain: Chain, code: Code, drawn: Mask | None) -> ChainKernel:
    (examples, channels, *_), mask = chain.shape, drawn and MaskStruct.of(drawn)
    filled = _Chain(chain.samples, examples, channels, chain.cells, len(code))
    for at, do in enumerate(code):
        line = 1 if not do.channels else -(-channels // 32) if do.op == Op.DROP else channels
        example = line * (chain.cells if do.cells else 1)
        steps = example * (examples if do.examples else 1) * do.samples, example * do.examples, line * do.cells
        filled.code[at] = _Instruction(None, *steps, 0.0, do.op, do.activation, 0, do.channels)

    def kernel(arguments: Arguments, state: Tensor | None) -> None:
        job, x = _Chain.from_buffer_copy(filled), arguments[0]
        for instruction, argument in zip(job.code, arguments, strict=False):
            if isinstance(argument, Tensor):
                instruction.data, instruction.dtype = argument.data_ptr(), DTYPES.get(argument.dtype, 0)
            else:
                instruction.number = argument
        if mask is not None:
            job.mask = mask.bound(state)
        assert isinstance(x, Tensor)
        library.launch("sd_chain", x, ctypes.byref(job))

    return kernel
