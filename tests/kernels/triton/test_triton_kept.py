"""The Triton convolution that packs the kept channels and skips the others."""

import math
from dataclasses import replace

import pytest
import torch
from calls import ConvCall
from torch import nn
from triton_cases import CHANNEL, DEVICE, ELEMENT, LAYER, block, make_mask, needs_backend
from triton_conv_cases import (
    EVERYTHING,
    Case,
    assert_computes,
    counting,
    guarded_buffers,
    guarded_output,
    launched,
    make_conv,
    run_kernel,
)

import structdrop_fast as sd
from structdrop_fast._kernels import ConvGeometry, timing, trials
from structdrop_fast._kernels.triton.conv import (
    conv_kernels,
    conv_plan,
    kept_plan,
)
from structdrop_fast._keys.rates import CERTAIN

pytestmark = [
    needs_backend,
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
    pytest.mark.usefixtures("fresh_routes"),
]  # NumPy on inf and NaN

FP16, BF16, FP32 = conv_plan.DTYPES
PACKED = ["list", "pack", "pack", "conv"]
POINTWISE = (1, 1, (0, 0))
CONVOLUTIONS = {
    "everything": (Case((3, 40, 3, 2), 3, CHANNEL, parts=EVERYTHING + " shared fan", samples=2), BF16),
    "odd, stride 2, two tiles": (Case((6, 35, 5, 4), 37, CHANNEL, 1, 2, (1, 0), "shared norm residual", 2), FP32),
    "stratified": (Case((2, 32, 2, 2), 8, CHANNEL, *POINTWISE, "shared relu", strata=2), FP16),
    "a counted box for each row": (Case((2, 64, 2, 2), 8, block(2, count_kept=True), *POINTWISE, "fan", 2), FP16),
}


def convolve(conv):
    with guarded_output(conv.shape, conv.weight.dtype) as out, guarded_buffers(), launched() as kernels:
        run_kernel(conv, conv.x, conv.weight, out, skips_channels=True)
    assert kernels == PACKED
    return out


def at_rate(conv, p):
    return conv._replace(before=conv.before.with_mask(threshold=int(p * CERTAIN)))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_convolution(name):
    conv = make_conv(*CONVOLUTIONS[name])
    assert_computes(convolve(conv), conv)


def test_large_tiles_and_an_input_that_autocast_narrows(monkeypatch):
    monkeypatch.setattr(conv_plan, "MANY_PIXELS", 1)
    conv = make_conv(Case((2, 40, 2, 2), 8, CHANNEL, *POINTWISE, "shared", 2), FP32, BF16)
    assert_computes(convolve(conv), conv._replace(x=conv.x.to(BF16)))


def test_examples_that_have_not_stopped():
    conv = make_conv(Case((3, 40, 2, 2), 8, CHANNEL, *POINTWISE, "rows"), FP16)
    conv = conv._replace(before=conv.before._replace(state=torch.tensor([7, 5, 11, 0, 3, 9], device=DEVICE)))
    assert_computes(convolve(conv), conv)


def test_dropped_channels_are_not_computed_and_only_kept_nans_spread():
    conv = at_rate(make_conv(Case((2, 128, 2, 2), 8, CHANNEL, *POINTWISE, "shared norm relu"), FP16), 0.6)
    dropped = conv.before.cells()[0, :, 0, 0, 0]
    clean = convolve(conv)
    conv.x[:, dropped], conv.weight[:, dropped], conv.before.shift[dropped] = math.nan, math.inf, math.nan
    assert torch.equal(convolve(conv), clean)
    conv.x[1, (~dropped).nonzero()[-1]] = math.nan
    spoiled = convolve(conv)
    assert torch.equal(spoiled[0], clean[0])
    assert spoiled[1].isnan().all()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the interpreter lets a device function be watched")
def test_the_sum_ends_with_the_kept_channels_and_dropped_rows_have_none():
    conv = at_rate(make_conv(Case((1, 128, 2, 2), 8, CHANNEL, *POINTWISE, "shared shift rows", 3), FP16), 0.6)
    kept = (~conv.before.cells()[:, :, 0, 0, 0]).sum(1)
    live = ~conv.dropped_rows()
    assert 0 < live.sum() < 3
    with counting(conv_kernels, "accumulate") as products:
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
    return ConvCall(x, weight, ConvGeometry(padding=(taps // 2,) * 2), mask).description()


def test_channels_are_skipped_only_where_that_pays():
    paying = [large(), large(channels=128, p=0.5), large(channels=512, side=4), large(1, 512, 64, shared=False)]
    assert all(map(kept_plan.pays, paying))
    others = [large(p=0.1), large(examples=1), large(channels=64), large(taps=1), large(16, samples=1)]
    others += [large(shared=False), large(spec=LAYER), large(spec=ELEMENT), large(spec=block(3))]
    assert not any(map(kept_plan.pays, others))


def test_a_kind_tells_skipping_its_rate_and_the_size_of_a_sample_apart():
    def kind(conv):
        return trials.kind_of(replace(conv, skips_channels=kept_plan.pays(conv)), "triton")

    assert len({kind(conv) for conv in (large(p=0.1), large(), large(p=0.5), large(64, samples=120))}) == 4
    assert kind(large()) == kind(large(300, p=0.3))


def test_a_trial_keeps_the_rate_and_the_size_of_a_sample(monkeypatch):
    monkeypatch.setattr(trials, "SATURATING_VALUES", 1)
    conv = large(64, 8, p=0.75)
    mask = trials.made_up(replace(conv, skips_channels=True))[0].prologue.mask
    assert (mask.samples, mask.examples, mask.threshold) == (4, 64, conv.prologue.mask.threshold)


def test_a_trial_checks_the_kernels_that_will_run(monkeypatch):
    monkeypatch.setattr(timing, "_clock", lambda run, device: lambda: 1 + run.func.__qualname__.startswith("unfused"))
    conv = make_conv(Case((2, 64, 2, 2), 8, CHANNEL, *POINTWISE, "shared"), FP16)
    for pays, expected in ((False, ["conv"]), (True, PACKED)):
        monkeypatch.setattr(kept_plan, "pays", lambda conv, pays=pays: pays)
        with launched() as kernels:
            assert conv.prepare().fused
        assert kernels == expected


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


@pytest.mark.parametrize(
    ("masks", "side", "p", "skips"),
    [
        ("shared", 4, 0.5, True),
        ("independent", 24, 0.5, True),
        ("independent", 4, 0.5, False),
        ("shared", 4, 0.01, False),
    ],
)
def test_the_plan_says_when_the_cpu_kernel_skips_channels(masks, side, p, skips):
    model = sd.DropConv2d(64, 8, 3, padding=1, dropout=sd.DropChannel2d(p)).eval()
    with sd.use_backend("cpu"), sd.use_route("fused"):
        plan = sd.MonteCarlo(model, 2, masks=masks).explain(torch.randn(6, 64, side, side))
    assert "[fused convolution" in plan
    assert ("skips dropped channels" in plan) == skips
