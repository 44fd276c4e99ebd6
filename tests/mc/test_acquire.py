"""`acquire`, against sorting the scores of the whole pool."""

import collections
import functools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import structdrop_fast as sd

acquire = functools.partial(sd.acquire, batch_size=7, progress=False)


class Stream(IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return iter(self.x)


class Twice(nn.Module):
    def forward(self, x):
        return {"a": x, "b": 2 * x}


def pools(x):
    dataset = TensorDataset(x, torch.zeros(len(x)))
    return [x, x.numpy(), dataset, Stream(x), DataLoader(dataset, batch_size=9), iter(x.split(11))]


def of_logits(**options):
    return sd.DeepEnsemble([nn.Identity(), nn.Identity()], **options)


@pytest.mark.parametrize("score", ["entropy", "bald", "variation_ratio"])
def test_every_kind_of_pool_gives_the_best(score):
    mc, x = sd.MonteCarlo(nn.Sequential(sd.Dropout(0.3), nn.Linear(5, 3)), samples=4, seed=0), 3 * torch.randn(30, 5)
    order = getattr(mc(x), score.replace("bald", "mutual_information")).argsort(descending=True)
    for pool in pools(x):
        assert acquire(mc, pool, 6, score=score, exclude=order[:3]).equal(order[3:9])


def test_ties_go_to_the_earlier_example_and_exclude_takes_any_form():
    x = torch.tensor([[0.0, 3.0], [0.0, 0.0]]).repeat(10, 1)
    mask = torch.zeros(20, dtype=torch.bool).index_fill(0, torch.tensor([0, 7]), True)
    for exclude in ([7, 0, 7], {0, 7}, range(0, 8, 7), np.array([0, 7], np.uint8), mask, mask.tolist()):
        chosen = acquire(of_logits(), x, 11, score="entropy", exclude=exclude)
        assert chosen.tolist() == [1, 3, 5, 9, 11, 13, 15, 17, 19, 2, 4]


def test_random_is_seeded_uniform_and_runs_no_model():
    unusable, x = nn.Linear(1, 1), torch.randn(20, 2)
    draw = functools.partial(acquire, sd.DeepEnsemble([unusable]), score="random", exclude=[4])
    expected = draw(x, 19, seed=3)
    assert sorted(expected.tolist()) == [*range(4), *range(5, 20)]
    assert all(draw(pool, 5, seed=3).equal(expected[:5]) for pool in pools(x))
    assert acquire(sd.MonteCarlo(unusable, seed=3), x, 19, score="random", exclude=[4]).equal(expected)
    counts = torch.cat([draw(x[:5], 1) for _ in range(200)]).bincount()
    assert (counts - 50).abs().max() < 25  # four standard deviations


def test_maps_score_their_mean_and_task_picks_an_output():
    maps = torch.randn(9, 3, 2, 2)
    expected = sd.metrics.entropy(maps.softmax(1)).mean((1, 2)).topk(4).indices
    assert acquire(of_logits(task="segmentation"), maps, 4, score="entropy").equal(expected)
    assert acquire(sd.DeepEnsemble([Twice()], task={"a": "segmentation"}), maps, 4, score="entropy").equal(expected)


def test_nan_is_named_unless_it_is_excluded():
    x = torch.zeros(10, 2)
    x[8] = math.nan
    with pytest.raises(ValueError, match="example 8 of the pool scores NaN"):
        acquire(of_logits(), x, 1)
    assert acquire(of_logits(), x, 1, exclude=[8]).tolist() == [0]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"predictor": nn.Identity()}, TypeError, "a MonteCarlo or a DeepEnsemble, got Identity"),
        ({"predictor": of_logits(task="regression")}, ValueError, "needs probabilities"),
        ({"predictor": sd.DeepEnsemble([Twice(), Twice()])}, ValueError, "2 outputs .* task="),
        ({"predictor": sd.DeepEnsemble([nn.Identity()])}, ValueError, "at least 2 samples or models"),
        ({"predictor": sd.MonteCarlo(sd.Dropout(), 1)}, ValueError, "at least 2 samples or models"),
        ({"pool": collections.UserList(torch.ones(5, 2))}, TypeError, "may hold examples or batches"),
        ({"pool": {0: torch.ones(2)}.values()}, TypeError, "may hold examples or batches"),
        ({"exclude": [0, 0, 1, 0, 1]}, TypeError, "could be places or a mask"),
        ({"pool": None}, TypeError, "pool must be a tensor"),
        ({"pool": list(torch.ones(5, 2)), "score": "random"}, TypeError, "may hold examples or batches"),
        ({"pool": torch.ones(0, 2)}, ValueError, "the pool has 0 examples"),
        ({"pool": DataLoader(torch.ones(5, 2), shuffle=True)}, ValueError, "shuffles"),
        ({"pool": DataLoader(torch.ones(5, 2), shuffle=True), "score": "random"}, ValueError, "shuffles"),
        ({"pool": iter([torch.ones(5, 2)]), "k": 5, "exclude": [1]}, ValueError, "k is 5, but the pool has 4"),
        ({"k": 0}, ValueError, "k must be at least 1"),
        ({"score": "margin"}, ValueError, "score must be one of"),
        ({"exclude": [5]}, ValueError, "exclude holds 5, but the pool has 5"),
        ({"exclude": [-1]}, ValueError, "exclude must not be negative"),
        ({"exclude": [True]}, ValueError, "mask of 1 examples, but the pool has 5"),
        ({"exclude": [0.5]}, TypeError, "exclude must hold integers"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        acquire(**{"predictor": of_logits(), "pool": torch.ones(5, 2), "k": 1, **changes})
