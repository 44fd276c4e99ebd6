"""All that one network predicts. It is computed once, and every measure is taken from it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...mc import MonteCarlo
from .._errors import DivergedError
from ..data._splits import Images
from ..storage import _formats
from . import _inference
from ._checkpoint import Checkpoint

FILE_NAME = "predictions.pt"


@dataclasses.dataclass(frozen=True)
class Outputs:
    """Keys are "validation", "test" and "unfamiliar". A set without images is left out."""

    logits: dict[str, Tensor]  # (N, classes), of one pass with dropout off
    means: dict[str, Tensor]  # (N, classes), the mean probabilities of the samples; empty if there are none
    members: Tensor | None  # (T, N, classes), each sample's probabilities on the test set


def compute(
    checkpoint: Checkpoint, sets: Mapping[str, Images], device: torch.device, *, samples: int, seed: int, title: str
) -> Outputs:
    """A deterministic network is not sampled, nor is any with `samples` 0."""
    model = checkpoint.model(device)
    sets = {name: images for name, images in sets.items() if len(images)}
    logits = {name: _inference.one_pass(model, checkpoint.mean, images) for name, images in sets.items()}
    means, members = {}, None
    if samples and checkpoint.architecture.dropout is not None:
        mc = MonteCarlo(model, samples, seed=seed)
        for name, images in sets.items():
            probs = _inference.sampled(mc, checkpoint.mean, images, title=f"{title}, {name}", members=name == "test")
            means[name], members = (probs.mean(0), probs) if name == "test" else (probs, members)
    if not all(values.isfinite().all() for values in (*logits.values(), *means.values())):
        raise DivergedError(f"{title} has diverged: its predictions are not finite")
    return Outputs(logits, means, members)


def save(outputs: Outputs, path: Path, origin: Mapping[str, object]) -> None:
    """`origin` is what the outputs depend on."""
    _formats.save_tensors(path, "predictions", {"origin": dict(origin), **vars(outputs)})


def is_current(path: Path, origin: Mapping[str, object]) -> bool:
    return path.exists() and _formats.load_tensors(path, "predictions").get("origin") == origin


def load(path: Path) -> Outputs:
    content = _formats.load_tensors(path, "predictions")
    with _formats.reading(path, "predictions"):
        return Outputs(content["logits"], content["means"], content["members"])
