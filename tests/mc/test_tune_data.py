"""How `tune` reads its batches and scores a candidate's samples."""

import math

import pytest
import torch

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
