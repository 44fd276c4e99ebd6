"""Segment a NIfTI scan window by window, and write its label and uncertainty maps.

    python examples/volume.py scan.nii.gz --weights unet.pt --output maps

The weights are a state dict for `network`, which stands for your own. Without them it first learns to find bright balls
in noise, and without a scan it is given one of those. The picture shows the most uncertain slice: the scan, the labels,
the entropy and the mutual information.
"""

import argparse
from pathlib import Path

import nibabel
import numpy
import torch
import torch.nn.functional as F
from monai.networks.nets import UNet
from PIL import Image
from torch import Tensor, nn

import structdrop_fast as sd


def network(classes: int) -> nn.Module:
    return UNet(3, 1, classes, channels=(8, 16, 32), strides=(2, 2), num_res_units=1, norm="batch", dropout=0.1)


def balls(*size: int) -> tuple[Tensor, Tensor]:
    """A noisy volume, and the class of each voxel."""
    cells = torch.cartesian_prod(*map(torch.arange, size)).float()
    centres = torch.rand(1 + len(cells) // 4000, 3) * torch.tensor(size)
    inside = (torch.cdist(cells, centres) < 4 + 2 * torch.rand(len(centres))).any(1).view(size)
    return inside + 0.3 * torch.randn(size), inside.long()


def standardised(volume: Tensor) -> Tensor:
    return (volume - volume.mean()) / volume.std().clamp_min(1e-6)


def train(model: nn.Module, steps: int) -> None:
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        volume, labels = balls(24, 24, 24)
        optimiser.zero_grad()
        F.cross_entropy(model(standardised(volume)[None, None]), labels[None]).backward()
        optimiser.step()


def draw(volumes: list[Tensor], depth: int, path: Path) -> None:
    slices = [volume[:, :, depth].float().rot90() for volume in volumes]
    row = torch.cat([(x - x.min()) / (x.max() - x.min()).clamp_min(1e-12) for x in slices], 1)
    Image.fromarray((255 * row).byte().numpy()).save(path)


def main(argv: list[str] | None = None) -> sd.Prediction:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scan", type=Path, nargs="?", help="a 3d NIfTI file")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("maps"), help="a folder")
    parser.add_argument("--tile", type=int, default=48, help="a multiple of 4")
    parser.add_argument("--samples", type=int, default=30)
    parser.add_argument("--steps", type=int, default=200, help="of training, without weights")
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    scan = nibabel.load(args.scan) if args.scan else nibabel.Nifti1Image(balls(80, 72, 56)[0].numpy(), numpy.eye(4))
    if scan.ndim != 3:
        parser.error(f"{args.scan} must have three axes, and has the shape {scan.shape}")
    volume = standardised(torch.tensor(scan.get_fdata(dtype=numpy.float32)))

    model = network(args.classes)
    if args.weights:
        model.load_state_dict(torch.load(args.weights, map_location="cpu"))
    else:
        print("no --weights, so the network only knows bright balls")
        train(model, args.steps)

    mc = sd.MonteCarlo(model, samples=args.samples, seed=0, task="segmentation")
    prediction = mc.tiled(volume[None, None], tile=args.tile, overlap=0.25)[0]

    labels, information = prediction.mean.argmax(0).to(torch.int16), prediction.mutual_information
    maps = {"labels": labels, "entropy": prediction.entropy, "mutual_information": information}
    args.output.mkdir(parents=True, exist_ok=True)
    for name, values in maps.items():
        image = type(scan)(values.numpy(), scan.affine, scan.header, dtype=values.numpy().dtype)
        image.header["cal_min"] = image.header["cal_max"] = 0  # the scan's range of display
        nibabel.save(image, args.output / f"{name}.nii.gz")
    draw([volume, *maps.values()], int(information.sum((0, 1)).argmax()), args.output / "slice.png")
    print(f"wrote {', '.join(maps)} and slice.png in {args.output}")
    return prediction


if __name__ == "__main__":
    main()
