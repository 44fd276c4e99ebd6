"""Fused ops, what `select` decides for them, and the operands that a launch takes."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calls import ConvCall, DropCall
from support import BLOCK, CPU, assert_same, make_conv, make_mask
from torch._subclasses import FakeTensorMode

import structdrop_fast as sd
from structdrop_fast._cache import LRUCache
from structdrop_fast._ir.cores import Mean, TensorType
from structdrop_fast._ir.ops import Resize
from structdrop_fast._ir.steps import Normalise, Store
from structdrop_fast._kernels import select, structs
from structdrop_fast._kernels.cpu import library
from structdrop_fast._kernels.select import modes
from structdrop_fast._keys import Mask, MaskSpec

EVERYTHING = {"norm", "relu", "scale", "shift", "rows", "residual", "final relu"}


def example(extras=EVERYTHING, spec=BLOCK):
    return make_conv((4, 16, 8, 8), 16, 3, 1, (1, 1), spec, sd.Key(1), extras)


def prepare(conv, route=None):
    return select.bind(conv.call().schedule(route))


def call(launch, conv):
    return conv.call().launch(launch)[0]


def test_an_op_and_its_schedule_are_frozen_values():
    calls = example().call(), example().call(), example({"norm"}).call()
    assert len({each.op for each in calls}) == len({each.schedule() for each in calls}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        calls[0].op.samples = 1


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"weight": torch.ones(16, 8, 3, 3)}, "the weight"),
        ({"weight": torch.ones(16, 16, 3, 3, device="meta")}, "an argument"),
        ({"x": torch.ones(3, 16, 8, 8)}, "an argument"),
        ({"x": torch.ones(8, 16, 8, 7)}, "a mask"),
        ({"residual": torch.ones(3, 16, 8, 8)}, "an argument"),
        ({"row_mask": Mask.of(MaskSpec.layer("row"), 0.5, (3, 1))}, "a mask"),
    ],
)
def test_tensors_that_do_not_fit_cannot_be_planned(changes, part):
    with pytest.raises(ValueError, match=f"{part} does not fit"):
        example()._replace(**changes).call().schedule()


def test_parts_that_do_not_fit_cannot_be_planned():
    op, store = example(()).call().op, Store(torch.float32)
    window = op.core.window
    for part, changes in [
        ("a size", {"size": (0, 8)}),
        ("the last step", {"epilogue": ()}),
        ("the prologue", {"prologue": (store,)}),
        ("the prologue", {"core": None}),
        ("a norm's groups", {"core": Mean(), "prologue": (Normalise(3, 0.1),)}),
        ("an upsampling", {"inputs": (op.inputs[0]._replace(resize=Resize((3, 8))),)}),
        ("the window", {"core": dataclasses.replace(op.core, window=window._replace(stride=(0, 1)))}),
        ("the weight", {"core": dataclasses.replace(op.core, window=window._replace(taps=(3, 4)))}),
        ("the weight", {"core": dataclasses.replace(op.core, groups=2)}),
    ]:
        with pytest.raises(ValueError, match=f"{part} does not fit"):
            dataclasses.replace(op, **changes).check()


def test_a_library_from_other_sources_is_refused(monkeypatch):
    structs.check_layouts(library.current())
    monkeypatch.setattr(structs, "ACTIVATIONS", [*structs.ACTIVATIONS, "another"])
    with pytest.raises(OSError, match=r"built from other sources.*another"):
        structs.check_layouts(library.current())


@pytest.mark.parametrize("route", ["fused", "unfused"])
def test_a_launch_decides_nothing_again(route):
    conv = example()
    launch = prepare(conv, route)
    expected = call(launch, conv)
    with sd.use_backend("reference"), sd.use_route("unfused"), torch.autocast("cpu"):
        assert_same(call(launch, conv), expected)


def test_modes_tell_apart_all_that_planning_reads(monkeypatch):
    seen = [modes(CPU)]
    for context in (sd.use_backend("reference"), sd.use_route("fused")):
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
    prepared, bind = [], select.bind_mask
    monkeypatch.setattr(select, "bind_mask", lambda *arguments: prepared.append(arguments) or bind(*arguments))
    monkeypatch.setattr(select, "_launches", LRUCache(4))
    layer = sd.Dropout()
    for _ in range(3):
        layer(torch.ones(2, 5))
    assert len(prepared) == 1
    for length in range(6, 20):
        layer(torch.ones(2, length))
        assert len(select._launches) <= 4


def test_a_launch_from_a_graph_capture_is_not_kept(monkeypatch):
    select.target_of(CPU)
    monkeypatch.setattr(select, "capturing", lambda device: True)
    sd.Dropout()(torch.ones(2, 5))
    assert not select._launches


@pytest.mark.parametrize("route", ["fused", "unfused"])
def test_other_strides_than_described(route):
    def strided(x):
        return torch.stack([x, x], -1)[..., 0] if isinstance(x, torch.Tensor) else x

    conv = example()
    other = ConvCall(*map(strided, conv))._replace(before=DropCall(*map(strided, conv.before)))
    launch = prepare(conv, route)
    torch.testing.assert_close(call(launch, other), call(launch, conv))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_tensors_without_memory_never_reach_a_kernel():
    x, (mask, state, *_) = torch.ones(2, 8), make_mask(BLOCK, 0.5, sd.Key(0), (2, 8))
    launch, operands = select.bind_mask(TensorType.of(x), mask), [x, x.clone(), state]
    for index, operand in enumerate(operands):
        freed = operand.clone()
        freed.untyped_storage().resize_(0)
        zeros = torch._efficientzerotensor(operand.shape, dtype=operand.dtype)
        for empty in (freed, zeros, FakeTensorMode().from_tensor(operand), operand.to("meta"), None):
            with pytest.raises((ValueError, RuntimeError), match=r"must be|storage|data pointer"):
                launch(*operands[:index], empty, *operands[index + 1 :])


def test_threads_share_a_launch():
    conv = example()
    launch = prepare(conv, "fused")
    calls = [conv._replace(before=conv.before._replace(state=torch.tensor([seed, 0, 0]))) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: call(launch, each), calls))
    assert_same(results, [call(launch, each) for each in calls])
    assert not results[0].equal(results[1])


def test_rows_that_are_not_needed_are_skipped_on_the_fused_route_only():
    masked = example({"rows", "shift"})
    conv, dropped = masked._replace(row_mask=None), masked.dropped_rows()
    assert 0 < dropped.sum() < len(dropped)
    assert "skips dropped rows" in conv.call(live=masked.row_mask).schedule("fused").notes[0]
    assert_same(conv.run("fused", live=masked.row_mask)[~dropped], conv.run("fused")[~dropped])
    assert_same(conv.run("unfused", live=masked.row_mask), conv.run("unfused"))


def test_a_centred_mask_takes_the_unfused_route():
    conv = example((), BLOCK._replace(centred=True, count_kept=True)).call()
    assert conv.schedule(alone=True).algorithm == "unfused"
    torch.testing.assert_close(conv.run(alone=True), conv.expected(torch.float32))


@pytest.mark.parametrize(
    ("masks", "side", "p", "skips"),
    [
        ("shared", 4, 0.5, True),
        ("independent", 24, 0.5, True),
        ("independent", 4, 0.5, False),
        ("shared", 4, 0.01, False),
    ],
)
def test_the_plan_says_when_the_cpu_kernel_skips_channels(masks, side, p, skips):
    model = sd.DropConv2d(64, 8, 3, padding=1, dropout=sd.DropChannel2d(p)).eval()
    with sd.use_backend("cpu"), sd.use_route("fused"):
        plan = sd.MonteCarlo(model, 2, masks=masks).explain(torch.randn(6, 64, side, side))
    assert ("skips dropped channels" in plan) == skips
