"""The classifier that the arguments of `predict` and `tune` name."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, cast

import torch
from PIL import Image
from torch import nn

from ..._warn import describe
from ...mc._tune.candidate import rates_of
from ...mc._tune.tail import has_functional_dropout
from .._errors import CommandError, say
from ..data._images import Crop
from ..training import _checkpoint, _classifier, _own_model, _weights
from ..training._classifier import Classifier
from . import _classes

OWN_FLAGS = ("weights", "image_size", "mean", "std", "crop", "classes", "outputs")


class _Config(TypedDict, total=False):
    """timm's names for a model's preprocessing."""

    input_size: Sequence[int]  # channels, height, width
    mean: Sequence[float]
    std: Sequence[float]
    crop_pct: float
    crop_mode: str
    interpolation: str


def files(args: argparse.Namespace) -> list[Path]:
    """Those that the classifier is read from."""
    checkpoint = args.checkpoint and _checkpoint.file_of(args.checkpoint)
    weights = _weights.files_of(args.weights) if args.weights else []
    return [path for path in (checkpoint, *weights, args.classes) if path]


def classifier(args: argparse.Namespace) -> Classifier:
    if args.checkpoint is None:
        return _own(args)
    path = _checkpoint.file_of(args.checkpoint)
    if given := [name for name in OWN_FLAGS if getattr(args, name) is not None]:
        raise CommandError(f"--{given[0].replace('_', '-')} goes with --model, in place of the checkpoint {path}")
    tuned = _classifier.FORMAT.matches(path)
    found = _classifier.of_tuned(path, args.model) if tuned else _classifier.of_checkpoint(path)
    if args.model is not None and not isinstance(found.source, str):
        raise CommandError(f"{path} holds a network of structdrop train, so it takes no --model")
    return found


def _own(args: argparse.Namespace) -> Classifier:
    """Flags override timm's config, or Hugging Face's."""
    weights = _weights.read(args.weights) if args.weights else None
    model = _own_model.build(args.model, weights.state_dict if weights else None, args.weights)
    notes = weights.notes if weights else {}
    config = _of_timm(model, notes, args) or _of_hugging_face(model, args)
    size = args.image_size or config.get("input_size", ())[1:]
    if not size:
        raise CommandError("--image-size is needed, and --mean and --std if the model was trained with them")
    if args.weights is None and not args.model.startswith(_own_model.TIMM):
        say(f"there is no --weights, so the model has those that {args.model} gave it")
    if weights and weights.choice:
        say(weights.choice)
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    channels = first.in_channels if first is not None and first.in_channels in (1, 3) else len(args.mean or "RGB")
    mean = _by_channel("mean", args, config.get("mean", [0]), channels).expand(channels, *size)
    std = _by_channel("std", args, config.get("std", [1]), channels)
    crop = None
    if fraction := args.crop or config.get("crop_pct"):
        crop = Crop(fraction, config.get("interpolation", "bilinear"), config.get("crop_mode") == "squash")
    count, outputs = _classifier.read_output(model, mean.shape, args.outputs)
    places = [notes, vars(model), getattr(getattr(model, "config", None), "__dict__", {}), config]
    names = _classes.in_file(args.classes, count) if args.classes else _classes.recorded(places, count)
    numbers = [",".join(f"{value:g}" for value in values[:, 0, 0].tolist()) for values in (mean, std)]
    stretched = crop is None or (crop.squash and math.isclose(crop.fraction, 1))
    framing = "stretched" if stretched else f"cropped to the central {fraction:g}"
    say(f"images are {framing}, {size[0]}x{size[1]}, with mean {numbers[0]} and std {numbers[1]}")
    classes = names or tuple(map(str, range(count)))
    samples = bool(rates_of(model)) or has_functional_dropout(model, ((torch.zeros(2, *mean.shape),), {}))
    return Classifier(args.model, model, classes, mean, std, crop, samples, outputs=outputs, named=bool(names))


def _of_timm(model: nn.Module, notes: _weights.Notes, args: argparse.Namespace) -> _Config:
    """A timm model's own, overridden by its folder's config.json or by the flags that timm's train.py recorded."""
    config, saved = dict(getattr(model, "pretrained_cfg", None) or {}), notes.get("pretrained_cfg")
    flags = getattr(notes.get("args"), "__dict__", {})
    if config and "crop_pct" in flags:
        if args.model.startswith(_own_model.TIMM) and (flags.get("gp") or flags.get("model_kwargs")):
            raise CommandError(f"{args.weights} was trained with --gp or --model-kwargs, so --model must be a factory")
        config |= {"input_size": [3, side, side]} if (side := flags.get("img_size")) else {}
        config |= {name: flags[name] for name in _Config.__annotations__ if flags.get(name)}
    return cast(_Config, config | saved if config and isinstance(saved, dict) else config)


def _of_hugging_face(model: nn.Module, args: argparse.Namespace) -> _Config:
    """Unless there is --mean: what the image processor does that is beside the weights, or where the model is from."""
    beside = args.weights and next(_weights.files_of(args.weights)[0].parent.glob("*processor_config.json"), None)
    place = beside.absolute().parent if beside else getattr(model, "name_or_path", "")
    if args.mean or not place or not hasattr(model, "base_model_prefix"):
        return {}
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
        colours = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
        pixels = processor(colours, return_tensors="pt")["pixel_values"]
        black, white, red = pixels.double().mean((2, 3))
        if not torch.allclose(red, torch.cat([white[:1], black[1:]])):
            raise ValueError("it reorders the channels")
    except Exception as error:
        if isinstance(error, OSError) and not beside:  # the model came without one
            return {}
        hint = "give --image-size, --mean and --std"
        raise CommandError(f"cannot follow the image processor of {place} ({describe(error)}); {hint}") from None
    saved, side = processor.to_dict(), pixels.shape[2]
    edge = saved.get("size", {}).get("shortest_edge")
    share = saved.get("crop_pct") or math.nextafter(side / (edge or saved.get("size", {}).get("height", side)), 0)
    if "ConvNext" in type(processor).__name__ and side >= 384:  # it then ignores its crop_pct
        share, edge = 1, None
    return {
        "input_size": pixels.shape[1:],
        "mean": (black / (black - white)).tolist(),
        "std": (1 / (white - black)).tolist(),
        "crop_pct": share,
        "crop_mode": "center" if edge else "squash",
        "interpolation": Image.Resampling(saved.get("resample", 2)).name.lower(),
    }


def _by_channel(name: str, args: argparse.Namespace, default: Sequence[float], channels: int) -> torch.Tensor:
    values = getattr(args, name) or default
    if len(values) not in (1, channels):
        raise CommandError(f"the model takes {channels} channels, so --{name} needs as many values, or one")
    return torch.tensor(values, dtype=torch.float32).expand(channels)[:, None, None]
