"""Fit a sine whose noise grows along [-3, 3], and show intervals inside and outside that range.

    python examples/regress.py

The network predicts a mean and a log-variance. Dropout says how unsure it is of the mean; an interval for a new
observation needs the predicted noise too. Neither is a guarantee: far from the data, all samples can be wrong alike.
"""

import argparse
import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import structdrop_fast as sd


class Network(nn.Sequential):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = super().forward(x).chunk(2, 1)
        return mean, log_variance


def observe(count: int) -> tuple[Tensor, Tensor]:
    x = 6 * torch.rand(count, 1) - 3
    return x, x.sin() + (0.3 + 0.05 * x) * torch.randn(count, 1)


def coverage(prediction: sd.Prediction, y: Tensor) -> float:
    low, high = prediction.interval(0.95)
    return float(((low <= y) & (y <= high)).float().mean())


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=1000, help="of training")
    parser.add_argument("--samples", type=int, default=100)
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    model = Network(nn.Linear(1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), sd.Dropout(0.1), nn.Linear(64, 2))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
    x, y = observe(256)
    for _ in range(args.steps):
        optimiser.zero_grad()
        mean, log_variance = model(x)
        F.gaussian_nll_loss(mean, y, log_variance.exp()).backward()
        optimiser.step()

    mc = sd.MonteCarlo(model, samples=args.samples, seed=0, task="gaussian")
    grid = torch.linspace(-6, 6, 9).unsqueeze(1)
    prediction = mc(grid)
    spreads = prediction.variance.sqrt(), prediction.aleatoric_variance.sqrt()
    print("".join(f"{name:>9}" for name in ("x", "sin x", "mean", "dropout", "noise", "95% from", "to")))
    for row in torch.cat([grid, grid.sin(), prediction.mean, *spreads, *prediction.interval(0.95)], 1):
        print("".join(f"{value:9.2f}" for value in row))

    x, y = observe(1000)
    prediction = mc(x)
    alone, with_noise = coverage(dataclasses.replace(prediction, aleatoric_variance=None), y), coverage(prediction, y)
    print(f"new observations in the 95% interval: {alone:.0%} from dropout alone, {with_noise:.0%} with the noise")
    return alone, with_noise


if __name__ == "__main__":
    main()
