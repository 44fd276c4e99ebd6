"""All that one network predicts. It is computed once, and every measure is taken from it."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from ...mc import MonteCarlo, tune
from ...mc._tune.result import Tuning
from .._errors import CommandError, DivergedError
from ..data._sets import Images
from ..storage._formats import Format
from ..storage._results import Settings
from . import _inference
from ._checkpoint import Checkpoint

FILE_NAME = "predictions.pt"


class Sampling(NamedTuple):
    samples: int
    seed: int
    precision: str


class Outputs(TypedDict):
    """Keys are "validation", "test", "unfamiliar", "noise" and "blur". A set without images is left out."""

    logits: dict[str, Tensor]  # (N, classes), of one pass with dropout off
    means: dict[str, Tensor]  # (N, classes), the mean probabilities of the samples; empty if there are none
    members: Tensor | None  # (T, N, classes), each sample's probabilities on the test set


class _Saved(Outputs):
    origin: Settings  # what the outputs depend on


FORMAT = Format[_Saved]("predictions", tensors=True)


def compute(
    checkpoint: Checkpoint, sets: Mapping[str, Images], device: torch.device, sampling: Sampling, title: str
) -> Outputs:
    """A deterministic network is not sampled, nor is any without samples."""
    model = checkpoint.model(device)
    logits = {name: _inference.one_pass(model, checkpoint.mean, images) for name, images in sets.items()}
    means, members = {}, None
    if sampling.samples and checkpoint.architecture.dropout is not None:
        mc = MonteCarlo(model, sampling.samples, seed=sampling.seed, precision=sampling.precision)
        for name, images in sets.items():
            probs = _inference.sampled(mc, checkpoint.mean, images, title=f"{title}, {name}", members=name == "test")
            means[name], members = (probs.mean(0), probs) if name == "test" else (probs, members)
    if not all(values.isfinite().all() for values in (*logits.values(), *means.values())):
        raise DivergedError(f"{title} has diverged: its predictions are not finite")
    return {"logits": logits, "means": means, "members": members}


def tuned(
    checkpoint: Checkpoint, sets: Mapping[str, Images], device: torch.device, sampling: Sampling
) -> tuple[Tuning, dict[str, Tensor]]:
    """The tuning on the validation images, and its mean probabilities for the other sets."""
    model, mean, others = checkpoint.model(device), checkpoint.mean, dict(sets)
    validation = others.pop("validation")
    batches = _inference.batches(model, mean, validation, None)
    labelled = ((inputs, validation.labels[start : start + len(inputs)]) for start, inputs in batches)
    try:
        result = tune(model, labelled, samples=sampling.samples, seed=sampling.seed, progress=sys.stderr.isatty())
    except ValueError as error:
        raise CommandError(f"cannot tune on the validation images: {error}") from None
    result.predictor.precision = sampling.precision
    means = {
        name: _inference.sampled(result.predictor, mean, images, title=f"tuned, {name}", members=False)
        for name, images in others.items()
    }
    return result, means


def load(folder: Path) -> Outputs:
    saved = FORMAT.load(folder / FILE_NAME)
    with FORMAT.reading(folder / FILE_NAME):
        return {"logits": saved["logits"], "means": saved["means"], "members": saved["members"]}
