"""The measures of an ensemble, against their definitions and on scikit-learn's ensembles."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch

import structdrop_fast as sd
from structdrop_fast import metrics
from structdrop_fast.metrics import _inputs

OF_MEMBERS = [
    metrics.interrater_agreement,
    metrics.ambiguity_decomposition,
    metrics.member_correlation,
    metrics.member_curves,
]


def ensemble(count=5, n=60, classes=4, *space):
    shared = 2 * torch.randn(n, classes, *space, dtype=torch.float64)
    members = (shared + torch.randn(count, *shared.shape)).softmax(2)
    return members, (shared + torch.randn_like(shared)).argmax(1)


def numbers(result):
    if isinstance(result, dict):
        return [numbers(part) for part in result.values()]
    return dataclasses.asdict(result) if dataclasses.is_dataclass(result) else result


def assert_same(actual, expected):
    torch.testing.assert_close(numbers(actual), numbers(expected), rtol=1e-11, atol=1e-13, equal_nan=True)


def on_first_member(function):
    return pytest.param(
        lambda members, labels, **options: function(members[0], labels, **options), id=function.__name__
    )


each_labelled = pytest.mark.parametrize(
    "measure",
    [*OF_MEMBERS, *map(on_first_member, [metrics.reliability, metrics.calibration_decomposition, metrics.bootstrap])],
)
each_unlabelled = pytest.mark.parametrize(
    "measure",
    [metrics.mutual_information, lambda x: metrics.entropy(x[0]), lambda x: metrics.variation_ratio(x[0])],
    ids=["mutual_information", "entropy", "variation_ratio"],
)
BAD = [(2.0, -1.0, "are logits"), (0.9, 0.6, "are logits"), (math.nan, 1.0, "NaN")]


def test_agreement_is_fleiss_kappa():
    members, labels = ensemble()
    right = (members.argmax(2) == labels).sum(0).numpy()
    counts = np.stack([right, 5 - right], 1)
    observed = (((counts**2).sum(1) - 5) / (5 * 4)).mean()
    by_chance = ((counts.sum(0) / counts.sum()) ** 2).sum()
    assert_same(metrics.interrater_agreement(members, labels), float((observed - by_chance) / (1 - by_chance)))


def test_agreement_at_its_extremes():
    right, wrong = [0.9, 0.1], [0.1, 0.9]
    for members in ([[right, right]] * 3, [[wrong, wrong]] * 3, [[right, wrong]] * 3):
        assert metrics.interrater_agreement(members, [0, 0]) == 1
    assert metrics.interrater_agreement([[right, wrong], [wrong, right]], [0, 0]) == -1


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_errors_follow_their_definitions(task):
    if task == "classification":
        members, targets = ensemble()
        errors = members - torch.eye(4)[targets]
    else:
        targets = 1e4 + torch.randn(30, 2, dtype=torch.float64)
        members = targets + torch.randn(30, 2) + torch.randn(5, 30, 2)
        errors = (members - targets).view(5, 60, 1)
    products = torch.einsum("snc,tnc->st", errors, errors) / 60
    own, spread = products.diag().mean().item(), errors.var(0, correction=0).sum().item() / 60
    parts = metrics.ambiguity_decomposition(members, targets, task=task)
    assert_same(parts, metrics.AmbiguityDecomposition(products.mean().item(), own, spread))

    law = metrics.member_correlation(members, targets, task=task)
    assert_same(law, metrics.MemberCorrelation(own, products[~torch.eye(5, dtype=bool)].mean().item() / own))
    curve = metrics.member_curves(members, targets, task=task).squared_error
    for size in range(1, 6):
        each = [errors[list(subset)].mean(0).square().sum() / 60 for subset in itertools.combinations(range(5), size)]
        assert law.error_at(size) == pytest.approx(np.mean(each))
        assert curve[size - 1].item() == pytest.approx(each[0].item())


def test_members_for_inverts_error_at():
    law = metrics.MemberCorrelation(member_error=0.7, correlation=0.3)
    for size in (1, 2, 3, 7, 49, 1000, 10**6):
        assert law.members_for(law.error_at(size)) == size
        assert law.members_for(math.nextafter(law.error_at(size), 0)) == size + 1
    assert [law.members_for(error) for error in (math.inf, 0.3, law.floor, 0)] == [1, 6, None, None]
    opposed = metrics.member_correlation([[1.0], [-1.0]], [0.0], task="regression")
    assert (opposed.correlation, opposed.floor, opposed.error_at(9), opposed.members_for(0)) == (-1, 0, 0, 2)
    for error in (-1, math.nan):
        with pytest.raises(ValueError, match="error must be at least 0"):
            law.members_for(error)
    with pytest.raises(ValueError, match="members must be at least 1, got 0"):
        law.error_at(0)


def test_equal_members_gain_nothing():
    members, labels = ensemble(1)
    law = metrics.member_correlation(members.expand(3, -1, -1), labels)
    assert (law.correlation, law.members_for(0.999 * law.member_error)) == (1, None)
    assert not metrics.mutual_information(members.expand(3, -1, -1)).any()
    assert metrics.member_correlation(torch.eye(2).expand(3, 2, 2), [0, 1]) == metrics.MemberCorrelation(0, 1)


def test_one_member():
    members, labels = ensemble(1)
    assert metrics.ambiguity_decomposition(members, labels).ambiguity == 0
    assert metrics.member_curves(members, labels, orders=3).members.tolist() == [1]
    for measure in (metrics.interrater_agreement, metrics.member_correlation):
        with pytest.raises(ValueError, match="needs at least 2, got 1"):
            measure(members, labels)


@pytest.mark.parametrize(("orders", "starts"), [(1, [0]), (2, [0, 2]), (99, range(5))])
def test_curves_are_the_metrics_of_the_first_members(orders, starts):
    members, labels = ensemble()
    curves = metrics.member_curves(members, labels, orders=orders)
    pairs = {"accuracy": metrics.accuracy, "nll": metrics.nll, "ece": metrics.ece, "squared_error": metrics.brier}
    for (name, metric), size in itertools.product(pairs.items(), range(1, 6)):
        expected = np.mean([metric(members.roll(-start, 0)[:size].mean(0), labels) for start in starts])
        assert getattr(curves, name)[size - 1].item() == pytest.approx(expected)


def test_uncertainty_is_that_of_monte_carlo():
    mc = sd.MonteCarlo(torch.nn.Sequential(sd.Dropout(0.3), torch.nn.Conv1d(3, 4, 1)), samples=6, seed=0)
    x = torch.randn(5, 3, 7)
    members, expected = mc.sample(x).softmax(2), mc(x)
    scores = metrics.EnsembleScores().update(members, torch.zeros(5, 7, dtype=torch.int64))
    given = {"entropy": expected.mean, "mutual_information": members, "variation_ratio": expected.mean}
    for name, probs in given.items():
        torch.testing.assert_close(getattr(metrics, name)(probs).float(), getattr(expected, name))
        assert getattr(scores, name)() == pytest.approx(getattr(expected, name).mean().item(), abs=1e-6)


def test_probabilities_of_zero():
    members = torch.tensor([[[1, 0, 0], [1, 0, 0]], [[1, 0, 0], [0, 1, 0]]])
    assert repr(metrics.entropy(members[0]).tolist()) == "[0.0, 0.0]"
    assert metrics.mutual_information(members).tolist() == [0, math.log(2)]
    assert metrics.member_curves(members, [0, 1]).nll.tolist() == [math.inf, math.log(2) / 2]


def test_fp16_members_are_taken_as_they_are():
    members = torch.tensor([[[0.75, 0.2495]]] * 2, dtype=torch.float16)
    small = members[0, 0, 1].item()
    assert metrics.entropy(members[0]).item() == pytest.approx(-0.75 * math.log(0.75) - small * math.log(small))
    assert metrics.variation_ratio(members[0]).item() == 0.25
    assert metrics.member_curves(members, [0]).ece.tolist() == [0.25, 0.25]
    assert metrics.member_correlation(members, [0]).member_error == 0.25**2 + small**2
    assert metrics.reliability(members[0], [0], bins=1).confidence.item() == 0.75


@each_labelled
def test_maps_arrays_and_lists_equal_the_flattened_pixels(measure, monkeypatch):
    members, labels = ensemble(3, 4, 3, 2, 5)
    members = members.half()
    labels[1] = labels[..., 2] = 255
    members[:, 1] = math.nan
    expected = measure(members.movedim(2, -1)[:, labels != 255].double(), labels[labels != 255])
    if isinstance(expected, dict) and "ece" in expected:  # the bootstrap's unit is the image
        expected = measure(members[:, [0, 2, 3]].double(), labels[[0, 2, 3]], ignore_index=255)
    monkeypatch.setattr(_inputs, "_CHUNK_VALUES", 40)
    for given in (members.numpy(), list(members.clone().requires_grad_())):
        assert_same(measure(given, labels, ignore_index=255), expected)


@each_unlabelled
def test_uncertainty_of_maps_and_of_nothing(measure, monkeypatch):
    members, _ = ensemble(3, 4, 3, 2, 5)
    before, expected = members.clone(), measure(members.movedim(2, -1).reshape(3, -1, 3)).view(4, 2, 5)
    monkeypatch.setattr(_inputs, "_CHUNK_VALUES", 20)
    assert_same(measure(members), expected)
    assert measure(members[:, :0]).shape == (0, 2, 5)
    assert torch.equal(members, before)
    for *row, message in BAD:
        with pytest.raises(ValueError, match=message):
            measure([[row]] * 2)


@each_labelled
def test_bad_probabilities_and_labels_are_named(measure):
    for *row, message in BAD:
        with pytest.raises(ValueError, match=message):
            measure([[row]] * 2, [0])
    with pytest.raises(ValueError, match=r"labels must be from 0 to 1, .* got 2"):
        measure([[[0.5, 0.5]]] * 2, [2])
    with pytest.raises(ValueError, match="at least one label"):
        measure(torch.zeros(2, 0, 2), [])


@pytest.mark.parametrize(
    ("members", "targets", "options", "message"),
    [
        (torch.eye(2), [0, 1], {}, r"shape \(T, N, classes\) .* got \(2, 2\)"),
        (torch.zeros(0, 1, 2), [0], {}, r"shape \(T, N, classes\) .* got \(0, 1, 2\)"),
        ([torch.eye(2), torch.eye(3)], [0, 1], {}, "must have one shape"),
        (torch.zeros(3, 2, 1), [0, 1], {"task": "regression"}, r"targets must have shape \(2, 1\)"),
        ([[math.nan]], [0], {"task": "regression"}, "members must be finite, got NaN"),
        ([[0]], [-math.inf], {"task": "regression"}, "targets must be finite, got -inf"),
        ([[0]], [0], {"task": "regression", "ignore_index": 0}, "ignore_index is for task='classification'"),
        ([[0]], [0], {"task": "ranking"}, "task must be one of"),
    ],
)
def test_bad_members_are_named(members, targets, options, message):
    with pytest.raises(ValueError, match=message):
        metrics.member_curves(members, targets, **options)


def test_members_of_scikit_learn_classifiers():
    ensembles = pytest.importorskip("sklearn.ensemble")
    from scipy import sparse
    from sklearn.linear_model import RidgeClassifier
    from sklearn.neighbors import KNeighborsClassifier

    x, y = torch.randn(30, 6).numpy(), np.array(["ant"] + ["bee"] * 14 + ["cat"] * 15)
    few = {"n_estimators": 6, "random_state": 0}
    neighbours = ensembles.BaggingClassifier(
        KNeighborsClassifier(2, algorithm="brute"), max_samples=8, max_features=3, **few
    )
    votes = ensembles.BaggingClassifier(RidgeClassifier(), bootstrap_features=True, **few)
    for model in (neighbours, votes, ensembles.RandomForestClassifier(**few)):
        model.fit(x, y)
        for given in (x, x.tolist(), torch.from_numpy(x), sparse.coo_matrix(x)):
            members = metrics.member_predictions(model, given)
            assert members.shape == (6, 30, 3)
            np.testing.assert_allclose(members.mean(0), model.predict_proba(x))
    assert any(len(member.classes_) < 3 for member in neighbours.estimators_)


def test_members_of_scikit_learn_regressors_and_of_other_things():
    ensembles = pytest.importorskip("sklearn.ensemble")
    x, y = torch.randn(30, 6).numpy(), torch.randn(30, 2).numpy()
    few = {"n_estimators": 3, "random_state": 0}
    for model, targets in [
        (ensembles.ExtraTreesRegressor(**few), y),
        (ensembles.BaggingRegressor(max_features=2, bootstrap=False, **few), y[:, 0]),
    ]:
        members = metrics.member_predictions(model.fit(x, targets), -x)
        assert members.shape == (3, *targets.shape)
        np.testing.assert_allclose(members.mean(0), model.predict(-x))
    for kind in ("AdaBoostClassifier", "GradientBoostingRegressor", "IsolationForest"):
        with pytest.raises(TypeError, match=f"{kind} does not predict the plain mean"):
            metrics.member_predictions(getattr(ensembles, kind)(**few).fit(x, y[:, 0] > 0), x)
    with pytest.raises(TypeError, match="must be a fitted forest"):
        metrics.member_predictions(ensembles.RandomForestClassifier(), x)
    with pytest.raises(ValueError, match="has 2 outputs"):
        metrics.member_predictions(ensembles.RandomForestClassifier(**few).fit(x, y > 0), x)
