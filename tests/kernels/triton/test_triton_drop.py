"""Applying masks: the Triton backend against the reference, bit for bit."""

import random

import pytest
import torch
from triton_cases import (
    CHANNEL,
    DEVICE,
    ELEMENT,
    LAYER,
    assert_same_bits,
    block,
    check_drop,
    launched,
    make_input,
    make_mask,
    needs_backend,
)

import structdrop_fast as sd
from structdrop_fast._keys import MaskSpec
from structdrop_fast._keys.spec import DTYPES

pytestmark = [needs_backend, pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")]  # NumPy on inf and NaN

layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)

FUSED, STORED = ["drop"], ["draw", "drop"]
KINDS = {
    "element": (ELEMENT, (3, 40, 6, 8), FUSED),
    "element of a matrix": (ELEMENT, (5, 129), FUSED),
    "element of a vector": (ELEMENT, (1100, 1), FUSED),
    "element of four groups": (ELEMENT, (2, 128, 19), FUSED),
    "element of three channels": (ELEMENT, (2, 3, 25, 25), FUSED),
    "channel": (CHANNEL, (3, 70, 5, 7), STORED),
    "channel of a matrix": (CHANNEL, (5, 33, 1), FUSED),
    "layer": (LAYER, (9, 40, 4, 4), STORED),
    "block 1d": (block(5), (3, 33, 151), FUSED),
    "block 2d over several spans": (block(3), (5, 64, 15, 16), FUSED),
    "block 2d even": (block(4), (2, 24, 9, 11), FUSED),
    "block 2d clipped": (block(7), (3, 8, 4, 13), FUSED),
    "block 2d of one channel": (block(3), (9, 1, 12, 12), FUSED),
    "block 2d as large as the map": (block(7), (3, 40, 5, 7), STORED),
    "block 2d with the longest halo": (block(3), (1, 5, 10, 255), FUSED),
    "block 2d past the longest halo": (block(3), (1, 5, 4, 256), ["draw", "spread", "spread", "drop"]),
    "block 2d coupled": (block(3, couple_channels=True), (3, 40, 8, 9), STORED),
    "block 2d exact rate": (block(3, exact_rate=True), (2, 16, 8, 8), FUSED),
    "block 3d": (block(3), (2, 34, 5, 6, 7), FUSED),
    "block 3d stored": (block(2), (1, 3, 3, 23, 24), ["draw", "spread", "spread", "spread", "drop"]),
}


@layouts
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind(kind, channels_last):
    spec, shape, expected_kernels = KINDS[kind]
    mask = make_mask(spec, shape)
    assert 0 < mask.cells().double().mean() < 1
    _, kernels = check_drop(make_input(shape), mask, channels_last=channels_last)
    assert kernels == expected_kernels


@pytest.mark.parametrize(("spec", "spreads"), [(ELEMENT, 0), (block(2, count_kept=True), 2)])
def test_stratified_masks_are_stored_first(spec, spreads):
    shape = (2, 7, 4, 5)
    _, kernels = check_drop(make_input(shape), make_mask(spec, shape, strata=30), channels_last=True)
    assert kernels[-2 - spreads :] == ["draw", *["spread"] * spreads, "drop"]


@layouts
@dtypes
@pytest.mark.parametrize("spec", [ELEMENT, block(3)], ids=lambda spec: spec.kind)
def test_every_dtype_in_place(spec, dtype, channels_last):
    shape = (2, 24, 5, 8)
    mask = make_mask(spec, shape)
    check_drop(make_input(shape, dtype), mask, channels_last=channels_last, inplace=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_is_rounded_as_torch_does(dtype):
    x = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype).view(1, 32, -1)
    mask = make_mask(ELEMENT, x.shape, 0.0).with_mask(scale=1.5)  # half of the products are ties
    check_drop(x, mask, channels_last=False)


@pytest.mark.parametrize("shared", [False, True], ids=["independent", "shared"])
@pytest.mark.parametrize("spec", [ELEMENT, CHANNEL, LAYER, block(2)], ids=lambda spec: spec.kind)
def test_samples_from_one_input_or_their_own(spec, shared):
    mask = make_mask(spec, (3, 20, 4, 5), 0.5, samples=2, shared=shared)
    for rows, channels_last in [(3, shared), (6, not shared)]:
        check_drop(make_input((rows, 20, 4, 5)), mask, channels_last=channels_last)


