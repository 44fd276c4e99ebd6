"""Each sample's weighted sum over a window's cells, beside the usual moments."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .._prediction import Prediction
from .moments import Moments, probabilities, tempered
from .tasks import Head

Weights = Callable[[Head, tuple[int, ...]], Tensor]  # for an output of that shape, the voxels that each cell counts for


class Volumes(Moments):
    """For a batch of one window. Until `tiled` has finished, volumes are (batch, samples, classes)."""

    def __init__(self, moments: Moments, head: Head, weights: Weights) -> None:
        vars(self).update(vars(moments))
        self._weights, self._class_axis = weights(head, tuple(self.shape)), head.class_axis
        self._volumes: list[Tensor] = []

    def add(self, chunk: Tensor) -> None:
        super().add(chunk)
        self._weights = self._weights.to(chunk.device)
        for y in chunk:
            y = y.movedim(self._class_axis, 1) if y.dim() == self._weights.dim() + 2 else y[:, None]
            values = probabilities(self.link, tempered(y.flatten(2)[None], self.link, 2, self._temperature))
            self._volumes.append((values[0] * self._weights.flatten()).sum(2, dtype=torch.float64))

    def result(self) -> Prediction:
        return dataclasses.replace(super().result(), volumes=torch.stack(self._volumes, 1))
