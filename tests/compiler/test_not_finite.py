"""NaN, infinity and outliers reach just the results that they reach in PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import structdrop_fast as sd


def assert_as_in_plain_passes(model, x, *notes):
    """The plan is made on finite values, so its own check against a plain pass cannot hide a fault."""
    mc = sd.MonteCarlo(model.eval(), 6, seed=0, task="regression")

    def compare(x):
        samples = mc.sample(x)
        for t in range(6):
            with torch.no_grad(), sd.use_backend("reference"), sd.sampling(model, seed=0, sample=t):
                torch.testing.assert_close(samples[t], model(x), rtol=1e-4, atol=1e-4, equal_nan=True)
        return samples

    compare(x)
    assert all(note in mc.explain(x) for note in notes)
    return compare


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.first, self.conv = sd.Dropout(0.1), nn.Conv2d(8, 8, 1, groups=8), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return self.conv(self.first(self.drop(x)) * torch.arange(16.0).view(2, 8, 1, 1))


def test_a_gate_of_zero_keeps_nan(instruction_set):
    x = torch.randn(2, 8, 5, 5)
    compare = assert_as_in_plain_passes(Gated(), x, "fused convolution")
    x[0, 0, 2, 2] = math.nan
    assert compare(x).isnan().any()


def test_gelu_of_minus_infinity_is_nan(instruction_set):
    model = nn.Sequential(sd.Dropout(0.1), nn.Conv2d(8, 8, 1, groups=8), nn.GELU())
    model[1].weight.data.abs_()
    x = torch.randn(1, 8, 5, 5)
    compare = assert_as_in_plain_passes(model, x, "gelu")
    x[0, 0, 2, 2] = -math.inf
    assert compare(x).isnan().any()


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("taps", [1, 3])
def test_a_skipped_channel_still_meets_its_weights(instruction_set, taps, value):
    model = nn.Sequential(sd.DropChannel2d(0.5), nn.Conv2d(64, 43, taps))
    x = torch.randn(2, 64, 18, 18)
    compare = assert_as_in_plain_passes(model, x, "skips dropped channels")
    model[1].weight.data[[3, 41], 7, 0, 0] = value
    assert compare(x)[:, :, 41].isnan().any()


@pytest.mark.parametrize("value", [1e9, math.inf, math.nan])
@pytest.mark.parametrize("stride", [1, 2])
def test_an_outlier_does_not_spoil_the_weight_gradient(instruction_set, stride, value):
    x, weight, key = torch.randn(2, 16, 17, 17), torch.randn(16, 16, 3, 3, requires_grad=True), sd.Key(0)
    x[0, 3, stride, stride] = value
    with sd.use_route("fused"):
        y = sd.functional.drop_conv2d(x, weight, None, stride, kind="element", p=0.1, key=key)
    upstream = torch.randn_like(y)
    upstream[:, :, :2, :2] = 0  # at all the outputs that read it
    exact = F.conv2d(sd.reference.dropout(x, 0.1, key=key).double(), weight.double(), None, stride)
    ours, theirs = (torch.autograd.grad(z, weight, upstream.to(z.dtype))[0].flatten(2) for z in (y, exact))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3, equal_nan=True)
