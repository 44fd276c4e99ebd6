"""How `tune` reads its batches and scores a candidate's samples."""

import math

import pytest
import torch
from torch import nn

from structdrop_fast.mc._tune import data
from structdrop_fast.mc._tune.scores import Samples


@pytest.mark.parametrize("spread", [0.1, 2, 8])
def test_the_temperature_of_several_samples_has_the_lowest_nll(spread):
    logits = 6 * torch.randn(400, 5)
    labels = torch.multinomial((logits / 3).softmax(1), 1)[:, 0]
    samples = Samples(logits + spread * torch.randn(8, 400, 5), labels, torch.arange(400))
    grid = torch.logspace(-1, 1.5, 200).tolist()
    assert samples.losses(samples.best_temperature()).mean() <= min(samples.losses(t).mean() for t in grid) + 1e-5
    assert samples.best_temperature(scaled=40) == 20


def test_the_error_of_a_gap_counts_images():
    gaps, owners = (torch.arange(20.0) % 2).repeat_interleave(900), torch.arange(20).repeat_interleave(900)
    assert Samples(None, None, owners).gap(gaps, 0 * gaps) == pytest.approx((0.5, 0.5 / math.sqrt(19)))
    assert Samples(None, None, 0 * owners).gap(gaps, 0 * gaps).error == math.inf


X, Y, GROUP = torch.randn(8, 3), torch.ones(8), torch.zeros(8)


@pytest.mark.parametrize(
    ("batch", "inputs", "labels"),
    [
        ((X, Y), None, None),
        ((Y, X), 1, None),
        ((X, Y, ["name"] * 8), None, None),
        ((X.numpy(), Y.numpy()), lambda batch: batch[0] + 1, None),
        ((X, GROUP, Y), lambda batch: (batch[0], batch[1]), None),
        ((X, Y, GROUP), None, 1),
    ],
)
def test_the_labels_are_found(batch, inputs, labels):
    (half,), _ = data.split([batch], nn.Identity(), inputs, labels, 0)
    assert half.labels.tolist() == [1] * 4


@pytest.mark.parametrize("batch", [(X, Y, GROUP), (X, ["cat"] * 8, GROUP)])
def test_two_items_that_could_be_the_labels_are_refused(batch):
    with pytest.raises(ValueError, match=r"items \[1, 2\] could be the labels.* labels=1"):
        data.split([batch], nn.Identity(), None, None, 0)
