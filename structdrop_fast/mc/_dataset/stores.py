"""Where `predict` keeps its results: in memory, or in a directory. `load_prediction` gives the format."""

import contextlib
import functools
import json
import mmap
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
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
    """Joins batches, which are trees of arrays, along their first axis."""

    def __init__(self) -> None:
        self.examples = 0
        self._template: Tree = None  # the first batch, with no rows
        self._outline: tuple[Json, list[tuple[str, tuple[int, ...]]]] | None = None

    def append(self, batch: Tree) -> None:
        arrays = _tree.leaves(batch, ndarray)
        outline = _outline(batch), [(array.dtype.name, array.shape[1:]) for array in arrays]
        if self._outline is None:
            self._outline = outline
            self._template = _tree.replace(batch, ndarray, [array[:0].copy() for array in arrays])
            self._open(_tree.leaves(self._template, ndarray))
        if outline != self._outline:
            part = int(outline[1] != self._outline[1])
            raise ValueError(
                f"results cannot be joined: from example {self.examples} on they are {outline[part]}, "
                f"and before that {self._outline[part]}; a callback takes results of any shape"
            )
        for column, array in enumerate(arrays):
            self._write(column, numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8).data)
        self.examples += len(arrays[0])

    def finish(self) -> Tree:
        raise NotImplementedError

    def close(self) -> None:
        """Release what an unfinished store holds."""

    def _open(self, columns: list[ndarray]) -> None:
        raise NotImplementedError

    def _write(self, column: int, values: memoryview) -> None:
        raise NotImplementedError


class MemoryStore(Store):
    """Buffers that grow in place: joining the batches at the end would hold everything twice."""

    def _open(self, columns: list[ndarray]) -> None:
        self._buffers = [bytearray() for _ in columns]

    def _write(self, column: int, values: memoryview) -> None:
        self._buffers[column] += values

    def finish(self) -> Tree:
        tensors = [
            torch.from_numpy(numpy.frombuffer(buffer, column.dtype).reshape(self.examples, *column.shape[1:]))
            for buffer, column in zip(self._buffers, _tree.leaves(self._template, ndarray), strict=True)
        ]
        return _tree.replace(self._template, ndarray, tensors)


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

    def _open(self, columns: list[ndarray]) -> None:
        self._names: list[str] = []
        self._output = _outline(self._template, self._names)
        for name, column in zip(self._names, columns, strict=True):
            self._files.append((self._partial / name).open("xb"))
            _write_header(self._files[-1], column, 0)

    def _write(self, column: int, values: memoryview) -> None:
        self._files[column].write(values)

    def reserve(self, whole: _tree.Tree) -> list[Callable[[], ndarray]]:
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
        for file, column in zip(self._files, _tree.leaves(self._template, ndarray), strict=True):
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

    A dataclass or named tuple in the model's output comes back as a dict.

    The directory holds one NumPy array for each field, with the examples on axis 0: `0.mean.npy`, `0.variance.npy` and
    so on, where the number counts the model's outputs. Nothing is pickled. `manifest.json` has:

    - `format` ("structdrop_fast.prediction") and `version` (1); another version is refused;
    - `examples`, `samples` (the most), `tolerance` (or null), `seed` (also a drawn one), `masks`, `stratified` and
      `task`, as text;
    - `functional` and `temperature`, and as text `class_axis` and `outputs`; if absent, False, 1, 1 and "logits";
    - `output`, the structure: `{"prediction": {field: file}}`, `{"dict": [[key, node], ...]}`, `{"list": [...]}`,
      `{"tuple": [...]}` or null;
    - from `tiled`, also `shape`, `tile`, `blend` and `starts`, the windows' positions on each axis.
    """
    root = Path(directory)
    if not (root / MANIFEST).is_file():
        raise FileNotFoundError(f"{root} holds no finished prediction: it has no {MANIFEST}")

    def build(node: Tree) -> Tree:
        if node is None:
            return None
        ((kind, parts),) = node.items()
        if kind == "prediction":
            return Prediction(**{field: _map(root, name, manifest["examples"]) for field, name in parts.items()})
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


def _outline(tree: Tree, names: list[str] | None = None) -> Json:
    """The tree as JSON, with a file name for each array. `names` gets them in the order of the leaves."""
    files: dict[int, str] = {}
    predictions = 0

    def visit(node: object) -> Json:
        nonlocal predictions
        parts = children(node)
        if isinstance(node, Prediction):
            arrays = {str(field): array for field, array in parts.items() if array is not None}
            files.update({id(array): f"{predictions}.{field}.npy" for field, array in arrays.items()})
            predictions += 1
            return {"prediction": {field: files[id(array)] for field, array in arrays.items()}}
        if isinstance(node, (list, tuple)) and not hasattr(node, "_fields"):
            return {"list" if isinstance(node, list) else "tuple": [visit(part) for part in node]}
        if parts or isinstance(node, Mapping):
            return {"dict": [[key if isinstance(key, int) else str(key), visit(part)] for key, part in parts.items()]}
        others = [] if node is None else _tree.leaves(node, ndarray)
        if others and names is not None:
            raise TypeError(f"a {type(node).__name__} in the model's output cannot be written to disk")
        return None

    outline = visit(tree)
    if names is not None:
        names += [files[id(array)] for array in _tree.leaves(tree, ndarray)]
    return outline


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
