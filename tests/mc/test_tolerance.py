"""Early stopping, against the rule applied to the raw samples one example at a time."""

import json
import math

import pytest
import torch
from calls import DropCall
from support import LAYERS, assert_same, randomise_norms
from torch import nn

import structdrop_fast as sd
from structdrop_fast._compiler.capture import cache
from structdrop_fast._compiler.plan import Plan
from structdrop_fast._keys import Mask, MaskSpec
from structdrop_fast.mc._reduce import moments as _moments
from structdrop_fast.mc._reduce import tasks as _tasks

TESTS = (8, 12, 16, 24)
SAMPLES = 30
pytestmark = pytest.mark.usefixtures("stops_from_eight")


def errors_after(count, samples, task):
    x = samples[:count].double()
    x = x if task == "regression" else x.sigmoid() if task == "multilabel" else x.softmax(2)
    return (x.var(0) / count).sqrt().reshape(x.shape[1], -1).amax(1)


def telling_tolerance(errors):
    """One that stops examples at different counts. It lies in a gap between errors, so that rounding decides none."""
    values = errors.flatten().sort().values
    values = values[len(values) // 3 : 2 * len(values) // 3]
    gap = (values[1:] / values[:-1]).nan_to_num(0, 0).argmax()
    return float(values[gap : gap + 2].mean())


def check(mc, *args, **kwargs):
    """Sets a tolerance, and compares each example with the statistics of its first samples. Returns their counts."""

    def parts(output):
        return {key: output[key] for key in mc.task} if isinstance(mc.task, dict) else {None: output}

    tasks = mc.task if isinstance(mc.task, dict) else {None: mc.task}
    samples = parts(mc.sample(*args, **kwargs))
    errors = torch.stack([torch.stack([errors_after(n, samples[k], tasks[k]) for k in tasks]).amax(0) for n in TESTS])
    mc.tolerance = telling_tolerance(errors)
    counts = [next((n for n, e in zip(TESTS, row, strict=True) if e < mc.tolerance), SAMPLES) for row in errors.T]
    assert len(set(counts)) > 1
    for key, prediction in parts(mc(*args, **kwargs)).items():
        assert prediction.samples.tolist() == counts
        for row, count in enumerate(counts):
            own = samples[key][:count, row : row + 1]
            moments = _moments.Moments(own, _tasks.LINKS[tasks[key]])
            moments.add(own)
            expected = vars(moments.result()) | {"standard_error": errors_after(count, own, tasks[key]).float()}
            actual = {name: x if x is None else x[row : row + 1] for name, x in vars(prediction).items()}
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    return counts


def spread(*shape):
    """Examples of very different sizes, in no order."""
    scales = torch.logspace(-0.5, 0.3, shape[0])[torch.randperm(shape[0])]
    return torch.randn(shape) * scales.view(-1, *[1] * (len(shape) - 1))


def sampler(model=None, **options):
    return sd.MonteCarlo(model or sd.Dropout(), SAMPLES, **{"seed": 0, "task": "regression", **options})


class Lambda(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.drop = function, layer or sd.Dropout(0.3)

    def forward(self, x, other=None):
        return self.function(self.drop, x, *([] if other is None else [other]))


@pytest.fixture
def passes(monkeypatch):
    """The samples and the rows of each chunk that a plan computes."""
    seen, chunk = [], Plan.chunks

    def counted(*args, **kwargs):
        output = chunk(*args, **kwargs)
        seen.append(tuple(output[0][0].shape[:2]))
        return output

    monkeypatch.setattr(Plan, "chunks", counted)
    return seen


@pytest.mark.parametrize("masks", ["independent", "shared"])
@pytest.mark.parametrize("kind", LAYERS)
def test_stopped_examples_cost_nothing_and_the_others_keep_their_masks(kind, masks, passes):
    branch = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), LAYERS[kind](0.3), nn.Conv2d(16, 16, 3, padding=1))
    model = randomise_norms(nn.Sequential(nn.Conv2d(3, 16, 1), sd.DropLayer(branch, 0.2)))
    mc, x = sampler(model, masks=masks), spread(9, 3, 8, 8) * 3
    with sd.use_route("fused"):
        counts = check(mc, x, first_example=2**32 - 9)
        passes.clear()
        mc(x, first_example=2**32 - 9)
        assert sum(map(math.prod, passes)) == sum(counts)
        assert "tested after 8, 12, 16, 24 samples; stopped examples leave the batch" in mc.explain(x)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("task", "shape"),
    [("classification", (9, 4)), ("segmentation", (9, 3, 3, 4)), ("multilabel", (9, 2)), ("regression", (9,))],
)
def test_tasks(task, shape, backend):
    with sd.use_backend(backend):
        check(sampler(task=task), spread(*shape))


