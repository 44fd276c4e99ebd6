"""The choice among an op's schedules, with a fake clock and made-up kernels."""

import json
import math
import threading
from pathlib import Path

import pytest
import torch
from calls import ConvCall, DropCall

import structdrop_fast as sd
from structdrop_fast._ir.ops import Pipeline
from structdrop_fast._kernels import autotune, autotune_cache, autotune_case, select
from structdrop_fast._kernels.target import Schedule
from structdrop_fast._keys import Mask, MaskSpec
from structdrop_fast.reference import _masks

CPU = torch.device("cpu")
RIGHT = torch.arange(12.0)
NAMES = INTERPRETED, SPECIALISED, FUSED = "unfused on cuda", "unfused on triton", "fused on triton"


def conv_op(examples=2, p=0.1, side=4, site=0):
    x = torch.zeros(()).expand(examples, 8, side, side)
    rows, mask = (Mask.of(spec, p, x.shape, 1, site) for spec in (MaskSpec.layer("row"), MaskSpec("element")))
    return ConvCall(x, torch.zeros(8, 8, 1, 1), before=DropCall(mask), row_mask=rows).call().op


class Bench:
    """Three schedules that advance a clock by their cost."""

    def __init__(self):
        self.now, self.calls = 0.0, []
        self.costs = {INTERPRETED: 3e-3, SPECIALISED: 2e-3, FUSED: 1e-3}
        self.results = dict.fromkeys(NAMES, RIGHT)
        self.machine = {"device": "one card", "torch": "1"}

    def bind(self, schedule):
        def kernel(tensors, context):
            self.now += self.costs[name] + (0 if name in self.calls else 5 * (name == FUSED))  # it compiles at first
            self.calls.append(name)
            if isinstance(self.results[name], BaseException):
                raise self.results[name]
            return [self.results[name]]

        name = autotune._name(schedule)
        return kernel

    def plan(self, **changes):
        pipeline, parts = Pipeline.of(conv_op(**changes)), [name.split(" on ") for name in NAMES]
        return autotune.choose(*[Schedule(on, pipeline, (autotune.UNTIMED,), None, how) for how, on in parts])

    def choose(self, **changes):
        """The name of the schedule after autotuning. `self.calls` are those that it made."""
        self.calls = []
        autotune.Meter([self.plan(**changes)]).tune(self.bind)
        return autotune._name(self.plan(**changes))

    def choose_in_new_process(self):
        autotune._choices.clear()
        return self.choose()

    def calls_until_earned(self, **changes):
        meter = autotune.Meter([self.plan(**changes)] * 3)
        return next((calls for calls in range(1, 100_000) if meter.earned()), math.inf)


