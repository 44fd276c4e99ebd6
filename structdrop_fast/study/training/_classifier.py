"""Any image classifier as the commands use it: a checkpoint of `train`, the user's own model, or a result of `tune`."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor, nn

from ... import _compat
from ..._warn import describe
from ...mc import MonteCarlo
from ...mc._reduce.tasks import Task
from ...mc._tune.candidate import Dropout
from ...mc._tune.data import head_of, scores_of, task_for
from .._errors import CommandError
from ..data._images import Crop
from ..storage._formats import Format
from ..storage._results import Settings
from . import _checkpoint, _own_model


@dataclasses.dataclass(frozen=True)
class Classifier:
    source: str | Settings  # the value of --model, or a checkpoint's architecture
    model: nn.Module  # in eval mode
    classes: tuple[str, ...]
    mean: Tensor  # (channels, height, width), from 0 to 1
    std: Tensor  # (channels, 1, 1)
    crop: Crop | None = None  # without one, images are stretched
    samples: bool = True  # False if it is to run once, with dropout off
    temperature: float | None = None  # if it is tuned
    outputs: str = "logits"  # or "probabilities"
    named: bool = True  # False if `classes` are only the outputs' numbers
    functional: bool = True  # False if it was tuned with its functional dropout off
    seen: Tensor | None = None  # if it is tuned, `Images.hashes` of what it was trained or tuned on

    def preprocess(self, images: Tensor) -> Tensor:
        """The model's input for uint8 images (N, *mean.shape), on their device."""
        inputs = _checkpoint.centre(images, self.mean.to(images.device)) / self.std.to(images.device)
        return inputs.contiguous() if isinstance(self.source, str) else inputs  # its code may `view` a feature map

    def predictor(self, device: torch.device, samples: int, seed: int, precision: str) -> MonteCarlo:
        """As it was tuned. Shared masks make an image's result independent of its place, and so of the other files."""
        with torch.no_grad():  # the user's own model may return more than its scores
            task = task_for(self.model.to(device)(torch.zeros(2, *self.mean.shape, device=device)), "classification")
        mc = MonteCarlo(self.model, samples, seed=seed, masks="shared", task=task, outputs=self.outputs)
        mc.stratified, mc.temperature = self.temperature is not None, self.temperature or 1.0
        mc.functional, mc.precision = self.functional, precision
        return mc


class _SavedDropout(TypedDict):
    kind: str
    p: float | None
    where: tuple[str, ...]


class _Saved(TypedDict):
    source: str | Settings
    state_dict: dict[str, Tensor]
    classes: list[str]
    mean: Tensor
    std: Tensor
    crop: Settings | None
    dropout: _SavedDropout
    functional: bool
    temperature: float
    seen: Tensor | None  # an older file lacks it


FORMAT = Format[_Saved]("tuned", tensors=True)


def save(classifier: Classifier, dropout: Dropout, temperature: float, path: Path) -> None:
    """The file holds the weights too, so that it stays right if theirs moves or changes."""
    content: _Saved = {
        "source": classifier.source,
        "state_dict": {name: value.cpu() for name, value in classifier.model.state_dict().items()},
        "classes": list(classifier.classes),
        "mean": classifier.mean,
        "std": classifier.std,
        "crop": classifier.crop and classifier.crop._asdict(),
        "dropout": {"kind": dropout.kind, "p": dropout.p, "where": dropout.where},
        "functional": dropout.functional,
        "temperature": temperature,
        "seen": classifier.seen,
    }
    FORMAT.save(path, content)


def of_checkpoint(path: Path) -> Classifier:
    checkpoint = _checkpoint.load(path)
    architecture, mean = checkpoint.architecture, checkpoint.mean
    model, std = checkpoint.model(), torch.ones(len(mean), 1, 1)
    return Classifier(architecture._asdict(), model, checkpoint.classes, mean, std, samples=bool(architecture.dropout))


def of_tuned(path: Path, named: str | None) -> Classifier:
    """A file never decides which code runs, so a factory must be `named` again."""
    saved = FORMAT.load(path)
    with FORMAT.reading(path):
        source, classes, mean = saved["source"], tuple(map(str, saved["classes"])), saved["mean"].float()
        if isinstance(source, str):
            if named is None and not source.startswith(_own_model.TIMM):
                raise CommandError(f"{path} needs code to build its model; if you trust that, add --model {source}")
            model = _own_model.build(named or source, saved["state_dict"], path)
        else:
            model = _checkpoint.Architecture.of(source).build(len(classes), len(mean))
            model.load_state_dict(saved["state_dict"])
        model = Dropout(**saved["dropout"]).apply(model.eval())
        crop = Crop._make(saved["crop"][name] for name in Crop._fields) if saved["crop"] else None
        std, temperature, functional = saved["std"].float(), float(saved["temperature"]), _compat.is_functional(saved)
        classifier = Classifier(
            source, model, classes, mean, std, crop, True, temperature, functional=functional, seen=saved.get("seen")
        )
        if read_output(model, mean.shape, classifier.outputs)[0] != len(classes):
            raise ValueError("its classes do not fit its model")
    return classifier


@torch.no_grad()
def read_output(model: nn.Module, shape: Sequence[int], outputs: str | None) -> tuple[int, str]:
    """The number of classes, and "logits" or "probabilities". It runs the model on two blank images."""
    blank = torch.zeros(2, *shape)
    try:
        scores = scores_of(model(blank.clone()))
    except Exception as error:  # whatever the user's code raises
        raise CommandError(f"the model fails on images of {'x'.join(map(str, shape))}: {describe(error)}") from None
    if scores.dim() != 2 or scores.shape[1] < 2:
        raise CommandError(f"the model must score two classes or more, and for 2 images gives {tuple(scores.shape)}")
    try:
        return scores.shape[1], head_of(model, ((blank,), {}), Task("classification", 1, outputs)).outputs
    except ValueError as error:
        raise CommandError(re.sub(r"outputs='(\w+)'", r"--outputs \1", str(error))) from None
