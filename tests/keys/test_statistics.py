"""Masks against their formulas, and against torch's and torchvision's layers. Bounds are five standard errors."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import LAYERS, assert_mean
from torch import nn

import structdrop_fast as sd


def dropped(layer, *shape):
    return (layer(torch.ones(shape)) == 0).double()


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.93])
@pytest.mark.parametrize("kind", ["element", "channel", "layer"])
def test_rate_and_scale(kind, p):
    y = LAYERS[kind](p)(torch.ones(20000, 33, 2, 2))
    assert_mean((y == 0).double().mean((1, 2, 3)), p)
    assert y.unique().tolist() == [0, torch.tensor(1 / (1 - p)).item()]


def test_units_are_independent():
    units = dropped(sd.Dropout(0.3), 40000, 34, 2).flatten(1)
    units = torch.cat([units[0::2], units[1::2]], 1)  # across channels, words, cells and examples
    correlation = torch.corrcoef(units.T) - torch.eye(units.shape[1])
    assert correlation.abs().max() < 5 / len(units) ** 0.5


@pytest.mark.parametrize(("size", "block"), [((9, 12), 3), ((8, 8), 4), ((3, 10), 5), ((13,), 4), ((4, 5, 6), 3)])
def test_each_cell_drops_as_its_cover_says(size, block):
    p, extent = 0.3, torch.tensor([min(block, n) for n in size])
    origins = torch.tensor(size) - extent + 1
    gamma = p * torch.tensor(size).prod() / (extent.prod() * origins.prod())
    spread = getattr(F, f"conv_transpose{len(size)}d")
    cover = spread(torch.ones(1, 1, *origins), torch.ones(1, 1, *extent))[0, 0]
    y = getattr(sd, f"DropBlock{len(size)}d")(p, block)(torch.ones(500, 40, *size)).flatten(0, 1)
    assert_mean(y == 0, 1 - (1 - gamma) ** cover)
    assert_mean(y.flatten(1).mean(1), 1)


@pytest.mark.parametrize(
    ("ours", "theirs", "shape"),
    [
        (sd.Dropout(0.2), nn.Dropout(0.2), (3, 4, 4)),
        (sd.Dropout1d(0.2), nn.Dropout1d(0.2), (3, 4)),
        (sd.Dropout2d(0.2), nn.Dropout2d(0.2), (3, 4, 4)),
        (sd.Dropout3d(0.2), nn.Dropout3d(0.2), (3, 2, 2, 2)),
        (sd.StochasticDepth(0.2), torchvision.ops.StochasticDepth(0.2, "row"), (3, 2, 2)),
        (sd.DropBlock2d(0.3, 3, normalize="batch"), torchvision.ops.DropBlock2d(0.3, 3), (2, 6, 7)),
        (sd.DropBlock3d(0.3, 3, normalize="batch"), torchvision.ops.DropBlock3d(0.3, 3), (1, 4, 4, 5)),
    ],
)
def test_same_distribution_as_the_peer(ours, theirs, shape):
    a, b = (layer(torch.ones(20000, *shape)).flatten(1) for layer in (ours, theirs))
    assert_mean(a - b, 0)
    for distance in (1, 2, shape[-1], a.shape[1] // 2):  # pairs of cells show the blocks' shape
        assert_mean(a * a.roll(distance, 1) - b * b.roll(distance, 1), 0)


@pytest.mark.parametrize("p", [0.1, 0.3, 0.5])
@pytest.mark.parametrize("size", [32, 8, 4])
def test_exact_rate(p, size):
    assert_mean(dropped(sd.DropBlock2d(p, 3, exact_rate=True), 200, 64, size, size).mean((1, 2, 3)), p)


@pytest.mark.parametrize(("block", "size"), [(2, 16), (4, 16), (6, 16), (3, 2), (3, 1), (7, 7), (10**12, 3)])
def test_even_and_oversized_blocks_drop_about_p(block, size):
    cells = dropped(sd.DropBlock2d(0.1, block), 200, 64, size, size)
    assert cells.shape == (200, 64, size, size)
    assert 0.085 < cells.mean() < 0.11


def test_zeros_lie_in_whole_blocks():
    cells = dropped(sd.DropBlock2d(0.3, 3), 50, 8, 4, 5)
    whole_blocks = (F.avg_pool2d(cells, 3, 1) == 1).double()
    assert torch.equal(F.max_pool2d(F.pad(whole_blocks, (2, 2, 2, 2)), 3, 1), cells)
    assert not torch.equal(cells[:, 0], cells[:, 1])


def test_coupled_channels_share_their_blocks():
    cells = dropped(sd.DropBlock2d(0.3, 3, couple_channels=True), 20, 40, 8, 8)
    assert torch.equal(cells, cells[:, :1].expand_as(cells))
    assert not torch.equal(cells[0], cells[1])


@pytest.mark.parametrize("normalize", ["expected", "batch"])
def test_half_precision_keeps_its_mean(normalize):
    y = sd.DropBlock2d(0.1, 3, normalize=normalize)(torch.ones(1, 72, 32, 32, dtype=torch.float16))
    assert y.dtype == torch.float16
    assert abs(y.double().mean() - 1) < (1e-3 if normalize == "batch" else 0.02)


def test_batch_mode_decides_once():
    layer = sd.StochasticDepth(0.3, "batch")
    outcomes = torch.stack([dropped(layer, 5, 2).flatten() for _ in range(1000)])
    assert torch.equal(outcomes, outcomes[:, :1].expand_as(outcomes))
    assert_mean(outcomes[:, 0], 0.3)