@pytest.fixture(autouse=True)
def bench(monkeypatch, tmp_path):
    bench = Bench()
    monkeypatch.setenv("STRUCTDROP_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("STRUCTDROP_ROUTE", raising=False)
    monkeypatch.setattr(autotune, "_choices", {})
    monkeypatch.setattr(autotune, "_compile", lambda schedules, bind: None)
    monkeypatch.setattr(autotune_case, "perf_counter", lambda: bench.now)
    monkeypatch.setattr(autotune_cache, "machine", lambda device: bench.machine)
    return bench


def entries():
    return list(autotune_cache.folder().glob("*"))


def test_a_shape_earns_autotuning_by_running_for_as_long_as_compiling_would_take(bench, monkeypatch):
    monkeypatch.setattr(autotune_case, "estimate", lambda op: 1 / 256)
    assert (autotune._name(bench.plan()), bench.calls_until_earned()) == (INTERPRETED, 103)  # 1.2 s
    assert bench.calls == []
    bench.choose()
    assert bench.calls_until_earned() == math.inf
    autotune._choices.clear()
    assert bench.calls_until_earned() == 9  # the cache has it, so its kernels have been compiled
    monkeypatch.setattr(autotune_case, "estimate", lambda op: 100)
    assert bench.calls_until_earned() == 2  # a shape that never comes again gains nothing


def test_the_variable_moves_autotuning_to_the_first_call_or_ends_it(bench, monkeypatch):
    monkeypatch.setenv("STRUCTDROP_AUTOTUNE", "now")
    assert bench.calls_until_earned() == 1
    monkeypatch.setenv("STRUCTDROP_AUTOTUNE", "never")
    assert (bench.choose(), bench.plan().notes, bench.calls) == (INTERPRETED, ("autotuning is off",), [])
    monkeypatch.setenv("STRUCTDROP_AUTOTUNE", "1")
    with pytest.raises(ValueError, match=r"STRUCTDROP_AUTOTUNE must be one of .* got '1'"):
        bench.plan()


@pytest.mark.parametrize("cost", [1e-6, 3.0])
@pytest.mark.parametrize("fastest", NAMES)
def test_the_fastest_wins_and_is_measured_once(bench, fastest, cost):
    bench.costs = {name: cost if name == fastest else 1.1 * cost for name in NAMES}
    assert (bench.choose(), bench.plan().notes) == (fastest, ("it measured faster",))
    assert len(bench.calls) == (6 if cost > 1 else 15)
    assert (bench.choose(), bench.calls, bench.choose_in_new_process(), bench.calls) == (fastest, [], fastest, [])


def test_a_choice_serves_other_sites_and_near_rates_but_no_other_size(bench):
    """Another size has other tiles, and so kernels that have been neither checked nor timed."""
    bench.choose()
    assert autotune._name(bench.plan(site=7, p=0.05)) == FUSED
    assert all(bench.plan(**change).rivals for change in ({"examples": 3}, {"side": 5}, {"p": 0.5}))


def test_the_first_row_is_not_dropped_and_nothing_is_drawn():
    op, before = conv_op(examples=1, p=0.9), torch.get_rng_state()
    assert not _masks.dropped_cells(op.row_mask, autotune_case._state(op)).any()
    assert all(x.std() > 0.1 for x in autotune_case.random_inputs(Pipeline.of(op)))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (RuntimeError("no\nkernel image"), "RuntimeError: no kernel image"),
        (RIGHT + (RIGHT == 3) * 0.02, "disagrees"),
        (RIGHT.where(RIGHT != 0, math.nan), "disagrees"),
        (RIGHT[None], "disagrees"),
        (RIGHT.double(), "disagrees"),
    ],
    ids=["raises", "one value", "nan", "shape", "dtype"],
)
def test_a_broken_schedule_raises_in_strict_mode_and_else_is_dropped(bench, monkeypatch, result, words):
    bench.results[FUSED] = result
    with pytest.raises((RuntimeError, ValueError)):
        bench.choose()
    monkeypatch.delenv("STRUCTDROP_STRICT")
    with pytest.warns(UserWarning, match=f"as fused on triton on cpu: .*{words}") as caught:
        assert bench.choose() == bench.choose() == SPECIALISED
    assert (len(caught), entries()) == (1, [])


def test_rounding_is_no_disagreement(bench):
    bench.results[FUSED] = RIGHT + 0.002
    assert bench.choose() == FUSED


def test_without_memory_to_time_in_the_kernel_with_fewer_instructions_wins(bench):
    bench.results[FUSED] = torch.OutOfMemoryError()
    assert (bench.choose(), bench.plan().notes) == (SPECIALISED, ("there was no memory to time ours in",))
    assert entries() == []


def test_an_attempt_that_breaks_cuda_is_not_repeated(bench, monkeypatch):
    def wait(device):
        if FUSED in bench.calls:
            raise bench.results[FUSED]

    bench.results[FUSED] = RuntimeError("CUDA error: an illegal memory access was encountered")
    monkeypatch.setattr(autotune, "_wait", wait)
    with pytest.raises(RuntimeError, match="broke CUDA; the next run will leave that op out"):
        bench.choose()
    assert (bench.choose_in_new_process(), bench.calls) == (INTERPRETED, [])
    assert bench.plan().notes == ("an earlier autotuning of it did not finish",)


def test_an_interrupted_attempt_is_repeated(bench):
    bench.results[FUSED] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        bench.choose()
    bench.results[FUSED] = RIGHT
    assert bench.choose_in_new_process() == FUSED


def test_a_layer_is_not_autotuned_in_a_graphs_warm_up_or_capture(bench, monkeypatch):
    monkeypatch.setenv("STRUCTDROP_AUTOTUNE", "now")
    launch, default_stream = autotune.for_layer(bench.plan(), bench.bind, bench.bind), [True, False]
    monkeypatch.setattr(autotune, "_on_default_stream", lambda device: default_stream.pop())
    launch([], None)
    assert bench.calls == [INTERPRETED]
    launch([], None)
    bench.calls.clear()
    launch([], None)
    assert bench.calls == [FUSED]


