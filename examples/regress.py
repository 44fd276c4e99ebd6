"""Fit a sine whose noise grows along [-3, 3], and show intervals inside and outside that range.

    python examples/regress.py

The network predicts a mean and a log-variance. Dropout says how unsure it is of the mean; an interval for a new
observation needs the noise too, predicted or fitted on held-out data. Far from the data, all samples can err alike.
"""

import argparse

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


def coverage(prediction: sd.Prediction, y: Tensor, noise: Tensor | float | None = None) -> float:
    low, high = prediction.interval(0.95, noise)
    return float(((low <= y) & (y <= high)).float().mean())


def main(argv: list[str] | None = None) -> dict[str, float]:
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

    (x, y), (held_out_x, held_out_y) = observe(1000), observe(500)
    plain = sd.MonteCarlo(model, samples=args.samples, seed=0, task=("regression", None))  # as if it had no variance
    noise = plain(held_out_x)[0].fit_noise(held_out_y)
    covered = {"no": coverage(plain(x)[0], y, 0), "fitted": coverage(plain(x)[0], y, noise)}
    covered["predicted"] = coverage(mc(x), y)
    for name, share in covered.items():
        print(f"new observations in the 95% interval, with {name} noise: {share:.0%}")
    return covered


if __name__ == "__main__":
    main()
