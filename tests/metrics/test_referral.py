"""Referrals, against their bound on data whose true error rates are known."""

import json
import math
import pickle

import pytest
import scipy.stats
import torch

import structdrop_fast as sd
from structdrop_fast.metrics import _referral


def predicted(confidence, information=None):
    mean = torch.stack([confidence, 1 - confidence], 1)
    information = torch.rand_like(confidence) / 10 if information is None else information
    return sd.Prediction(mean, mean * 0, sd.metrics.entropy(mean.nan_to_num(0.5, 0.5, 0.5)), information)


def calibrated(*shape):
    """The confidence is uniform on (0.5, 1), so the error rate of those above c is (1 - c) / 2."""
    confidence = 0.5 + torch.rand(shape) / 2
    return predicted(confidence), (torch.rand(shape) > confidence).long()


@pytest.mark.filterwarnings("ignore:on these 2000 examples")
def test_the_bound_holds_and_is_not_idle():
    fits = [sd.Referral.fit(*calibrated(2000), risk=0.1) for _ in range(40)]
    fresh, _ = calibrated(100_000)
    kept = [~fit(fresh) for fit in fits]
    assert sum(fresh.mean[each, 1].mean() > 0.1 for each in kept) <= 2
    assert torch.stack(kept).float().mean() > 0.2  # half of what an oracle keeps


def test_the_p_value_is_the_binomial_one():
    kept, wrong = torch.tensor([[0.0, 50, 400, 9]]).double(), torch.tensor([[0.0, 0, 13, 9]]).double()
    assert _referral._binomial(kept, wrong, 0.05).numpy() == pytest.approx(scipy.stats.binom.cdf(wrong, kept, 0.05))


def test_the_score_that_finds_the_errors_is_picked():
    wrong = torch.rand(1000) < 0.2
    by_information = predicted(torch.full((1000,), 0.8), wrong * 0.3 + 0.01)
    referral = sd.Referral.fit(by_information, wrong.long())
    assert (referral.score, referral.error) == ("mutual_information", 0)
    assert torch.equal(referral(by_information), wrong)
    with pytest.raises(ValueError, match="needs a Prediction"):
        referral(by_information.mean)
    by_confidence = predicted(torch.where(wrong, 0.6, 0.9))
    for given in (by_confidence, by_confidence.mean.numpy()):
        referral = sd.Referral.fit(given, wrong.long())
        assert (referral.score, referral.coverage) == ("variation_ratio", pytest.approx(1 - wrong.float().mean()))
        assert torch.equal(referral(given), wrong)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_what_is_not_finite_is_referred(bad):
    prediction = predicted(torch.tensor([0.99] * 300 + [bad] * 100))
    referral = sd.Referral.fit(prediction, torch.tensor([0] * 300 + [1] * 100))
    assert (referral.coverage, referral.error) == (0.75, 0)
    for referral.score in _referral._SCORES:
        referral.threshold = 1.0
        assert referral(prediction).tolist() == [False] * 300 + [True] * 100


def test_too_few_examples_refer_everything():
    prediction = predicted(torch.ones(139))
    with pytest.warns(UserWarning, match="everything is referred; that takes at least 139 examples"):
        assert sd.Referral.fit(prediction[:138], torch.zeros(138))(prediction).all()
    assert not sd.Referral.fit(prediction, torch.zeros(139))(prediction).any()


def test_an_image_counts_once():
    """Were its pixels independent, 20 images with no error would show any risk."""
    with pytest.warns(UserWarning, match="on these 20 examples"):
        sd.Referral.fit(predicted(torch.full((20, 30, 30), 0.9)), torch.zeros(20, 1, 30, 30))
    prediction, labels = calibrated(1500, 8, 8)
    referral = sd.Referral.fit(prediction, labels, risk=0.1)
    refer = referral(prediction)
    assert refer.shape == (1500, 8, 8)
    assert 0.08 < prediction.mean[:, 1][~refer].mean() < 0.1
    in_parts = sd.Referral.fit([prediction[:700], prediction[700:]], [labels[:700], labels[700:]], risk=0.1)
    assert in_parts.state_dict() == pytest.approx(referral.state_dict())


def test_a_sigmoid_is_two_classes():
    two, labels = calibrated(1000)
    one = sd.Prediction(two.mean[:, 1:], two.variance[:, 1:], two.entropy[:, None], two.mutual_information[:, None])
    assert torch.equal(sd.Referral.fit(one, labels, 0.2)(one)[:, 0], sd.Referral.fit(two, labels, 0.2)(two))


def test_it_can_be_saved():
    prediction, labels = calibrated(1000)
    referral, loaded = sd.Referral.fit(prediction, labels, 0.2), sd.Referral()
    with pytest.raises(RuntimeError, match="empty"):
        loaded(prediction)
    loaded.load_state_dict(json.loads(json.dumps(referral.state_dict(), allow_nan=False)))
    assert 0 < referral(prediction).sum() < 1000
    for copy in (loaded, pickle.loads(pickle.dumps(referral))):
        assert torch.equal(copy(prediction), referral(prediction))
    for change in ({"version": 2}, {"score": "size"}, {"threshold": math.nan}):
        with pytest.raises(ValueError, match=next(iter(change))):
            loaded.load_state_dict(referral.state_dict() | change)


def test_bad_input_is_named():
    prediction, labels = calibrated(10)
    with pytest.raises(ValueError, match="risk must be a number between 0 and 1, got 5"):
        sd.Referral.fit(prediction, labels, 5)
    with pytest.raises(ValueError, match="regression"):
        sd.Referral.fit(sd.Prediction(labels, labels), labels)
    with pytest.raises(ValueError, match="softmax"):
        sd.Referral.fit(torch.randn(10, 2), labels)
