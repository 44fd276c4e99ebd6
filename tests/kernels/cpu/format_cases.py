"""Random convolutions in each narrow format, against the reference."""

import dataclasses
import random
from unittest import mock

import torch
from calls import OpCall
from support import CPU

from structdrop_fast._ir.cores import Conv, TensorType, Window
from structdrop_fast._ir.formats import EXACT, FORMATS
from structdrop_fast._ir.ops import FusedOp, Input
from structdrop_fast._ir.steps import Activate, Add, Multiply, Operand, Store
from structdrop_fast._kernels.cpu import algorithms
from structdrop_fast._kernels.cpu.layer import Kind

REAL = torch.float32
NARROW = [name for name in FORMATS if name != EXACT]


def narrow_call(name, x, weight, stride=1, padding=0, transposed=False, steps=False):
    """`x` is (2 samples * examples, *size, channels). Its centre is the mean of the samples."""
    dims, taps, examples = x.dim() - 2, weight.shape[2:], len(x) // 2
    options = [stride] * dims, [padding] * dims, [1] * dims, transposed, [0] * dims, 1
    centre = x.unflatten(0, (2, -1)).mean(0).nan_to_num(0, 0, 0)
    product = torch.convolution(centre.movedim(-1, 1).double(), weight.double(), None, *options).movedim(1, -1).float()
    core = Conv(
        TensorType.of(weight), Window.of(taps, [stride], [1], [padding], tuple(product.shape[1:-1])), 1, transposed
    )
    epilogue = (
        Multiply(Operand(REAL)),
        Add(Operand(REAL)),
        Add(Operand(REAL, True, True, True)),
        Activate("silu"),
    ) * steps
    op = FusedOp(
        (Input(x.shape[-1], REAL),),
        tuple(x.shape[1:-1]),
        examples,
        CPU,
        (),
        core,
        (*epilogue, Store(REAL)),
        2,
        compute=name,
    )
    operands = [
        2.0 ** torch.randint(-1, 1, (op.out_channels,)),
        torch.randn(op.out_channels),
        torch.randn(op.result_shape),
    ]
    return OpCall(op, [x, weight, *[centre, product] * FORMATS[name].centred, *operands * steps])


def exact_result(call):
    tensors = call.tensors[:2] + call.tensors[2 + 2 * FORMATS[call.op.compute].centred :]
    return OpCall(dataclasses.replace(call.op, compute=EXACT), tensors).expected()[0]


def run_by(kind, call):
    with mock.patch.object(algorithms, "_cycles", lambda layer: layer.kind is not kind):
        assert ("Winograd" in call.schedule("fused").notes[0]) == (kind is not Kind.DIRECT)
        return call.run("fused")[0]


def rms(x):
    return x.double().square().mean().sqrt()


def check_format(name, seed):
    """Under one tap the reference rounds as the kernel does, up to a few ties. Else a kernel may use finer scales."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dims, taps, transposed = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 3, 3]), rng.random() < 0.2
    channels, out = rng.choice([4, 12, 32, 68, 260 if dims < 3 else 8]), rng.choice([1, 8, 19, 64, 83])
    x = torch.randn(
        rng.choice([2, 4]), *[rng.choice([[], [3, 700], [3, 14], [3, 6]][dims]) for _ in range(dims)], channels
    )
    weight = (
        torch.randn(*((channels, out) if transposed else (out, channels)), *[taps] * dims)
        / (channels * taps**dims) ** 0.5
    )
    stride = rng.choice([1, 1, 2])
    call = narrow_call(name, x, weight, stride, rng.choice([0, taps // 2]), transposed, steps=seed % 2)
    actual, rounded, exact = run_by(Kind.DIRECT, call), call.expected()[0], exact_result(call)
    error = rms(rounded - exact)
    assert 0.3 * error < rms(actual - exact) < 1.3 * error + 1e-7
    if (taps == 1 and not transposed) or not FORMATS[name].limits:
        assert rms(actual - rounded) < 0.3 * error
    if name == "int16" and taps == 3 and dims > 1 and not transposed:
        assert 0 < rms(run_by(Kind.WINOGRAD, call) - exact) < 4e-3  # of outputs near 1