def test_one_layer_mask_for_the_whole_batch():
    mask = make_mask(MaskSpec.layer("batch"), (3, 4, 2), 0.5, samples=6)
    out, _ = check_drop(torch.ones(3, 4, 2), mask, channels_last=False)
    assert set(out.view(6, -1).mean(1).tolist()) == {0.0, 2.0}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("coupled", [False, True])
def test_each_sample_takes_its_counted_scale(coupled, dtype):
    shape = (2, 24, 6, 7)
    mask = make_mask(block(3, count_kept=True, eps=1e-6, couple_channels=coupled), shape, samples=3)
    _, kernels = check_drop(make_input(shape, dtype), mask, channels_last=True)
    assert "count" in kernels


@pytest.mark.parametrize("spec", [ELEMENT, CHANNEL, block(2)], ids=lambda spec: spec.kind)
def test_never_and_always(spec):
    x = make_input((2, 33, 4, 4))
    mask = make_mask(spec, x.shape).with_mask(scale=1.0)
    out, _ = check_drop(x, mask.with_mask(threshold=0), channels_last=False)
    assert_same_bits(out, x)
    out, _ = check_drop(x, mask.with_mask(threshold=1 << 32), channels_last=False)
    assert_same_bits(out, torch.zeros_like(x))


@pytest.mark.parametrize("spec", [ELEMENT, CHANNEL, block(2)], ids=lambda spec: spec.kind)
@pytest.mark.parametrize("state", [(-1, 2**24 - 1, 2**32 - 2), (2**62 - 1, 2**62 - 1, 2**61 + 2**31 - 1)])
def test_sample_and_example_numbers_wrap(spec, state):
    mask = make_mask(spec, (4, 16, 3, 3), samples=2, state=state, site=2**32 - 1)
    check_drop(make_input((4, 16, 3, 3)), mask, channels_last=True)


@pytest.mark.parametrize("spec", [ELEMENT, CHANNEL, block(2)], ids=lambda spec: spec.kind)
def test_examples_that_are_not_consecutive(spec):
    mask = make_mask(spec, (3, 16, 3, 3), samples=2, state=(1, 2, 3, 9, 0, 4))
    check_drop(make_input((3, 16, 3, 3)), mask, channels_last=True)


@layouts
@pytest.mark.parametrize("spec", [ELEMENT, block(3)], ids=lambda spec: spec.kind)
def test_tensors_that_are_not_aligned(spec, channels_last):
    shape = (2, 32, 8, 8)
    check_drop(make_input(shape, torch.float16), make_mask(spec, shape), channels_last=channels_last, offset=1)


@pytest.mark.parametrize("seed", range(12))
def test_random_cases(seed):
    pick = random.Random(seed)
    spec = pick.choice([ELEMENT, CHANNEL, LAYER, *[block(size) for size in (2, 3, 5, 6)]])
    shape = (pick.randint(1, 4), pick.randint(1, 70), *[pick.randint(1, 8) for _ in range(pick.randint(1, 3))])
    dtype = pick.choice(DTYPES)
    mask = make_mask(spec, shape, pick.random(), samples=pick.randint(1, 2), shared=pick.random() < 0.3)
    check_drop(make_input(shape, dtype), mask, channels_last=pick.random() < 0.5)


def test_a_layer_and_its_gradient():
    layer = sd.DropBlock2d(0.3, 3)
    results = {}
    for name in ("reference", "triton"):
        x = make_input((2, 8, 6, 6)).to(DEVICE).requires_grad_()
        torch.manual_seed(0)
        with sd.use_backend(name), launched() as kernels, torch.autograd.set_multithreading_enabled(False):
            y = layer(x)
            y.backward(torch.ones_like(y))
        results[name] = torch.stack([y.detach(), x.grad]).cpu()
    assert kernels == ["drop", "drop"]
    assert_same_bits(results["triton"], results["reference"])


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA device")
@pytest.mark.parametrize("spec", [ELEMENT, CHANNEL, block(3)], ids=lambda spec: spec.kind)
def test_a_replayed_graph_reads_the_new_key(spec):
    x = make_input((2, 32, 8, 8))
    source, out, mask = x.to(DEVICE), torch.empty_like(x, device=DEVICE), make_mask(spec, x.shape).to(DEVICE)
    run = sd.use_backend("triton")(mask.run)
    run(source, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run(source, out)
    mask.state.copy_(torch.tensor([1, 2, 3]))
    graph.replay()
    assert_same_bits(out, make_mask(spec, x.shape, state=(1, 2, 3)).expected(x))
