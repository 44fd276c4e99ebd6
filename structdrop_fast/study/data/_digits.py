"""The handwritten digits that ship with scikit-learn, and a recipe for training on them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

# The images between these ranges are the validation set: choose any change to the recipe on them.
TRAIN = slice(0, 600)
TEST = slice(1000, None)

WIDTH = 16
_BATCH_SIZE = 50
_PEAK_LEARNING_RATE = 0.01


class Digits(NamedTuple):
    ink: Tensor  # (N, 8, 8), from 0 to 1
    inputs: Tensor  # (N, 1, 16, 16), from -1 to 1
    labels: Tensor


def load(rows: slice) -> Digits:
    data = load_digits()
    ink = torch.tensor(data.images[rows], dtype=torch.float32) / 16
    # The network halves its maps three times, which would leave one pixel of 8x8.
    inputs = F.interpolate(2 * ink[:, None] - 1, scale_factor=2, mode="bilinear")
    return Digits(ink, inputs, torch.tensor(data.target[rows], dtype=torch.int64))


def train(model: nn.Module, data: Digits, *, epochs: int) -> None:
    """Adam with a one-cycle schedule. The model is left in eval mode."""
    steps = epochs * math.ceil(len(data.labels) / _BATCH_SIZE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_LEARNING_RATE, total_steps=steps)
    model.train()
    with tqdm(total=steps, desc="training", unit="batch", disable=None) as bar:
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
