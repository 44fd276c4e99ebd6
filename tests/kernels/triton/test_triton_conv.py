"""The Triton convolution with a mask before it, and its gradients against the reference."""

import math
from unittest import mock

import pytest
import torch
from calls import ConvCall, Geometry
from test_triton_large import last_programs_only, untouched  # noqa: F401
from triton_cases import CHANNEL, DEVICE, ELEMENT, LAYER, block, make_mask, needs_backend
from triton_conv_cases import (
    EVERYTHING,
    Case,
    among_nans,
    assert_computes,
    assert_error_rule,
    counting,
    launched,
    make_conv,
    run_fused,
)

from structdrop_fast._kernels.gpu import hardware
from structdrop_fast._kernels.gpu.triton.conv import kept_plan, masked_kernels, masked_plan

pytestmark = [
    needs_backend,
    pytest.mark.usefixtures("untuned"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # NumPy on inf and NaN
]

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
CONVOLUTIONS = {
    "block": (Case((2, 72, 5, 7), 24, block(3), parts=EVERYTHING + " fan", samples=2), BF16),
    "channel, stride 2": (Case((3, 40, 7, 6), 72, CHANNEL, stride=2, parts="norm relu shift", samples=2), FP16),
    "element, odd channels": (Case((2, 19, 4, 5), 35, ELEMENT, parts="relu residual"), FP32),
    "layer": (Case((5, 40, 3, 3), 8, LAYER, parts="scale clip"), FP16),
    "it pads after the norm": (Case((2, 8, 4, 3), 8, CHANNEL, padding=(3, 0), parts="norm rows", samples=3), FP32),
    "bare": (Case((1, 3, 9, 8), 5, ELEMENT, stride=2, padding=(0, 2)), BF16),
    "1x1": (Case((3, 136, 5, 5), 16, block(2), 1, 1, (0, 0), EVERYTHING, 2), FP32),
    "1x1, stride 2, padded": (Case((2, 129, 5, 4), 17, CHANNEL, 1, 2, (1, 0), "norm fan", 3), BF16),
    "one cell": (Case((7, 16, 1, 1), 16, block(3), parts="norm residual"), FP16),
    "shared masks": (Case((3, 40, 4, 4), 8, block(2), 1, 1, (0, 0), "shared fan rows", 4), FP32),
    "coupled": (Case((2, 104, 6, 5), 8, block(2, couple_channels=True), 1, 1, (0, 0), "relu"), BF16),
    "counted": (Case((2, 16, 6, 5), 8, block(2, count_kept=True), 1, 1, (0, 0), "shift", 3), FP32),
    "stratified": (Case((3, 8, 4, 4), 8, CHANNEL, 1, 1, (0, 0), "fan rows", 2, strata=6), FP32),
}
GRADIENTS = {
    "block": (Case((2, 72, 5, 6), 24, block(3)), BF16),
    "channel, stride 2": (Case((3, 16, 7, 6), 72, CHANNEL, stride=2), FP16),
    "stride 2, unpadded": (Case((2, 8, 8, 5), 8, ELEMENT, stride=2, padding=(0, 2)), FP32),
    "1x1, odd channels": (Case((3, 35, 5, 5), 37, ELEMENT, 1, 1, (0, 0)), BF16),
    "1x1, stride 2": (Case((2, 40, 6, 7), 136, block(2), 1, 2, (0, 1), "shared"), FP16),
    "layer": (Case((5, 72, 2, 2), 8, LAYER, 1, 1, (0, 0)), FP32),
    "counted, several spans": (Case((3, 8, 11, 10), 8, block(2, count_kept=True), 1, 1, (0, 0)), FP32),
}


def convolve(conv):
    return run_fused(conv.call(), ["conv"]).movedim(-1, 1)


def plain_gradients(conv, upstream):
    x, weight = (t.detach().requires_grad_() for t in conv[:2])
    return torch.autograd.grad(conv._replace(x=x, weight=weight).expected(x.dtype), (x, weight), upstream)


def check_gradients(conv):
    upstream = among_nans(torch.randn(conv.shape, generator=torch.Generator().manual_seed(1)).to(conv.x.dtype))
    to_x, to_weight = conv.gradient_calls(upstream)
    gradients = run_fused(to_x, ["input"]).movedim(-1, 1), run_fused(to_weight, ["weight"])
    for three in zip(gradients, plain_gradients(conv, upstream), conv.expected_gradients(upstream), strict=True):
        assert_error_rule(*three)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_convolution(name):
    conv = make_conv(*CONVOLUTIONS[name])
    assert_computes(convolve(conv), conv)


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradients(name):
    check_gradients(make_conv(*GRADIENTS[name]))


@pytest.mark.parametrize("algorithm", ["fused", "packed", "unfused"])
@pytest.mark.parametrize(("parts", "dtype"), [(EVERYTHING + " fan shared", FP16), ("rows shift", BF16)])
def test_silu_on_both_sides(algorithm, parts, dtype):
    conv = make_conv(Case((3, 40, 3, 4), 24, CHANNEL, parts=parts, samples=2), dtype)
    conv = conv._replace(before=conv.before._replace(activation="silu"), activation="silu")
    with mock.patch.object(kept_plan, "pays", return_value=algorithm == "packed"), launched() as kernels:
        assert_computes(conv.run(algorithm.replace("packed", "fused")), conv)
    assert kernels == {"fused": ["conv"], "packed": ["list", "pack", "pack", "conv"], "unfused": []}[algorithm]


def test_large_tiles(monkeypatch):
    monkeypatch.setattr(masked_plan, "MANY_PIXELS", 1)
    conv = make_conv(Case((2, 136, 6, 6), 136, block(3), 1, 1, (0, 0), EVERYTHING + " fan", 2), BF16)
    assert_computes(convolve(conv), conv)
    check_gradients(make_conv(Case((2, 136, 9, 8), 16, block(3), 1, 1, (0, 0)), FP16))


def test_tf32_operands_are_rounded_to_nearest(monkeypatch):
    def rounded(x):
        return ((x.view(torch.int32) + 0x1000) & -0x2000).view(FP32)

    monkeypatch.setattr(hardware, "allows_tf32", lambda device: True)
    conv = make_conv(Case((2, 40, 5, 5), 16, CHANNEL, 1, 1, (0, 0)))
    plain = conv._replace(x=rounded(conv.x), weight=rounded(conv.weight)).expected(FP32)
    actual, exact = convolve(conv), conv.expected()
    assert_error_rule(actual, plain, exact)
    assert (actual - plain).norm() < (plain - exact).norm() / 10


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_torchs_flags(monkeypatch, allowed):
    cudnn, gpu = torch.backends.cudnn, torch.device("cuda")
    try:
        cudnn.allow_tf32 = allowed
        assert hardware.allows_tf32(gpu) == allowed
    finally:
        cudnn.allow_tf32 = True
    cudnn.conv.fp32_precision = "tf32" if allowed else "ieee"
    assert hardware.allows_tf32(gpu) == allowed
    assert not hardware.allows_tf32(torch.device("cpu"))
    monkeypatch.setattr(cudnn, "enabled", False)
    assert not hardware.allows_tf32(gpu)  # the default for matrix products


def test_only_kept_nans_spread():
    conv = make_conv(Case((2, 16, 4, 4), 8, block(2), 1, 1, (0, 0), "norm relu clip"))
    dropped = conv.before.cells()[:, :, 0]
    clean = convolve(conv)
    assert torch.equal(convolve(conv._replace(x=among_nans(conv.x.masked_fill(dropped, math.nan)))), clean)
    assert convolve(conv._replace(x=among_nans(conv.x.masked_fill(~dropped, math.nan)))).isnan().all()


def test_a_rate_of_one_leaves_the_bias():
    conv = make_conv(Case((2, 16, 4, 4), 8, CHANNEL, 1, 1, (0, 0), "shift"))
    conv = conv._replace(before=make_mask(CHANNEL, conv.x.shape, 1.0).to(DEVICE))
    assert torch.equal(convolve(conv), conv.shift.view(-1, 1, 1).expand(conv.shape))


def test_dropped_rows_are_not_computed():
    conv = make_conv(Case((6, 16, 8, 8), 8, CHANNEL, 1, 1, (0, 0), "shift rows residual"))  # a row fills a tile
    dropped = conv.dropped_rows()
    assert 0 < dropped.sum() < 6
    assert_computes(convolve(conv), conv)
    conv.x[dropped] = math.nan
    assert torch.equal(convolve(conv)[dropped], conv.residual[dropped])
    if DEVICE.type == "cpu":  # only the interpreter lets a device function be watched
        with counting(masked_kernels, "accumulate") as products:
            convolve(conv)
        assert products.call_count == (~dropped).sum()


@pytest.mark.parametrize("algorithm", ["fused", "unfused"])
def test_an_algorithm_takes_any_strides(algorithm):
    conv = make_conv(Case((2, 16, 5, 4), 8, block(2), 1, 1, (0, 0), EVERYTHING + " fan", 2), FP16)
    x, weight, residual = (t.repeat(1, 1, 1, 2)[..., : t.shape[3]] for t in (*conv[:2], conv.residual))
    strided = conv._replace(x=x, weight=weight, residual=residual)
    with launched() as kernels:
        y = strided.run(algorithm)
    assert kernels == ["conv"] * (algorithm == "fused")
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_computes(y, conv)


@pytest.mark.parametrize(
    ("weight", "geometry", "dtype", "reason"),
    [
        ((8, 8, 5, 5), Geometry(), FP32, "its kernel is 5x5"),
        ((8, 8, 3, 3), Geometry((2, 1)), FP32, "its stride is (2, 1)"),
        ((8, 8, 3, 3), Geometry(dilation=(2, 2)), FP32, "it is dilated"),
        ((8, 4, 3, 3), Geometry(groups=2), FP32, "it has groups"),
        ((8, 8, 3, 3), Geometry(), torch.float64, "it is torch.float64"),
    ],
)
def test_other_convolutions_go_to_pytorch(monkeypatch, weight, geometry, dtype, reason):
    monkeypatch.setenv("STRUCTDROP_ROUTE", "fused")
    x, weight = (among_nans(torch.randn(shape, dtype=dtype)) for shape in ((2, 8, 6, 6), weight))
    conv = ConvCall(x, weight, geometry, make_mask(CHANNEL, x.shape).to(DEVICE))
    assert conv.call().schedule(alone=True).notes == (f"PyTorch's convolution: {reason}",)
    with launched() as kernels:
        assert_computes(conv.call().run(alone=True)[0].movedim(-1, 1), conv)
    assert kernels == []


def large_map(rows, channels, side):
    """Zeros, but for a random last row."""
    x = untouched(rows * channels * side * side).view(rows, side, side, channels).movedim(-1, 1)
    if x.is_cuda:
        x.zero_()
    x[-1] = torch.randn(x.shape[1:])
    return x


def masks_for(x):
    """Channel masks for all rows, and for the last alone."""
    masks = make_mask(CHANNEL, x.shape, state=(7, 0, 0)), make_mask(CHANNEL, x[-1:].shape, state=(7, 0, len(x) - 1))
    return [mask.to(DEVICE) for mask in masks]


@pytest.mark.usefixtures("last_programs_only")
def test_offsets_past_31_bits():
    x, y = (large_map(2**19 + 3, 64, 8) for _ in range(2))
    weight, (mask, last_mask) = among_nans(torch.randn(64, 64, 1, 1).to(BF16) / 8), masks_for(x)
    whole, last = ConvCall(x, weight, before=mask), ConvCall(x[-1:], weight, before=last_mask)
    assert_computes(whole._replace(residual=y).run("fused")[-1:], last._replace(residual=y[-1:]))
    to_x = whole.gradient_calls(y)[0].run("fused")[0][-1:].movedim(-1, 1)
    assert_error_rule(to_x, plain_gradients(last, y[-1:])[0], last.expected_gradients(y[-1:])[0])


@pytest.mark.usefixtures("last_programs_only")
def test_the_weight_gradient_past_31_bits(monkeypatch):
    monkeypatch.setattr(masked_plan, "SPLIT_PROGRAMS", 64 * 256)  # the last span is then short
    x, upstream = (large_map(2**13 + 8, channels, 4) for channels in (2**14, 16))
    mask, last_mask = masks_for(x)
    weight = x.new_zeros(16, 2**14, 1, 1)
    with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        (out,) = ConvCall(x, weight, before=mask).gradient_calls(upstream)[1].run("fused")
    assert x.numel() > 2**31
    last = ConvCall(x[-1:], weight, before=last_mask)
    plain, exact = plain_gradients(last, upstream[-1:])[1], last.expected_gradients(upstream[-1:])[1]
    assert_error_rule(out[:, -256:], plain[:, -256:], exact[:, -256:])
