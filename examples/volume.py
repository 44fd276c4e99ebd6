"""From a NIfTI scan to maps in its own space and volumes in millilitres, with several folds and flips.

    python examples/volume.py scan.nii.gz --weights fold*.pt --output maps

The weights are state dicts for `network`, which stands for your own. Without them, two folds first learn to find bright
balls in noise, and without a scan they are given one of those.
"""

import argparse
from pathlib import Path

import nibabel
import numpy
import torch
import torch.nn.functional as F
from monai import transforms
from monai.networks.nets import UNet
from torch import Tensor, nn

import structdrop_fast as sd


def network(classes: int) -> nn.Module:
    return UNet(3, 1, classes, (8, 16, 32), (2, 2), num_res_units=1, norm="batch", dropout=0.1)


def balls(*size: int) -> tuple[Tensor, Tensor]:
    """A noisy volume, and the class of each voxel."""
    cells = torch.cartesian_prod(*map(torch.arange, size)).float()
    centres = torch.rand(1 + len(cells) // 4000, 3) * torch.tensor(size)
    inside = (torch.cdist(cells, centres) < 4 + 2 * torch.rand(len(centres))).any(1).view(size)
    return inside + 0.3 * torch.randn(size), inside.long()


def trained(model: nn.Module, steps: int) -> nn.Module:
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        volume, labels = balls(24, 24, 24)
        optimiser.zero_grad()
        F.cross_entropy(model(transforms.NormalizeIntensity()(volume[None]).as_tensor()[None]), labels[None]).backward()
        optimiser.step()
    return model


def main(argv: list[str] | None = None) -> Tensor:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scan", type=Path, nargs="?", help="a 3d NIfTI file")
    parser.add_argument("--weights", type=Path, nargs="+", default=[], help="of each fold")
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--spacing", type=float, default=1.5, help="in mm, that the network was trained at")
    parser.add_argument("--tile", type=int, default=48, help="a multiple of 4")
    parser.add_argument("--samples", type=int, default=8, help="of each fold; 8 take each flip once")
    parser.add_argument("--steps", type=int, default=200, help="of training, without weights")
    parser.add_argument("--output", type=Path, default=Path("maps"), help="a folder")
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    if args.scan is None:
        args.output.mkdir(parents=True, exist_ok=True)
        args.scan, (volume, labels) = args.output / "balls.nii.gz", balls(80, 72, 56)
        nibabel.save(nibabel.Nifti1Image(volume.numpy(), numpy.diag([-1.5, 1.5, 1.5, 1])), args.scan)
        print(f"the balls fill {labels.sum() * 1.5**3 / 1000:.1f} mL")
    models = [network(args.classes) for _ in args.weights] or [trained(network(2), args.steps) for _ in range(2)]
    for model, path in zip(models, args.weights, strict=False):
        model.load_state_dict(torch.load(path, map_location="cpu"))

    prepare = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "RAS", labels=None),
            transforms.Spacingd("image", [args.spacing] * 3),
            transforms.NormalizeIntensityd("image"),
        ]
    )
    item = prepare({"image": args.scan})
    members = [sd.MonteCarlo(model, args.samples, seed=seed, augment="flips") for seed, model in enumerate(models)]
    maps = sd.DeepEnsemble(members, task="segmentation").tiled(item["image"][None], args.tile, volumes=True)[0]

    item |= {"mean": maps.mean, "entropy": maps.entropy[None], "information": maps.mutual_information[None]}
    item = transforms.Invertd(["mean", "entropy", "information"], prepare, "image", nearest_interp=False)(item)
    item["labels"] = item["mean"].argmax(0, keepdim=True)
    for name in ("labels", "entropy", "information"):
        transforms.SaveImage(args.output, name, separate_folder=False, print_log=False)(item[name])
    print(f"wrote labels, entropy and mutual information in {args.output}")

    millilitres = maps.volumes * args.spacing**3 / 1000  # (samples, classes)
    for label, each in list(enumerate(millilitres.T))[1:]:
        print(f"class {label}: {each.mean():.1f} mL, with a standard deviation of {each.std():.1f}")
    return millilitres


if __name__ == "__main__":
    main()
