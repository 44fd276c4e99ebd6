"""`structdrop tune`: choose dropout and a temperature for a trained classifier, and save it for `predict`."""

import argparse
import dataclasses
import sys

import torch

from ...mc import tune
from .._errors import CommandError
from ..data import _sources, _splits
from ..training import _classifier, _devices
from ..training._classifier import Classifier
from . import _model, _options

_BATCH = 64


def run(args: argparse.Namespace) -> None:
    device = _devices.alone("tune", args.device).device
    classifier = _model.classifier(args)
    if classifier.temperature is not None:
        raise CommandError(f"{args.checkpoint} is tuned already; tune the model that it was made from")
    target = _options.target(args.out, [*_model.files(args), args.data])
    channels, height, width = classifier.image_shape
    source = _sources.read(args.data, train=False, size=(height, width), channels=channels, crop=classifier.crop)
    if args.checkpoint is None and args.classes is None:
        classifier = _named_by(source, classifier, args.data)
    labels = torch.from_numpy(_splits.labels_among(classifier.classes, source, args.data))
    batches = zip(
        map(classifier.preprocess, torch.from_numpy(source.images).split(_BATCH)), labels.split(_BATCH), strict=True
    )
    try:
        model = classifier.model.to(device)
        result = tune(model, batches, samples=args.samples, seed=args.seed, progress=sys.stderr.isatty())
    except ValueError as error:
        raise CommandError(str(error)) from None
    assert result.winner.dropout is not None
    _classifier.save(classifier, result.winner.dropout, result.predictor.temperature, target)
    print(result)
    if result.plain.accuracy < 1.5 / len(classifier.classes):
        print(
            "warning: the model is hardly above chance; check its weights, classes and preprocessing", file=sys.stderr
        )
    factory = f" --model {args.model}" if args.model and not args.model.startswith("timm:") else ""
    print(f"Use it with: structdrop predict {args.out} IMAGES{factory}")


def _named_by(source: _sources.Source, classifier: Classifier, data: str) -> Classifier:
    """Data with all the classes names them, in torchvision's order. Other data must have their numbers for names."""
    if len(source.classes) == len(classifier.classes):
        return dataclasses.replace(classifier, classes=source.classes)
    if not set(source.classes) <= set(classifier.classes):
        raise CommandError(
            f"{data} has {len(source.classes)} classes and the model {len(classifier.classes)}; "
            "name the model's in a file, one on each line, and give that as --classes"
        )
    return classifier
