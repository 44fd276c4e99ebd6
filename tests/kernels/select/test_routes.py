"""The choice between the fused and the unfused convolution, with a fake clock and made-up routes."""

import dataclasses
import json
import math
import threading
from pathlib import Path

import pytest
import torch
from calls import ConvCall, DropCall

import structdrop_fast as sd
from structdrop_fast._kernels import dispatch, route_cache, timing, trials
from structdrop_fast._kernels.descriptions import INPUT_GRADIENT
from structdrop_fast._kernels.pins import pinned, use_route
from structdrop_fast._keys import Mask, MaskSpec
from structdrop_fast.reference import _masks

CPU = torch.device("cpu")
RIGHT = torch.arange(12.0)


class Bench:
    """Two routes that advance a clock by their cost."""

    def __init__(self):
        self.now, self.trials, self.calls = 0.0, 0, []
        self.costs = {"unfused": 2e-3, "fused": 1e-3}
        self.results = {"unfused": RIGHT, "fused": RIGHT}
        self.machine = {"device": "one card", "torch": "1"}

    def run(self, name):
        self.now += self.costs[name] + (0 if name in self.calls else 5 * (name == "fused"))  # it compiles at first
        self.calls.append(name)
        if isinstance(self.results[name], Exception):
            raise self.results[name]
        return self.results[name]

    def trial(self):
        self.trials += 1
        return timing.Trial({name: lambda name=name: self.run(name) for name in self.costs}, RIGHT, RIGHT.dtype, 1e-3)

    def choose(self, kind="a kind"):
        return timing.choose(CPU, kind, self.trial)

    def choose_in_new_process(self):
        timing._choices.clear()
        return self.choose()


