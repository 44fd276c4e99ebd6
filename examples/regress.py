"""Fit a noisy sine on [-3, 3], and show intervals inside and outside that range.

    python examples/regress.py

Dropout's interval is for the network's output. One for a new observation needs the noise too, which is estimated here
from held-out residuals. Neither is a guarantee: far from the data, the samples can agree and all be wrong.
"""

import argparse
import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import structdrop_fast as sd


def observe(count: int) -> tuple[Tensor, Tensor]:
    x = 6 * torch.rand(count, 1) - 3
    return x, x.sin() + 0.2 * torch.randn(count, 1)


def coverage(prediction: sd.Prediction, y: Tensor) -> float:
    low, high = prediction.interval(0.95)
    return float(((low <= y) & (y <= high)).float().mean())


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=1000, help="of training")
    parser.add_argument("--samples", type=int, default=100)
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    hidden = [nn.Linear(1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    model = nn.Sequential(*hidden, sd.Dropout(0.1), nn.Linear(64, 1))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
    x, y = observe(256)
    for _ in range(args.steps):
        optimiser.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimiser.step()

    mc = sd.MonteCarlo(model, samples=args.samples, seed=0, task="regression")
    grid = torch.linspace(-6, 6, 9).unsqueeze(1)
    prediction = mc(grid)
    print(f"{'x':>6}{'sin x':>8}{'mean':>8}   95% interval")
    for point, truth, mean, low, high in torch.cat([grid, grid.sin(), prediction.mean, *prediction.interval(0.95)], 1):
        print(f"{point:6.1f}{truth:8.2f}{mean:8.2f}   {low:5.2f} to {high:5.2f}")

    x, y = observe(1000)
    held_out = mc(x)
    noise = ((y - held_out.mean).square() - held_out.variance).mean().clamp_min(0)  # what dropout leaves unexplained
    x, y = observe(1000)
    prediction = mc(x)
    alone = coverage(prediction, y)
    with_noise = coverage(dataclasses.replace(prediction, variance=prediction.variance + noise), y)
    print(f"new observations in the 95% interval: {alone:.0%} from dropout alone, {with_noise:.0%} with the noise")
    return alone, with_noise


if __name__ == "__main__":
    main()
