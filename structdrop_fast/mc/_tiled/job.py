"""One call of `MonteCarlo.tiled`: `predict` on the windows, with a store that blends."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from ... import _tree
from ..._keys import check_int
from ..._tree import Inputs, Tree
from .._dataset.batches import Batch
from .._dataset.predict import Job, Settings
from .._dataset.ranks import Ranks
from .._dataset.stores import DiskStore, Store
from .._reduce.padding import plain_pass
from .._reduce.tasks import Head
from .._runtime.read import Reading
from .blend import Blend, predictions_in, space_of
from .crop import crop_of
from .grid import Grid, Sides
from .windows import Windows, is_array


class _Cropped(Exception):
    """The first window has shown that the network crops, so the windows must lie closer together."""


@dataclasses.dataclass
class Tiled(Job):
    tile: Sides
    overlap: float | Sequence[float]
    blend: str
    crop: Sides | None
    volumes: bool
    slice_axis: int | None

    _NAME, _UNIT = "tiled", "window"
    _UNLIKE = "the ranks' inputs differ. tiled shares out the windows of one input; pass shard=False for a rank's own"

    def run(self, x: Tree, settings: Callable[[], Settings], progress: bool, shard: bool) -> Tree:
        try:
            return super().run(x, settings, progress, shard)
        except _Cropped as cropped:
            again = dataclasses.replace(self, crop=cropped.args)
        except RuntimeError as error:
            if self.slice_axis is None and "input to conv2d" in str(error):
                raise RuntimeError(f"{error}. To run a 2d model on a volume, pass slice_axis= and a 2d tile") from error
            raise
        return again.run(x, settings, progress, shard)

    def _batches(self, x: Tree, ranks: Ranks, agreed: Settings) -> Windows:
        inputs: Inputs = ((), dict(x)) if isinstance(x, Mapping) else (x if type(x) is tuple else (x,), {})
        if not (arrays := [part for part in _tree.leaves(inputs) if is_array(part)]):
            raise TypeError(f"tiled takes a tensor or an array, got {type(x).__name__}")
        if not 3 <= len(shape := tuple(map(int, arrays[0].shape))) <= 5 or 0 in shape:
            raise ValueError(f"tiled takes (batch, channels, *space) with 1 to 3 spatial axes, none empty; got {shape}")
        sliced = None if self.slice_axis is None else check_int("slice_axis", self.slice_axis, -5, 4) % len(shape) - 2
        if sliced is not None and (
            sliced < 0 or len(shape) == 3 or not -len(shape) <= (self.slice_axis or 0) < len(shape)
        ):
            raise ValueError(f"slice_axis={self.slice_axis} must be one of several spatial axes of {shape}, from 2 on")
        grid = Grid.of(shape[2:], self.tile, self.overlap, self.blend, 0 if self.crop is None else self.crop, sliced)
        self._grid, self._examples, self._found = grid, shape[0], list[int]()
        starts = [list(axis.starts) for axis in grid.axes]
        agreed |= {"shape": list(shape), "tile": list(grid.window), "starts": starts, "blend": self.blend}
        agreed |= ({"crop": grid.crop} if any(grid.crop) else {}) | ({"volumes": True} if self.volumes else {})
        return Windows(inputs, shape, grid, ranks)

    def _reading(self, batch: Batch, number: int) -> Reading:
        def weights(head: Head, shape: tuple[int, ...]) -> Tensor:
            return grid.voxels(number % grid.count, space_of(head, shape, grid.seen(grid.window)))

        grid = self._grid
        return Reading(joined=True, weights=weights if self.volumes else None)

    def _store(self, agreed: Settings) -> Store:
        disk = None if self.directory is None else DiskStore(self.directory, agreed)
        return Blend(self._grid, self._examples, lambda: self.heads, disk)

    def _predict(self, batch: Batch, inputs: Inputs, seed: int, first_example: int, ahead: Callable[[], None]) -> Tree:
        arrays, tile = super()._predict(batch, inputs, seed, first_example, ahead), self._grid.seen(self._grid.window)
        found = predictions_in(arrays, self.resolved()) if self.crop is None and not first_example else []
        if {space_of(head, prediction.mean.shape, tile) for prediction, head in found} - {tile}:
            self._found = self._measure_crop(inputs)
        return arrays

    def _after_first_round(self, ranks: Ranks) -> None:
        super()._after_first_round(ranks)
        if any(crop := ranks.exchange(self._found)[0]):
            raise _Cropped(*crop)

    def _measure_crop(self, inputs: Inputs) -> list[int]:
        """The other inputs stay as they are, but maps take the size of the first."""
        heads, (window, *more) = self.resolved(), _tree.leaves(inputs, Tensor)
        space = window.shape[2:]

        def run(number: int, class_axis: int, x: Tensor) -> Tensor:
            times = [a // b for a, b in zip(x.shape[2:], space, strict=True)]
            others = [y.tile(times) if y.dim() > len(space) and y.shape[-len(space) :] == space else y for y in more]
            y = plain_pass(self.model, _tree.replace(inputs, Tensor, [x, *others]))[number]
            return y.movedim(class_axis, 1) if y.dim() == x.dim() else y[:, None]

        runs = [functools.partial(run, number, head.class_axis) for number, head in enumerate(heads) if head]
        crop, *others = {tuple(crop_of(each, window, axis) for axis in range(2, window.dim())) for each in runs}
        if others or any(cut is None or cut % 1 for cut in crop):
            raise ValueError(
                f"cannot tell where outputs of the shapes {[tuple(each(window).shape) for each in runs]} lie in a "
                f"window of {tuple(space)}; pass crop=, the cells that the network cuts off each side, or crop=0 "
                "if it only rescales. All outputs must share it, and task= can leave one out"
            )
        return [int(cut or 0) for cut in crop]
