"""AUROC and the risk-coverage curve, against scikit-learn and worked values."""

import itertools
import math

import pytest
import torch
from sklearn.metrics import roc_auc_score

from structdrop_fast.metrics import auroc, risk_coverage


@pytest.mark.parametrize("levels", [1, 3, 10**6])
def test_auroc_equals_scikit_learns(levels):
    generator = torch.Generator().manual_seed(0)
    score = torch.rand(20, 5, 7, generator=generator)
    positive = torch.rand(score.shape, generator=generator) < score / 2
    score = (score * levels).floor()
    expected = pytest.approx(roc_auc_score(positive.flatten(), score.flatten()), rel=1e-12)
    assert auroc(score, positive) == expected
    assert auroc(score.numpy(), positive.long().tolist()) == expected


def test_auroc_by_hand():
    assert auroc([1, 2, 2, math.inf], [False, False, True, True]) == 3.5 / 4


def test_risk_coverage_by_hand():
    curve = risk_coverage([0.9, 0.1, 0.5, 0.3], [True, False, False, True])
    assert curve.coverage.tolist() == [0.25, 0.5, 0.75, 1]
    assert curve.risk.tolist() == pytest.approx([0, 1 / 2, 1 / 3, 1 / 2])
    assert curve.area == pytest.approx(1 / 3)
    assert risk_coverage([[2, 1]], [[3.0, 0.5]]).risk.tolist() == [0.5, 1.75]


def test_ties_give_the_mean_over_their_orders():
    score, wrong = torch.tensor([1, 1, 1, 0, 2, 2]), torch.tensor([1.0, 0, 0, 0, 1, 0]).double()
    orders = torch.tensor([o for o in itertools.permutations(range(6)) if (score[list(o)].diff() >= 0).all()])
    expected = (wrong[orders].cumsum(1) / torch.arange(1, 7)).mean(0)
    torch.testing.assert_close(risk_coverage(score, wrong).risk, expected)


@pytest.mark.parametrize(
    ("metric", "score", "outcome", "message"),
    [
        (auroc, [1, 2], [True, True], "True for all 2 examples"),
        (auroc, [1, 2], [0, 2], "zeros and ones, got 2"),
        (auroc, [1, math.nan], [0, 1], "score must hold numbers, got NaN"),
        (auroc, [[1, 2]], [0, 1], r"positive must have the shape of score, \(1, 2\), got \(2,\)"),
        (risk_coverage, [], [], "at least one example"),
        (risk_coverage, [1, 2], [0, math.nan], "wrong must hold numbers"),
        (risk_coverage, [1, 2], [0, math.inf], "wrong must be finite"),
    ],
)
def test_bad_input(metric, score, outcome, message):
    with pytest.raises(ValueError, match=message):
        metric(score, outcome)
