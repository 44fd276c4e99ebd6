"""The Triton convolution, its epilogue kernel and its gradients against the reference."""

import math
from unittest import mock

import pytest
import torch
from calls import ConvCall
from test_triton_large import last_programs_only, untouched  # noqa: F401
from triton_cases import CHANNEL, DEVICE, ELEMENT, LAYER, block, make_mask, needs_backend
from triton_conv_cases import (
    EVERYTHING,
    Case,
    among_nans,
    assert_computes,
    assert_error_rule,
    counting,
    guarded_output,
    guarded_parts,
    launched,
    make_conv,
    run_kernel,
    without_tf32,
)

import structdrop_fast as sd
from structdrop_fast._kernels import Activation, ConvGeometry
from structdrop_fast._kernels import triton as backend
from structdrop_fast._kernels.descriptions import INPUT_GRADIENT, WEIGHT_GRADIENT
from structdrop_fast._kernels.triton.conv import conv_kernels, conv_plan, kept_plan

pytestmark = [needs_backend, pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")]  # NumPy on inf and NaN

FP16, BF16, FP32 = conv_plan.DTYPES
CONVOLUTIONS = {
    "block": (Case((2, 72, 5, 7), 24, block(3), parts=EVERYTHING + " fan", samples=2), BF16),
    "channel, stride 2": (Case((3, 40, 7, 6), 72, CHANNEL, stride=2, parts="norm relu shift", samples=2), FP16),
    "element, odd channels": (Case((2, 19, 4, 5), 35, ELEMENT, parts="relu residual"), FP32),
    "layer": (Case((5, 40, 3, 3), 8, LAYER, parts="scale clip"), FP16),
    "no mask pads after the norm": (Case((2, 8, 4, 3), 8, None, padding=(3, 0), parts="norm rows", samples=3), FP32),
    "bare": (Case((1, 3, 9, 8), 5, None, stride=2, padding=(0, 2)), BF16),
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


@pytest.fixture(autouse=True)
def _triton_without_tf32():
    with sd.use_backend("triton"), without_tf32():
        yield


def convolve(conv, dtype=None):
    with guarded_output(conv.shape, dtype or conv.x.dtype) as out, launched() as kernels:
        run_kernel(conv, conv.x, conv.weight, out)
    assert kernels == ["conv"]
    return out


def differentiate(conv):
    """An upstream gradient, and the kernels' gradients for it."""
    x, weight, *_ = conv
    upstream = among_nans(torch.randn(conv.shape, generator=torch.Generator().manual_seed(1)).to(x.dtype))
    with launched() as kernels:
        with guarded_output(x.shape, x.dtype) as to_x:
            run_kernel(conv, to_x, weight, upstream, job=INPUT_GRADIENT)
        with guarded_output(weight.shape, x.dtype, channels_last=False) as to_weight, guarded_parts():
            run_kernel(conv, x, to_weight, upstream, job=WEIGHT_GRADIENT)
    assert kernels == ["input", "weight"]
    return upstream, (to_x, to_weight)


def check_gradients(conv):
    upstream, gradients = differentiate(conv)
    plain, exact = conv.expected_gradients(upstream), conv.double().expected_gradients(upstream)
    for three in zip(gradients, plain, exact, strict=True):
        assert_error_rule(*three)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_convolution(name):
    conv = make_conv(*CONVOLUTIONS[name])
    assert_computes(convolve(conv), conv)


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradients(name):
    check_gradients(make_conv(*GRADIENTS[name]))


@pytest.mark.parametrize("route", ["fused", "packed", "unfused"])
@pytest.mark.parametrize(("parts", "dtype"), [(EVERYTHING + " fan shared", FP16), ("rows shift", BF16)])
def test_silu_on_both_sides(route, parts, dtype):
    conv = make_conv(Case((3, 40, 3, 4), 24, CHANNEL, parts=parts, samples=2), dtype)
    conv = conv._replace(before=conv.before._replace(activation=Activation.SILU), activation=Activation.SILU)
    with mock.patch.object(kept_plan, "pays", return_value=route == "packed"), launched() as kernels:
        assert_computes(conv.run(route.replace("packed", "fused")), conv)
    assert kernels == {"fused": ["conv"], "packed": ["list", "pack", "pack", "conv"], "unfused": []}[route]


def test_large_tiles(monkeypatch):
    monkeypatch.setattr(conv_plan, "MANY_PIXELS", 1)
    conv = make_conv(Case((2, 136, 6, 6), 136, block(3), 1, 1, (0, 0), EVERYTHING + " fan", 2), BF16)
    assert_computes(convolve(conv), conv)
    check_gradients(make_conv(Case((2, 136, 9, 8), 16, block(3), 1, 1, (0, 0)), FP16))


def test_tf32_operands_are_rounded_to_nearest(monkeypatch):
    def rounded(x):
        return ((x.view(torch.int32) + 0x1000) & -0x2000).view(FP32)

    monkeypatch.setattr(conv_plan, "allows_tf32", lambda device: True)
    conv = make_conv(Case((2, 40, 5, 5), 16, None, 1, 1, (0, 0)))
    plain = conv._replace(x=rounded(conv.x), weight=rounded(conv.weight)).expected()
    actual, exact = convolve(conv), conv.double().expected()
    assert_error_rule(actual, plain, exact)
    assert (actual - plain).norm() < (plain - exact).norm() / 10


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_both_of_torchs_flags(allowed):
    cudnn, gpu = torch.backends.cudnn, torch.device("cuda")
    try:
        cudnn.allow_tf32 = allowed
        assert conv_plan.allows_tf32(gpu) == allowed
    finally:
        cudnn.allow_tf32 = True
    cudnn.conv.fp32_precision = "tf32" if allowed else "ieee"
    assert conv_plan.allows_tf32(gpu) == allowed
    assert not conv_plan.allows_tf32(torch.device("cpu"))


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
    conv = make_conv(Case((6, 16, 8, 8), 8, None, 1, 1, (0, 0), "shift rows residual"))  # a row fills a tile
    dropped = conv.dropped_rows()
    assert 0 < dropped.sum() < 6
    assert_computes(convolve(conv), conv)
    conv.x[dropped] = math.nan
    assert torch.equal(convolve(conv)[dropped], conv.residual[dropped])
    if DEVICE.type == "cpu":  # only the interpreter lets a device function be watched
        with counting(conv_kernels, "accumulate") as products:
            convolve(conv)
        assert products.call_count == (~dropped).sum()


@pytest.mark.parametrize("route", ["fused", "unfused"])
def test_a_route_takes_any_strides(route):
    conv = make_conv(Case((2, 16, 5, 4), 8, block(2), 1, 1, (0, 0), EVERYTHING + " fan", 2), FP16)
    x, weight, residual = (t.repeat(1, 1, 1, 2)[..., : t.shape[3]] for t in (*conv[:2], conv.residual))
    strided = conv._replace(x=x, weight=weight, residual=residual, row_mask=conv.row_mask.over())
    with launched() as kernels:
        y = strided.run(route)
    assert kernels == ["conv"] * (route == "fused")
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_computes(y, conv)


@pytest.mark.parametrize("route", ["fused", "unfused"])
@pytest.mark.parametrize("residual", [False, True])
def test_autocast_gives_the_dtypes_of_a_plain_pass(route, residual):
    conv = make_conv(Case((2, 40, 4, 4), 8, CHANNEL, 1, 1, (0, 0), "norm relu shift clip" + " residual" * residual))
    with torch.autocast(DEVICE.type, BF16):
        with launched() as kernels:
            actual = conv.run(route)
        plain = conv._replace(residual=None, activation=Activation.NONE).expected()
        plain = (plain + conv.residual if residual else plain).relu()
    assert kernels == ["conv"] * (route == "fused")
    assert actual.dtype == (FP32 if residual else BF16)
    assert_error_rule(actual, plain, conv.double().expected())


@pytest.mark.parametrize(
    ("weight", "geometry", "dtype", "reason"),
    [
        ((8, 8, 5, 5), ConvGeometry(), FP32, "its kernel is 5x5"),
        ((8, 8, 3, 3), ConvGeometry((2, 1)), FP32, "its stride is (2, 1)"),
        ((8, 8, 3, 3), ConvGeometry(dilation=(2, 2)), FP32, "it is dilated"),
        ((8, 4, 3, 3), ConvGeometry(groups=2), FP32, "it has groups"),
        ((8, 8, 3, 3), ConvGeometry(), torch.float64, "it is torch.float64"),
    ],
)
def test_other_convolutions_go_to_pytorch(monkeypatch, weight, geometry, dtype, reason):
    monkeypatch.setenv("STRUCTDROP_ROUTE", "fused")
    x, weight = (among_nans(torch.randn(shape, dtype=dtype)) for shape in ((2, 8, 6, 6), weight))
    conv = ConvCall(x, weight, geometry, make_mask(CHANNEL, x.shape).to(DEVICE))
    assert conv.prepare().note == f"PyTorch's convolution: {reason}"
    with launched() as kernels:
        assert_computes(conv.run(), conv)
    assert kernels == []
    assert backend.supports(conv.description()) == reason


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
    x, y, out = (large_map(2**19 + 3, 64, 8) for _ in range(3))
    weight, (mask, last_mask) = among_nans(torch.randn(64, 64, 1, 1).to(BF16) / 8), masks_for(x)
    whole, last = ConvCall(x, weight, before=mask, residual=y), ConvCall(x[-1:], weight, before=last_mask)

    run_kernel(whole, x, weight, out)
    assert_computes(out[-1:], last._replace(residual=y[-1:]))
    run_kernel(whole._replace(residual=None), out, weight, y, job=INPUT_GRADIENT)
    assert_error_rule(out[-1:], last.expected_gradients(y[-1:])[0], last.double().expected_gradients(y[-1:])[0])


@pytest.mark.usefixtures("last_programs_only")
def test_the_weight_gradient_past_31_bits(monkeypatch):
    monkeypatch.setattr(conv_plan, "SPLIT_PROGRAMS", 64 * 256)  # the last span is then short
    x, upstream = (large_map(2**13 + 8, channels, 4) for channels in (2**14, 16))
    mask, last_mask = masks_for(x)
    out = x.new_empty(16, 2**14, 1, 1)
    with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        run_kernel(ConvCall(x, out, before=mask), x, out, upstream, job=WEIGHT_GRADIENT)
    assert x.numel() > 2**31
    conv = ConvCall(x[-1:], torch.zeros_like(out), before=last_mask)
    plain, exact = (call.expected_gradients(upstream[-1:])[1] for call in (conv, conv.double()))
    assert_error_rule(out[:, -256:], plain[:, -256:], exact[:, -256:])
