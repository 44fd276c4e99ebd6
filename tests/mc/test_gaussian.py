"""task="gaussian", against the moments of torch's mixture of normals."""

import collections
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

import structdrop_fast as sd

Pair = collections.namedtuple("Pair", ["mean", "log_variance"])
X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 3, 12)[:, None]


class Net(nn.Module):
    def __init__(self, pack=lambda *pair: pair, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.pack = nn.Sequential(nn.Linear(3, 16), sd.Dropout(0.3), nn.Linear(16, 4)), pack

    def forward(self, x):
        return self.pack(*self.body(x).chunk(2, 1))


def assert_close(actual, expected):
    torch.testing.assert_close(vars(actual), vars(expected))


@pytest.mark.parametrize("pack", [lambda *pair: pair, lambda *pair: list(pair), Pair])
@pytest.mark.parametrize("ensemble", [False, True])
def test_the_moments_are_the_mixtures(pack, ensemble):
    predictor = sd.MonteCarlo(Net(pack), 10, seed=0, task="gaussian", chunk_size=3)
    if ensemble:
        predictor = sd.DeepEnsemble([Net(pack, seed) for seed in range(10)], task="gaussian")
    mean, log_variance = (y.movedim(0, -1) for y in predictor.sample(X))
    normals = distributions.Normal(mean, (log_variance / 2).exp())
    mixture = distributions.MixtureSameFamily(distributions.Categorical(torch.ones_like(mean)), normals)
    prediction = predictor(X)
    assert type(prediction) is sd.Prediction
    torch.testing.assert_close(prediction.variance, mean.var(-1, correction=0))
    torch.testing.assert_close(prediction.variance + prediction.aleatoric_variance, mixture.variance)
    normal = distributions.Normal(mixture.mean, mixture.stddev)
    torch.testing.assert_close(prediction.interval(0.9), [normal.icdf(torch.tensor(q)) for q in (0.05, 0.95)])


@pytest.mark.parametrize(
    ("head", "outputs", "to_variance"),
    [
        (lambda y: F.softplus(y) + 1e-6, None, torch.clone),
        (lambda y: y.exp().clamp_min(1e-6), None, torch.clone),
        (lambda y: F.softplus(y) ** 2, None, torch.clone),
        (lambda y: y.exp().log1p(), None, torch.clone),
        (lambda y: (y + 9).clamp(-10, 10), None, torch.exp),
        (lambda y: torch.tensor(-5.0) + F.softplus(y + 5), None, torch.exp),
        (lambda y, raw=nn.Parameter(torch.zeros(2)): raw.expand_as(y), None, torch.exp),  # noqa: B008
        (F.softplus, "std", torch.square),
        (F.softplus, "log_variance", torch.exp),
        (torch.square, "variance", torch.clone),
    ],
)
def test_the_noise_is_read_from_the_last_ops_or_named(head, outputs, to_variance):
    model = Net(lambda mean, y: (mean, head(y)))
    mc = sd.MonteCarlo(model, 4, seed=0, task="gaussian", outputs=outputs)
    for predictor in (sd.DeepEnsemble([model], task="gaussian", outputs=outputs), mc):
        expected = to_variance(predictor.sample(X)[1]).mean(0)
        torch.testing.assert_close(predictor(X).aleatoric_variance, expected)
    if outputs:
        torch.testing.assert_close(mc.export(X).module()(X)["aleatoric_variance"], expected)


@pytest.mark.parametrize(
    "head", [torch.square, torch.relu, torch.sigmoid, lambda y: (0.5 * y).exp(), lambda y: (1 + y.exp()).log()]
)
def test_a_noise_that_could_be_either_is_refused(head):
    with pytest.raises(ValueError, match="pass outputs='variance', 'std' or 'log_variance'"):
        sd.MonteCarlo(Net(lambda mean, y: (mean, head(y))), task="gaussian")(X)


def test_a_tolerance_watches_the_mean_alone():
    model = Net(lambda mean, log_variance: (mean, log_variance + 9))
    mc = sd.MonteCarlo(model, 192, seed=0, task="gaussian", tolerance=0.03)
    prediction = mc(X)
    alone = sd.MonteCarlo(model, 192, seed=0, task=("regression", None), tolerance=0.03)(X)[0]
    assert prediction.samples.equal(alone.samples)
    assert len(prediction.samples.unique()) > 2
    variances = mc.sample(X)[1].exp()
    expected = torch.stack([variances[:count, row].mean(0) for row, count in enumerate(prediction.samples)])
    torch.testing.assert_close(prediction.aleatoric_variance, expected)
    assert "stopped examples leave the batch" in mc.explain(X)


def test_among_other_outputs_through_predict_and_the_disk(tmp_path):
    model = Net(lambda mean, log_variance: {"depth": (mean, log_variance), "kind": mean})
    mc = sd.MonteCarlo(model, 5, seed=0, task={"depth": "gaussian", "kind": "classification"}, temperature=2)
    expected = sd.MonteCarlo(Net(), 5, seed=0, task="gaussian")(X)
    mc.predict(X.split(5), directory=tmp_path / "out", progress=False)
    for result in (mc(X), mc.predict(X.split(5), progress=False), sd.load_prediction(tmp_path / "out")):
        assert_close(result["depth"], expected)
        assert result["kind"].aleatoric_variance is None
    assert expected[2:5].to("cpu").aleatoric_variance.equal(expected.aleatoric_variance[2:5])


def test_a_plain_regression_needs_noise_for_an_interval():
    model = nn.Sequential(sd.Dropout(0.02), nn.Linear(8, 2))
    mc, x = sd.MonteCarlo(model, seed=0, task="regression"), torch.randn(6000, 8)
    y = model[1](x).detach() + torch.randn(6000, 2) * torch.tensor([0.3, 20])
    held_out, prediction = mc(x[:3000]), mc(x[3000:])
    with pytest.raises(ValueError, match=r"noise=.*fit_noise.*task='gaussian'"):
        prediction.interval(0.9)
    low, high = prediction.interval(0.9, held_out.fit_noise(y[:3000].numpy()))
    covered = ((low <= y[3000:]) & (y[3000:] <= high)).float().mean(0)
    torch.testing.assert_close(covered, torch.full((2,), 0.9), rtol=0, atol=0.022)  # three standard errors


def test_the_noise_and_the_targets_must_fit():
    prediction = sd.Prediction(torch.zeros(4, 1), torch.full((4, 1), 9.0))
    assert prediction.fit_noise(torch.full((4,), 5)).tolist() == [[4]]
    assert prediction.fit_noise(torch.ones(4)).tolist() == [[0]]
    assert prediction.interval(0.95, 4)[1][0].item() == pytest.approx(5 * 1.959964)
    for noise in (-1, torch.nan, torch.ones(4), torch.ones(1, 4, 1)):
        with pytest.raises(ValueError, match=r"noise must be at least 0, and broadcast to \(4, 1\)"):
            prediction.interval(noise=noise)
    for targets, message in [(torch.ones(3), r"shape \(4, 1\), got \(3,\)"), (torch.full((4,), torch.nan), "NaN")]:
        with pytest.raises(ValueError, match=message):
            prediction.fit_noise(targets)


def test_half_precision_does_not_overflow():
    model = Net(lambda mean, log_variance: (mean.half(), torch.full_like(log_variance, 20).half()))
    variance = sd.MonteCarlo(model, 3, task="gaussian", outputs="log_variance")(X).aleatoric_variance
    torch.testing.assert_close(variance, torch.full((12, 2), 20.0).exp())


def test_a_pickle_without_the_field():
    old = sd.Prediction(torch.zeros(3), torch.ones(3))
    del old.aleatoric_variance
    loaded = pickle.loads(pickle.dumps(old))
    assert loaded[:1].interval(0.95, noise=0)[1].item() == pytest.approx(1.959964)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda mean, _: mean, r"needs a tuple \(mean, variance\)"),
        (lambda *pair: (*pair, pair[0]), r"needs a tuple .* output\[0\] is not in one"),
        (lambda mean, log: {"log": log, "mean": mean}, "needs a tuple"),
        (lambda mean, log: (mean, log[:, 0]), r"shapes \(12, 2\) and \(12,\)"),
        (lambda mean, log: (mean, log.long()), "needs floating-point values"),
    ],
)
def test_other_outputs_are_refused(pack, message):
    with pytest.raises(ValueError, match=message):
        sd.MonteCarlo(Net(pack), 2, task="gaussian")(X)
