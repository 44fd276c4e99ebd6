"""The logic of graph replay, on the CPU. The stand-in recorder keeps a graph's rule: the same memory every time."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
from support import assert_same, randomise_norms

import structdrop_fast as sd
from structdrop_fast import _tree
from structdrop_fast._compiler.plan import Plan
from structdrop_fast._compiler.program import Run
from structdrop_fast.mc import _engine
from structdrop_fast.mc._dataset.stores import Store
from structdrop_fast.mc._dataset.upload import Uploader
from structdrop_fast.mc._runtime import graphs as _graphs


class StandIn:
    recorded = replayed = 0

    def __init__(self, device):
        pass

    serves = staticmethod(lambda device: True)
    turn = wait = staticmethod(contextlib.nullcontext)

    def record(self, work):
        def tensors(result):
            return _tree.leaves(list(result.values.values()) if isinstance(result, Run) else result, torch.Tensor)

        def replay():
            StandIn.replayed += 1
            for old, new in zip(tensors(result), tensors(work()), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        StandIn.recorded += 1
        result = work()
        return replay, result


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setattr(_graphs, "Recorder", StandIn)
    StandIn.recorded = StandIn.replayed = 0
    with sd.use_route("unfused"):  # like the GPU's kernels, it is made of torch's operations
        yield


@pytest.fixture
def model():
    return randomise_norms(sd.models.preact_resnet(18, 4, dropout="block", width=4))


def eager(mc, x, **options):
    return sd.MonteCarlo(mc.model, mc.samples, seed=mc.seed, chunk_size=2, cuda_graphs=False).sample(x, **options)


def test_a_repeated_shape_is_replayed_with_its_own_input_key_and_weights(model):
    mc, x = sd.MonteCarlo(model, 5, seed=0, chunk_size=2), torch.randn(2, 3, 8, 8)
    mc.sample(x)
    assert "captured once this shape repeats" in mc.explain(x)
    for mc.seed in (1, 2**64 - 1):
        x = torch.randn_like(x)
        model.stem.weight.data.neg_()
        assert_same(mc.sample(x, first_example=7), eager(mc, x, first_example=7))
    assert (StandIn.recorded, StandIn.replayed) == (3, 8)  # the shared steps, and chunks of 2 and of 1
    assert "CUDA graph: replayed" in mc.explain(x)
    mc.seed = None
    assert not torch.equal(mc.sample(x), mc.sample(x))


def test_a_prediction_is_one_graph_and_a_later_replay_leaves_it_alone(model):
    mc, plain = (sd.MonteCarlo(model, 5, chunk_size=2, cuda_graphs=on) for on in (True, False))
    results = []
    for mc.seed, first in [(0, 0), (2**64 - 1, 7), (2, 7), (3, 0)]:
        x, plain.seed = torch.randn(2, 3, 8, 8), mc.seed
        model.stem.weight.data.neg_()
        results.append((mc(x, first_example=first), plain(x, first_example=first)))
    assert (StandIn.recorded, StandIn.replayed) == (1, 3)
    assert "CUDA graph: replayed" in mc.explain(x)
    mc.task = plain.task = "regression"
    results += [(mc(x), plain(x)) for _ in range(2)]
    assert StandIn.recorded == 2
    for actual, expected in results:
        assert_same(vars(actual), vars(expected))


def test_very_many_chunks_share_one_graph(monkeypatch):
    monkeypatch.setattr(_engine, "MOST_CHUNKS", 2)
    mc, x = sd.MonteCarlo(sd.Dropout(), 6, seed=0, chunk_size=2), torch.ones(4, 9)
    assert_same(vars(mc(x)), vars(mc(x)))
    assert (StandIn.recorded, StandIn.replayed) == (2, 4)


def test_predict_loads_the_next_batch_before_it_waits_for_this_one(monkeypatch):
    def uploader(self, batches, device, make=Uploader.__init__):
        make(self, batches, device)
        self._stream, self._move = "a stream", lambda x: x

    def loader(fails=False):
        for number in range(3):
            events.append("load")
            yield torch.full((2, 4), 1 / (2 - number) if fails else 1.0)

    monkeypatch.setattr(Uploader, "__init__", uploader)
    monkeypatch.setattr(Store, "append", lambda *args, add=Store.append: events.append("keep") or add(*args))
    mc, events = sd.MonteCarlo(sd.Dropout(), 2, seed=0), []
    assert_same(vars(mc.predict(loader(), progress=False)), vars(mc(torch.ones(6, 4))))
    assert events == ["load", "load", "keep", "load", "keep", "keep"]
    events.clear()
    with pytest.raises(ZeroDivisionError):
        mc.predict(loader(fails=True), progress=False)
    assert events.count("keep") == 2
    events.clear()
    mc.predict(loader(), callback=lambda *_: events.append("call"), progress=False)
    assert events == ["load", "call"] * 3


def test_a_replay_keeps_to_its_own_strata():
    mc, x = sd.MonteCarlo(sd.Dropout(), 2, seed=0, chunk_size=2), torch.ones(4, 9)
    for mc.stratified, mc.samples in [(False, 4), (True, 4), (True, 6)]:
        expected = sd.MonteCarlo(mc.model, mc.samples, seed=0, stratified=mc.stratified, cuda_graphs=False).sample(x)
        for _ in range(2):
            assert_same(mc.sample(x), expected)
        assert "CUDA graph: replayed" in mc.explain(x)


def test_moved_weights_and_new_shapes_are_not_replayed(model):
    mc, x = sd.MonteCarlo(model, 2, seed=0), torch.randn(2, 3, 8, 8)
    mc(x), mc(x)
    replayed = StandIn.replayed
    mc(x[:1])
    model.stem.weight.data = -model.stem.weight.data
    assert_same(mc.sample(x), eager(mc, x))
    assert StandIn.replayed == replayed > 0


@pytest.mark.parametrize("method", ["__call__", "sample"])
def test_a_graph_keeps_the_programs_whose_memory_it_reads(method):
    mc, x = sd.MonteCarlo(sd.Dropout(), 3, seed=0, chunk_size=2), torch.ones(4, 9)
    getattr(mc, method)(x), getattr(mc, method)(x)
    (recording,) = mc._engine.graphs._recordings.values()
    plan = recording.plan
    programs = [weakref.ref(plan.program(size)) for size in (2, 1)]
    for size in range(3, 40):  # as many as examples that stop one by one can ask for
        plan.program(size)
    gc.collect()
    assert all(program() not in (None, plan.program(size)) for program, size in zip(programs, (2, 1), strict=True))


def test_a_failed_capture_raises_in_strict_mode_and_else_is_tried_three_times(monkeypatch):
    monkeypatch.setattr(StandIn, "record", failing := mock.Mock(side_effect=ZeroDivisionError))
    mc, x = sd.MonteCarlo(sd.Dropout(), 2, seed=0), torch.ones(4, 9)
    expected = vars(mc(x))
    with pytest.raises(ZeroDivisionError):
        mc(x)
    monkeypatch.delenv("STRUCTDROP_STRICT")
    for _ in range(150):
        assert_same(vars(mc(x)), expected)
    assert failing.call_count == 1 + 3
    assert "plain passes" not in mc.explain(x)


@pytest.mark.parametrize(("shapes", "most"), [(8, 8), (16, 16), (None, 19)], ids=["8", "16", "each twice"])
def test_a_thousand_calls_capture_under_twenty_times_into_one_pool(shapes, most):
    graphs, plan, recorders = _graphs.Graphs(), mock.Mock(devices={torch.device("cpu")}), []

    def make(sizes, recorder):
        recorders.append(recorder)
        return mock.Mock(recorder=recorder)

    for call in range(1000):
        name = call % shapes if shapes else call // 2, None
        with graphs.reserved(name, plan, make) as recording:
            if recording is None:
                graphs.note(name, [])
    assert 0 < len(recorders) <= most
    assert len(set(recorders)) == 1


def test_shapes_take_turns_in_one_pool_and_a_suspended_call_keeps_it():
    mc, xs = sd.MonteCarlo(sd.Dropout(), 4, seed=0, chunk_size=2), [torch.randn(n, 9) for n in range(1, 5)]
    for x in xs * 3:
        assert_same(mc.sample(x), eager(mc, x))
    assert StandIn.recorded == 2 * len(xs)
    samples = mc.iter_samples(xs[0])
    first, replayed = next(samples), StandIn.replayed
    assert_same(mc.sample(xs[1]), eager(mc, xs[1]))
    assert StandIn.replayed == replayed  # a replay would have overwritten the shared values of `samples`
    assert_same(torch.stack([first, *samples]), eager(mc, xs[0]))


def test_a_capture_that_runs_out_of_memory_backs_off(monkeypatch):
    monkeypatch.setattr(StandIn, "record", failing := mock.Mock(side_effect=torch.OutOfMemoryError))
    mc, x = sd.MonteCarlo(sd.Dropout(), 2, seed=0), torch.ones(4, 9)
    for _ in range(1000):
        mc(x)
    assert failing.call_count == 5  # at calls 2, 66, 194, 450 and 962


def test_a_users_graph_keeps_what_it_reads_but_not_the_model(monkeypatch):
    model = randomise_norms(torch.nn.Sequential(sd.Dropout(), torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8)))
    mc, x = sd.MonteCarlo(model, 2, seed=0, cuda_graphs=False), torch.ones(2, 8, 3, 3)
    monkeypatch.setattr(_graphs, "_read_by_other_graphs", {})
    mc(x)
    monkeypatch.setattr(_engine, "capturing", lambda device: True)
    plan = mc._engine.begin(model, ((x,), {}), *mc._options()[1:3], None).plan
    tensors, draws = list(map(weakref.ref, plan.stored.values())), weakref.ref(*plan.program(2).draws.values())
    del mc, model, plan
    gc.collect()
    assert draws() is not None
    assert [tensor()[0].item() for tensor in tensors if tensor() is not None] == [pytest.approx(1e-5)]  # the norm's eps


def test_chunks_halve_for_good_when_a_launch_is_refused(monkeypatch):
    def chunks(plan, start, first, count, right=Plan.chunks):
        counts.append(count)
        if count > 2:
            raise RuntimeError("CUDA error: invalid configuration argument")
        return right(plan, start, first, count)

    mc, x, counts = sd.MonteCarlo(sd.Dropout(), 8, seed=0, cuda_graphs=False), torch.ones(4, 9), []
    expected = eager(mc, x)
    monkeypatch.setattr(Plan, "chunks", chunks)
    assert_same([mc.sample(x), mc.sample(x)], [expected] * 2)
    assert counts == [8, 4, *[2] * 8]


def test_graphs_give_way_when_memory_runs_out(model, monkeypatch):
    mc, x = sd.MonteCarlo(model, 2, seed=0), torch.randn(2, 3, 8, 8)
    mc(x), mc(x)
    start, failures = Plan.start, [torch.OutOfMemoryError()]

    def fails_once(*args, **kwargs):
        if failures:
            raise failures.pop()
        return start(*args, **kwargs)

    monkeypatch.setattr(Plan, "start", fails_once)
    assert_same(mc.sample(x[:1]), eager(mc, x[:1]))
    assert "captured once this shape repeats" in mc.explain(x)


def test_the_graph_is_free_again_after_an_error():
    mc, x = sd.MonteCarlo(sd.Dropout(), 2, seed=0), torch.ones(4, 1)
    mc.sample(x), mc.sample(x)
    with pytest.raises(ValueError, match="logits"):
        mc(x)
    with pytest.raises(ValueError, match="first_example"):
        mc.sample(x, first_example=2**32 - 2)
    replayed = StandIn.replayed
    mc.sample(x)
    assert StandIn.replayed == replayed + 2


@pytest.mark.usefixtures("stops_from_eight")
def test_with_a_tolerance_only_chunks_of_the_whole_batch_are_graphs():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), sd.Dropout())
    mc, plain = (sd.MonteCarlo(model, 30, task="regression", tolerance=0.1, cuda_graphs=on) for on in (True, False))
    x = torch.randn(8, 3)
    for mc.seed, scale in enumerate([1e3, 1e3, 1, 0.7, 0.5, 1e-3]):
        plain.seed = mc.seed
        assert_same(vars(mc(scale * x, first_example=5)), vars(plain(scale * x, first_example=5)))
    assert StandIn.recorded == 4  # the shared steps, and chunks of 8, 4 and 6
    assert len(mc(x).samples.unique()) > 1
