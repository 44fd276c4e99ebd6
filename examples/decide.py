"""A decision that can be defended: fine-tune a pretrained timm model, refer its doubtful cases, and write the report.

    python examples/decide.py [FOLDER] --output decision

The folder has a subfolder of images for each class; by default the images are scikit-learn's handwritten digits. A
third of them fine-tunes the last stage with dropout, a third fits the referral, and a third tests both.
"""

import argparse
import json
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchvision.datasets import ImageFolder

import structdrop_fast as sd


def digits(size: int) -> Dataset:
    from sklearn.datasets import load_digits

    data = load_digits()
    images = F.interpolate(torch.tensor(data.images[:, None]).float() / 8 - 1, size, mode="bilinear")
    return TensorDataset(images.expand(-1, 3, -1, -1), torch.tensor(data.target))


def fine_tune(model: nn.Module, data: Dataset, epochs: int) -> None:
    model.requires_grad_(False).eval()
    for part in (model.layer4, model.fc):
        part.requires_grad_(True).train()
    optimiser = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad])
    loader = DataLoader(data, 32, shuffle=True, drop_last=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, epochs * len(loader))
    for _ in range(epochs):
        for images, labels in loader:
            optimiser.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimiser.step()
            schedule.step()


def main(argv: list[str] | None = None) -> sd.Referral:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a ResNet in timm")
    parser.add_argument("--untrained", action="store_true", help="download nothing, and start from random weights")
    parser.add_argument("--size", type=int, default=48, help="of the images")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--risk", type=float, default=0.05, help="the most errors among the cases that are kept")
    parser.add_argument("--output", type=Path, default=Path("decision"), help="a folder")
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    data = ImageFolder(args.folder, timm.data.create_transform(args.size)) if args.folder else digits(args.size)
    train, held_out, test = random_split(data, [1 / 3] * 3)
    model = timm.create_model(
        args.model, pretrained=not args.untrained, num_classes=len(getattr(data, "classes", range(10)))
    )
    sd.add_dropout(model, "channel", p=0.1, where="layer4.*.conv*")
    fine_tune(model, train, args.epochs)
    mc = sd.MonteCarlo(model, samples=30, seed=0)

    def predict(part: Dataset) -> tuple[sd.Prediction, torch.Tensor]:
        return mc.predict(DataLoader(part, 64)), torch.tensor([label for _, label in part])

    referral = sd.Referral.fit(*predict(held_out), risk=args.risk)
    prediction, labels = predict(test)
    refer, wrong = referral(prediction), prediction.mean.argmax(1) != labels
    print(referral)
    print(f"of {len(test)} test images, {wrong.sum()} are wrong; of the {(~refer).sum()} kept, {wrong[~refer].sum()}")

    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "referral.json").write_text(json.dumps(referral.state_dict()))
    sd.report(mc, DataLoader(test, 64), risk=args.risk).save(args.output / "report.html")
    print(f"wrote referral.json and report.html in {args.output}")
    return referral


if __name__ == "__main__":
    main()
