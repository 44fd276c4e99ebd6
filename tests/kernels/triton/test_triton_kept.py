"""The Triton convolution that packs the kept channels and skips the others."""

import math

import pytest
import torch
from calls import ConvCall, Geometry
from torch import nn
from triton_cases import CHANNEL, DEVICE, ELEMENT, LAYER, block, make_mask, needs_backend
from triton_conv_cases import (
    EVERYTHING,
    Case,
    assert_computes,
    counting,
    launched,
    make_conv,
    run_fused,
)

import structdrop_fast as sd
from structdrop_fast._kernels.gpu.triton.conv import kept_plan, masked_kernels, masked_plan
from structdrop_fast._keys.rates import CERTAIN

pytestmark = [
    needs_backend,
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
    pytest.mark.usefixtures("untuned"),
]  # NumPy on inf and NaN

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
PACKED = ["list", "pack", "pack", "conv"]
POINTWISE = (1, 1, (0, 0))
CONVOLUTIONS = {
    "everything": (Case((3, 40, 3, 2), 3, CHANNEL, parts=EVERYTHING + " shared fan", samples=2), BF16),
    "odd, stride 2, two tiles": (Case((6, 35, 5, 4), 37, CHANNEL, 1, 2, (1, 0), "shared norm residual", 2), FP32),
    "stratified": (Case((2, 32, 2, 2), 8, CHANNEL, *POINTWISE, "shared relu", strata=2), FP16),
    "a counted box for each row": (Case((2, 64, 2, 2), 8, block(2, count_kept=True), *POINTWISE, "fan", 2), FP16),
}


def convolve(conv):
    return run_fused(conv.call(), PACKED, skips_channels=True).movedim(-1, 1)


def at_rate(conv, p):
    return conv._replace(before=conv.before.with_mask(threshold=int(p * CERTAIN)))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_convolution(name):
    conv = make_conv(*CONVOLUTIONS[name])
    assert_computes(convolve(conv), conv)


def test_large_tiles(monkeypatch):
    monkeypatch.setattr(masked_plan, "MANY_PIXELS", 1)
    conv = make_conv(Case((2, 40, 2, 2), 8, CHANNEL, *POINTWISE, "shared", 2), BF16)
    assert_computes(convolve(conv), conv)


def test_examples_that_have_not_stopped():
    conv = make_conv(Case((3, 40, 2, 2), 8, CHANNEL, *POINTWISE, "rows"), FP16)
    conv = conv._replace(before=conv.before._replace(state=torch.tensor([7, 5, 11, 0, 3, 9], device=DEVICE)))
    assert_computes(convolve(conv), conv)


def test_dropped_channels_are_not_computed_and_only_kept_nans_spread():
    conv = at_rate(make_conv(Case((2, 128, 2, 2), 8, CHANNEL, *POINTWISE, "shared norm relu"), FP16), 0.6)
    dropped = conv.before.cells()[0, :, 0, 0, 0]
    clean = convolve(conv)
    conv.x[:, dropped], conv.before.shift[dropped] = math.nan, math.nan
    assert torch.equal(convolve(conv), clean)
    conv.x[1, (~dropped).nonzero()[-1]] = math.nan
    spoiled = convolve(conv)
    assert torch.equal(spoiled[0], clean[0])
    assert spoiled[1].isnan().all()


@pytest.mark.parametrize(("p", "value"), [(0.6, math.inf), (0.6, math.nan), (1, -math.inf)])
def test_a_skipped_channel_still_meets_its_weights(p, value):
    conv = at_rate(make_conv(Case((1, 104, 2, 2), 3, CHANNEL, *POINTWISE, "shared", 2), FP16), p)
    dropped = conv.before.cells()[:, :, 0, 0, 0]
    conv.weight[1, (dropped[0] & (~dropped[1] | (p == 1))).nonzero()[-1]] = value  # sample 1 keeps it, if it keeps any
    actual, expected = convolve(conv), conv.expected(FP32)
    assert expected[0, 1].isnan().all()
    torch.testing.assert_close(actual, expected.half(), equal_nan=True)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the interpreter lets a device function be watched")
def test_the_sum_ends_with_the_kept_channels_and_dropped_rows_have_none():
    conv = at_rate(make_conv(Case((1, 128, 2, 2), 8, CHANNEL, *POINTWISE, "shared shift rows", 3), FP16), 0.6)
    kept = (~conv.before.cells()[:, :, 0, 0, 0]).sum(1)
    live = ~conv.dropped_rows()
    assert 0 < live.sum() < 3
    with counting(masked_kernels, "accumulate") as products:
        assert_computes(convolve(conv), conv)
    assert products.call_count == (kept[live] / kept_plan.STEP).ceil().sum() < 4 * live.sum()


@pytest.mark.parametrize("p", [0, 1])
def test_all_channels_or_none(p):
    conv = at_rate(make_conv(Case((2, 64, 2, 2), 8, CHANNEL, *POINTWISE, "shared norm shift"), FP16), p)
    assert_computes(convolve(conv), conv)


def large(examples=256, channels=256, side=8, p=0.25, samples=30, taps=3, spec=CHANNEL, shared=True):
    """A call whose operands take no memory."""
    zero = torch.zeros((), dtype=BF16, device=DEVICE)
    x, weight = zero.expand(examples, channels, side, side), zero.expand(channels, channels, taps, taps)
    mask = make_mask(spec, x.shape, p, samples=samples, shared=shared)
    return ConvCall(x, weight, Geometry(padding=(taps // 2,) * 2), mask).call().op


def test_channels_are_skipped_only_where_that_pays():
    paying = [large(), large(channels=128, p=0.5), large(channels=512, side=4), large(1, 512, 64, shared=False)]
    assert all(map(kept_plan.pays, paying))
    others = [large(p=0.1), large(examples=1), large(channels=64), large(taps=1), large(16, samples=1)]
    others += [large(shared=False), large(spec=LAYER), large(spec=ELEMENT), large(spec=block(3))]
    assert not any(map(kept_plan.pays, others))


def test_monte_carlo_skips_channels_and_says_so(monkeypatch):
    monkeypatch.setattr(kept_plan, "FLOPS_PER_BYTE", {"float32": -math.inf})
    model = nn.Sequential(nn.ReLU(), sd.DropConv2d(32, 8, 1, dropout=sd.DropChannel2d(0.6))).to(DEVICE).eval()
    x = torch.randn(2, 32, 2, 2, device=DEVICE)
    mc = sd.MonteCarlo(model, 1, seed=0, masks="shared", cuda_graphs=False)
    with sd.use_route("fused"):
        assert "[fused convolution, skips dropped channels]" in mc.explain(x)
        with launched() as kernels:
            actual = mc.sample(x)
    assert kernels == PACKED
    with sd.use_backend("reference"):
        torch.testing.assert_close(actual, mc.sample(x))
