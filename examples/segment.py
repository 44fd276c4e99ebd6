"""Train a small U-Net to tell discs from squares, and draw where it is unsure.

    python examples/segment.py --output uncertainty.png

The picture's rows are the images, the predicted classes, the entropy and the mutual information. The last three images
hold a cross, which the network has never seen.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import structdrop_fast as sd

SIDE = 32
DISC, SQUARE, CROSS = 1, 2, 3
COLOURS = torch.tensor([[0.1, 0.1, 0.1], [0.2, 0.5, 0.9], [0.95, 0.6, 0.1]])  # background, disc, square


def shapes(kinds: Tensor) -> tuple[Tensor, Tensor]:
    """Noisy images of one shape each, and the class of each pixel."""
    kinds = kinds.view(-1, 1, 1)
    centres, radius = 10 + (SIDE - 20) * torch.rand(2, *kinds.shape), 5 + 3 * torch.rand(kinds.shape)
    y, x = (torch.arange(SIDE)[:, None] - centres[0]).abs(), (torch.arange(SIDE) - centres[1]).abs()
    square = torch.maximum(y, x) < radius
    inside = torch.where(kinds == DISC, y.hypot(x) < radius, square & ((kinds == SQUARE) | (torch.minimum(y, x) < 2)))
    return (inside + 0.15 * torch.randn(inside.shape)).unsqueeze(1), inside * kinds


def block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = block(1, 16)
        self.down = nn.Sequential(block(16, 32, 2), block(32, 32, 2), block(32, 32), block(32, 16))
        self.up = block(32, 16)
        self.head = nn.Conv2d(16, len(COLOURS), 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.stem(x)
        coarse = F.interpolate(self.down(skip), scale_factor=4.0, mode="bilinear")
        return self.head(self.up(torch.cat([skip, coarse], 1)))


def draw(images: Tensor, prediction: sd.Prediction, path: Path) -> None:
    def heat(values: Tensor) -> Tensor:  # from black at 0, through red and yellow, to white at the largest
        return 3 * (values / values.max()).unsqueeze(-1) - torch.arange(3)

    grey = images.movedim(1, -1).expand(-1, -1, -1, 3)
    rows = [grey, COLOURS[prediction.mean.argmax(1)], heat(prediction.entropy), heat(prediction.mutual_information)]
    tiles = F.pad(torch.stack(rows).clamp(0, 1), (0, 0, 1, 1, 1, 1), value=1)
    pixels = (255 * tiles.transpose(1, 2).flatten(2, 3).flatten(0, 1)).byte()
    Image.fromarray(pixels.repeat_interleave(4, 0).repeat_interleave(4, 1).numpy()).save(path)


def main(argv: list[str] | None = None) -> sd.Prediction:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output", type=Path, default=Path("uncertainty.png"))
    parser.add_argument("--steps", type=int, default=300, help="of training")
    parser.add_argument("--samples", type=int, default=30)
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    model = sd.add_dropout(UNet(), "channel", p=0.1)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(args.steps):
        images, labels = shapes(torch.tensor([DISC, SQUARE] * 4))
        optimiser.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimiser.step()

    images, labels = shapes(torch.tensor([DISC, SQUARE, DISC, SQUARE, CROSS, CROSS, CROSS]))
    prediction = sd.MonteCarlo(model, samples=args.samples, seed=0, task="segmentation")(images)

    for label, name in enumerate(["background", "discs", "squares", "crosses"]):
        print(f"{name:<12}mean mutual information {prediction.mutual_information[labels == label].mean():.3f}")
    draw(images, prediction, args.output)
    print(f"wrote {args.output}")
    return prediction


if __name__ == "__main__":
    main()