@pytest.fixture(autouse=True)
def bench(monkeypatch, tmp_path):
    bench = Bench()
    monkeypatch.setenv("STRUCTDROP_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("STRUCTDROP_ROUTE", raising=False)
    monkeypatch.setattr(timing, "_choices", {})
    monkeypatch.setattr(timing, "perf_counter", lambda: bench.now)
    monkeypatch.setattr(route_cache, "machine", lambda device: bench.machine)
    return bench


def entries():
    return list(route_cache.folder().glob("*"))


@pytest.mark.parametrize("cost", [1e-6, 1e-3, 3.0])
@pytest.mark.parametrize("faster", ["fused", "unfused"])
def test_the_faster_route_wins_and_is_measured_once(bench, faster, cost):
    bench.costs = {name: cost if name == faster else 1.1 * cost for name in bench.costs}
    assert bench.choose() == (faster, f"the {faster} route measured faster")
    calls = len(bench.calls)
    assert calls <= (4 if cost > 1 else 124)
    assert bench.choose().route == bench.choose_in_new_process().route == faster
    assert (bench.trials, len(bench.calls)) == (1, calls)
    bench.choose("another kind")
    assert (bench.trials, len(entries())) == (2, 2)


@pytest.mark.parametrize("broken", ["fused", "unfused"])
@pytest.mark.parametrize(
    ("result", "words"),
    [
        (RuntimeError("no\nkernel image"), r"failed to launch \(RuntimeError: no kernel image\)"),
        (RIGHT + (RIGHT == 3) * 0.02, "disagrees"),
        (RIGHT.where(RIGHT != 0, math.nan), "disagrees"),
        (RIGHT[None], "disagrees"),
        (RIGHT.double(), "disagrees"),
    ],
    ids=["raises", "one value", "nan", "shape", "dtype"],
)
def test_a_broken_route_is_dropped_with_one_warning(bench, broken, result, words):
    bench.costs[broken], bench.results[broken] = 1e-6, result
    with pytest.warns(UserWarning, match=f"drops the {broken} route on cpu: it {words}.*a kind") as caught:
        chosen = {bench.choose().route for _ in range(2)}
    assert chosen == set(bench.costs) - {broken}
    assert len(caught) == 1
    assert entries() == []


def test_rounding_is_no_disagreement(bench):
    bench.results["fused"] = RIGHT + 0.01
    assert bench.choose().route == "fused"


def test_with_both_routes_broken_pytorch_is_left(bench):
    bench.results = dict.fromkeys(bench.costs, RuntimeError("broken"))
    with pytest.warns(UserWarning, match="drops the") as caught:
        assert bench.choose().route == "unfused"
    assert len(caught) == 2


def test_a_lack_of_memory_blames_no_route(bench):
    bench.results["fused"] = torch.OutOfMemoryError()
    assert bench.choose() == bench.choose() == ("unfused", "there was no memory to measure the routes in")
    assert (bench.trials, entries()) == (1, [])


def test_nothing_is_measured_during_a_capture(bench, monkeypatch):
    capturing = True
    monkeypatch.setattr(timing, "capturing", lambda device: capturing)
    assert (bench.choose().route, bench.trials) == ("unfused", 0)
    capturing = False
    assert bench.choose().route == "fused"
    capturing = True
    assert (bench.choose().route, bench.choose_in_new_process().route, bench.trials) == ("fused", "fused", 1)


@pytest.mark.parametrize("flag", ["torch", "cudnn"])
def test_deterministic_mode_takes_a_fixed_route(bench, monkeypatch, flag):
    assert bench.choose().route == "fused"
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", flag == "cudnn")
    torch.use_deterministic_algorithms(flag == "torch")
    try:
        assert bench.choose() == bench.choose("another kind") == ("unfused", "deterministic mode is on")
        with use_route("fused"):
            assert bench.choose().route == "fused"
    finally:
        torch.use_deterministic_algorithms(False)
    assert bench.trials == 1


def test_the_innermost_pin_wins_and_nothing_is_measured(bench, monkeypatch):
    monkeypatch.setenv("STRUCTDROP_ROUTE", "unfused")
    assert bench.choose().route == "unfused"
    with use_route("fused"):
        with use_route("unfused"):
            assert bench.choose().route == "unfused"
        assert bench.choose() == ("fused", "the route is pinned to fused")
    assert bench.trials == 0
    monkeypatch.setenv("STRUCTDROP_ROUTE", "")
    assert pinned() is None


def test_a_wrong_pin_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"route must be one of .* got 'fast'"), use_route("fast"):
        pass
    monkeypatch.setenv("STRUCTDROP_ROUTE", "cudnn")
    with pytest.raises(ValueError, match=r"STRUCTDROP_ROUTE must be one of .* got 'cudnn'"):
        pinned()


def test_a_pin_overrides_the_cpus_rule(monkeypatch):
    monkeypatch.setattr(dispatch.cpu_plan, "unprofitable", lambda conv: "it is slow")
    conv = ConvCall(torch.ones(1, 8, 5, 5), torch.ones(8, 8, 3, 3))
    with sd.use_backend("cpu"):
        assert conv.prepare().note == "PyTorch's convolution: it is slow"
        with use_route("fused"):
            assert conv.prepare().note == "fused convolution"
            assert conv._replace(weight=torch.ones(8, 8, 5, 5)).prepare().note.endswith(": its kernel is 5x5")
        with use_route("unfused"):
            assert conv.prepare().note == "PyTorch's convolution: the route is pinned to unfused"


