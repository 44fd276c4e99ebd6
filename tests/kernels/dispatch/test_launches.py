"""Descriptions, what `prepare` decides for them, and the operands that a launch takes."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calls import ConvCall, DropCall
from support import BLOCK, CPU, assert_same, channels_last, check_conv, make_conv, make_mask
from torch._subclasses import FakeTensorMode

import structdrop_fast as sd
from structdrop_fast._kernels import (
    Activation,
    Drop,
    Mask,
    Norm,
    Prologue,
    TensorType,
    Workspace,
    backends,
    cpu,
    dispatch,
    modes,
    prepare,
)
from structdrop_fast._kernels.descriptions import INPUT_GRADIENT
from structdrop_fast._keys import MaskSpec

EVERYTHING = {"norm", "relu", "scale", "shift", "rows", "residual", "final relu"}


def example(extras=EVERYTHING, spec=BLOCK):
    return make_conv((4, 16, 8, 8), 16, 3, 1, (1, 1), spec, sd.Key(1), extras)


def call(launch, conv):
    return launch(conv.x, conv.weight, conv.operands, Workspace())


def test_a_description_is_a_frozen_value():
    first, second = example().description(), example().description()
    assert len({first, second, example({"norm"}).description()}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.x = second.x


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(16, 8, 3, 3)}, "do not fit together"),
        ({"weight": torch.ones(16, 16, 3, 3, device="meta")}, "do not fit together"),
        ({"x": torch.ones(3, 16, 8, 8)}, "not made for"),
        ({"x": torch.ones(8, 16, 8, 8, dtype=torch.int32)}, "floating-point"),
        ({"residual": torch.ones(3, 16, 8, 8)}, "residual of shape"),
        ({"row_mask": Mask.of(MaskSpec.layer("row"), 0.5, (3, 1))}, "layer dropout of the output's 8 rows"),
        ({"row_mask": Mask.of(MaskSpec("channel"), 0.5, (8, 16))}, "layer dropout of the output's 8 rows"),
    ],
)
def test_parts_that_do_not_fit_cannot_be_described(changes, message):
    with pytest.raises(ValueError, match=message):
        example()._replace(**changes).description()


def test_a_gradient_is_of_one_sample():
    with pytest.raises(ValueError, match="one sample"):
        example(()).description(job=INPUT_GRADIENT)


@pytest.mark.parametrize("route", ["fused", "unfused"])
def test_a_launch_decides_nothing_again(route):
    conv = example()
    launch = conv.prepare(route)
    expected = call(launch, conv)
    with sd.use_backend("reference"), sd.use_route("unfused"), torch.autocast("cpu"):
        assert_same(call(launch, conv), expected)


def test_a_launch_keeps_the_autocast_that_it_was_prepared_under():
    conv = example({"shift"})
    with torch.autocast("cpu"):
        launch = conv.prepare()
        expected = call(launch, conv)
    assert (launch.note, expected.dtype) == ("PyTorch's convolution: autocast is on", torch.bfloat16)
    assert_same(call(launch, conv), expected)


def test_modes_tell_apart_all_that_prepare_reads(monkeypatch):
    seen = [modes(CPU)]
    for context in (
        sd.use_backend("reference"),
        sd.use_route("fused"),
        torch.autocast("cpu"),
        torch.autocast("cpu", torch.float16),
    ):
        with context:
            seen.append(modes(CPU))
    assert modes(CPU) == seen[0]
    monkeypatch.setenv("STRUCTDROP_ROUTE", "unfused")
    seen += [modes(CPU), modes(torch.device("cuda"))]
    for flag in ("deterministic", "benchmark"):
        monkeypatch.setattr(torch.backends.cudnn, flag, True)
        seen.append(modes(torch.device("cuda")))
    assert len(set(seen)) == len(seen)


def test_layers_prepare_once_into_a_bounded_cache(monkeypatch):
    prepared = []
    monkeypatch.setattr(dispatch, "prepare", lambda description: prepared.append(description) or prepare(description))
    monkeypatch.setattr(dispatch, "MOST_CACHED", 4)
    layer = sd.Dropout()
    for _ in range(3):
        layer(torch.ones(2, 5))
    assert len(prepared) == 1
    for length in range(6, 20):
        layer(torch.ones(2, length))
        assert len(dispatch._launches) <= 4


def test_a_launch_from_a_graph_capture_is_not_kept(monkeypatch):
    backends.choose(CPU)
    monkeypatch.setattr(backends, "capturing", lambda device: True)
    sd.Dropout()(torch.ones(2, 5))
    assert not dispatch._launches


@pytest.mark.parametrize("route", ["fused", "unfused"])
def test_other_strides_than_described(route):
    def strided(x):
        return torch.stack([x, x], -1)[..., 0] if isinstance(x, torch.Tensor) else x

    conv = example()
    other = ConvCall(*map(strided, conv))._replace(before=DropCall(*map(strided, conv.before)))
    launch = conv.prepare(route)
    torch.testing.assert_close(call(launch, other), call(launch, conv))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_tensors_without_memory_never_reach_a_kernel():
    x, (mask, state, *_) = torch.ones(2, 8), make_mask(BLOCK, 0.5, sd.Key(0), (2, 8))
    launch = prepare(Drop(TensorType.of(x), Prologue(Norm.BATCH, mask=mask)))
    operands = [x, x.clone(), state, torch.ones(8), torch.ones(8)]
    for index, operand in enumerate(operands):
        freed = operand.clone()
        freed.untyped_storage().resize_(0)
        zeros = torch._efficientzerotensor(operand.shape, dtype=operand.dtype)
        for empty in (freed, zeros, FakeTensorMode().from_tensor(operand), operand.to("meta"), None):
            with pytest.raises((ValueError, RuntimeError), match=r"must be|storage|data pointer"):
                launch(*operands[:index], empty, *operands[index + 1 :])


def test_threads_share_a_launch():
    conv = example()
    launch = conv.prepare("fused")
    calls = [conv._replace(before=conv.before._replace(state=torch.tensor([seed, 0, 0]))) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: call(launch, each), calls))
    assert_same(results, [call(launch, each) for each in calls])
    assert not results[0].equal(results[1])


def test_rows_that_are_not_needed_are_skipped_on_the_fused_route_only():
    masked = example({"rows", "shift"})
    conv, dropped = masked._replace(row_mask=None), masked.dropped_rows()
    assert 0 < dropped.sum() < len(dropped)
    assert conv.prepare("fused", needed_rows=masked.row_mask).note == "fused convolution, skips dropped rows"
    skipping = conv.run("fused", needed_rows=masked.row_mask)
    assert_same(skipping[~dropped], conv.run("fused")[~dropped])
    assert skipping[dropped].eq(0).all()
    assert_same(conv.run("unfused", needed_rows=masked.row_mask), conv.run("unfused"))


def test_a_centred_mask_takes_the_unfused_route():
    conv = example(spec=BLOCK._replace(centred=True, count_kept=True))
    assert conv.prepare().note == "PyTorch's convolution: its mask is centred"
    check_conv(conv, None)


def test_an_activation_that_a_backend_lacks_falls_back(monkeypatch):
    monkeypatch.setattr(cpu, "ACTIVATIONS", (Activation.RELU,))
    conv = example()._replace(activation=Activation.SILU)
    assert conv.prepare().note == "PyTorch's convolution: the kernels have no SILU"
    check_conv(conv, None)
    x = channels_last(torch.randn(2, 3, 4, 5))
    launches = {a: prepare(Drop(TensorType.of(x), Prologue(activation=a))) for a in (Activation.RELU, Activation.SILU)}
    assert [(launch.fused, launch.note) for launch in launches.values()] == [
        (True, "cpu mask kernel"),
        (False, "reference mask kernel: the kernels have no SILU"),
    ]
    assert_same(launches[Activation.SILU](x, torch.empty_like(x), None), torch.nn.functional.silu(x))
