"""The mask stream is a stored format: these values must never change."""

import ctypes
import hashlib
import itertools

import pytest
import torch
from support import make_mask

import structdrop_fast as sd
from structdrop_fast._kernels.cpu import library
from structdrop_fast._keys import MaskSpec
from structdrop_fast._keys.rates import threshold_and_scale
from structdrop_fast.reference._philox import philox

# Random123's known answers for Philox4x32-10: counter, key, result.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


def philox_words(counter, seed):
    signed = seed - 2**64 if seed >= 2**63 else seed
    return tuple(int(word) for word in philox(torch.tensor(counter).unbind(), torch.tensor(signed)))


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_philox_known_answers(instruction_set, counter, key, answer):
    seed = key[0] + (key[1] << 32)
    assert philox_words(counter, seed) == answer
    words = (ctypes.c_uint32 * 4)(*counter)
    library.current().sd_philox(words, seed)
    assert tuple(words) == answer


def test_masks_follow_the_documented_format():
    key = sd.Key(2**63 + 12345, site=3, call=2, sample=9, first_example=70)
    kept = sd.reference.dropout(torch.ones(2, 35, 3), 0.3, key=key) != 0
    for row, group, cell in itertools.product(range(2), range(2), range(3)):
        counters = [(group * 3 + cell, 70 + row, 9 + (call << 24), (3 << 16) + 2) for call in range(8)]
        words = [word for counter in counters for word in philox_words(counter, key.seed)]
        for bit in range(min(32, 35 - 32 * group)):
            number = sum((word >> bit & 1) << (31 - place) for place, word in enumerate(words))
            assert kept[row, 32 * group + bit, cell] == (number >= round(0.3 * 2**32))


def digest(x):
    return hashlib.sha256((x == 0).contiguous().numpy().tobytes()).hexdigest()[:16]


KEY = sd.Key(0x0123456789ABCDEF, site=5, call=1, sample=29, first_example=1000)
PINNED = [
    ("dropout", (3, 40, 5, 7), (0.1,), {}, "cb2c2b4cbc7a8089"),
    ("dropout", (50, 33), (0.5,), {}, "8c68d9c2bbd34b57"),
    ("drop_channel2d", (9, 40, 2, 2), (0.15,), {}, "64514de73f143bf6"),
    ("drop_block1d", (3, 40, 19), (0.2, 4), {}, "f82c840c4eeacf14"),
    ("drop_block2d", (3, 40, 9, 11), (0.1, 3), {}, "be6450aa38b5b84e"),
    ("drop_block2d", (3, 40, 9, 11), (0.3, 2), {"exact_rate": True, "couple_channels": True}, "dc8a58c2e2c2fcc8"),
    ("drop_block3d", (2, 5, 4, 6, 7), (0.2, 3), {}, "5294d98efbbfbc47"),
    ("stochastic_depth", (200, 2), (0.25,), {}, "cf007867e9476a81"),
]


@pytest.mark.parametrize("functions", [sd.reference, sd.functional])
@pytest.mark.parametrize(("name", "shape", "args", "options", "expected"), PINNED)
def test_pinned_masks(functions, name, shape, args, options, expected):
    assert digest(getattr(functions, name)(torch.ones(shape), *args, **options, key=KEY)) == expected


def test_pinned_thresholds_and_scales():
    assert threshold_and_scale(0.1, (1, 8, 8), (1, 1, 1), False) == (429496730, 1 / 0.9)
    assert threshold_and_scale(0.1, (1, 32, 32), (1, 3, 3), False) == (54296871, 1.1054701086670449)
    assert threshold_and_scale(0.3, (1, 8, 9), (1, 3, 3), True) == (296670348, 1.4285714292471043)
    assert threshold_and_scale(1.0, (1, 8, 9), (1, 3, 3), True) == (2**32, 0.0)


@pytest.mark.parametrize("field", ["site", "call", "sample", "first_example"])
def test_every_field_changes_the_mask(field):
    x = torch.ones(1, 256)
    assert not torch.equal(*(sd.functional.dropout(x, key=sd.Key(1, **{field: n})) for n in (0, 1)))


def test_an_example_keeps_its_mask_in_any_batch():
    x = torch.ones(6, 8, 5, 5)
    whole = sd.functional.drop_block2d(x, 0.3, 2, key=sd.Key(4))
    assert torch.equal(sd.functional.drop_block2d(x[:2], 0.3, 2, key=sd.Key(4, first_example=3)), whole[3:5])
    shared = sd.functional.drop_block2d(x, 0.3, 2, key=sd.Key(4, first_example=3, masks="shared"))
    assert torch.equal(shared, whole[:1].expand_as(x))


@pytest.mark.parametrize(
    ("field", "value"),
    [("seed", -1), ("seed", 2**64), ("site", 2**16), ("call", 2**16), ("sample", 2**24), ("first_example", 2**32)],
)
def test_a_field_that_overflows_is_refused(field, value):
    with pytest.raises(ValueError, match=f"{field} .*{value}"):
        sd.Key(**{"seed": 0, field: value})


def test_rows_and_positions_that_overflow_are_refused():
    with pytest.raises(ValueError, match="first_example"):
        sd.functional.dropout(torch.ones(3, 2), key=sd.Key(0, first_example=2**32 - 2))
    with pytest.raises(ValueError, match="too large"):
        make_mask(MaskSpec("element"), 0.5, sd.Key(0), (1, 33, 2**31 + 1))
