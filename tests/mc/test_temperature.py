"""`temperature=` equals a model whose logits are divided."""

import copy
import json
import pickle

import numpy
import pytest
import torch
from torch import nn

import structdrop_fast as sd


class Net(nn.Module):
    def __init__(self, end=lambda z: z):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.end = nn.Sequential(nn.Conv1d(2, 8, 1), sd.Dropout(0.3), nn.Conv1d(8, 3, 1)), end

    def forward(self, x):
        return self.end(4 * self.body(x))


X = torch.randn(6, 2, 9, generator=torch.Generator().manual_seed(1))


def assert_close(actual, expected):
    torch.testing.assert_close(vars(actual), vars(expected))


@pytest.mark.parametrize(
    ("link", "options"),
    [
        (lambda z: z, {}),
        (lambda z: z, {"task": "multilabel"}),
        (lambda z: z, {"tolerance": 0.03}),
        (lambda z: z.softmax(-1), {"outputs": "probabilities", "class_axis": -1}),
        (torch.sigmoid, {"outputs": "probabilities", "task": "multilabel"}),
    ],
)
def test_it_divides_each_samples_logits(link, options):
    actual = sd.MonteCarlo(Net(link), 24, seed=0, temperature=2.5, **options)(X)
    assert_close(actual, sd.MonteCarlo(Net(lambda z: link(z / 2.5)), 24, seed=0, **options)(X))


def test_ensembles_and_probabilities_of_zero():
    logits = torch.tensor([[0.0, 2.0, -torch.inf]])
    ensemble = sd.DeepEnsemble([nn.Softmax(1)], outputs="probabilities", temperature=2)
    torch.testing.assert_close(ensemble(logits).mean, (logits / 2).softmax(1))
    assert "temperature=2" in repr(ensemble)


def test_samples_and_quantities_are_left_alone():
    mc = sd.MonteCarlo(Net(lambda z: (z, z)), 4, seed=0, task=("classification", "regression"))
    samples, (_, quantity) = mc.sample(X)[0], mc(X)
    mc.temperature = 3
    assert torch.equal(mc.sample(X)[0], samples)
    assert_close(mc(X)[1], quantity)
    torch.testing.assert_close(mc(X)[0].mean, (samples / 3).softmax(2).mean(0))


@pytest.mark.parametrize("make", [sd.MonteCarlo, lambda model, **options: sd.DeepEnsemble([model], **options)])
def test_manifest_old_pickles_and_bad_values(make, tmp_path):
    predictor = make(nn.Sequential(Net().body), temperature=numpy.float32(2))
    old = copy.copy(predictor)
    del old.temperature
    for name, each, expected in (("new", predictor, 2), ("old", pickle.loads(pickle.dumps(old)), None)):
        each.predict([X], directory=tmp_path / name, progress=False)
        assert json.loads((tmp_path / name / "manifest.json").read_text()).get("temperature") == expected
    for value in (0, -1.0, torch.inf, torch.nan, None, True):
        with pytest.raises((TypeError, ValueError), match="temperature must be"):
            make(Net(), temperature=value)
    with pytest.raises(ValueError, match="task='regression' has none"):
        make(Net(), temperature=2, task="regression")
