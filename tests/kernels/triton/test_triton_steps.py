"""The pointwise kernel, norms, and the convolutions that end in steps, against the reference."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pointwise_cases
import pytest
import torch
from calls import Geometry, OpCall
from pointwise_cases import BF16, BLOCK, CASES, CHANNEL, ELEMENT, FP16, FP32, NORMS, RELU, VECTOR, Case, block_end
from triton_cases import DEVICE, TRITON, needs_backend

from structdrop_fast._compiler.functions import fold_norms
from structdrop_fast._ir.ops import Pipeline
from structdrop_fast._ir.steps import Add, Multiply, Normalise
from structdrop_fast._kernels import autotune_case, select, self_check
from structdrop_fast._kernels.gpu import hardware
from structdrop_fast._kernels.gpu.triton.conv import masked, plain
from structdrop_fast._kernels.gpu.triton.pointwise import norms

pytestmark = [needs_backend, pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.parametrize("name", CASES | NORMS)
def test_the_pointwise_kernel(name):
    pointwise_cases.check((CASES | NORMS)[name], "triton", DEVICE)


def test_the_self_check_passes():
    assert self_check.failure.__wrapped__(TRITON, DEVICE) is None


def test_weights_of_any_shapes_and_strides_are_packed(monkeypatch):
    monkeypatch.setattr(plain, "MOST_PACKED", 3)
    weights = [torch.randn(shape, device=DEVICE) for shape in [(5, 3, 7), (33, 7, 3, 2), (2, 3, 2, 2, 4), (4, 6, 1, 1)]]
    weights += [weights[1].contiguous(memory_format=torch.channels_last), weights[1][::2, 1:]]
    with pointwise_cases.guarded_memory():
        packed = plain.pack_weights(weights, BF16)
    torch.testing.assert_close(packed, tuple(weight.to(BF16) for weight in weights), rtol=0, atol=0)
    assert all(weight.movedim(1, -1).is_contiguous() and weight.data_ptr() % 16 == 0 for weight in packed)


def test_norms_of_any_sizes_and_types_are_folded(monkeypatch):
    monkeypatch.setattr(norms, "MOST_FOLDED", 2)
    sizes = [3, 300, 1]
    vectors = [torch.rand(2 * n, device=DEVICE).to(dtype)[::2] for dtype in (BF16, FP32, FP16, FP32) for n in sizes]
    eps = torch.cat([torch.full((n,), 0.1 / n, device=DEVICE) for n in sizes])
    actual = norms.fold(vectors, eps, sizes)
    torch.testing.assert_close(actual, fold_norms([v.float() for v in vectors], eps, sizes))
    assert not any(vector.data_ptr() % 16 for vector in actual)


class Product(NamedTuple):
    kernel: str
    shape: tuple[int, ...]  # of one sample's input
    outputs: int
    taps: tuple[int, ...]
    steps: tuple
    dtype: torch.dtype = BF16
    stride: int = 1
    padding: int = 1
    dilation: int = 1
    before: tuple = ()

    def op(self):
        groups, dims = self.shape[1] if self.kernel == "depthwise" else 1, len(self.taps)
        weight = torch.empty(self.outputs, *self.taps, self.shape[1] // groups, dtype=self.dtype, device=DEVICE)
        geometry = Geometry((self.stride,) * dims, (self.padding,) * dims, (self.dilation,) * dims, groups)
        conv = geometry.core(torch.empty(self.shape, device="meta"), weight.movedim(-1, 1))
        head = Case(self.shape, self.before, self.dtype, fans_out=bool(self.before)).op(DEVICE)
        tail = Case((self.shape[0], self.outputs, *conv.window.out_size), self.steps, self.dtype).op(DEVICE)
        return replace(head, prologue=head.epilogue[:-1], core=conv, epilogue=tail.epilogue)


GROUPS = Normalise(8, 1e-5)
PRODUCTS = {
    "boxes": Product("boxed", (3, 72, 5, 6), 40, (3, 3), block_end(BF16, CHANNEL)),
    "boxes-1d-dilated": Product("boxed", (2, 40, 21), 72, (5,), (BLOCK,), FP16, padding=3, dilation=2),
    "boxes-3d": Product("boxed", (1, 40, 3, 4, 5), 40, (2, 3, 1), (RELU,)),
    "persistent": Product("boxed", (3, 72, 5, 6), 72, (1, 1), (Add(VECTOR), CHANNEL), padding=0),
    "strided": Product("gathered", (3, 72, 7, 6), 24, (3, 3), block_end(FP16, BLOCK), FP16, stride=2),
    "odd-3d": Product("gathered", (1, 3, 4, 3, 5), 35, (3, 2, 2), (CHANNEL,), FP32, dilation=2),
    "1d": Product("gathered", (2, 16, 19), 8, (7,), (), stride=3, padding=0),
    "depthwise": Product("depthwise", (2, 72, 7, 5), 72, (5, 3), block_end(BF16, CHANNEL)[1:], stride=2),
    "depthwise-3d-norm": Product("depthwise", (1, 6, 3, 3, 4), 6, (3, 3, 3), (Normalise(None, 1e-5),), FP32),
    "instance-norm": Product("gathered", (2, 8, 9, 9), 40, (3, 3), (Add(VECTOR), Normalise(40, 1e-5), ELEMENT), FP32),
    "group-norm-of-a-sum": Product(
        "gathered", (1, 40, 2, 5), 48, (1, 1), (*block_end(FP32, CHANNEL), GROUPS), FP32, padding=0
    ),
    "group-norm-far-from-0": Product("gathered", (1, 4, 150), 6, (3,), (Add(30.0), Normalise(1, 1e-5)), FP32),
    "depthwise-group-norm": Product("depthwise", (2, 24, 5, 4), 24, (3, 3), (GROUPS, RELU), FP32),
    "prologue": Product(
        "",
        (2, 16, 4, 5),
        40,
        (3, 3),
        block_end(FP32, BLOCK),
        FP32,
        before=(Multiply(VECTOR), Add(VECTOR), RELU, BLOCK),
    ),
}


def prepared(product):
    """A function that runs it, and on the CPU what that should give."""
    op, state = product.op(), torch.tensor(pointwise_cases.STATE, device=DEVICE)
    tensors = [
        pointwise_cases.among_nans(x, DEVICE, (product.dilation - 1) * (at == 0), x.shape == op.core.weight.shape)
        for at, x in enumerate(autotune_case.random_inputs(Pipeline.of(op)))
    ]
    call = OpCall(op, tensors, state)
    kernel = select.bind(call.schedule("fused"))
    expected = OpCall(op, [x.cpu() for x in tensors], state.cpu()).expected(FP32)
    return lambda: call.launch(kernel), expected


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_convolution_that_ends_in_steps(name, monkeypatch):
    product, major = PRODUCTS[name], hardware.of(DEVICE).major
    monkeypatch.setattr(hardware, "of", lambda device: hardware.Hardware(major, 1))
    run, expected = prepared(product)
    kernel = product.kernel if major >= 9 else product.kernel.replace("boxed", "gathered")
    hook, kernel = mock.Mock(), getattr(plain, f"{kernel}_conv_kernel", masked.conv_kernel)
    with pointwise_cases.guarded_memory(), mock.patch.object(kernel, "pre_run_hooks", [hook]):
        actual = run()
    assert hook.called
    for y, exact in zip(actual, expected, strict=True):  # both round once, after sums in float32 in different orders
        torch.testing.assert_close(y.cpu(), exact.to(y.dtype), rtol=max(1e-5, torch.finfo(y.dtype).eps), atol=2e-5)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_convolution_gives_the_same_bits_100_times(name):
    product = PRODUCTS[name]
    run, expected = prepared(product._replace(shape=(1500, *product.shape[1:])))  # large tiles, and enough to persist
    for y, exact in zip(run(), expected, strict=True):
        assert (y.cpu() - exact).abs().max() <= autotune_case.tolerance(y.dtype, DEVICE) * exact.abs().max()
    pointwise_cases.assert_repeats(run)
