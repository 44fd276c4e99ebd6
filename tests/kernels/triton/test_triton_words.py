"""The mask stream in Triton: Philox, the comparison with the threshold, stored words and their count."""

from unittest import mock

import pytest
import torch
from pointwise_cases import guarded_memory
from triton_cases import (
    CHANNEL,
    DEVICE,
    ELEMENT,
    LAYER,
    block,
    launched,
    make_mask,
    needs_backend,
)

from structdrop_fast._kernels.gpu.triton.mask import stream, words
from structdrop_fast._kernels.gpu.triton.target import TARGET as TRITON
from structdrop_fast.reference import _masks
from structdrop_fast.reference._philox import philox

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

pytestmark = needs_backend

# Counter, key and result, from Random123's kat_vectors.
KNOWN_ANSWERS = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]

MASKS = {
    "element": make_mask(ELEMENT, (3, 70, 5, 7), samples=2),
    "element over several counts": make_mask(ELEMENT, (3, 2, 1400), 1.0),
    "element shared": make_mask(ELEMENT, (3, 128, 9), samples=2, shared=True),
    "channel": make_mask(CHANNEL, (3, 33, 5, 7), samples=2),
    "layer": make_mask(LAYER, (9, 40, 3), samples=2),
    "block": make_mask(block(3), (3, 64, 13, 14), samples=2),
    "block coupled": make_mask(block(4, couple_channels=True), (2, 40, 9, 8), samples=2),
    "block with a long halo": make_mask(block(3), (2, 40, 4, 260)),
    "stratified element": make_mask(ELEMENT, (3, 40, 5, 7), strata=8),
    "stratified layer, shared": make_mask(LAYER, (9, 40, 3), 0.5, samples=2, shared=True, strata=7),
    "stratified block": make_mask(block(3), (2, 5, 7, 8), strata=16380),
}


@triton.jit
def philox_kernel(values):
    randoms = stream.philox(
        tl.load(values).to(tl.uint32),
        tl.load(values + 1).to(tl.uint32),
        tl.load(values + 2).to(tl.uint32),
        tl.load(values + 3).to(tl.uint32),
        tl.load(values + 4) | (tl.load(values + 5) << 32),
    )
    for index in tl.static_range(4):
        tl.store(values + 6 + index, randoms[index].to(tl.int64))


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_philox_known_answers(counter, key, expected):
    values = torch.tensor([*counter, *key, 0, 0, 0, 0], device=DEVICE)
    philox_kernel[(1,)](values)
    assert values[6:].tolist() == expected


@pytest.mark.parametrize("name", MASKS)
def test_words_hold_the_dropped_cells_and_nothing_else(name):
    call, mask = MASKS[name], MASKS[name].mask
    with guarded_memory():
        stored = words.dropped_words(mask, call.state.to(DEVICE)).cpu()

    expected = call.cells().flatten(2).unflatten(0, (mask.samples, mask.examples)).transpose(2, 3)
    bits = ((stored.unsqueeze(-1) >> torch.arange(32)) & 1).flatten(3).bool()
    assert torch.equal(bits[..., : mask.drawn_channels].expand_as(expected), expected)
    assert not bits[..., mask.drawn_channels :].any()


@pytest.mark.parametrize("name", [name for name in MASKS if "stratified" not in name])
def test_count(name):
    mask, state, *_ = MASKS[name]
    with launched() as kernels:
        counts = TRITON.count_dropped(mask, state.to(DEVICE))
    assert kernels[-1] == "count"
    assert counts.dtype == torch.int64
    assert counts.tolist() == _masks.dropped_cells(mask, state).reshape(mask.samples, -1).sum(1).tolist()


def test_the_last_bit_of_the_threshold_decides():
    mask, state, *_ = make_mask(ELEMENT, (1, 1), state=(3, 0, 0), site=0).to(DEVICE)
    counters = [torch.tensor([0, 0, call << 24, 0]).unbind() for call in range(8)]
    number = int("".join(str(int(word) & 1) for counter in counters for word in philox(counter, torch.tensor(3))), 2)
    assert words.dropped_words(mask._replace(threshold=number), state).item() == 0
    assert words.dropped_words(mask._replace(threshold=number + 1), state).item() == 1


@pytest.mark.skipif(DEVICE.type != "cpu", reason="counts calls in the interpreter")
@pytest.mark.parametrize(("p", "calls"), [(0.0, [0]), (1.0, [0]), (0.5, [1]), (0.1, [3, 4, 5])])
def test_the_comparison_stops_once_every_bit_is_decided(p, calls):
    with mock.patch.object(stream, "philox", wraps=stream.philox) as counted:
        words.dropped_words(*make_mask(ELEMENT, (1, 32, 256), p)[:2])
    assert counted.call_count in calls