def test_threads_share_one_trial(bench):
    chosen = []
    threads = [threading.Thread(target=lambda: chosen.append(bench.choose().route)) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (chosen, bench.trials) == (["fused"] * 8, 1)


@pytest.mark.parametrize("change", ["device", "torch", "format"])
def test_another_device_version_or_format_is_measured_again(bench, monkeypatch, change):
    bench.choose()
    if change == "format":
        monkeypatch.setattr(route_cache, "FORMAT", route_cache.FORMAT + 1)
    else:
        bench.machine[change] = "another"
    bench.choose_in_new_process()
    assert (bench.trials, len(entries())) == (2, 2)


@pytest.mark.parametrize("damage", [b"", b'{"route": "fu', b"\xff\xfe\xfd", b"[]", {"route": ["fast"]}, {"kind": "b"}])
def test_a_damaged_entry_is_replaced(bench, damage):
    bench.choose()
    (entry,) = entries()
    entry.write_bytes(
        json.dumps(json.loads(entry.read_text()) | damage).encode() if isinstance(damage, dict) else damage
    )
    assert [bench.choose_in_new_process().route for _ in range(2)] == ["fused"] * 2
    assert (bench.trials, entries()) == (2, [entry])


@pytest.mark.parametrize("step", ["mkdir", "open", "replace"])
def test_a_cache_that_cannot_be_written_is_done_without(bench, monkeypatch, step):
    def refuse(*arguments, **options):
        raise PermissionError("read-only")

    monkeypatch.setattr(Path, step, refuse)
    assert bench.choose().route == bench.choose().route == "fused"
    assert (bench.trials, entries()) == (1, [])


def test_a_reader_never_sees_half_an_entry():
    def write(route):
        for _ in range(100):
            route_cache.store(CPU, "a kind", route, {})

    write("fused")
    writers = [threading.Thread(target=write, args=(route,)) for route in ("fused", "unfused")]
    for writer in writers:
        writer.start()
    seen = {route_cache.load(CPU, "a kind") for _ in range(300)}
    for writer in writers:
        writer.join()
    assert None not in seen
    assert len(entries()) == 1


def test_where_the_cache_lies(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert route_cache.folder() == tmp_path / "routes"
    monkeypatch.delenv("STRUCTDROP_CACHE_DIR")
    assert route_cache.folder() == tmp_path / "xdg/structdrop_fast/routes"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert route_cache.folder() == tmp_path / "home/.cache/structdrop_fast/routes"


def make_conv(examples, samples=1, p=0.1, spec=MaskSpec("block", 2, 3), channels=64):  # noqa: B008
    """A call whose maps take no memory."""
    x = torch.zeros(()).expand(examples, channels, 32, 32)
    rows = Mask.of(MaskSpec.layer("batch"), 1.0, (examples, 1), samples)
    weight, mask = torch.zeros(channels, channels, 1, 1), Mask.of(spec, p, x.shape, samples)
    return ConvCall(x, weight, before=DropCall(mask), row_mask=rows, residual=x).description()


def kind(conv, **changes):
    return trials.kind_of(dataclasses.replace(conv, **changes), "triton")


def test_a_new_batch_size_or_rate_is_seldom_a_new_kind():
    assert len({kind(make_conv(examples)) for examples in range(1, 3000)}) == 5
    assert len({kind(make_conv(8, p=p)) for p in (0.01, 0.1, 0.5)}) == 1
    conv = make_conv(8)
    others = [make_conv(4, 2), make_conv(8, spec=MaskSpec("channel")), make_conv(8, channels=32)]
    kinds = [kind(conv), kind(conv, job=INPUT_GRADIENT), kind(conv, autocast=torch.float16), *map(kind, others)]
    assert len(set(kinds)) == 6


@pytest.mark.parametrize(("examples", "samples"), [(1, 1), (3, 5), (1, 1000), (1000, 1), (256, 30)])
def test_a_trial_is_small_of_the_same_kind_and_never_all_dropped(monkeypatch, examples, samples):
    monkeypatch.setattr(trials, "SATURATING_VALUES", 1 << 17)
    conv = make_conv(examples, samples, p=1.0, channels=8)
    before = torch.get_rng_state()
    made, x, _, operands = trials.made_up(conv)
    assert torch.equal(torch.get_rng_state(), before)
    assert kind(made) == kind(conv)
    assert made.shape[0] == min(examples * samples, 16)
    assert not _masks.dropped_cells(made.epilogue.row_mask, operands.state)[0].any()
    assert 0.4 < _masks.drop(x, made.prologue, operands).ne(0).float().mean() < 0.9
