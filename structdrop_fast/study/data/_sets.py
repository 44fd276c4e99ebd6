"""A set of labelled images, each known by a hash of its pixels and by its group.

A group stays on one side of every split. It is a subfolder of a class, such as patient-7 in cat/patient-7/0.png and
dog/patient-7/1.png; otherwise the pages of one file; otherwise the copies of one image.
"""

import dataclasses
import hashlib
import json
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .._errors import CommandError, say
from . import _sources
from ._sources import Source


@dataclasses.dataclass(frozen=True)
class Images:
    pixels: Tensor  # (N, channels, height, width), uint8, channels-last
    labels: Tensor  # (N,); zeros for unfamiliar images
    hashes: Tensor  # (N, 2), int64: of the pixels, and of the group. The two are equal outside a subfolder or stack.

    @classmethod
    def of(cls, source: Source, labels: np.ndarray, *, groups: bool) -> "Images":
        """Without `groups`, only copies form a group."""
        rows = np.ascontiguousarray(source.images.transpose(0, 2, 3, 1))
        hashes = np.array([_hash(image.tobytes()) for image in rows], np.int64)[:, None].repeat(2, 1)
        for row, name in enumerate(source.groups if groups else ()):
            hashes[row, 1] = _hash(ascii(name).encode()) if name else hashes[row, 0]
        return cls(torch.from_numpy(rows).permute(0, 3, 1, 2), torch.tensor(labels).long(), torch.from_numpy(hashes))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Images":
        return Images(self.pixels.permute(0, 2, 3, 1)[rows].permute(0, 3, 1, 2), self.labels[rows], self.hashes[rows])

    @property
    def groups(self) -> Tensor:
        return self.hashes[:, 1]

    @property
    def grouped(self) -> bool:
        """Whether any image is in a subfolder or a stack."""
        return bool((self.hashes[:, 0] != self.groups).any())

    def among(self, hashes: Tensor) -> Tensor:
        """For each image, whether its pixels or its group are among those that `hashes` name."""
        return torch.isin(self.hashes, hashes).any(1)

    def unseen(self, name: str, hashes: Tensor, used: str = "training or validation") -> "Images":
        """These images, less those among `hashes`, which a message counts. `name` is of the data."""
        copies, seen = torch.isin(self.hashes[:, 0], hashes), self.among(hashes)
        if not seen.any():
            return self
        cause = f"they are {used} images"
        if not torch.equal(copies, seen):
            cause += ", or share a subfolder's name with one; --no-groups ignores subfolders"
        if seen.all():
            raise CommandError(f"none of the {len(self):,} images of {name} can be scored: {cause}")
        say(f"left out {seen.sum():,} of the {len(self):,} images of {name}: {cause}")
        return self[~seen]

    def mean(self) -> Tensor:
        """Of each pixel, from 0 to 1. The sum is exact, so the thread count does not change it."""
        total = self.pixels.numpy().sum(0, dtype=np.int64)
        return torch.from_numpy(total / (255 * len(self))).float().contiguous()

    def fingerprint(self, classes: Sequence[str]) -> str:
        """Names the content, so that data may move but not change under a run."""
        digest = hashlib.sha256(json.dumps([list(self.pixels.shape), list(classes)]).encode())
        digest.update(self.pixels.permute(0, 2, 3, 1).contiguous().numpy().reshape(-1).data)
        digest.update(self.labels.numpy().astype("<i8").tobytes())
        return f"{len(self)} images, hash {digest.hexdigest()[:16]}"


def labels_among(classes: Sequence[str], source: Source, name: str, hint: str = "") -> np.ndarray:
    """Classes are matched by name, so a test set may lack some or order them otherwise."""
    known, names = _sources.normal(classes), _sources.normal(source.classes)
    labels = np.array([known.index(found) if known.count(found) == 1 else -1 for found in names])[source.labels]
    if labels.min() < 0:
        unknown = source.labels[labels.argmin()]
        cause = "the model has more than once" if names[unknown] in known else "the model lacks"
        raise CommandError(f"{name} has a class {source.classes[unknown]!r}, which {cause}{hint}")
    return labels


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)
