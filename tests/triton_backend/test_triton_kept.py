"""The Triton convolution that packs the kept channels and skips the others."""

import math

import pytest
import torch
from torch import nn
from triton_cases import CHANNEL, DEVICE, ELEMENT, LAYER, block, make_mask, needs_backend, on_device
from triton_conv_cases import (
    EVERYTHING,
    Case,
    assert_computes,
    counting,
    guarded_buffers,
    guarded_output,
    launched,
    make_conv,
)

import structdrop_fast as sd
from structdrop_fast._backends.triton import conv as triton_conv
from structdrop_fast._backends.triton import conv_kernels, conv_plan, kept_plan
from structdrop_fast._keys import ConvGeometry
from structdrop_fast._keys.rates import CERTAIN
from structdrop_fast._ops import launch, launch_conv, routes, trials
from structdrop_fast._ops.launch_conv import Conv
from structdrop_fast.reference import _masks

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
        triton_conv.conv2d_of_kept(conv.x, conv.weight, out, *conv[2:], launch.counted_scales(conv.mask))
    assert kernels == PACKED
    return out


def at_rate(conv, p):
    return conv._replace(mask=conv.mask._replace(threshold=int(p * CERTAIN)))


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

    def listed(mask):
        return on_device(mask._replace(draw=mask.draw._replace(state=torch.tensor([7, 5, 11, 0, 3, 9]))))

    conv = conv._replace(
        mask=listed(conv.mask), epilogue=conv.epilogue._replace(row_mask=listed(conv.epilogue.row_mask))
    )
    assert_computes(convolve(conv), conv)


def test_dropped_channels_are_not_computed_and_only_kept_nans_spread():
    conv = at_rate(make_conv(Case((2, 128, 2, 2), 8, CHANNEL, *POINTWISE, "shared norm relu"), FP16), 0.6)
    dropped = _masks.dropped_cells(conv.mask)[0, :, 0, 0, 0]
    clean = convolve(conv)
    conv.x[:, dropped], conv.weight[:, dropped], conv.activation.shift[dropped] = math.nan, math.inf, math.nan
    assert torch.equal(convolve(conv), clean)
    conv.x[1, (~dropped).nonzero()[-1]] = math.nan
    spoiled = convolve(conv)
    assert torch.equal(spoiled[0], clean[0])
    assert spoiled[1].isnan().all()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the interpreter lets a device function be watched")
def test_the_sum_ends_with_the_kept_channels_and_dropped_rows_have_none():
    conv = at_rate(make_conv(Case((1, 128, 2, 2), 8, CHANNEL, *POINTWISE, "shared shift rows", 3), FP16), 0.6)
    kept = (~_masks.dropped_cells(conv.mask)[:, :, 0, 0, 0]).sum(1)
    live = ~_masks.dropped_cells(conv.epilogue.row_mask)[:, 0, 0, 0, 0]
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
    return Conv(x, weight, ConvGeometry(padding=(taps // 2,) * 2), on_device(mask))


def test_channels_are_skipped_only_where_that_pays():
    paying = [large(), large(channels=128, p=0.5), large(channels=512, side=4), large(1, 512, 64, shared=False)]
    assert all(map(launch_conv.skips_channels, paying))
    others = [large(p=0.1), large(examples=1), large(channels=64), large(taps=1), large(16, samples=1)]
    others += [large(shared=False), large(spec=LAYER), large(spec=ELEMENT), large(spec=block(3))]
    assert not any(map(launch_conv.skips_channels, others))


def test_a_kind_tells_skipping_its_rate_and_the_size_of_a_sample_apart():
    def kind(conv):
        return str(trials.kind_of("convolution", conv, BF16, launch_conv.skips_channels(conv)))

    assert len({kind(conv) for conv in (large(p=0.1), large(), large(p=0.5), large(64, samples=120))}) == 4
    assert kind(large()) == kind(large(300, p=0.3))


def test_a_trial_keeps_the_rate_and_the_size_of_a_sample(monkeypatch):
    monkeypatch.setattr(trials, "SATURATING_VALUES", 1)
    conv = large(64, 8, p=0.75)
    made = trials.Maker(DEVICE).conv(conv, packs=True)
    assert (made.mask.samples, made.mask.examples, made.mask.threshold) == (4, 64, conv.mask.threshold)


def test_a_trial_checks_the_kernels_that_will_run(monkeypatch):
    monkeypatch.setattr(routes, "_time", lambda run, calls, device: 1 + (run.func is launch_conv.unfused))
    conv = make_conv(Case((2, 64, 2, 2), 8, CHANNEL, *POINTWISE, "shared"), FP16)
    for pays, expected in ((False, ["conv"]), (True, PACKED)):
        monkeypatch.setattr(kept_plan, "pays", lambda x, *others, pays=pays: pays and x is conv.x)
        with launched() as kernels:
            assert launch_conv.why_not_fused(conv) is None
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
