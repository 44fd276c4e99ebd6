"""`structdrop tune`: choose dropout and a temperature for a trained classifier, and save it for `predict`."""

import argparse
import dataclasses
import sys

import torch

from ...mc import tune
from ...mc._tune.data import scores_of
from .._errors import CommandError, say, warn
from ..data import _sources, _splits
from ..data._sets import Images, labels_among
from ..training import _checkpoint, _classifier, _devices
from ..training._classifier import Classifier
from . import _classes, _model, _options

_BATCH = 64


def run(args: argparse.Namespace) -> None:
    device = _devices.alone("tune", args.device).device
    classifier = _model.classifier(args)
    if classifier.temperature is not None:
        raise CommandError(f"{args.checkpoint} is tuned already; tune the model that it was made from")
    target = _options.target(args.out, [*_model.files(args), args.data], args, _classifier.FORMAT.matches)
    model = classifier.model.to(device)
    classifier, images = labelled(args, args.data, classifier, device)
    seen = {} if args.checkpoint is None else _checkpoint.load(args.checkpoint).recognise(images)
    if seen:
        images = images.unseen(args.data, seen["train"], "training")
    elif args.checkpoint is not None:
        warn(f"{args.checkpoint} {_checkpoint.UNLISTED}")
    classifier = dataclasses.replace(classifier, seen=torch.cat([x.flatten() for x in (images.hashes, *seen.values())]))
    images = _halved(images, args)
    batches = zip(map(classifier.preprocess, images.pixels.split(_BATCH)), images.labels.split(_BATCH), strict=True)
    outputs, progress = classifier.outputs, sys.stderr.isatty()
    try:
        result = tune(model, batches, samples=args.samples, seed=args.seed, outputs=outputs, progress=progress)
    except ValueError as error:
        raise CommandError(str(error)) from None
    assert result.winner.dropout is not None
    _classifier.save(classifier, result.winner.dropout, result.predictor.temperature, target)
    print(result)
    if result.plain.accuracy < 1.5 / len(classifier.classes):
        warn("the model is hardly above chance; check its weights, classes and preprocessing")
    factory = f" --model {args.model}" if args.model and not args.model.startswith("timm:") else ""
    print(f"Use it with: structdrop predict {args.out} IMAGES{factory}")


@torch.no_grad()
def labelled(
    args: argparse.Namespace, data: str, classifier: Classifier, device: torch.device
) -> tuple[Classifier, Images]:
    """The classifier with its classes named, and the images of `data`."""
    channels, height, width = classifier.mean.shape
    source = _sources.read(data, train=False, size=(height, width), channels=channels, crop=classifier.crop)
    order = classifier.classes
    only_numbers = all(name.isdigit() and name not in order for name in source.classes)
    if not classifier.named or (only_numbers and args.checkpoint is None):
        inputs = (classifier.preprocess(part.to(device)) for part in torch.from_numpy(source.images).split(_BATCH))
        predicted = torch.cat([scores_of(classifier.model(part)).argmax(1).cpu() for part in inputs])
        order = _classes.inferred(source, predicted.numpy(), len(order), data)
        classifier = classifier if classifier.named else dataclasses.replace(classifier, classes=order)
    hint = "" if args.checkpoint else "; --classes renames the model's"
    return classifier, Images.of(source, labels_among(order, source, data, hint), groups=not args.no_groups)


def _halved(images: Images, args: argparse.Namespace) -> Images:
    """In an order that keeps each group within one of `tune`'s halves, which are those of its seed's permutation."""
    whole, ends = _splits.shuffled(images, "groups")
    if len(ends) == len(images):
        return images
    middle = _splits.cut(ends, 0, len(images) // 2)
    size, hint = min(middle, len(images) - middle), "; --no-groups splits by image" * images.grouped
    if not size:
        raise CommandError(f"the images of {args.data} are all in one group, and tune needs two halves{hint}")
    say(
        f"each of {len(ends):,} subfolders, stacks or different images stays in one half; "
        f"the halves have {size:,} of the {len(images):,} images each{hint}"
    )
    places = torch.randperm(2 * size, generator=torch.Generator().manual_seed(args.seed))
    return whole[torch.cat([torch.arange(size), middle + torch.arange(size)])[places.argsort()]]