def test_an_example_stops_when_all_its_outputs_agree():
    model = Lambda(lambda drop, x, y: {"a": drop(x), "b": drop(y), "loss": drop(x).sum()})
    mc, x, y = sampler(model, task={"a": "multilabel", "b": "regression"}), spread(9, 3), spread(9, 2) / 6
    check(mc, x, other=y)
    assert "leave the batch" in mc.explain(x, other=y)
    mc.task = "regression"
    assert mc(x, other=y)["loss"] is None
    with pytest.raises(ValueError, match=r"axis 0 of every output.*\(4, 2\)\]; leave"):
        mc(x, other=y[:4])


@pytest.mark.parametrize("limit", [{"chunk_size": 1}, {"chunk_size": 7}, {"chunk_size": 99}, {"memory_budget": 2000}])
def test_chunks_do_not_show(limit):
    check(sampler(**limit), spread(9, 3))


def test_batches_do_not_show_and_predict_keeps_the_counts(tmp_path):
    mc, x = sampler(), spread(11, 3)
    check(mc, x)
    for size in (1, 2, 5):
        torch.testing.assert_close(vars(mc.predict(x.split(size), progress=False)), vars(mc(x)))
    mc.predict(x.split(4), directory=tmp_path / "results", progress=False)
    torch.testing.assert_close(vars(sd.load_prediction(tmp_path / "results")), vars(mc(x)))
    assert json.loads((tmp_path / "results" / "manifest.json").read_text())["tolerance"] == mc.tolerance


@pytest.mark.parametrize(
    "function",
    [
        lambda drop, x: drop(x).view(x.size(0), -1),
        lambda drop, x: drop(x).reshape(x.shape),
        lambda drop, x: drop(x).sum(1).squeeze(),
        lambda drop, x: (drop(x) @ x.mT).softmax(-1)[:, 0],
        lambda drop, x: drop(x) + x.transpose(0, 1).exp().mul(drop(x).transpose(0, 1)).transpose(0, 1) / 20,
        lambda drop, x: (drop(x).flatten(0, 1) + x.flatten(0, 1)).view(-1, 6),
        lambda drop, x: drop(x - x.mean(0)),
        lambda drop, x: drop(x) * torch.arange(3),
        lambda drop, x: torch.cat([drop(x), x.new_ones(x.shape[0], 1, 3)], 1),
    ],
)
def test_shared_values_follow_their_rows(function):
    mc, x = sampler(Lambda(function)), spread(9, 2, 3)
    check(mc, x)
    assert "leave the batch" in mc.explain(x)
    check(mc, spread(6, 2, 3))


def test_nothing_is_recorded_or_shared_again_for_the_survivors(monkeypatch):
    mc, x = sampler(nn.Sequential(nn.Linear(3, 3, bias=False), sd.Dropout())), spread(12, 3)
    check(mc, x)
    starts, start = [], Plan.start
    monkeypatch.setattr(Plan, "start", lambda *args: starts.append(1) or start(*args))
    monkeypatch.setattr(cache, "record", None)
    for mc.seed in range(3):
        assert len(mc(x).samples.unique()) > 1
    assert len(starts) == 3


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Lambda(lambda drop, x: drop(x.transpose(0, 1)).transpose(0, 1)), "rows are not the examples"),
        (Lambda(lambda drop, x: drop(x.flatten(0, 1)).view_as(x)), "rows are not the examples"),
        (Lambda(lambda drop, x: drop(x) - drop(x).mean(0)), "mean in the model may compute an example from others"),
        (Lambda(lambda drop, x: drop(x).flip(0)), "flip in the model may compute an example from others"),
        (Lambda(lambda drop, x: drop(x).flatten(0, 1)), "rows are not the examples"),
        (Lambda(lambda drop, x: drop(x) if drop(x).sum() != 0 else x), "opaque parts take the whole batch"),
        (nn.Sequential(sd.DropBlock1d(0.3, 2, normalize="batch")), "0 normalises over the batch"),
        (nn.Sequential(sd.Dropout(), nn.BatchNorm1d(6, track_running_stats=False)), "1 normalises over the batch"),
    ],
)
def test_rows_that_cannot_leave_are_frozen(model, reason):
    mc, x = sampler(model), spread(6, 6, 4)
    check(mc, x)
    assert reason in mc.explain(x).partition("all rows run until the last example stops, because")[2]


