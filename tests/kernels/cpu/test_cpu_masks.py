"""The C++ mask kernels against the reference, bit for bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import drop_cases, keys
from support import BLOCK, DTYPES, SPECS, assert_same, channels_last, check_drop, make_mask

import structdrop_fast as sd
from structdrop_fast._keys import MaskSpec

# Shapes that are cut into pieces along each axis in turn.
LARGE = [
    (151, 3, 9, 9),
    (2, 129, 37, 41),
    (1, 2, 131, 151),
    (1, 33, 7, 23, 29),
    (1, 2, 9001),
    (2, 2100, 3, 3),
    (1, 140001),
]


@given(drop_cases())
def test_random_cases(instruction_set, case):
    check_drop(*case)


@pytest.mark.parametrize("shape", LARGE)
@pytest.mark.parametrize("count", [1, 3])
def test_pieces_and_threads(instruction_set, threads, shape, count):
    threads(count)
    for spec in SPECS:
        for last in (False, True):
            check_drop(shape, spec, 0.2, sd.Key(7), last=last)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 64])  # the scalar tail, and whole vectors
def test_every_half_value_rounds_as_in_torch(instruction_set, dtype, width):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, width)
    for scale in (1.0, 1 / 0.9, 1.5, 3e-4):
        call = make_mask(MaskSpec("element"), 0.0, sd.Key(0), x.shape).with_mask(scale=scale)
        assert_same(call.run(x, torch.empty_like(x)), (x.float() * scale).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dropped_value_is_zero_whatever_it_was(instruction_set, dtype):
    dropped = sd.functional.dropout(torch.ones(4, 41, 11), key=sd.Key(0)) == 0
    for value in (torch.nan, torch.inf, -1.0):
        y = sd.functional.dropout(torch.full((4, 41, 11), value, dtype=dtype), key=sd.Key(0))
        assert_same(y, torch.where(dropped, 0.0, 2 * value).to(dtype))
        assert not y[dropped].signbit().any()


@given(st.data(), keys, st.booleans())
def test_any_strides(instruction_set, data, key, inplace):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=4, max_size=4))
    x = torch.randn(shape).permute(data.draw(st.permutations(range(4))))
    x = x[tuple(slice(data.draw(st.integers(0, n - 1)), None, data.draw(st.integers(1, 2))) for n in x.shape)]
    expected = sd.reference.drop_block2d(x.contiguous(), 0.3, 2, key=key)
    strides = x.stride() if inplace else torch.empty_like(x).stride()
    y = sd.functional.drop_block2d(x, 0.3, 2, inplace, key=key)
    assert_same(y, expected)
    assert y.stride() == strides


def test_in_place_on_a_slice_leaves_its_neighbours():
    whole = torch.ones(4, 10, 6, 6)
    sd.functional.dropout(whole[:, 2:7], 1.0, inplace=True)
    assert_same(whole.amax((0, 2, 3)), torch.tensor([1.0, 1, 0, 0, 0, 0, 0, 1, 1, 1]))


@pytest.mark.parametrize("last", [False, True])
def test_more_than_2_to_the_31_elements(last):
    rows, tail = 2**15 + 64, 64
    x = torch.empty(rows, 64, 32, 32, dtype=torch.float16)
    x = x.view(rows, 32, 32, 64).permute(0, 3, 1, 2) if last else x
    x[-tail:] = 1
    with sd.use_backend("cpu"):
        sd.functional.dropout(x, 0.25, inplace=True, key=sd.Key(3))
    expected = sd.reference.dropout(torch.ones_like(x[-tail:]), 0.25, key=sd.Key(3, first_example=rows - tail))
    assert_same(x[-tail:], expected)
    assert abs((x[-tail:] == 0).float().mean() - 0.25) < 1e-3


def test_operands_that_do_not_fit_never_reach_the_kernel():
    x, mask = torch.ones(2, 8, 4), make_mask(MaskSpec("element"), 0.5, sd.Key(0), (2, 8, 4))
    with pytest.raises(ValueError, match="out must be"):
        mask.run(x, torch.empty(1, 8, 4))
    with pytest.raises(ValueError, match="a mask does not fit"):
        mask.run(x[..., :3], torch.empty(2, 8, 3))
    freed = channels_last(x.clone())
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        sd.functional.dropout(freed)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("spec", [BLOCK, MaskSpec("channel")])
def test_outputs_that_are_written_past_the_cache(instruction_set, spec, last):
    check_drop((3, 48, 40, 38), spec, 0.2, sd.Key(7), last=last, samples=30)
