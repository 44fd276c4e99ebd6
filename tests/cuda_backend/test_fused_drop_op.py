"""The registered op for BatchNorm, ReLU, a mask and the fan-out, on the backends that need no GPU."""

import pytest
import torch
from cuda_cases import CASES, CHANNEL, ELEMENT, LAYER, STATE, block, check_backward

from structdrop_fast import use_backend
from structdrop_fast._keys import Activation, Draw, Mask
from structdrop_fast._ops import rate_tensor
from structdrop_fast._ops.fused import fused_drop
from structdrop_fast.reference import _masks

SPECS = {"element": ELEMENT, "channel": CHANNEL, "layer": LAYER, "counted": block(2, count_kept=True, eps=1e-6)}
SAMPLES, EXAMPLES, P = 3, 2, 0.3
DRAW = Draw(torch.tensor(STATE), 7, False)


def leaves(fan_out=True, channels_last=False, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(EXAMPLES * (1 if fan_out else SAMPLES), 3, 3, 4, dtype=dtype, generator=generator)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    return [t.requires_grad_() for t in (x, *(torch.randn(3, dtype=dtype, generator=generator) for _ in range(2)))]


def ours(spec, fan_out=True):
    def function(x, scale=None, shift=None):
        return fused_drop(
            x, Activation(scale, shift, True), spec, rate_tensor(P), DRAW, samples=SAMPLES, fan_out=fan_out
        )

    return function


def defined(spec):
    mask = Mask.of(spec, P, DRAW, (EXAMPLES, 3, 3, 4), SAMPLES)
    return lambda x, scale=None, shift=None: _masks.drop(x, mask, Activation(scale, shift, True))


def with_gradients(function, inputs):
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, torch.arange(y.numel(), dtype=y.dtype).view(y.shape).cos())


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_composed_gradients_are_exact(backend):
    for case in CASES.values():
        # The reference counts its own scales, so it cannot be given the exact ones that this check uses.
        if backend != "reference" or case.spec is None or not case.spec.count_kept:
            check_backward(case, backend, "cpu")


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize("fan_out", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("count", [1, 3], ids=["relu", "batch_norm"])
def test_it_matches_autograd_through_the_reference(spec, fan_out, channels_last, count):
    inputs = leaves(fan_out, channels_last)[:count]
    actual = with_gradients(ours(spec, fan_out), inputs)
    torch.testing.assert_close(actual, with_gradients(defined(spec), inputs))
    assert actual[0].stride() == actual[1].stride() == inputs[0].stride()


@pytest.mark.parametrize("fan_out", [False, True])
def test_gradcheck_in_both_modes_and_of_second_order(fan_out):
    function, inputs = ours(SPECS["counted"], fan_out), leaves(fan_out)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_torch_func_sees_through_it():
    inputs = tuple(t.detach() for t in leaves())
    actual, expected = (torch.func.jvp(f(ELEMENT), inputs, inputs) for f in (ours, defined))
    torch.testing.assert_close(actual, expected)
    actual, expected = (torch.func.grad(lambda x, f=f: f(ELEMENT)(x).sum())(inputs[0]) for f in (ours, defined))
    torch.testing.assert_close(actual, expected)


def op_arguments(x, scale, shift, samples=SAMPLES, fan_out=True, spec=ELEMENT):
    return (x, scale, shift, True, samples, fan_out, rate_tensor(P), *DRAW, *spec)


def test_opcheck():
    inputs = leaves(channels_last=True)
    results = torch.library.opcheck(torch.ops.structdrop.fused_drop, op_arguments(*inputs))
    arguments = (torch.ones(SAMPLES * EXAMPLES, 3, 3, 4).double(), *op_arguments(*(t.detach() for t in inputs)))
    backward = torch.library.opcheck(torch.ops.structdrop.fused_drop_backward, arguments)
    assert {*results.values(), *backward.values()} == {"SUCCESS"}


def test_it_compiles_as_one_graph():
    compiled = torch.compile(ours(CHANNEL), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, leaves()), with_gradients(defined(CHANNEL), leaves()))


def test_strided_and_empty_inputs():
    x, *vectors = leaves()
    strided = torch.stack([x, x], -1)[..., 0]
    actual, expected = (torch.autograd.grad(f(ELEMENT)(strided, *vectors).sum(), vectors) for f in (ours, defined))
    torch.testing.assert_close(actual, expected)
    y, to_x, to_scale, _ = with_gradients(ours(ELEMENT), [x[:0], *vectors])
    assert (y.shape, to_x.shape, to_scale.tolist()) == ((0, 3, 3, 4), (0, 3, 3, 4), [0, 0, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samples": 0}, "samples must be"),
        ({"fan_out": False}, "whole samples"),
        ({"x": torch.ones(3)}, "rows, channels"),
        ({"x": torch.ones(2, 3, 4), "spec": CHANNEL._replace(dims=2)}, "batch dimension"),
        ({"shift": None}, "shift must be"),
        ({"scale": torch.ones(2)}, "scale must be"),
    ],
)
def test_bad_arguments_raise_in_both_directions(changes, message):
    named = {"x": torch.ones(2, 3, 3, 4), "scale": torch.ones(3), "shift": torch.ones(3)} | changes
    with use_backend("cpu"):
        with pytest.raises(ValueError, match=message):
            torch.ops.structdrop.fused_drop(*op_arguments(**named))
        with pytest.raises(ValueError, match=message):
            torch.ops.structdrop.fused_drop_backward(torch.ones(6, *named["x"].shape[1:]), *op_arguments(**named))


def test_a_gradient_of_another_shape_raises():
    with pytest.raises(ValueError, match=r"gradient must be torch.float32 of shape \(6, 3\)"):
        torch.ops.structdrop.fused_drop_backward(torch.ones(2, 3), *op_arguments(torch.ones(2, 3), None, None))
