"""Tokens with their classes last and padding, and MONAI's labels, score as their flattened positions do."""

import pytest
import torch

import structdrop_fast as sd
from structdrop_fast import metrics

MEASURES = [metrics.ece, metrics.nll, metrics.brier, metrics.accuracy]


def tokens(length=4, classes=4):
    probs, labels = torch.randn(30, length, classes).softmax(-1), torch.randint(classes, (30, length))
    return probs, labels, torch.arange(length) < 1 + torch.arange(30)[:, None] % length


@pytest.mark.parametrize("measure", MEASURES)
def test_padding_is_left_out(measure):
    probs, labels, real = tokens()
    expected, zeroed = pytest.approx(measure(probs[real], labels[real])), probs * real[..., None]
    assert measure(probs, labels.where(real, -100), class_axis=-1) == expected
    assert measure(zeroed.numpy(), labels, class_axis=2) == expected
    assert measure(sd.Prediction(zeroed, zeroed, zeroed[..., 0]), labels) == expected
    assert (
        measure(zeroed, [row[own].tolist() for row, own in zip(labels, real, strict=True)], class_axis=-1) == expected
    )
    assert measure(zeroed, [labels[:2, :2], labels[2:]], class_axis=-1) == expected
    assert measure(probs[real], labels[real].split(7)) == expected


def test_labels_that_do_not_line_up_are_refused():
    probs, labels, real = tokens(5, 3)
    with pytest.raises(ValueError, match="pass class_axis=-1"):
        metrics.ece(probs, labels)
    left_padded = probs * real.flip(1)[..., None]
    with pytest.raises(ValueError, match="fewer labels than tokens"):
        metrics.ece(left_padded, [row[own] for row, own in zip(labels, real, strict=True)], class_axis=-1)


def test_the_other_measures_take_class_axis():
    probs, labels, real = tokens(5, 3)
    members, last = torch.stack([probs, probs.roll(1, 0)]) * real[..., None], {"class_axis": -1}
    torch.testing.assert_close(metrics.entropy(members[0], **last), metrics.entropy(probs.mT) * real)
    assert metrics.mutual_information(members, **last)[real].equal(metrics.mutual_information(members[:, real]))
    kappa = metrics.interrater_agreement(members, labels, **last)
    assert kappa == pytest.approx(metrics.interrater_agreement(members[:, real], labels[real]))
    logits = probs.log() + 2 * torch.nn.functional.one_hot(labels)
    temperature = metrics.fit_temperature(logits, labels.where(real, -100), **last)
    assert temperature == pytest.approx(metrics.fit_temperature(logits[real], labels[real]))
    torch.testing.assert_close(metrics.apply_temperature(logits, 2, **last), (logits / 2).softmax(-1).double())
    conformal = sd.Conformal.fit(members[0], labels, 0.8, **last)
    channels_first = sd.Conformal.fit(probs.mT, labels.where(real, 9), 0.8, ignore_index=9)
    assert torch.equal(conformal(members[0]), channels_first(probs.mT).mT & real[..., None])


def test_monai_s_labels_and_tensors():
    data = pytest.importorskip("monai.data")
    probs, labels = torch.randn(12, 3, 4, 5).softmax(1), torch.randint(3, (12, 4, 5))
    theirs = [data.MetaTensor(x, affine=2 * torch.eye(4)) for x in (probs, labels[:, None].float())]
    assert [measure(*theirs) for measure in MEASURES] == [measure(probs, labels) for measure in MEASURES]
    sets = sd.Conformal.fit(*theirs)(theirs[0])
    assert sets.affine.equal(theirs[0].affine)
    assert sets.as_tensor().equal(sd.Conformal.fit(probs, labels)(probs))


def test_padded_tokens_with_several_labels():
    probs, _, real = tokens(5, 3)
    labels, zeroed = probs.bernoulli() * real[..., None], probs * real[..., None]
    expected = torch.nn.functional.binary_cross_entropy(probs[real], labels[real])
    assert metrics.nll(sd.Prediction(zeroed, zeroed, zeroed), labels) == pytest.approx(float(expected))
