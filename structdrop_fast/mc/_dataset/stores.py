"""Where `predict` keeps its results: in memory, or in a directory. `load_prediction` gives the format."""

import contextlib
import functools
import io
import itertools
import json
import math
import mmap
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy
import torch
from numpy import ndarray

from ... import _files, _tree
from ..._tree import Tree
from .._prediction import Prediction
from .._reduce.tasks import children

FORMAT = "structdrop_fast.prediction"
VERSION = 1
MANIFEST = "manifest.json"

Json: TypeAlias = "Mapping[str, Json] | Sequence[Json] | str | int | None"

# Without this flag Linux refuses a private mapping that is larger than its memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Store:
    """Joins batches, which are trees of arrays, along axis 0. Buffers grow in place, so nothing is held twice.

    An array may have one more axis whose length varies. Its batches are then padded with zeros at the end.
    """

    def __init__(self) -> None:
        self.examples = 0
        self._template: Tree = None  # the first batch, with no rows
        self._columns: list[ndarray] = []  # its arrays
        self._shapes: list[list[tuple[int, ...]]] = []  # of each column's batches
        self._varying: dict[int, int] = {}  # a column's axis of varying length

    def append(self, batch: Tree) -> None:
        arrays = _tree.leaves(batch, ndarray)
        if not self._columns:
            self._columns, self._shapes = [array[:0].copy() for array in arrays], [[] for _ in arrays]
            self._template = _tree.replace(batch, ndarray, self._columns)
            self._open()
        if _layout(batch, len) != _layout(self._template, len) or not all(map(self._fits, itertools.count(), arrays)):
            raise ValueError(
                f"results cannot be joined: from example {self.examples} on they are {_layout(batch)}, "
                f"and before that {_layout(self._template)}; a callback takes results of any shape"
            )
        for column, array in enumerate(arrays):
            self._write(column, _bytes(array))
            self._shapes[column].append(array.shape)
        self.examples += len(arrays[0])

    def finish(self) -> Tree:
        for column in self._varying:
            padded = bytearray()
            for block in self._padded(column, io.BytesIO(self._buffers[column])):
                padded += block
            self._buffers[column] = padded
        pairs = zip(self._buffers, self._columns, strict=True)
        arrays = [numpy.frombuffer(buffer, x.dtype).reshape(self.examples, *x.shape[1:]) for buffer, x in pairs]
        return _tree.replace(self._template, ndarray, map(torch.from_numpy, arrays))

    def close(self) -> None:
        """Release what an unfinished store holds."""

    def _open(self) -> None:
        self._buffers = [bytearray() for _ in self._columns]

    def _write(self, column: int, values: memoryview) -> None:
        self._buffers[column] += values

    def _fits(self, column: int, array: ndarray) -> bool:
        axes = [axis for axis in range(1, array.ndim) if array.shape[axis] != self._columns[column].shape[axis]]
        return not axes or axes == [self._varying.setdefault(column, axes[0])]

    def _padded(self, column: int, written: BinaryIO) -> Iterator[memoryview]:
        """Reads a column's batches back, each at the greatest length."""
        dtype, shapes = self._columns[column].dtype, self._shapes[column]
        largest = numpy.max(shapes, 0)[1:].tolist()
        self._columns[column] = numpy.empty((0, *largest), dtype)
        blocks = (numpy.frombuffer(written.read(math.prod(s) * dtype.itemsize), dtype).reshape(s) for s in shapes)
        return (_bytes(numpy.pad(x, [(0, gap) for gap in numpy.subtract((len(x), *largest), x.shape)])) for x in blocks)


class DiskStore(Store):
    """Writes beside `directory`, and gives the result that name once it is whole."""

    def __init__(self, directory: str | os.PathLike[str], settings: dict[str, object]) -> None:
        super().__init__()
        if not isinstance(directory, (str, os.PathLike)):
            raise TypeError(f"directory must be a path, got {directory!r}")
        self._target = Path(directory).absolute()
        if os.path.lexists(self._target):
            raise FileExistsError(f"{self._target} exists, and predict replaces nothing; name a new directory")
        self._settings = settings
        self._files: list[BinaryIO] = []
        self._whole = False
        self._partial = _files.partial_of(self._target)
        self._partial.mkdir(parents=True)

    def _open(self) -> None:
        names: dict[int, str] = {}
        self._output = _outline(self._template, names, itertools.count())
        for column in self._columns:
            self._files.append((self._partial / names[id(column)]).open("xb"))
            _write_header(self._files[-1], column, 0)

    def _write(self, column: int, values: memoryview) -> None:
        self._files[column].write(values)

    def reserve(self, whole: Tree) -> list[Callable[[], ndarray]]:
        """In place of `append`: zeros in the shapes of all the results, and for each array a function that maps it."""
        arrays = _tree.leaves(whole, ndarray)
        self.append(_tree.replace(whole, ndarray, [array[:0] for array in arrays]))
        self.examples, maps, zeros = len(arrays[0]), [], memoryview(bytes(1 << 20))
        for file, array in zip(self._files, arrays, strict=True):
            maps.append(functools.partial(numpy.memmap, file.name, array.dtype, "r+", file.tell(), array.shape))
            # Written out, since a full disk under a sparse mapping would kill the process.
            file.writelines(zeros[:left] for left in range(array.nbytes, 0, -len(zeros)))
            file.flush()
        return list(maps)

    def finish(self) -> None:
        for number in self._varying:
            self._files[number].close()
            path = Path(self._files[number].name)
            with path.open("rb") as written:
                path.unlink()
                numpy.lib.format.read_magic(written)
                numpy.lib.format.read_array_header_1_0(written)
                self._files[number] = path.open("xb")
                blocks = self._padded(number, written)
                _write_header(self._files[number], self._columns[number], 0)
                self._files[number].writelines(blocks)
        for file, column in zip(self._files, self._columns, strict=True):
            file.seek(0)
            _write_header(file, column, self.examples)
            file.close()
        manifest = {"format": FORMAT, "version": VERSION, "examples": self.examples, **self._settings}
        (self._partial / MANIFEST).write_text(json.dumps({**manifest, "output": self._output}, indent=1) + "\n")
        self._whole = True
        if os.path.lexists(self._target):
            raise FileExistsError(f"{self._target} appeared while predict ran; the results are in {self._partial}")
        _files.commit(self._partial, self._target)
        _files.sync(self._target.parent)

    def close(self) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):  # a full disk has been reported already
                file.close()
        if not self._whole:
            shutil.rmtree(self._partial, ignore_errors=True)


