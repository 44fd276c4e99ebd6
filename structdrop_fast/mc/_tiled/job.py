"""One call of `MonteCarlo.tiled`: `predict` on the windows, with a store that blends."""

import dataclasses
from collections.abc import Sequence

from ..._tree import Tree
from .._dataset.predict import Job, Options
from .._dataset.ranks import Ranks
from .._dataset.stores import DiskStore, Store
from .blend import Blend
from .grid import Grid
from .windows import Windows, check_shape


@dataclasses.dataclass
class Tiled(Job):
    tile: int | Sequence[int]
    overlap: float | Sequence[float]
    blend: str

    _NAME, _UNIT = "tiled", "window"
    _UNLIKE = "the ranks' inputs differ. tiled shares out the windows of one input; pass shard=False for a rank's own"

    def _batches(self, loader: Tree, ranks: Ranks, agreed: Options) -> Windows:
        self._shape = shape = check_shape(loader)
        self._grid = grid = Grid.of(shape[2:], self.tile, self.overlap, self.blend)
        starts = [list(axis.starts) for axis in grid.axes]
        agreed |= {"shape": list(shape), "tile": list(grid.tile), "starts": starts, "blend": self.blend}
        return Windows(loader, grid, ranks)

    def _store(self, agreed: Options) -> Store:
        disk = None if self.directory is None else DiskStore(self.directory, agreed)
        return Blend(self._grid, self._shape[0], lambda: self.heads, disk)
