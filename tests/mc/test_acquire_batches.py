"""The scores that keep copies out of a batch, against their definitions."""

import functools

import pytest
import torch
from torch import nn

import structdrop_fast as sd
from structdrop_fast.mc import _acquire, _batch_bald

acquire = functools.partial(sd.acquire, batch_size=7, progress=False)


class Member(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def forward(self, x):
        return x[:, self.number]


def lookup(members, **options):
    """An ensemble whose input, (examples, members, ...), lists its outputs."""
    return sd.DeepEnsemble([Member(number) for number in range(members)], **options)


def information(probs):
    """Between the labels of (examples, T, classes) and the sample, by listing every labelling."""
    joint = functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).flatten(1), probs.double())
    return torch.special.entr(joint.mean(0)).sum() - torch.special.entr(joint).sum(1).mean()


def greedy(probs, k, exclude=()):
    chosen = []
    for _ in range(k):
        free = [place for place in range(len(probs)) if place not in (*chosen, *exclude)]
        chosen.append(max(free, key=lambda place: information(probs[[*chosen, place]])))
    return chosen


@pytest.mark.parametrize("options", [{}, {"stratified": True}, {"tolerance": 0.5}, {"temperature": 2}])
def test_batch_bald_is_the_greedy_choice_under_shared_masks(options, monkeypatch):
    monkeypatch.setattr(_acquire, "_IN_MEMORY", 1000)
    monkeypatch.setattr(_batch_bald, "_BLOCK", 1000)
    model, x = nn.Sequential(nn.Dropout(0.3), nn.Linear(5, 3)), 4 * torch.randn(30, 5)
    logits = sd.MonteCarlo(model, 12, seed=0, masks="shared", **options).sample(x) / options.get("temperature", 1)
    probs = logits.softmax(2).transpose(0, 1)
    mc, exclude = sd.MonteCarlo(model, 12, seed=0, **options), [*range(7), *greedy(probs, 1)]
    assert acquire(mc, x, 6, score="batch_bald", exclude=exclude).tolist() == greedy(probs, 6, exclude)
    assert mc.masks == "independent"


def test_batch_bald_takes_probabilities_and_one_logit():
    logits = 2 * torch.randn(20, 6)
    probs = torch.stack([-logits, logits], 2).sigmoid()
    for options, pool in (({"outputs": "probabilities"}, probs), ({"task": "multilabel"}, logits)):
        assert acquire(lookup(6, **options), pool, 5, score="batch_bald").tolist() == greedy(probs, 5)


def test_sampled_labellings_give_the_exact_gains():
    probs, generator = (2 * torch.randn(29, 8, 3)).softmax(2), torch.Generator().manual_seed(0)
    joint = torch.full((1, 8), 1 / 8, dtype=torch.float64)
    for chosen in probs[:9]:  # 19,683 labellings
        joint = _batch_bald.extended(joint, chosen, generator)
    exact = torch.stack([information(probs[[*range(9), place]]) for place in range(9, 29)]) - information(probs[:9])
    assert len(joint) == 512
    torch.testing.assert_close(_batch_bald.gains(joint, probs[9:]), exact, rtol=0.15, atol=0)  # 3.4 / sqrt(512)


def test_copies_fill_a_bald_batch_and_not_the_others():
    pool = (3 * torch.randn(40, 30, 10)).repeat_interleave(8, 0)
    distinct = {
        score: len((acquire(lookup(30), pool, 8, score=score, batch_size=320, seed=0) // 8).unique())
        for score in ("bald", "power_bald", "batch_bald")
    }
    assert distinct["bald"] == 1
    assert min(distinct["power_bald"], distinct["batch_bald"]) >= 6


def test_batch_bald_takes_no_copy_while_another_example_is_left():
    mc = sd.MonteCarlo(nn.Sequential(nn.Dropout(0.3), nn.Linear(5, 3)), 12, seed=0)
    pool = (torch.randn(10, 5) * torch.linspace(0.5, 8, 10)[:, None]).repeat(3, 1)
    chosen = acquire(mc, pool, 30, score="batch_bald")
    assert sorted(chosen.tolist()) == list(range(30))
    assert (chosen % 10).view(3, 10).sort().values.tolist() == [list(range(10))] * 3


def test_batch_bald_goes_on_once_the_labels_single_out_a_sample():
    pool = torch.eye(2)[torch.tensor([[0, 0], [0, 1], [1, 1], [1, 0]])]
    assert acquire(lookup(2, outputs="probabilities"), pool, 4, score="batch_bald").tolist() == [1, 3, 0, 2]


def test_power_bald_draws_in_proportion_to_bald():
    ensemble, kinds = lookup(2), torch.tensor([0.0, 1, 2])[:, None, None] * torch.eye(2)
    bald, pool = ensemble(kinds).mutual_information, kinds.repeat(20_000, 1, 1)
    chosen = acquire(ensemble, pool, 1000, score="power_bald", seed=0, batch_size=60_000)
    assert (chosen % 3).bincount().div(1000).tolist() == pytest.approx((bald / bald.sum()).tolist(), abs=0.045)
    assert acquire(ensemble, pool, 999, score="power_bald", seed=0, batch_size=7001, exclude=chosen[:1]).equal(
        chosen[1:]
    )
    assert not acquire(ensemble, pool, 1000, score="power_bald", seed=1, batch_size=60_000).equal(chosen)


def test_variance_is_the_disagreement():
    pool = torch.randn(20, 4, 3)
    expected = pool.var(1).mean(1).topk(5).indices
    assert acquire(lookup(4, task="regression"), pool, 5, score="variance").equal(expected)
    ensemble = lookup(4, task="gaussian")
    for member in ensemble.models:
        member.register_forward_hook(lambda _, __, mean: (mean, 5 * mean))
    assert acquire(ensemble, pool, 5, score="variance").equal(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"predictor": lookup(1)}, "at least 2 samples"),
        ({"predictor": lookup(1), "score": "variance"}, "at least 2 samples"),
        ({"predictor": lookup(2, task="regression")}, "use score='variance'"),
        ({"predictor": lookup(2, task="multilabel")}, "one label for each example.* predicts 3"),
        ({"predictor": sd.MonteCarlo(nn.RReLU(), extra_layers=[nn.RReLU])}, "same masks"),
        (
            {"predictor": lookup(2, class_axis=1), "pool": torch.randn(5, 2, 3, 4)},
            "one label for each example.* predicts 4",
        ),
        ({"pool": iter([torch.zeros(5, 2, 3), torch.zeros(5, 2, 4)])}, "3 classes for one batch and 4"),
        ({"pool": torch.zeros(9, 2, 3).index_fill(0, torch.tensor(8), torch.nan)}, "example 8 of the pool scores NaN"),
        ({"pool": iter([torch.zeros(5, 2, 3)]), "k": 5, "exclude": [1]}, "k is 5, but the pool has 4"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        acquire(**{"predictor": lookup(2), "pool": torch.zeros(5, 2, 3), "k": 1, "score": "batch_bald", **changes})
