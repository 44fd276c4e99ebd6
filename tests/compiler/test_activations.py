"""ATen's spellings of the activations that kernels know, against the reference's definitions."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_plain_passes
from torch import nn

import structdrop_fast as sd
from structdrop_fast._compiler.capture.sandbox import ModelInfo
from structdrop_fast._compiler.capture.trace import record
from structdrop_fast._compiler.graph import Value
from structdrop_fast._compiler.traits import activation_of
from structdrop_fast._ir.activations import ACTIVATIONS


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


SPELLINGS = {
    "relu": [nn.ReLU(), nn.ReLU(True), lambda x: x.clamp(min=0), lambda x: x.clamp_min_(0.0)],
    "silu": [nn.SiLU(), nn.SiLU(True)],
    "relu6": [nn.ReLU6(), nn.ReLU6(True), F.relu6, lambda x: x.clamp(0, 6)],
    "prelu": [nn.LeakyReLU(), nn.LeakyReLU(0.3, True), nn.PReLU(), nn.PReLU(3, -0.5)],
    "gelu": [nn.GELU()],
    "gelu_tanh": [nn.GELU("tanh")],
    "hardswish": [nn.Hardswish(), nn.Hardswish(True)],
    "sigmoid": [nn.Sigmoid(), torch.sigmoid_],
    "hardsigmoid": [nn.Hardsigmoid(), nn.Hardsigmoid(True)],
    None: [nn.Hardtanh(), nn.ELU(), lambda x: x.clamp(max=6), lambda x: x.clamp(x.mean())],
}


@pytest.mark.parametrize("activation", SPELLINGS)
def test_every_spelling_is_found_and_equals_the_reference(activation):
    x = 4 * torch.randn(2, 3, 50)
    for function in SPELLINGS[activation]:
        with torch.no_grad():
            trace, y = record(ModelInfo(Function(function), (), False), ((x.clone(),), {}), sd.Key(0))
        found, slope = activation_of(trace.nodes[-1]) or (None, 0)
        assert found == activation, function
        if activation:
            slope = function.weight.detach()[:, None] if isinstance(slope, Value) else slope
            torch.testing.assert_close(ACTIVATIONS[found].definition(x) + slope * x.clamp(max=0), y)


@pytest.mark.parametrize("name", [name for name, row in ACTIVATIONS.items() if row.spellings])
def test_every_row_is_fused_on_both_sides_of_a_convolution(instruction_set, name):
    row = ACTIVATIONS[name]
    for op, *given in row.spellings:
        options = {"approximate": given.pop()} if op == "gelu" and given else {}
        spelled = Function(
            lambda x, op=op, given=given, options=options: getattr(torch.ops.aten, op)(x, *given, **options)
        )
        x = 4 * torch.randn(2, 19, 5, 5)
        torch.testing.assert_close(spelled(x), row.definition(x))
        model = nn.Sequential(nn.Dropout(0.1), spelled, nn.Conv2d(19, 21, 3), Function(row.definition))
        steps = assert_matches_plain_passes(model, x).partition("computed for each sample:\n")[2]
        assert all("[" in line for line in steps.splitlines()), steps
        assert "conv2d + " in steps