@pytest.mark.parametrize("flag", ["torch", "cudnn"])
def test_deterministic_mode_keeps_to_the_rule(bench, monkeypatch, flag):
    assert bench.choose() == FUSED
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", flag == "cudnn")
    torch.use_deterministic_algorithms(flag == "torch")
    try:
        assert (bench.choose(), bench.plan().notes, bench.calls) == (INTERPRETED, ("deterministic mode is on",), [])
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_innermost_forced_algorithm_wins_and_a_wrong_one_is_named(monkeypatch):
    monkeypatch.setenv("STRUCTDROP_ROUTE", "unfused")
    with sd.use_route("unfused"), sd.use_route("fused"):
        assert select.forced_algorithm() == "fused"
    assert select.forced_algorithm() == "unfused"
    with pytest.raises(ValueError, match=r"route must be one of .* got 'fast'"):
        sd.use_route("fast")
    monkeypatch.setenv("STRUCTDROP_ROUTE", "cudnn")
    with pytest.raises(ValueError, match=r"STRUCTDROP_ROUTE must be one of .* got 'cudnn'"):
        select.forced_algorithm()


def test_a_forced_algorithm_overrides_the_cpus_rule(monkeypatch):
    monkeypatch.setattr(select.load("cpu"), "is_slower", lambda pipeline: "it is slow")
    call = ConvCall(torch.ones(1, 8, 5, 5), torch.ones(8, 8, 3, 3)).call()
    assert call.schedule(alone=True).notes == ("PyTorch's convolution: it is slow",)
    assert call.schedule("fused", alone=True).algorithm == "fused"


def test_threads_share_one_measurement(bench):
    threads = [threading.Thread(target=autotune.Meter([bench.plan()]).tune, args=(bench.bind,)) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(bench.calls) == 15


@pytest.mark.parametrize("change", ["device", "torch", "format"])
def test_another_device_version_or_format_is_measured_again(bench, monkeypatch, change):
    bench.choose()
    if change == "format":
        monkeypatch.setattr(autotune_cache, "FORMAT", autotune_cache.FORMAT + 1)
    else:
        bench.machine[change] = "another"
    bench.choose_in_new_process()
    assert (len(bench.calls), len(entries())) == (15, 2)


@pytest.mark.parametrize(
    "damage", [b"", b'{"choice": "fu', b"\xff\xfe\xfd", b"[]", {"choice": ["fast"]}, {"choice": "fast"}, {"kind": "b"}]
)
def test_a_damaged_entry_is_replaced(bench, damage):
    bench.choose()
    (entry,) = entries()
    entry.write_bytes(
        json.dumps(json.loads(entry.read_text()) | damage).encode() if isinstance(damage, dict) else damage
    )
    assert [(bench.choose_in_new_process(), len(bench.calls)) for _ in range(2)] == [(FUSED, 15), (FUSED, 0)]
    assert entries() == [entry]


@pytest.mark.parametrize("step", ["mkdir", "open", "replace"])
def test_a_cache_that_cannot_be_written_is_done_without(bench, monkeypatch, step):
    def refuse(*arguments, **options):
        raise PermissionError("read-only")

    monkeypatch.setattr(Path, step, refuse)
    assert (bench.choose(), bench.choose(), bench.calls, entries()) == (FUSED, FUSED, [], [])


def test_a_reader_never_sees_half_an_entry():
    def write(choice):
        for _ in range(100):
            autotune_cache.store(CPU, "a kind", choice, {})

    write("fused")
    writers = [threading.Thread(target=write, args=(choice,)) for choice in ("fused", "unfused")]
    for writer in writers:
        writer.start()
    seen = {autotune_cache.load(CPU, "a kind") for _ in range(300)}
    for writer in writers:
        writer.join()
    assert None not in seen
    assert len(entries()) == 1


def test_where_the_cache_lies(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert autotune_cache.folder() == tmp_path / "routes"
    monkeypatch.delenv("STRUCTDROP_CACHE_DIR")
    assert autotune_cache.folder() == tmp_path / "xdg/structdrop_fast/routes"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert autotune_cache.folder() == tmp_path / "home/.cache/structdrop_fast/routes"
