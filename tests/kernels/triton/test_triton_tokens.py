"""Attention, steps on tokens, linear layers and products in bfloat16, against the reference."""

from dataclasses import replace

import pytest
import torch
from attention_cases import attention_call, token_call
from calls import OpCall
from pointwise_cases import (
    BF16,
    BLOCK,
    CHANNEL,
    ELEMENT,
    FP16,
    FP32,
    LAYER,
    RELU,
    STATE,
    VECTOR,
    among_nans,
    guarded_memory,
)
from test_triton_steps import Product
from triton_cases import DEVICE, TRITON, needs_backend

from structdrop_fast._ir.ops import FusedOp, Input, Pipeline
from structdrop_fast._ir.steps import Add, Drop, Normalise, Store
from structdrop_fast._kernels import autotune_case, self_check
from structdrop_fast._kernels.gpu import hardware
from structdrop_fast._kernels.gpu.triton.attention import launch
from structdrop_fast._kernels.target import ALGORITHMS
from structdrop_fast._keys import Mask

pytestmark = [needs_backend, pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def run(call, route=None):
    op, tensors = replace(call.op, device=DEVICE), [among_nans(x, DEVICE) for x in call.tensors]
    assert TRITON.rejects(op) is None
    with guarded_memory():
        return [y.cpu() for y in OpCall(op, tensors, call.state.to(DEVICE)).run(route)]


def is_small_and_whole(call):
    op, core = call.op, call.op.core
    tiles = op.rows * core.queries.number * -(-op.size[0] // 64) * -(-core.key_count // 32)
    quick = tiles <= 18 and not (core.mask and core.mask.strata)  # in the interpreter
    return not (op.span or core.key_span or (core.safe and not core.mask)) and (quick or DEVICE.type == "cuda")


@pytest.fixture(scope="module")
def attentions():
    return list(filter(is_small_and_whole, map(attention_call, range(100 if DEVICE.type == "cuda" else 55))))


def test_random_attention(attentions):
    cores = [call.op.core for call in attentions]
    assert {core.mask and bool(core.mask.pitch) for core in cores} == {None, False, True}
    assert all(any(getattr(core, name) for core in cores) for name in ("bias", "fills", "causal", "safe"))
    assert any(core.keys.number < core.queries.number for core in cores)
    for call in attentions:
        torch.testing.assert_close(run(call)[0].double(), call.expected()[0], rtol=1e-5, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_attention_in_a_half_type_rounds_its_weights_and_its_result(attentions, dtype):
    calls = [call for call in attentions if call.op.core.key_count > 32][dtype == FP16 :: 3]
    assert calls
    for op, tensors, state in calls:
        core, source = replace(op.core, bias_dtype=FP32), op.inputs[0]._replace(dtype=dtype)
        op = replace(op, inputs=(source,), core=core, epilogue=(Store(dtype),))
        call = OpCall(op, [x.to(dtype) for x in tensors[:3]] + tensors[3:], state)
        bound = torch.finfo(dtype).eps * float(tensors[2].abs().max()) / 0.7
        torch.testing.assert_close(run(call)[0].double(), call.expected()[0], rtol=0, atol=bound, equal_nan=True)


@pytest.mark.parametrize("at", range(3))
def test_a_nan_reaches_the_same_outputs_of_attention(attentions, at):
    call = next(call for call in attentions if call.op.core.mask and not call.op.core.causal)
    call = call._replace(tensors=[x.clone() for x in call.tensors])
    call.tensors[at][0, 0, -1] = torch.nan
    assert torch.equal(run(call)[0].isnan(), call.expected()[0].isnan())


@pytest.mark.parametrize("seed", [1, 2, 3, 4, 8, 10])
def test_a_linear_layer_and_its_steps(seed):
    op, tensors, state = token_call(seed)
    call = OpCall(replace(op, prologue=(), span=False), tensors[: len(tensors) - op.span], state)
    torch.testing.assert_close(run(call)[0].double(), call.expected()[0], rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("spec", "shape", "options", "listed"),
    [
        (ELEMENT, (2, 37, 72), {}, ()),
        (ELEMENT, (2, 3, 4, 5), {}, (9, 4)),
        (ELEMENT, (2, 5, 300), {"shared": True}, ()),
        (ELEMENT, (2, 33, 8), {"strata": 6}, ()),
        (CHANNEL, (2, 35, 9), {}, ()),
        (BLOCK, (2, 3, 4, 6), {"shared": True}, ()),
        (BLOCK._replace(couple_channels=True), (2, 34, 9), {}, ()),
    ],
)
def test_a_transposed_mask_among_other_masks_and_a_layer_norm(spec, shape, options, listed):
    examples, *size, channels = shape
    others = [Drop(Mask.of(s, 0.3, (examples, channels, *size), 2, n)) for n, s in enumerate((LAYER, ELEMENT))]
    drop = Drop(Mask.of(spec, 0.3, shape, 2, 7, **options), True)
    steps = drop, Store(FP32), *others, Normalise(None, 1e-3), Store(FP32)
    op = FusedOp((Input(channels, FP32, False),), (*size,), examples, torch.device("cpu"), (), None, steps, 2)
    call = OpCall(op, [torch.randn(shape)], torch.tensor((*STATE, *listed)))
    torch.testing.assert_close(run(call), call.expected(FP32))


@pytest.mark.parametrize("kernel", ["token", "attention"])
def test_the_self_check_of_one_kernel_passes(kernel):
    assert self_check.failure.__wrapped__(TRITON, DEVICE, kernel=kernel) is None


def test_attention_that_fails_its_self_check_is_left_out_alone(monkeypatch):
    monkeypatch.delenv("STRUCTDROP_STRICT")
    monkeypatch.setattr(launch, "launch", lambda kernel, grid, out, *args, **options: out.zero_())
    with pytest.warns(UserWarning, match="the attention kernel failed its self-check"):
        assert self_check.failure.__wrapped__(TRITON, DEVICE, kernel="attention")


def test_a_linear_layer_in_bf16_rounds_only_its_input_and_its_weight():
    op, tensors, state = token_call(2)
    call = OpCall(replace(op, prologue=(), compute="bf16"), tensors, state)
    torch.testing.assert_close(run(call)[0].double(), call.expected()[0], rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("before", [(), (RELU, BLOCK)], ids=["plain", "prologue"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_convolution_in_bf16(algorithm, before):
    """PyTorch's also rounds the product. A mask's scale of 2 keeps the prologue exact, so no tie rounds otherwise."""
    op = Product("", (1, 40, 4, 5), 40, (3, 3), (Add(VECTOR), RELU), FP32, before=before).op()
    prologue = tuple(Drop(s.mask._replace(scale=2.0)) if isinstance(s, Drop) else s for s in op.prologue)
    op = replace(op, prologue=prologue, compute="bf16")
    tensors, state = autotune_case.random_inputs(Pipeline.of(op)), torch.tensor(STATE)
    (actual,) = OpCall(op, tensors, state.to(DEVICE)).run(algorithm)
    (expected,) = OpCall(op, [x.cpu() for x in tensors], state).expected()
    bound = 2e-5 if algorithm == "fused" else 2**-8 * (float(expected.max()) + float(tensors[-1].abs().max()))
    assert actual.dtype == FP32
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-5, atol=bound)


def test_bf16_is_offered_from_sm_80_on_and_pays_for_large_layers(monkeypatch):
    def costs(channels, major=8, dtype=FP32):
        monkeypatch.setattr(hardware, "of", lambda device: hardware.Hardware(major, 1))
        return TRITON.costs(Product("", (8, channels, 28, 28), channels, (3, 3), (), dtype).op())

    assert costs(256)["bf16"] < costs(256)["exact"]
    assert costs(4)["bf16"] > costs(4)["exact"]
    assert [*costs(256, major=7), *costs(256, dtype=FP16)] == ["exact"] * 2
