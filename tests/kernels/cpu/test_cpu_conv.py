"""The fused CPU convolution, and the route through PyTorch, against the reference in float64."""

import subprocess
import sys

import pytest
import torch
from calls import ConvCall, Geometry
from hypothesis import given
from strategies import conv_cases
from support import assert_same, channels_last, check_conv, make_conv, make_mask, weight_layouts

import structdrop_fast as sd
from structdrop_fast._kernels import select
from structdrop_fast._kernels.workspace import BufferPool
from structdrop_fast._keys import MaskSpec

BLOCK = MaskSpec.block(2, 3, 0.0, False, "expected", False)
EVERYTHING = {"norm", "relu", "scale", "shift", "rows", "residual"}


@given(conv_cases())
def test_random_cases(instruction_set, case):
    check_conv(make_conv(*case))


@given(conv_cases())
def test_the_route_through_pytorch(case):
    check_conv(make_conv(*case), "unfused")


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (1, 1), (1, 2)])
@pytest.mark.parametrize(
    ("shape", "out_channels"), [((2, 40, 67, 151), 24), ((1, 512, 4, 4), 200), ((70, 16, 5, 3), 65)]
)
def test_blocks_and_threads_change_no_bit(instruction_set, threads, taps, stride, shape, out_channels):
    conv = make_conv(shape, out_channels, taps, stride, (1, 1), BLOCK, sd.Key(1), EVERYTHING)
    threads(1)
    check_conv(conv)
    alone = conv.run("fused")
    for count in (2, 5):
        threads(count)
        assert_same(conv.run("fused"), alone)


def test_a_dropped_nan_is_not_seen_and_a_kept_one_is(instruction_set):
    conv = make_conv((2, 16, 8, 8), 16, 3, 1, (1, 1), BLOCK, sd.Key(1), {"relu"})
    dropped = conv.before.cells().squeeze(2)
    clean = conv.run("fused")
    assert_same(conv._replace(x=conv.x.masked_fill(dropped, torch.nan)).run("fused"), clean)
    assert conv._replace(x=conv.x.masked_fill(~dropped, torch.nan)).run("fused").isnan().all()


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((8, 32, 16, 16), {}, None),
        ((8, 3, 16, 16), {}, "few input channels"),
        ((1, 512, 1, 1), {}, "too small"),
        ((8, 32, 16, 16), {"dilation": (2, 2)}, "a dilation"),
        ((8, 32, 16, 16), {"stride": (1, 3)}, "stride"),
    ],
)
def test_routes(shape, options, reason):
    conv = make_conv(shape, shape[1], 3, 1, (1, 1), BLOCK, sd.Key(0))
    conv = conv._replace(geometry=Geometry(padding=(1, 1), **options))
    schedule = conv.call().schedule(alone=True)
    assert schedule.algorithm == ("unfused" if reason else "fused")
    assert (reason or "fused convolution") in schedule.notes[0]
    check_conv(conv, None)


def test_operands_that_do_not_fit_never_reach_the_kernel():
    conv = make_conv((2, 16, 8, 8), 16, 3, 1, (1, 1), BLOCK, sd.Key(1), EVERYTHING)
    launch = select.bind(conv.call().schedule("fused"))
    freed = conv.weight.clone()
    freed.untyped_storage().resize_(0)
    for wrong in (
        conv._replace(weight=conv.weight[:, :8]),
        conv._replace(weight=torch.ones(16, 16, 5, 5)),
        conv._replace(weight=conv.weight.half()),
        conv._replace(weight=conv.weight.to("meta")),
        conv._replace(weight=freed),
        conv._replace(x=conv.x.reshape(4, 16, 4, 16)),
        conv._replace(shift=torch.ones(3)),
        conv._replace(scale=None),
        conv._replace(residual=torch.ones(4, 16, 8, 7)),
        conv._replace(before=conv.before._replace(state=None)),
    ):
        with pytest.raises(ValueError, match=r"must be|storage|shorter"):
            wrong.call().launch(launch)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_scratch_memory_does_not_grow_with_the_image():
    script = """
import re, torch, structdrop_fast as sd
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
torch.set_num_threads(2)
x = torch.ones(1, 700, 3000, 32).permute(0, 3, 1, 2)
conv = sd.DropConv2d(32, 8, 3, dropout=sd.DropBlock2d(0.1, 3)).requires_grad_(False)
with sd.use_route("fused"):
    conv(x[:, :, :9, :9])
    before = peak()
    out = conv(x)
print(peak() - before - out.nbytes)
"""
    extra = int(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout)
    assert extra < 8_000_000  # the mask's bits alone would be 8.4 MB, a masked copy 269 MB


@pytest.mark.parametrize("taps", [1, 3])
def test_a_weights_layout_changes_no_bit(instruction_set, taps):
    conv = make_conv((2, 37, 9, 9), 83, taps, 1, (1, 1), BLOCK, sd.Key(1))
    expected = conv.run("fused")
    for weight in weight_layouts(conv.weight):
        assert_same(conv._replace(weight=weight).run("fused"), expected)


@pytest.mark.parametrize(("masks", "side"), [("shared", 4), ("independent", 24)])
@pytest.mark.parametrize("taps", [1, 3])
def test_skipped_channels_may_hold_anything(instruction_set, masks, side, taps):
    x, weight = channels_last(torch.randn(30, 64, side, side)), torch.randn(16, 64, taps, taps)
    mask = make_mask(MaskSpec("channel", 2), 0.5, sd.Key(3, masks=masks), x.shape)
    conv = ConvCall(x, weight, Geometry(padding=(taps // 2,) * 2), mask)
    check_conv(conv)
    clean = conv.run("fused")
    channel = int(mask.cells()[0].flatten(1)[:, 0].nonzero()[0])
    x[:, channel] = torch.inf
    assert_same(conv.run("fused")[0, :, :20], clean[0, :, :20])


def test_a_pooled_buffer_is_reused_only_when_its_last_view_is_gone():
    pool = BufferPool()
    first = pool.empty(1000, torch.float32)
    address, view = first.data_ptr(), first[10:].view(torch.int32)
    del first
    second = pool.empty(1000, torch.float32)
    assert second.data_ptr() != address
    del view
    assert pool.empty(900, torch.float32).data_ptr() == address
