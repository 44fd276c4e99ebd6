"""The C++ reduction of logits."""

import pytest
import torch
from support import check_reduction

import structdrop_fast as sd
from structdrop_fast.mc._reduce import moments as _moments


@pytest.mark.parametrize("shape", [(3, 1, 2, 1), (7, 3, 21, 151), (30, 2, 129, 9)])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("spread", [0.01, 3, 300])
def test_against_torch(instruction_set, shape, last, spread):
    check_reduction(shape, last, spread)


def test_maps_use_it_and_a_nan_stays_in_its_pixel(monkeypatch):
    x = torch.randn(2, 3, 5, 5)
    x[0, 1, 2, 2] = torch.nan
    mc = sd.MonteCarlo(sd.Dropout(0.2), 9, seed=0, task="segmentation", chunk_size=4)
    with sd.use_backend("reference"):
        expected = mc(x)
    monkeypatch.setattr(_moments, "add_in_blocks", None)
    torch.testing.assert_close(vars(mc(x)), vars(expected), equal_nan=True)
    assert expected.entropy.isnan().sum() == 1
