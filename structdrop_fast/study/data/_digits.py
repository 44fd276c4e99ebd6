"""The handwritten digits that ship with scikit-learn, and a recipe for training on them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

TRAIN = slice(0, 600)
VALIDATION = slice(600, 1000)  # choose any change to the recipe on these
TEST = slice(1000, None)

WIDTH = 16
DEGREES = 30  # by which shifted digits are turned
_BATCH_SIZE = 50
_PEAK_LEARNING_RATE = 0.01


class Digits(NamedTuple):
    inputs: Tensor  # (N, 1, 16, 16), from -1 to 1
    labels: Tensor

    @property
    def ink(self) -> Tensor:
        """(N, 8, 8), from 0 to 1."""
        return (F.avg_pool2d(self.inputs, 2)[:, 0] + 1) / 2

    def turned(self) -> "Digits":
        """Every other image to the left, and the rest to the right."""
        angles = math.radians(DEGREES) * (-1) ** torch.arange(len(self.labels))
        cos, sin, zero = angles.cos(), angles.sin(), torch.zeros(len(angles))
        matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
        grid = F.affine_grid(matrices, list(self.inputs.shape), align_corners=False)
        return self._replace(inputs=F.grid_sample(self.inputs + 1, grid, align_corners=False) - 1)


def load(rows: slice) -> Digits:
    data = load_digits()
    ink = torch.tensor(data.images[rows], dtype=torch.float32) / 16
    # The network halves its maps three times, which would leave one pixel of 8x8.
    inputs = F.interpolate(2 * ink[:, None] - 1, scale_factor=2, mode="bilinear")
    return Digits(inputs, torch.tensor(data.target[rows], dtype=torch.int64))


def train(model: nn.Module, data: Digits, *, epochs: int, title: str) -> None:
    """Adam with a one-cycle schedule. The model is left in eval mode."""
    steps = epochs * math.ceil(len(data.labels) / _BATCH_SIZE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_LEARNING_RATE, total_steps=steps)
    model.train()
    with tqdm(total=steps, desc=title, unit="batch", disable=None, leave=False) as bar:
        for _ in range(epochs):
            for rows in torch.randperm(len(data.labels)).split(_BATCH_SIZE):
                loss = F.cross_entropy(model(data.inputs[rows]), data.labels[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update()
    model.eval()
