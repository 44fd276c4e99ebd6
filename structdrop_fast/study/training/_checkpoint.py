"""A trained network, with all that is needed to use it. docs/command-line.md gives the file's format."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict, cast

import torch
from torch import Tensor, nn

from ... import _compat
from ...models import preact_resnet
from .._errors import CommandError
from ..data._sets import Images
from ..data._splits import shuffled
from ..storage._formats import Format
from ..storage._results import Settings
from ._weights import is_foreign

FILE_NAME = "model.pt"  # in a folder of `structdrop train`
UNLISTED = "does not list its training images, as a network trained now would, so any among these are scored too"


class Architecture(NamedTuple):
    """Arguments of `preact_resnet`. A deterministic network has `dropout` None and `p` 0."""

    depth: int
    width: int
    dropout: str | None
    p: float

    @classmethod
    def of(cls, saved: Settings) -> "Architecture":
        return cls._make(saved[name] for name in cls._fields)

    def build(self, classes: int, channels: int) -> nn.Module:
        model = preact_resnet(num_classes=classes, in_channels=channels, **self._asdict())
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    architecture: Architecture
    classes: tuple[str, ...]
    mean: Tensor  # (channels, height, width), float32: each pixel's mean over the training images, from 0 to 1
    state_dict: Mapping[str, Tensor]
    epoch: int = 0  # how many epochs these weights were trained for
    settings: Settings = dataclasses.field(default_factory=dict)  # of the training, as in settings.json
    seen: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)  # `Images.hashes`, by "train" and "validation"

    def recognise(self, images: Images) -> Mapping[str, Tensor]:
        """`seen`, which an older file lacks. Its settings still give it, if `images` are exactly its data."""
        if self.seen and _compat.is_split_by_row(self.settings):  # it lists images, and not their groups
            return {name: torch.cat([own, images.groups[images.among(own)]]) for name, own in self.seen.items()}
        if self.seen:
            return self.seen
        test, validation = (cast(int, self.settings.get(f"{name}_size", 0)) for name in ("test", "validation"))
        whole, _ = shuffled(images, None)
        parts = {"train": whole[test + validation :], "validation": whole[test : test + validation]}
        same = parts["train"].fingerprint(self.classes) == self.settings.get("train_data")
        return {name: part.hashes for name, part in parts.items()} if same else {}

    def model(self, device: torch.device | str = "cpu") -> nn.Module:
        """The network, channels-last and in eval mode. It takes the result of `preprocess`."""
        model = self.architecture.build(len(self.classes), len(self.mean))
        model.load_state_dict(self.state_dict)
        return model.to(device).eval()

    def preprocess(self, images: Tensor) -> Tensor:
        """The network's input for images (N, *mean.shape), uint8 or floats from 0 to 1, on their device."""
        return centre(images, self.mean.to(images.device))


class _Saved(TypedDict):
    architecture: Settings
    classes: list[str]
    mean: Tensor
    state_dict: dict[str, Tensor]
    epoch: int
    settings: Settings
    seen: dict[str, Tensor]


_FORMAT = Format[_Saved]("checkpoint", tensors=True)


def centre(images: Tensor, mean: Tensor) -> Tensor:
    scaled = images / 255 if images.dtype == torch.uint8 else images.float()
    return (scaled - mean).contiguous(memory_format=torch.channels_last)


def save(checkpoint: Checkpoint, path: Path) -> None:
    plain = {"architecture": checkpoint.architecture._asdict(), "classes": list(checkpoint.classes)}
    _FORMAT.save(path, cast(_Saved, vars(checkpoint) | plain))


def file_of(path: Path) -> Path:
    """A checkpoint may be named by its network's folder."""
    if not (path / FILE_NAME).exists() and (network := min(path.glob(f"networks/*/{FILE_NAME}"), default=None)):
        raise CommandError(f"{path} is a study; name one of its networks, such as {network.parent}")
    return path / FILE_NAME if path.is_dir() else path


def load(path: Path) -> Checkpoint:
    """Reads a checkpoint, or the one in a network's folder. A missing or unusable file raises `CommandError`."""
    path = file_of(path)
    try:
        content = _FORMAT.load(path)
    except CommandError:
        if not is_foreign(path):
            raise
        raise CommandError(
            f"{path} is not a structdrop checkpoint file, but holds another model's weights; predict and tune take it "
            "as --weights, with --model package.module:factory or --model timm:NAME"
        ) from None
    with _FORMAT.reading(path):
        checkpoint = Checkpoint(
            Architecture.of(content["architecture"]),
            tuple(map(str, content["classes"])),
            content["mean"].float(),
            dict(content["state_dict"]),
            int(content["epoch"]),
            dict(content["settings"]),
            {name: hashes.long() for name, hashes in content.get("seen", {}).items()},
        )
        with torch.device("meta"):  # so that a wrong width allocates nothing
            due = checkpoint.architecture.build(len(checkpoint.classes), len(checkpoint.mean)).state_dict()
        shapes = {name: value.shape for name, value in checkpoint.state_dict.items()}
        if shapes != {name: value.shape for name, value in due.items()}:
            raise ValueError("its weights do not fit its architecture")
        if not all(value.isfinite().all() for value in (checkpoint.mean, *checkpoint.state_dict.values())):
            raise ValueError("its weights are not finite")
    return checkpoint