def test_a_warm_up_on_zeros_does_not_vouch_for_later_batches():
    mc = sampler(Lambda(lambda drop, x: drop(x) - drop(x).mean(0)), tolerance=0.1)
    mc.explain(torch.zeros(9, 3))
    check(mc, spread(9, 3))


def test_a_gate_at_zero_does_not_vouch_for_later_weights():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop, self.gate = sd.Dropout(0.5), nn.Parameter(torch.zeros(()))

        def forward(self, x):
            y = self.drop(x)
            return y + self.gate * y.mean(0, keepdim=True)

    model, x = Gated(), torch.tensor([0.01, 0.1, 3, 5])[:, None].repeat(1, 3)
    used, fresh = (sd.MonteCarlo(model, 32, seed=0, tolerance=0.3, task="regression") for _ in range(2))
    used(x)
    model.gate.data.fill_(0.2)
    assert_same(used(x).mean, fresh(x).mean)


def test_plain_passes_end_with_the_last_example():
    model, calls = sd.Dropout(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    assert sampler(model, tolerance=10)(torch.randn(3, 2)).samples.tolist() == [len(calls)] * 3 == [8] * 3


def test_a_chunk_of_survivors_is_halved_when_memory_runs_out(monkeypatch):
    chunk = Plan.chunks

    def short_of_memory(plan, start, first, count, *rest):
        if start.rows is not None and count > 2:
            raise torch.OutOfMemoryError
        return chunk(plan, start, first, count, *rest)

    monkeypatch.setattr(Plan, "chunks", short_of_memory)
    check(sampler(), spread(9, 3))


def test_edge_cases():
    mc = sampler(tolerance=10)
    assert mc(torch.tensor([[1.0], [math.nan], [math.inf]])).samples.tolist() == [8, SAMPLES, SAMPLES]
    assert mc(torch.ones(0, 3)).samples.shape == (0,)
    assert mc(torch.ones(2, 0)).standard_error.tolist() == [0, 0]
    assert mc(torch.tensor(1.0)).samples.tolist() == 8
    assert_same(mc.sample(torch.ones(2, 3)), sampler().sample(torch.ones(2, 3)))
    assert "tolerance=10" in repr(mc)
    mc.samples = 1
    assert mc(torch.ones(1)).standard_error.tolist() == [math.inf]
    assert "no effect" in mc.explain(torch.ones(1))


def test_identical_samples_stop_at_once_and_still_warn():
    with pytest.warns(UserWarning, match="identical"):
        assert sampler(nn.Linear(2, 2), tolerance=1e-9)(torch.randn(3, 2)).samples.tolist() == [8] * 3


@pytest.mark.parametrize("tolerance", [0, -0.1, math.nan, math.inf, "0.1", True, [0.1]])
def test_bad_tolerances(tolerance):
    error = ValueError if type(tolerance) in (int, float) else TypeError
    with pytest.raises(error, match=r"tolerance must be .*, got"):
        sampler(tolerance=tolerance)
    mc = sampler()
    mc.tolerance = tolerance
    with pytest.raises(error, match="tolerance"):
        mc(torch.ones(1))


def test_offsets_pick_rows_of_the_stream(instruction_set):
    x, spec, state, rows = torch.randn(9, 40, 5, 5), MaskSpec("block", block_size=2), [3, 5, 2**32 - 4], [8, 0, 5]
    whole = DropCall(Mask.of(spec, 0.3, x.shape, 2, site=7), torch.tensor(state)).expected(x)
    call = DropCall(Mask.of(spec, 0.3, x[rows].shape, 2, site=7), torch.tensor(state + rows))
    expected = whole.unflatten(0, (2, 9))[:, rows].flatten(0, 1)
    assert_same(call.expected(x[rows]), expected)
    assert_same(call.run(x[rows], torch.empty_like(expected)), expected)
    with pytest.raises(ValueError, match=r"state must be torch.int64 of shape \(6,\)"):
        call._replace(state=call.state[:5]).run(x[rows], expected)
