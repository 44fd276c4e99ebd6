"""A pretrained timm classifier, and how sure it is of some photographs and of noise.

    python examples/classify.py [IMAGE ...]

The weights were not trained with dropout, so it goes in the last stage only: before every convolution, the same rate
leaves the model unsure of everything. Check the accuracy on your own data.
"""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader

import structdrop_fast as sd


def photographs(paths: list[Path]) -> dict[str, Image.Image]:
    if paths:
        return {str(path): Image.open(path).convert("RGB") for path in paths}
    from sklearn.datasets import load_sample_image

    return {name: Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")}


def main(argv: list[str] | None = None) -> sd.Prediction:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("images", nargs="*", type=Path, help="by default, the two that come with scikit-learn")
    parser.add_argument("--model", default="resnet50.a1_in1k", help="a convolutional ImageNet-1k model in timm")
    parser.add_argument("--untrained", action="store_true", help="download nothing, and use random weights")
    parser.add_argument("--samples", type=int, default=30)
    parser.add_argument("-p", type=float, default=0.05, help="the dropout rate")
    parser.add_argument("--where", default="layer4.*.conv*", help="a pattern for the convolutions that get dropout")
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    model = timm.create_model(args.model, pretrained=not args.untrained)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = {name: transform(image) for name, image in photographs(args.images).items()}
    images["noise"] = torch.randn_like(next(iter(images.values())))
    loader = DataLoader(list(images.values()), batch_size=8)

    model = sd.add_dropout(model, "channel", p=args.p, where=args.where)
    prediction = sd.MonteCarlo(model, samples=args.samples, seed=0).predict(loader)

    classes = timm.data.ImageNetInfo()
    print(f"{'image':<16}{'class':<24}{'probability':>12}{'entropy':>9}{'mutual information':>20}")
    for row, name in enumerate(images):
        probability, best = prediction.mean[row].max(0)
        label = classes.index_to_description(int(best)).partition(",")[0]
        entropy, information = prediction.entropy[row], prediction.mutual_information[row]
        print(f"{name:<16}{label:<24}{probability:12.2f}{entropy:9.2f}{information:20.2f}")
    return prediction


if __name__ == "__main__":
    main()
