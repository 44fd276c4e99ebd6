"""Every activation in the C++ kernels, against the reference in float64."""

import math

import pytest
import torch
from calls import DropCall
from support import BLOCK, assert_same, channels_last, check_conv, make_conv, make_mask

import structdrop_fast as sd
from structdrop_fast._ir.activations import ACTIVATIONS
from structdrop_fast._keys import MaskSpec

activations = pytest.mark.parametrize("activation", ACTIVATIONS)
EXTREMES = [
    math.nan,
    math.inf,
    -math.inf,
    0.0,
    1e-30,
    -1e-30,
    86.9,
    -86.9,
    87.1,
    -87.1,
    105,
    -105,
    800,
    -800,
    6e4,
    -6e4,
]


@activations
@pytest.mark.parametrize("width", [1, 64])  # the scalar tail, and whole vectors
def test_every_range_of_values(instruction_set, activation, width):
    limits = torch.finfo(torch.float32)
    values = [*EXTREMES, limits.max, -limits.max, limits.tiny / 4, *torch.linspace(-90, 90, 4077).tolist()]
    x = torch.tensor(values).view(-1, width)
    actual = DropCall(None, None, torch.ones(width), torch.zeros(width), activation).run(x, torch.empty_like(x))
    exact = DropCall(activation=activation).expected(x.double())
    torch.testing.assert_close(actual.double(), exact, rtol=4e-7, atol=4e-7, equal_nan=True)


@activations
@pytest.mark.parametrize("spec", [BLOCK, MaskSpec("channel")], ids=lambda spec: spec.kind)
@pytest.mark.parametrize("last", [False, True])
def test_between_a_norm_and_a_mask(instruction_set, activation, spec, last):
    x, (scale, shift) = torch.randn(3, 37, 9, 7), torch.randn(2, 37)
    x[:, :, 0, 0] = math.nan
    call = make_mask(spec, 0.3, sd.Key(0), x.shape, 2)._replace(scale=scale, shift=shift, activation=activation)
    out = channels_last(x.repeat(2, 1, 1, 1)) if last else x.repeat(2, 1, 1, 1)
    torch.testing.assert_close(call.run(channels_last(x) if last else x, out), call.expected(x), equal_nan=True)
    assert out[call.cells()[:, :, 0]].eq(0).all()


def activated(conv, activation):
    return conv._replace(before=conv.before._replace(activation=activation), activation=activation)


@activations
@pytest.mark.parametrize("route", ["fused", "unfused"])
@pytest.mark.parametrize(("taps", "stride", "side"), [(3, 1, 13), (3, 1, 2), (3, 2, 9), (1, 1, 5), (1, 2, 6)])
@pytest.mark.parametrize("parts", ["", "norm scale shift rows", "shift rows residual shared"])
def test_on_both_sides_of_a_convolution(instruction_set, activation, route, taps, stride, side, parts):
    for channels in (19, 203):
        conv = make_conv((5, 37, side, side + 2), channels, taps, stride, (1, 1), BLOCK, sd.Key(1), parts.split())
        check_conv(activated(conv, activation), route)


@activations
def test_a_large_output_on_several_threads(instruction_set, threads, activation):
    conv = activated(make_conv((1, 8, 129, 131), 64, 1, 1, (0, 0), BLOCK, sd.Key(1), {"residual"}), activation)
    check_conv(conv)
    alone = conv.run("fused")
    threads(3)
    assert_same(conv.run("fused"), alone)


@activations
def test_extremes_and_nan_in_a_convolution(instruction_set, activation):
    x = torch.tensor(EXTREMES).view(1, 1, 1, -1).expand(1, 9, 1, -1)
    conv = make_conv(x.shape, 9, 1, 1, (0, 0), None, sd.Key(0))._replace(x=x, weight=torch.ones(9, 9, 1, 1) / 9)
    for call in (conv._replace(activation=activation), activated(conv, activation)):
        torch.testing.assert_close(call.run("fused"), call.expected(torch.float32), equal_nan=True)
