"""`MonteCarlo` as a user calls it."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, plain_pass, randomise_norms, relative_error
from torch import nn

import structdrop_fast as sd
from structdrop_fast._compiler.plan import Plan


@pytest.fixture
def model():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), sd.DropBlock2d(0.3, 3), nn.Conv2d(16, 16, 3)]
    return randomise_norms(
        nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(16, 5))
    )


@pytest.fixture
def x():
    return torch.randn(6, 3, 16, 16)


def assert_fresh(mc, x):
    assert relative_error(mc.sample(x)[1], plain_pass(mc.model, x, sample=1)) < 1e-4


def test_prediction_follows_its_formulas(model, x):
    model[-1].weight.data *= 30
    mc = sd.MonteCarlo(model, 30, seed=0, chunk_size=7)
    probabilities = mc.sample(x).double().softmax(2)
    mean = probabilities.mean(0)
    entropy = -(mean * mean.log()).sum(1)
    expected = sd.Prediction(
        mean=mean,
        variance=probabilities.var(0, correction=0),
        entropy=entropy,
        mutual_information=entropy + (probabilities * probabilities.log()).sum(2).mean(0),
        variation_ratio=1 - mean.amax(1),
        samples=torch.full((len(x),), 30),
        standard_error=probabilities.std(0).amax(1) / 30**0.5,
    )
    torch.testing.assert_close(vars(mc(x)), vars(expected), check_dtype=False, rtol=1e-5, atol=1e-6)


def test_a_probability_of_zero_gives_finite_entropies():
    prediction = sd.MonteCarlo(sd.Dropout(0.01), 5, seed=0)(torch.tensor([[1e4, 0, -torch.inf]]))
    assert prediction.entropy.item() == prediction.mutual_information.item() == 0


@pytest.mark.parametrize(
    "limit", [{"chunk_size": 7}, {"chunk_size": 1}, {"memory_budget": 1}, {"memory_budget": 10**6}]
)
def test_chunks_do_not_show(model, x, limit):
    whole = sd.MonteCarlo(model, 30, seed=1, chunk_size=30).sample(x)
    assert relative_error(sd.MonteCarlo(model, 30, seed=1, **limit).sample(x), whole) < 1e-6


def test_chunks_fit_the_budget(model, x):
    activation = 6 * 16 * 12 * 12 * 4  # the second convolution's output; the budget allows for one more
    assert "30 samples, 5 in each pass" in sd.MonteCarlo(model, memory_budget=11 * activation).explain(x)
    assert "30 samples, 30 in each pass" in sd.MonteCarlo(model).explain(x)


def test_chunks_shrink_when_memory_runs_out(model, x, monkeypatch):
    expected, chunk = sd.MonteCarlo(model, 30, seed=1).sample(x), Plan.chunks

    def at_most_four(self, start, first, count, *rest):
        if count > 4:
            raise torch.OutOfMemoryError
        return chunk(self, start, first, count, *rest)

    monkeypatch.setattr(Plan, "chunks", at_most_four)
    assert relative_error(sd.MonteCarlo(model, 30, seed=1).sample(x), expected) < 1e-6


def test_seeds(model, x):
    mc = sd.MonteCarlo(model, 4, seed=3)
    assert_same(mc.sample(x), mc.sample(x))
    assert relative_error(mc.sample(x[2:5], first_example=2), mc.sample(x)[:, 2:5]) < 1e-5
    mc.seed = None
    torch.manual_seed(1)
    first, second = mc.sample(x), mc.sample(x)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert_same(mc.sample(x), first)


def test_the_model_is_never_changed(model, x):
    before = copy.deepcopy(model)
    mc = sd.MonteCarlo(model, 3)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="channels"):
            mc(x[:, :2])
        assert not mc(x).mean.requires_grad
    assert "plain passes" not in mc.explain(x)
    assert_same(model.state_dict(), before.state_dict())
    for module, twin in zip(model.modules(), before.modules(), strict=True):
        assert module.training
        assert vars(module).keys() == vars(twin).keys()
        assert not module._forward_hooks


def train_one_step(model, x):
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    model(x).square().sum().backward()
    optimiser.step()


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: x.normal_(),
        lambda model, x: model[4].weight.data.mul_(-1),
        lambda model, x: model[1].running_var.data.mul_(4),
        lambda model, x: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True),
        lambda model, x: setattr(model[3], "p", 0.6),
        lambda model, x: setattr(model[7], "p", 0.0),
        lambda model, x: setattr(model[4], "padding", (1, 1)),
        lambda model, x: model.__setitem__(2, nn.Tanh()),
        train_one_step,
    ],
)
def test_no_result_is_stale(model, x, change):
    mc = sd.MonteCarlo(model, 4, seed=0)
    before = mc.sample(x)
    assert "[fused convolution" in mc.explain(x)
    change(model, x)
    assert relative_error(mc.sample(x), before) > 1e-3
    assert_fresh(mc, x)


def test_plain_attributes_are_not_stale():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop, self.config, self.offset = sd.Dropout(), Output(2.0, {"power": 1}), torch.ones(3)

        def forward(self, x):
            return self.drop(x) / self.config.logits ** self.config.extra["power"] + self.offset * 2

    mc, x = sd.MonteCarlo(Tempered(), 2, seed=0), torch.ones(9, 3)
    assert_fresh(mc, x)
    for change in (mc.model.offset.neg_, lambda: mc.model.config.extra.update(power=2)):
        change()
        assert_fresh(mc, x)
    assert "plain passes" not in mc.explain(x)


def test_new_sizes(model, x):
    mc = sd.MonteCarlo(model, 2, seed=0)
    mc(x)
    model.eval()
    for other in (x[:1], torch.randn(2, 3, 21, 9)):
        assert_fresh(mc, other)
        assert "plain passes" not in mc.explain(other)
    assert mc(x[:0]).mean.shape == (0, 5)


@dataclasses.dataclass
class Output:
    logits: object
    extra: object


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = sd.Dropout()

    def forward(self, pair, *, scale=None, name="x"):
        y = self.drop(pair["a"]) + pair["b"][0]
        y = y if scale is None else y * scale
        return {"out": Output(y, (y.max(1, keepdim=True)[0] - y, None)), name: pair["a"] * 2}


@pytest.mark.parametrize("kwargs", [{}, {"scale": 3.0, "name": "y"}, {"scale": torch.tensor(2.0)}])
def test_structures_come_back(kwargs):
    model, pair = Structured(), {"a": torch.randn(4, 3), "b": [torch.randn(4, 3)]}
    mc = sd.MonteCarlo(model, 3, seed=0)
    mc.sample(pair, scale=5.0)
    samples, plain = mc.sample(pair, **kwargs), plain_pass(model, pair, sample=2, **kwargs)
    name = kwargs.get("name", "x")
    assert list(samples) == ["out", name]
    assert samples["out"].extra[1] is None
    assert_same([samples["out"].logits[2], samples["out"].extra[0][2]], [plain["out"].logits, plain["out"].extra[0]])
    assert_same(samples[name], plain[name].expand(3, 4, 3))
    assert mc(pair, **kwargs)["out"].logits.mean.shape == (4, 3)
    assert "plain passes" not in mc.explain(pair, **kwargs)


@pytest.mark.parametrize("still", [nn.Linear(3, 3), sd.Dropout(0), nn.utils.spectral_norm(nn.Linear(3, 3))])
def test_identical_samples_are_never_silent(still):
    with pytest.warns(UserWarning, match="identical") as caught:
        assert_same(*sd.MonteCarlo(still, 2).sample(torch.ones(2, 3)))
    assert caught[0].filename == __file__


def test_a_compiled_model(model, x):
    mc = sd.MonteCarlo(torch.compile(model), 2, seed=0)
    assert_fresh(mc, x)
    assert "[fused convolution" in mc.explain(x)


def test_several_threads(model):
    mc, inputs = sd.MonteCarlo(model, 6, seed=0), [torch.randn(1 + n % 3, 3, 60, 60) for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(mc.sample, inputs))
    assert_same(results, [mc.sample(x) for x in inputs])
    assert "plain passes" not in mc.explain(inputs[0])


def test_copies(model, x):
    mc = sd.MonteCarlo(model, 2, seed=0)
    expected = mc.sample(x)
    for twin in (copy.deepcopy(mc), pickle.loads(pickle.dumps(mc))):
        assert_same(twin.sample(x), expected)


def test_inference_mode_and_autocast(model, x):
    mc = sd.MonteCarlo(model, 2, seed=0)
    with torch.inference_mode():
        assert_fresh(mc, x.clone())
    with torch.autocast("cpu"):
        samples = mc.sample(x)
        assert "autocast is on" in mc.explain(x)
    assert samples.dtype == torch.bfloat16
    assert relative_error(samples, mc.sample(x)) < 2**-5  # a few roundings to 8 bits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 0}, "samples .*0"),
        ({"samples": 2.5}, "samples .*2.5"),
        ({"seed": -1}, "seed .*-1"),
        ({"masks": "same"}, "masks .*'same'"),
        ({"task": "ranking"}, "task .*'ranking'"),
        ({"chunk_size": 0}, "chunk_size .*0"),
        ({"memory_budget": -5}, "memory_budget .*-5"),
        ({"model": F.relu}, "model .*function"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sd.MonteCarlo(**{"model": sd.Dropout(), **options})


def test_output_that_is_not_logits():
    with pytest.raises(ValueError, match=r"logits .*\(4, 1\)"):
        sd.MonteCarlo(sd.Dropout())(torch.ones(4, 1))
