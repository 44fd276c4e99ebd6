"""The tolerance sets the least number of samples, so that early stopping sees rare outcomes."""

import pytest
import torch
from torch import nn

import structdrop_fast as sd
from structdrop_fast.mc._runtime import stopping


class Flip(nn.Module):
    """Class 1 where the input is dropped, and otherwise class 0."""

    def __init__(self, p):
        super().__init__()
        self.drop = sd.Dropout(p)

    def forward(self, x):
        flipped = (self.drop(x) == 0).float()
        return torch.cat([1 - flipped, flipped], 1)


@pytest.mark.parametrize(
    ("options", "p", "tolerance"),
    [
        ({"task": "classification"}, 0.1, 0.02),
        ({"task": "classification"}, 0.045, 0.02),
        ({"task": "multilabel"}, 0.022, 0.01),
        ({"task": "regression"}, 0.1, 0.02),
    ],
)
def test_rare_flips_are_seen(options, p, tolerance):
    mc = sd.MonteCarlo(Flip(p), 1000, seed=0, outputs="probabilities", tolerance=tolerance, **options)
    prediction = mc(torch.ones(2000, 1))
    assert ((prediction.mean[:, 1] - p).abs() <= 2 * tolerance).float().mean() >= 0.9
    assert prediction.samples.max() < 1000


@pytest.mark.parametrize("tolerance", [0.01, 0.015, 0.02, 0.03, 0.05, 0.08, 0.1, 0.2])
def test_the_promise_holds_for_any_rate_of_flips(tolerance):
    """Exactly, from the distribution of the number of flips among the runs that have not stopped."""
    rates = torch.linspace(0.005, 0.5, 100, dtype=torch.float64)[:, None]
    going, within = torch.ones_like(rates), 0
    for part in stopping.rounds(10**5, tolerance):
        for _ in part:
            going = nn.functional.pad(going * (1 - rates), (0, 1)) + nn.functional.pad(going * rates, (1, 0))
        means = torch.arange(part.stop + 1).double() / part.stop
        stops = (means * (1 - means) / (part.stop - 1)).sqrt() < tolerance
        stops &= part.stop >= stopping.least_samples(tolerance, "softmax")
        within += (going * stops * ((means - rates).abs() <= 2 * tolerance)).sum(1)
        going = going * ~stops
        if stops.all():
            break
    assert within.min() >= 0.9


@pytest.mark.parametrize(
    ("task", "tolerance", "tests"),
    [
        ("classification", 0.05, "60, 64, 96"),
        ("classification", 0.5, "8, 12, 16, 24, 32, 48, 64, 96"),
        ("regression", 1e-3, "64, 96"),
        ("regression", 500, "64, 96"),
        (("multilabel", "regression"), 0.0375, "80, 96"),
        (("multilabel", "regression"), 0.5, "64, 96"),
        ("classification", 0.02, None),
        ("classification", 5e-324, None),
    ],
)
def test_samples_that_agree_stop_at_the_first_test(task, tolerance, tests):
    class Twice(sd.Dropout):
        def forward(self, x):
            return (super().forward(x),) * 2

    mc, x = sd.MonteCarlo(Twice(), 100, task=task, tolerance=tolerance), torch.zeros(2, 3)
    assert mc(x)[0].samples.tolist() == [int((tests or "100").split(",")[0])] * 2
    assert (f"tested after {tests} samples" if tests else "no effect") in mc.explain(x)
