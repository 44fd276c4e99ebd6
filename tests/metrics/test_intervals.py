"""Conformal intervals, for regression and for volumes."""

import json

import pytest
import torch

import structdrop_fast as sd


def noisy(*shape):
    """Dropout's spread is a third of the error, and the second output has another unit."""
    std = (0.1 + torch.rand(shape)) * torch.tensor([1.0, 100.0]).view(2, *[1] * (len(shape) - 2))
    return sd.Prediction(torch.zeros(shape), (std / 3).square()), std * torch.randn(shape)


@pytest.mark.parametrize("shape", [(2000, 2), (300, 2, 4, 4)])
def test_each_output_is_covered(shape):
    conformal, (later, targets) = sd.Conformal.fit(*noisy(*shape), level=0.9), noisy(*shape)
    low, high = conformal.interval(later)
    assert low.shape == high.shape == shape
    covered = ((low <= targets) & (targets <= high)).transpose(0, 1).flatten(1).float().mean(1)
    assert covered.tolist() == pytest.approx([0.9, 0.9], abs=0.025)


def test_a_worked_value():
    prediction = sd.Prediction(torch.zeros(9, 1), torch.zeros(9, 1), aleatoric_variance=torch.ones(9, 1))
    conformal, loaded = sd.Conformal.fit(prediction, torch.arange(9.0), level=0.8), sd.Conformal()
    loaded.load_state_dict(json.loads(json.dumps(conformal.state_dict())))
    assert [float(end) for end in loaded.interval(prediction[:1])] == pytest.approx([-7, 7])  # the 8th of 9
    with pytest.raises(ValueError, match="at least 19 labelled examples, got 9"):
        sd.Conformal.fit(prediction, torch.arange(9.0), level=0.95)
    with pytest.raises(ValueError, match="NaN"):
        sd.Conformal.fit(prediction, torch.full((9,), torch.nan))
    with pytest.raises(ValueError, match=r"shape \(9, 1\)"):
        sd.Conformal.fit(prediction, torch.zeros(9, 2))
    with pytest.raises(ValueError, match="call interval"):
        conformal(prediction)
    with pytest.raises(ValueError, match="fitted on classes"):
        sd.Conformal.fit(torch.full((9, 2), 0.5), [0] * 9).interval(prediction)


def test_volumes_of_scans_of_any_size():
    def scan(side, volumes):
        maps = torch.full((1, 2, side, side), 0.5)
        return sd.Prediction(maps, maps, maps[:, 0], volumes=volumes.expand(5, 1, 2))

    scans = [scan(4 + number, torch.tensor([100.0, 5.0])) for number in range(9)]
    truth = torch.tensor([[100.0 + number, 5.0 + 2 * number] for number in range(9)])
    low, high = sd.Conformal.fit(scans, truth, level=0.9).interval(scans[0])
    assert (low.tolist(), high.tolist()) == ([[92, 0]], [[108, 21]])
    labels = [torch.arange((4 + number) ** 2).view(1, 1, 4 + number, -1) % 2 for number in range(9)]
    assert sd.Conformal.fit(scans, labels, level=0.9).threshold == [0.5, 0.5]
