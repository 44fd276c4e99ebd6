"""The classifier that the arguments of `predict` and `tune` name."""

import argparse
import dataclasses
import sys
from pathlib import Path

import torch
from torch import nn

from ..._tree import Tree
from ...mc._tune.candidate import rates_of
from .._errors import CommandError
from ..data._images import Crop
from ..training import _checkpoint, _classifier, _own_model
from ..training._classifier import Classifier

_OWN_FLAGS = ("weights", "image_size", "mean", "std", "crop", "classes")


def files(args: argparse.Namespace) -> list[Path]:
    """Those that the classifier is read from."""
    checkpoint = args.checkpoint and _checkpoint.file_of(args.checkpoint)
    return [path for path in (checkpoint, args.weights, args.classes) if path]


def classifier(args: argparse.Namespace) -> Classifier:
    if args.checkpoint is None:
        return _own(args)
    path = _checkpoint.file_of(args.checkpoint)
    if given := [name for name in _OWN_FLAGS if getattr(args, name) is not None]:
        raise CommandError(f"--{given[0].replace('_', '-')} goes with --model, in place of the checkpoint {path}")
    if _classifier.is_tuned(path):
        return _classifier.of_tuned(path, args.model)
    found = _classifier.of_checkpoint(path)
    if args.model is not None:
        raise CommandError(f"{path} holds a network of structdrop train, so it takes no --model")
    return found


def _own(args: argparse.Namespace) -> Classifier:
    """Flags override timm's config."""
    model = _own_model.build(args.model, args.weights and _own_model.read_weights(args.weights), args.weights)
    config: Tree = getattr(model, "pretrained_cfg", None) or {}
    size = args.image_size or config.get("input_size", ())[1:]
    if not size:
        raise CommandError("--image-size is needed, and --mean and --std if the model was trained with them")
    if args.weights is None and not args.model.startswith(_own_model.TIMM):
        print(f"there is no --weights, so the model has those that {args.model} gave it", file=sys.stderr)
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    channels = first.in_channels if first is not None and first.in_channels in (1, 3) else len(args.mean or "RGB")
    mean, std = (_by_channel(name, args, config.get(name, (one,)), channels) for name, one in (("mean", 0), ("std", 1)))
    crop = None
    if fraction := args.crop or config.get("crop_pct"):
        crop = Crop(fraction, config.get("interpolation", "bilinear"), config.get("crop_mode") == "squash")
    mean = mean.expand(channels, *size)
    count = _classifier.count_classes(model, (channels, size[0], size[1]))
    found = Classifier(args.model, model, tuple(map(str, range(count))), mean, std, crop, bool(rates_of(model)))
    numbers = [",".join(f"{value:g}" for value in values[:, 0, 0].tolist()) for values in (mean, std)]
    framing = f"cropped to the central {crop.fraction:g}" if crop else "stretched"
    print(f"images are {framing}, {size[0]}x{size[1]}, with mean {numbers[0]} and std {numbers[1]}", file=sys.stderr)
    return found if args.classes is None else dataclasses.replace(found, classes=_names(args.classes, count))


def _by_channel(name: str, args: argparse.Namespace, default: tuple[float, ...], channels: int) -> torch.Tensor:
    values = getattr(args, name) or default
    if len(values) not in (1, channels):
        raise CommandError(f"the model takes {channels} channels, so --{name} needs as many values, or one")
    return torch.tensor(values, dtype=torch.float32).expand(channels)[:, None, None]


def _names(path: Path, count: int) -> tuple[str, ...]:
    lines = path.read_text(encoding="utf-8-sig", errors="backslashreplace").splitlines()
    names = tuple(filter(None, map(str.strip, lines)))
    if len(names) != count:
        raise CommandError(f"{path} names {len(names)} classes, one on each line, and the model has {count}")
    return names
