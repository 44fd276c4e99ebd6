"""Chains, the sums and folds of their norms, and the convolutions that end in them, against the reference."""

import functools
import json
from typing import NamedTuple
from unittest import mock

import gpu_chain_cases
import pytest
import torch
from gpu_chain_cases import BF16, BLOCK, CASES, CHANNEL, FP16, FP32, LAYER, NORMS, RELU, VECTOR, Case, block_end
from triton_cases import DEVICE, needs_backend

from structdrop_fast._compiler.functions import fold_norms
from structdrop_fast._kernels import TensorType, Workspace, route_cache, timing
from structdrop_fast._kernels.chain import dispatch, routes, self_check, trials
from structdrop_fast._kernels.chain.descriptions import Chain, ChainedConv
from structdrop_fast._kernels.chain.launches import Context
from structdrop_fast._kernels.triton.chain import norms
from structdrop_fast._kernels.triton.conv import chained, chained_plan
from structdrop_fast._keys.chain import Add, Geometry, Multiply, Normalise, Store

pytestmark = [
    needs_backend,
    pytest.mark.usefixtures("fresh_routes"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
PLACE = torch.empty(0, device=DEVICE).device
ON_TRITON = functools.partial(dispatch.on_backend, "triton")


@pytest.mark.parametrize("name", CASES | NORMS)
def test_a_chain(name):
    gpu_chain_cases.check((CASES | NORMS)[name], "triton", PLACE)


def test_the_self_check_passes_and_sees_a_wrong_kernel():
    assert self_check.failure(ON_TRITON, PLACE) is None
    with mock.patch.object(norms, "scale_and_shift", side_effect=RuntimeError("no\nkernel image")):
        assert self_check.failure(ON_TRITON, PLACE) == "RuntimeError: no kernel image"


def test_norms_of_any_sizes_and_types_are_folded(monkeypatch):
    monkeypatch.setattr(norms, "MOST_FOLDED", 2)
    sizes = [3, 300, 1]
    vectors = [
        torch.rand(2 * n, device=DEVICE).to(dtype)[::2] for dtype in (BF16, FP32, FP16, FP32, BF16) for n in sizes
    ]
    eps = torch.cat([torch.full((n,), 0.1 / n, device=DEVICE) for n in sizes])
    actual = norms.fold(vectors, eps, sizes)
    torch.testing.assert_close(actual, fold_norms([v.float() for v in vectors], eps, sizes))
    assert not any(vector.data_ptr() % 16 for vector in actual)


class Product(NamedTuple):
    kernel: str
    shape: tuple[int, ...]  # of one sample's input
    outputs: int
    taps: tuple[int, ...]
    links: tuple
    dtype: torch.dtype = BF16
    stride: int = 1
    padding: int = 1
    dilation: int = 1
    before: tuple = ()

    def describe(self):
        groups, samples = self.shape[1] if self.kernel == "depthwise" else 1, 2
        geometry = Geometry.of(len(self.taps), [self.stride], [self.padding], [self.dilation], False, [0], groups)
        weight = TensorType.of(
            torch.empty(self.outputs, self.shape[1] // groups, *self.taps, dtype=self.dtype, device=PLACE)
        )
        after = Case(geometry.output_shape(self.shape, weight.shape), self.links, self.dtype, samples).chain(PLACE)
        before = Case(self.shape, self.before, self.dtype, samples, True).chain(PLACE) if self.before else None
        x = weight._replace(shape=(self.shape[0] * (1 if before else samples), *self.shape[1:]))
        return ChainedConv(x, weight, geometry, after, before, after.masks[0].over() if LAYER in self.links else None)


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
    "prologue": Product(
        "masked",
        (2, 16, 4, 5),
        40,
        (3, 3),
        block_end(FP32, BLOCK),
        FP32,
        before=(Multiply(VECTOR), Add(VECTOR), RELU, BLOCK),
    ),
}


def prepared(product):
    conv = product.describe()
    x, weight, *others = tensors = trials.made_up(conv)
    given = [
        gpu_chain_cases.among_nans(x, PLACE, offset=product.dilation - 1),
        gpu_chain_cases.among_nans(weight, PLACE),
        *others,
    ]
    state = torch.tensor(gpu_chain_cases.STATE, device=PLACE)
    route = routes.fused(conv, ON_TRITON)
    return lambda: route(given, Context(Workspace(), state)), trials.expected(
        conv, [t.cpu() for t in tensors], state.cpu()
    )


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_convolution_that_ends_in_a_chain(name, monkeypatch):
    product, major = PRODUCTS[name], chained_plan.device_of(PLACE).major
    monkeypatch.setattr(chained_plan, "device_of", lambda device: chained_plan.Device(major, 1))
    launcher = f"_{product.kernel}" if major >= 9 else f"_{product.kernel.replace('boxed', 'gathered')}"
    with mock.patch.object(chained, launcher, wraps=getattr(chained, launcher)) as chosen:
        run, expected = prepared(product)
    assert chosen.called
    with gpu_chain_cases.guarded_results():
        actual = run()
    for y, exact in zip(actual, expected, strict=True):  # both round once, after sums in float32 in different orders
        torch.testing.assert_close(y.cpu(), exact, rtol=max(1e-5, torch.finfo(y.dtype).eps), atol=2e-5)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_convolution_gives_the_same_bits_100_times(name):
    product = PRODUCTS[name]
    run, expected = prepared(product._replace(shape=(1500, *product.shape[1:])))  # large tiles, and enough to persist
    for y, exact in zip(run(), expected, strict=True):
        assert (y - exact).abs().max() <= trials.tolerance(y.dtype, PLACE) * exact.abs().max()
    gpu_chain_cases.assert_repeats(run)


def test_a_trial_checks_both_routes_and_keeps_the_faster(monkeypatch):
    times, conv = iter([2.0, 1.0]), PRODUCTS["prologue"].describe()
    monkeypatch.setattr(timing, "_clock", lambda run, device: functools.partial(next, times))
    assert (
        dispatch.prepare_conv(conv).note == dispatch.prepare_conv(conv).note == "fused convolution, skips dropped rows"
    )
    (entry,) = route_cache.folder().iterdir()
    assert json.loads(entry.read_text())["seconds"] == {"unfused": 2.0, "fused": 1.0}


def test_a_trial_catches_one_wrong_pixel(monkeypatch):
    def wrong(*description, right=chained.prepare):
        def kernel(x, weight, norm, arguments, context):
            right(*description)(x, weight, norm, arguments, context)
            arguments[-1][-1, -1] += 1

        return kernel

    monkeypatch.setattr(chained, "prepare", wrong)
    with pytest.warns(UserWarning, match="drops the fused route .* disagrees"):
        assert not dispatch.prepare_conv(PRODUCTS["1d"].describe()).fused


def test_wrong_descriptions_and_operands_are_refused():
    make = functools.partial(Chain, (2, 6, 4), 1, FP32, PLACE)
    for links, words in [
        ((RELU,), "ends in a Store"),
        ((Store(torch.float64),), "a chain takes"),
        ((Normalise(4, 0.1), Store(FP32)), "groups divide 6 channels"),
        (CASES["element"].chain(PLACE).links, "not for 1 samples"),
    ]:
        with pytest.raises(ValueError, match=words):
            make(links)
    launch, x = ON_TRITON(make((Add(VECTOR), Store(FP32)))), torch.ones(2, 6, 4, device=PLACE)
    for tensors in ([x], [x[:1], x[:1, :, :1]], [x, x[:1, :5, :1]], [x, x[:1, :, :1].half()]):
        with pytest.raises(ValueError, match=r"must be torch\.float32 of shape"):
            launch.run(tensors, Context(Workspace()))
