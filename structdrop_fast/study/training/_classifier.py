"""Any image classifier as the commands use it: a checkpoint of `train`, the user's own model, or a result of `tune`."""

import dataclasses
from pathlib import Path
from typing import TypedDict, cast

import torch
from torch import Tensor, nn

from ..._tree import Tree
from ...mc._tune.candidate import Dropout
from ...mc._tune.data import scores_of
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

    @property
    def image_shape(self) -> tuple[int, int, int]:
        channels, height, width = self.mean.shape
        return channels, height, width

    def preprocess(self, images: Tensor) -> Tensor:
        """The model's input for uint8 images (N, *image_shape), on their device."""
        inputs = _checkpoint.centre(images, self.mean.to(images.device)) / self.std.to(images.device)
        return inputs.contiguous() if isinstance(self.source, str) else inputs  # its code may `view` a feature map


class _Saved(TypedDict):
    source: str | Settings
    state_dict: dict[str, Tensor]
    classes: list[str]
    mean: Tensor
    std: Tensor
    crop: dict[str, Tree] | None
    dropout: dict[str, Tree]
    temperature: float


_FORMAT = Format[_Saved]("tuned", tensors=True)


def save(classifier: Classifier, dropout: Dropout, temperature: float, path: Path) -> None:
    """The file holds the weights too, so that it stays right if theirs moves or changes."""
    content: _Saved = {
        "source": classifier.source,
        "state_dict": {name: value.cpu() for name, value in classifier.model.state_dict().items()},
        "classes": list(classifier.classes),
        "mean": classifier.mean,
        "std": classifier.std,
        "crop": classifier.crop and classifier.crop._asdict(),
        "dropout": dataclasses.asdict(dropout),
        "temperature": temperature,
    }
    _FORMAT.save(path, content)


def is_tuned(path: Path) -> bool:
    return _FORMAT.matches(path)


def of_checkpoint(path: Path) -> Classifier:
    checkpoint = _checkpoint.load(path)
    architecture, mean = checkpoint.architecture, checkpoint.mean
    model, std = checkpoint.model(), torch.ones(len(mean), 1, 1)
    return Classifier(architecture._asdict(), model, checkpoint.classes, mean, std, samples=bool(architecture.dropout))


def of_tuned(path: Path, named: str | None) -> Classifier:
    """A file never decides which code runs, so a factory must be `named` again."""
    saved = _FORMAT.load(path)
    with _FORMAT.reading(path):
        source, classes, mean = saved["source"], tuple(map(str, saved["classes"])), saved["mean"].float()
        if isinstance(source, str):
            if named is None and not source.startswith(_own_model.TIMM):
                raise CommandError(f"{path} needs code to build its model; if you trust that, add --model {source}")
            model = _own_model.build(named or source, saved["state_dict"], path)
        elif named is not None:
            raise CommandError(f"{path} holds a network of structdrop train, so it takes no --model")
        else:
            model = _checkpoint.Architecture(**cast(Tree, source)).build(len(classes), len(mean))
            model.load_state_dict(saved["state_dict"])
        model = Dropout(**saved["dropout"]).apply(model.eval())
        crop, temperature = saved["crop"] and Crop(**saved["crop"]), float(saved["temperature"])
        classifier = Classifier(source, model, classes, mean, saved["std"].float(), crop or None, True, temperature)
        if count_classes(model, classifier.image_shape) != len(classes):
            raise ValueError("its classes do not fit its model")
    return classifier


@torch.no_grad()
def count_classes(model: nn.Module, shape: tuple[int, int, int]) -> int:
    """Runs the model on two blank images."""
    try:
        scores = scores_of(model(torch.zeros(2, *shape)))
    except Exception as error:  # whatever the user's code raises
        size = "x".join(map(str, shape))
        raise CommandError(f"the model fails on images of {size}: {type(error).__name__}: {error}") from None
    if scores.dim() != 2 or scores.shape[1] < 2:
        raise CommandError(
            f"the model must return a logit for each class, and for 2 images gives {tuple(scores.shape)}"
        )
    if scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 1e-4:
        raise CommandError("the model returns probabilities; leave out its last softmax, so that it returns logits")
    return scores.shape[1]
