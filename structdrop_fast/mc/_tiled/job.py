"""One call of `MonteCarlo.tiled`: `predict` on the windows, with a store that blends."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ... import _tree
from ..._tree import Tree
from ...nn._structure import structural_copy
from .._dataset.batches import Batch, Inputs
from .._dataset.predict import Job, Settings
from .._dataset.ranks import Ranks
from .._dataset.stores import DiskStore, Store
from .blend import Blend, predictions_in, space_of
from .crop import crop_of
from .grid import Grid, Sides
from .windows import Array, Windows


class _Cropped(Exception):
    """The first window has shown that the network crops, so the windows must lie closer together."""


@dataclasses.dataclass
class Tiled(Job):
    tile: Sides
    overlap: float | Sequence[float]
    blend: str
    crop: Sides | None

    _NAME, _UNIT = "tiled", "window"
    _UNLIKE = "the ranks' inputs differ. tiled shares out the windows of one input; pass shard=False for a rank's own"

    def run(self, x: Array, settings: Callable[[], Settings], progress: bool, shard: bool) -> Tree:
        try:
            return super().run(x, settings, progress, shard)
        except _Cropped as cropped:
            again = dataclasses.replace(self, crop=cropped.args)
        return again.run(x, settings, progress, shard)

    def _batches(self, x: Array, ranks: Ranks, agreed: Settings) -> Windows:
        if not hasattr(x, "shape") or not hasattr(x, "__getitem__"):
            raise TypeError(f"tiled takes a tensor or an array, got {type(x).__name__}")
        if not 3 <= len(shape := tuple(map(int, x.shape))) <= 5 or 0 in shape:
            raise ValueError(f"tiled takes (batch, channels, *space) with 1 to 3 spatial axes, none empty; got {shape}")
        grid = Grid.of(shape[2:], self.tile, self.overlap, self.blend, 0 if self.crop is None else self.crop)
        self._grid, self._examples, self._found = grid, shape[0], list[int]()
        starts = [list(axis.starts) for axis in grid.axes]
        agreed |= {"shape": list(shape), "tile": list(grid.window), "starts": starts, "blend": self.blend}
        agreed |= {"crop": grid.crop} if any(grid.crop) else {}
        return Windows(x, grid, ranks)

    def _store(self, agreed: Settings) -> Store:
        disk = None if self.directory is None else DiskStore(self.directory, agreed)
        return Blend(self._grid, self._examples, lambda: self.heads, disk)

    def _predict(self, batch: Batch, inputs: Inputs, seed: int, first_example: int, ahead: Callable[[], None]) -> Tree:
        arrays, tile = super()._predict(batch, inputs, seed, first_example, ahead), self._grid.window
        found = predictions_in(arrays, self.resolved()) if self.crop is None and not first_example else []
        if {space_of(head, prediction.mean.shape, tile) for prediction, head in found} - {tile}:
            self._found = self._measure_crop(*_tree.leaves(inputs, Tensor))
        return arrays

    def _after_first_round(self, ranks: Ranks) -> None:
        super()._after_first_round(ranks)
        if any(crop := ranks.exchange(self._found)[0]):
            raise _Cropped(*crop)

    @torch.no_grad()
    def _measure_crop(self, window: Tensor) -> list[int]:
        model, heads = structural_copy(self.model), self.resolved()

        def run(number: int, class_axis: int, x: Tensor) -> Tensor:
            buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}  # an observer would write them
            y = _tree.leaves(torch.func.functional_call(model, buffers, x.clone()), Tensor)[number]
            return y.movedim(class_axis, 1) if y.dim() == x.dim() else y[:, None]

        runs = [functools.partial(run, number, head.class_axis) for number, head in enumerate(heads) if head]
        crop, *others = {tuple(crop_of(each, window, axis) for axis in range(2, window.dim())) for each in runs}
        if others or any(cut is None or cut % 1 for cut in crop):
            raise ValueError(
                f"cannot tell where outputs of the shapes {[tuple(each(window).shape) for each in runs]} lie in a "
                f"window of {self._grid.window}; pass crop=, the cells that the network cuts off each side, or crop=0 "
                "if it only rescales. All outputs must share it, and task= can leave one out"
            )
        return [int(cut or 0) for cut in crop]
