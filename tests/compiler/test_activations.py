"""ATen's spellings of the activations that kernels know, against the reference's definitions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import structdrop_fast as sd
from structdrop_fast._compiler.capture.sandbox import ModelInfo
from structdrop_fast._compiler.capture.trace import record
from structdrop_fast._compiler.graph import Value
from structdrop_fast._compiler.traits import activation_of
from structdrop_fast._kernels import Activation
from structdrop_fast.reference._activations import activate


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


SPELLINGS = {
    Activation.RELU: [nn.ReLU(), nn.ReLU(True), lambda x: x.clamp(min=0), lambda x: x.clamp_min_(0.0)],
    Activation.SILU: [nn.SiLU(), nn.SiLU(True)],
    Activation.RELU6: [nn.ReLU6(), nn.ReLU6(True), F.relu6, lambda x: x.clamp(0, 6)],
    Activation.PRELU: [nn.LeakyReLU(), nn.LeakyReLU(0.3, True), nn.PReLU(), nn.PReLU(3, -0.5)],
    Activation.GELU: [nn.GELU()],
    Activation.GELU_TANH: [nn.GELU("tanh")],
    Activation.HARDSWISH: [nn.Hardswish(), nn.Hardswish(True)],
    Activation.SIGMOID: [nn.Sigmoid(), torch.sigmoid_],
    Activation.HARDSIGMOID: [nn.Hardsigmoid(), nn.Hardsigmoid(True)],
    Activation.NONE: [nn.Hardtanh(), nn.ELU(), lambda x: x.clamp(max=6), lambda x: x.clamp(x.mean())],
}


@pytest.mark.parametrize("activation", Activation, ids=lambda activation: activation.name)
def test_every_spelling_is_found_and_equals_the_reference(activation):
    x = 4 * torch.randn(2, 3, 50)
    for function in SPELLINGS[activation]:
        with torch.no_grad():
            trace, y = record(ModelInfo(Function(function), (), False), ((x.clone(),), {}), sd.Key(0))
        found, slope = activation_of(trace.nodes[-1])
        assert found == activation, function
        if activation:
            slope = function.weight.detach() if isinstance(slope, Value) else slope
            torch.testing.assert_close(activate(x, found, slope), y)
