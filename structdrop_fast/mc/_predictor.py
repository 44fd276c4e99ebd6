"""What `MonteCarlo` and `DeepEnsemble` have in common: one batch, a data set, or a large input in windows."""

import abc
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from .. import _tree
from .._tree import Inputs, Tree
from ..metrics._inputs import like
from ._dataset.batches import InputFinder, Selector, is_encoding, may_be_padded
from ._dataset.predict import Callback, Job
from ._prediction import Prediction
from ._reduce.tasks import Heads
from ._runtime.read import Reading
from ._tiled.job import Tiled
from ._tiled.windows import Array


class Predictor(abc.ABC):
    """A source of samples."""

    seed: int | None
    temperature: float

    def __call__(self, *args: object, first_example: int = 0, **kwargs: object) -> Tree:
        """The `Prediction` for `model(*args, **kwargs)`; if the model returns several tensors, one in each place.

        A tokenizer's output may be passed whole. For a MONAI `MetaTensor`, the maps are `MetaTensor`s too.
        """
        inputs = self._inputs(args, kwargs)
        unpadded = InputFinder(self._module(), None).unpadded(None, inputs) if may_be_padded(inputs) else None
        return self._located(inputs, self.seed, first_example, Reading(unpadded=unpadded))

    def sample(self, *args: object, first_example: int = 0, **kwargs: object) -> Tree:
        """The samples of `model(*args, **kwargs)`, each tensor in it as (samples, *shape), whatever the tolerance.

        `first_example` is the number of the batch's first row. With a seed, an example's masks depend on its number.
        """
        return self._reduce(self._inputs(args, kwargs), self.seed, first_example, Reading(raw=True))

    @abc.abstractmethod
    def iter_samples(self, *args: object, first_example: int = 0, **kwargs: object) -> Iterator[Tree]: ...

    def predict(
        self,
        loader: Iterable[object],
        *,
        inputs: Selector = None,
        callback: Callback | None = None,
        directory: str | os.PathLike[str] | None = None,
        progress: bool = True,
        shard: bool = True,
    ) -> Tree:
        """The `Prediction` for all the examples in `loader`, in order, on the CPU; None with a callback or directory.

            prediction = mc.predict(DataLoader(dataset, batch_size=64))

        A tuple or list gives `forward` as many leading items as it requires, and a padding mask after them. A dict
        gives the entries that `forward` names; failing that, its only entry, or the one called image, images, img,
        input, inputs, pixel_values or x. `**kwargs` take every other tensor but labels and ids.

        Examples are numbered through the whole loader, and `seed=None` draws one seed for the call. So the batch size
        changes results only by rounding, except where a layer's first axis is not the examples or DropBlock has
        normalize="batch".

        Sequences whose length varies are padded at their ends with zeros. Where an `attention_mask` marks padding,
        probabilities and their measures are 0 too, and so the metrics leave it out.

        In a process group, rank 0 draws the seed and writes the directory, and every rank gets a returned result. A
        callback runs on the rank that computed the batch, so it must not communicate. If one rank raises, all do.

        Args:
            loader: a DataLoader that does not shuffle, or any iterable of batches.
            inputs: where the model's input is in a batch: an index, a key, or a function that returns it, a tuple of
                arguments or a dict of keywords. It is moved to the model's device.
            callback: called as `callback(prediction, batch, first_example)` for each batch, on the model's device.
                Any shape may then vary between batches, and maps keep a MONAI `MetaTensor`'s metadata.
            directory: a new directory to write the results to, for `load_prediction`. Until it is whole, its name ends
                in `.partial-<random>`.
            progress: show a progress bar.
            shard: in a torch.distributed process group, share the batches out. Every rank must then make this call.
                With False, this rank predicts what its loader yields.
        """
        job = Job(self._module(), self._located, inputs, callback, directory, self._heads)
        return job.run(loader, self._settings, progress, shard)

    def tiled(
        self,
        x: Array | Sequence[object] | Mapping[str, object],
        tile: int | Sequence[int],
        overlap: float | Sequence[float] = 0.25,
        blend: str = "gaussian",
        *,
        volumes: bool = False,
        slice_axis: int | None = None,
        crop: int | Sequence[int] | None = None,
        directory: str | os.PathLike[str] | None = None,
        progress: bool = True,
        shard: bool = True,
    ) -> Tree:
        """The `Prediction` for a large input, on the CPU: each window is sampled, and their statistics are blended.

            maps = mc.tiled(scan[None, None], tile=96)  # maps.entropy is (1, *scan.shape)

        `mean`, `variance`, `mutual_information` and `aleatoric_variance` are weighted means of the windows'. `entropy`
        and `variation_ratio` are those of the blended mean. `samples` is the least of any of the example's windows, and
        `standard_error` follows from that and the blended variance.

        Window i, counted in row-major order and one example after another, gets the masks of `mc(window,
        first_example=i)`. Each output must be a map; leave others out with `task`.

        Args:
            x: (batch, channels, *space) in 1d, 2d or 3d, of the model's dtype. A tensor, or any array whose slices
                NumPy can read. In a process group every rank needs the same, and reads only its share of the windows.
                For a model with more inputs, a tuple of arguments or a dict of keywords: maps of the first one's size
                are cut alike, and other arrays by example.
            tile: the size of a window. A shorter axis of `x` is padded with zeros. A window may have 2**27 cells, and
                beyond 2**22 at most 64 for each that `x` fills.
            overlap: the share of a window that the next one covers too, for all axes or for each. At most 512 windows
                may cover a cell, which allows 0.95 in 2d and 0.875 in 3d.
            blend: "gaussian" gives a window's middle the most weight, and "constant" all its cells the same.
            volumes: also give each sample's `volumes`, in the input's voxels. A sample is then one subnetwork in all
                windows, as under `masks="shared"`, and a tolerance is ignored.
            slice_axis: the axis of `x` along which a 2d model takes one slice at a time; `tile` is for the others.
            crop: the cells that the network cuts off each side of a window. By default, if an output has another size
                than the window, a few plain passes measure it.
            directory: a new directory to write the maps to, for `load_prediction`. The result is then None.
            progress: show a progress bar.
            shard: in a torch.distributed process group, share the windows out. Every rank must then make this call.
        """
        source = self._subnetworks("volumes=True") if volumes else self
        options = tile, overlap, blend, crop, bool(volumes), slice_axis
        job = Tiled(source._module(), source._reduce, None, None, directory, source._heads, *options)
        return with_metadata(x, job.run(x, source._settings, progress, shard))

    def _inputs(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Inputs:
        if len(args) == 1 and isinstance(args[0], Mapping) and is_encoding(args[0], self._module()):
            args, more = InputFinder(self._module(), None)(args[0])
            kwargs = more | kwargs
        return args, kwargs

    def _located(self, inputs: Inputs, seed: int | None, first: int, reading: Reading) -> Tree:
        return with_metadata(inputs, self._reduce(inputs, seed, first, reading))

    @abc.abstractmethod
    def _reduce(self, inputs: Inputs, seed: int | None, first: int, reading: Reading) -> Tree:
        """The model's output, with a `Prediction` or all the samples in place of each tensor."""

    @abc.abstractmethod
    def _module(self) -> nn.Module:
        """A module with all the weights, and with the signature of the model's `forward`."""

    @abc.abstractmethod
    def _heads(self, joined: bool = True) -> Heads:
        """The resolved options of each output tensor, once a batch has been reduced."""

    @abc.abstractmethod
    def _settings(self) -> dict[str, object]:
        """The options that results depend on, as ranks compare them and a directory keeps them."""

    def _temperatures(self) -> list[float]:
        """Of each member."""
        return [self.temperature]

    @abc.abstractmethod
    def _subnetworks(self, purpose: str) -> "Predictor":
        """A copy whose samples have equal weights, and each the same masks for all examples."""


def with_metadata(inputs: Tree, result: Tree) -> Tree:
    """Gives the result the first MetaTensor's metadata. A map of another size gets none: its affine would differ."""
    source = next((x for x in _tree.leaves(inputs, Tensor) if hasattr(x, "applied_operations")), None)
    if source is None:
        return result
    space = tuple(source.shape[2:])

    def located(x: object) -> object:
        if isinstance(x, Prediction):
            maps = {
                name: located(y) for name, y in vars(x).items() if name not in ("samples", "standard_error", "volumes")
            }
            return dataclasses.replace(x, **maps)  # type: ignore[arg-type]
        fits = isinstance(x, Tensor) and (x.dim() in (1, 2) or space in (x.shape[1:], x.shape[2:]))
        return like(source, x, move=False) if isinstance(x, Tensor) and fits else x

    return _tree.tree_map(located, result, lambda node: isinstance(node, Prediction))


def new_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside data-parallel and compiled wrappers. DistributedDataParallel would wait for other ranks."""
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrap(model.module)
    inner = vars(model).get("_modules", {}).get("_orig_mod")
    return model if inner is None else unwrap(inner)
