"""Attention, token masks, spans and linear resizing in the C++ kernels."""

import dataclasses

import pytest
import torch
from attention_cases import REAL, attention_call, check_call, token_call
from calls import OpCall
from support import CPU, assert_same

from structdrop_fast._ir.ops import FusedOp, Input, Resize
from structdrop_fast._ir.steps import Store


@pytest.mark.parametrize("make", [attention_call, token_call])
def test_random_cases(instruction_set, make):
    for seed in range(120):
        check_call(make(seed))


@pytest.mark.parametrize("make", [attention_call, token_call])
def test_threads_change_no_bit(threads, make):
    for seed in range(200, 220):
        threads(1)
        alone = check_call(make(seed))
        threads(3)
        assert_same(check_call(make(seed)), alone)


@pytest.mark.parametrize("at", range(3))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_the_same_outputs(at, value):
    call = next(
        c for c in map(attention_call, range(1, 99)) if not (c.op.span or c.op.core.key_span or c.op.core.causal)
    )
    call.tensors[at][0, 0, -1] = value
    assert_same(call.run()[0].isfinite(), call.expected()[0].isfinite())


def test_a_span_outside_its_map_is_cut_to_it():
    call = next(c for c in map(token_call, range(99)) if c.op.span)
    call.tensors[-1][:] = torch.tensor([[-5, 1e30], [torch.nan, torch.inf]])
    torch.testing.assert_close(call.run()[0], call.expected(REAL)[0], rtol=1e-5, atol=2e-5)


def test_heads_outside_their_rows_never_reach_the_kernel():
    call = attention_call(1)
    core = call.op.core
    for wrong in (
        {"keys": core.keys._replace(offset=core.keys.offset + 1)},
        {"key_count": core.key_count + 1},
        {"values": core.values._replace(head_step=-1)},
    ):
        with pytest.raises(ValueError, match="does not fit"):
            call._replace(op=dataclasses.replace(call.op, core=dataclasses.replace(core, **wrong))).run()


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(
    ("small", "size"), [((5,), (13,)), ((1, 7), (4, 28)), ((9, 6), (5, 6)), ((3, 4, 2), (6, 9, 1))]
)
def test_linear_resizing(instruction_set, small, size, corners):
    sources = Input(19, REAL, resize=Resize(small, "linear", corners)), Input(3, REAL)
    call = OpCall(
        FusedOp(sources, size, 2, CPU, epilogue=(Store(REAL),)), [torch.randn(2, *small, 19), torch.randn(2, *size, 3)]
    )
    check_call(call)