def load_prediction(directory: str | os.PathLike[str]) -> Tree:
    """What `predict(loader, directory=directory)` wrote, memory-mapped. Changing a tensor does not change its file.

        entropy = sd.load_prediction("results")[:100].entropy

    Each field is a file with the examples on axis 0: `0.mean.npy`, `0.variance.npy` and so on, where the number counts
    the model's outputs. Nothing is pickled, so dataclasses and named tuples come back as dicts. `manifest.json` has:

    - `format` ("structdrop_fast.prediction") and `version` (1); another version is refused;
    - `examples`, `samples` (the most), `tolerance` (or null), `seed` (also a drawn one), `masks`, `stratified` and
      `task`, as text;
    - `functional` and `temperature`, and as text `class_axis`, `outputs` and `augment`; if absent, False, 1, 1,
      "logits" and None;
    - `output`, the structure: `{"prediction": {field: file}}`, `{"dict": [[key, node], ...]}`, `{"list": [...]}`,
      `{"tuple": [...]}` or null;
    - from `tiled`, also `shape`, `tile`, `blend`, any `crop`, and `starts`, the cropped windows' places on each axis.
      Its file of `volumes` is (examples, samples, classes).
    """
    root = Path(directory)
    if not (root / MANIFEST).is_file():
        raise FileNotFoundError(f"{root} holds no finished prediction: it has no {MANIFEST}")

    def build(node: Tree) -> Tree:
        if node is None:
            return None
        ((kind, parts),) = node.items()
        if kind == "prediction":
            return samples_first(
                Prediction(**{key: _map(root, name, manifest["examples"]) for key, name in parts.items()})
            )
        if kind == "dict":
            return {key: build(part) for key, part in parts}
        return {"list": list, "tuple": tuple}[kind](map(build, parts))

    try:
        manifest = json.loads((root / MANIFEST).read_text())
        if (manifest["format"], manifest["version"]) != (FORMAT, VERSION):
            found = f"version {manifest['version']} of {manifest['format']}"
            raise ValueError(f"it is {found}, and this release reads version {VERSION} of {FORMAT}")
        return build(manifest["output"])
    except (AttributeError, EOFError, KeyError, TypeError) as error:
        raise ValueError(f"cannot read the prediction in {root}: it is damaged ({error!r})") from error
    except ValueError as error:
        raise ValueError(f"cannot read the prediction in {root}: {error}") from error


def _layout(batch: Tree, of_shape: Callable[[tuple[int, ...]], object] = tuple) -> str:
    return repr(
        _tree.tree_map(lambda x: f"{x.dtype} {of_shape(x.shape[1:])}" if isinstance(x, ndarray) else None, batch)
    )


def _bytes(array: ndarray) -> memoryview:
    return numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data


def samples_first(node: object) -> object:
    """Stores keep `volumes` with the examples on axis 0, as they keep every field."""
    if isinstance(node, Prediction) and node.volumes is not None:
        node.volumes = node.volumes.transpose(0, 1)
    return node


def _outline(node: object, names: dict[int, str], numbers: Iterator[int]) -> Json:
    """The manifest's `output`. `names` gets each array's file, by the array's id."""
    if isinstance(node, Prediction):
        number, arrays = next(numbers), {field: x for field, x in vars(node).items() if x is not None}
        names |= {id(x): f"{number}.{field}.npy" for field, x in arrays.items()}
        return {"prediction": {field: names[id(x)] for field, x in arrays.items()}}
    parts = {key: _outline(part, names, numbers) for key, part in children(node).items()}
    if isinstance(node, (list, tuple)) and not hasattr(node, "_fields"):
        return {"list" if isinstance(node, list) else "tuple": list(parts.values())}
    if parts or isinstance(node, Mapping):
        return {"dict": [[key if isinstance(key, int) else str(key), part] for key, part in parts.items()]}
    if _tree.leaves(node, ndarray):
        raise TypeError(f"a {type(node).__name__} in the model's output cannot be written to disk")
    return None


def _write_header(file: BinaryIO, column: ndarray, rows: int) -> None:
    """NumPy pads the header so that it is as long for any number of rows."""
    header = {"descr": column.dtype.str, "fortran_order": False, "shape": (rows, *column.shape[1:])}
    numpy.lib.format.write_array_header_1_0(file, header)


def _map(root: Path, name: str, examples: int) -> torch.Tensor:
    if Path(name).name != name:
        raise ValueError(f"{name!r} lies outside it")
    try:
        array = numpy.lib.format.open_memmap(root / name, mode="r")
    except ValueError as error:
        raise ValueError(f"{name} is damaged ({error})") from error
    if array.shape[:1] != (examples,):
        raise ValueError(f"{name} has shape {array.shape}, where {examples} examples are due")
    with (root / name).open("rb") as file:  # copy-on-write, as torch has no read-only tensors
        memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    return torch.from_numpy(ndarray(array.shape, array.dtype, memory, array.offset, array.strides))
