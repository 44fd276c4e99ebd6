"""The released ops for BatchNorm, ReLU, a mask and the fan-out, which exported graphs may name."""

import pytest
import torch
from calls import DropCall
from support import SPECS, channels_last

from structdrop_fast._kernels import Activation
from structdrop_fast._keys import Draw, Mask
from structdrop_fast._ops import rate_tensor

SAMPLES, SHAPE, P = 3, (2, 3, 5, 4), 0.3
DRAW = Draw(torch.tensor([-5, 2**24 - 2, 11, 4, 0]), 7, False)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.kind)
@pytest.mark.parametrize(("fan_out", "last"), [(False, False), (True, True)])
@pytest.mark.parametrize(("norm", "relu"), [(True, True), (True, False), (False, True)])
def test_both_ops_match_autograd_through_the_reference(spec, fan_out, last, norm, relu):
    x = torch.randn(SHAPE[0] * (1 if fan_out else SAMPLES), *SHAPE[1:], dtype=torch.float64)
    x = (channels_last(x) if last else x).requires_grad_()
    vectors = [torch.randn(3, dtype=x.dtype, requires_grad=True) if norm else None for _ in range(2)]
    leaves = [x, *vectors[: 2 * norm]]
    call = DropCall(Mask.of(spec, P, SHAPE, SAMPLES, *DRAW[1:]), DRAW.state, *vectors, Activation(relu))
    expected = call.expected(x)
    upstream = torch.randn_like(expected)
    gradients = torch.autograd.grad(expected, leaves, upstream)

    arguments = (x, *vectors, relu, SAMPLES, fan_out, rate_tensor(P), *DRAW, *spec)
    y = torch.ops.structdrop.fused_drop(*arguments)
    torch.testing.assert_close((y, *torch.autograd.grad(y, leaves, upstream)), (expected, *gradients))
    to_x, sums = torch.ops.structdrop.fused_drop_backward(upstream, *arguments)
    torch.testing.assert_close(to_x, gradients[0])
    torch.testing.assert_close(sums, torch.stack(gradients[1:]) if norm else x.new_zeros(2, 3))
    assert y.stride() == to_x.stride() == x.stride()


def test_an_exported_graph_runs_them():
    class Both(torch.nn.Module):
        def forward(self, x, p, state):
            arguments = (x, None, None, True, SAMPLES, True, p, state, *DRAW[1:], *SPECS[0])
            y = torch.ops.structdrop.fused_drop(*arguments)
            return y, *torch.ops.structdrop.fused_drop_backward(y, *arguments)

    inputs = (torch.randn(SHAPE, dtype=torch.float16), rate_tensor(P), DRAW.state)
    torch.testing.assert_close(torch.export.export(Both(), inputs).module()(*inputs), Both()(*inputs))
