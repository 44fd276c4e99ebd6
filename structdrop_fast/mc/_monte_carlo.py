"""The public face of the engine."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from operator import is_

import torch
from torch import nn

from .. import _compat
from .._compiler.capture.sandbox import copied
from .._keys import Key, check_int
from .._keys.key import SAMPLES
from .._tree import Tree
from .._undo import interruptible
from ..nn._functional import VERSION
from ..nn._sampling import check_extra_layers, check_functional, check_model, check_stratifiable
from ._dataset.batches import Inputs, Selector
from ._dataset.predict import Callback, Job
from ._explain import explain
from ._export.program import export
from ._reduce import tasks
from ._runtime.read import ResolvingEngine, one_by_one, predictions, stacks
from ._runtime.settings import Options, Settings
from ._runtime.stopping import check_tolerance
from ._tiled.job import Tiled
from ._tiled.windows import Array


class MonteCarlo:
    """Runs a model many times with its dropout on, and gives the samples' mean and spread as a `Prediction`.

        mc = sd.MonteCarlo(model, samples=30, seed=0)
        prediction = mc(images)  # arguments and keywords go to the model
        print(prediction.mean.argmax(1), prediction.entropy)

    Everything but dropout is in eval mode, the model is never changed, and no gradient is kept. A predictor can be
    called from several threads, copied and pickled. The arguments are attributes too, and may be set at any time.

    Args:
        model: any module. Its weights and attributes may change between calls.
        samples: how many samples to draw; with a tolerance, the most.
        seed: fixes the masks. None draws a new seed from torch's generator for each call.
        masks: "independent" gives each example its own masks; under "shared" a sample is one subnetwork.
        stratified: across the samples, drop each unit as near to its expected number of times as can be. Each sample
            keeps its distribution, and their mean usually varies less. Not with `tolerance` or `extra_layers`.
        task: "classification" or "segmentation" for one class among several, "multilabel" for labels that each stand
            alone, "regression", or "gaussian" for a tuple (mean, variance). For a model with several outputs, also
            a dict or tuple of these.
        class_axis: where the classes are in the output. By default, where the last softmax or layer put them.
        outputs: "logits" or "probabilities"; for "gaussian", "log_variance", "variance" or "std". By default it is read
            from the model's last ops. Like `class_axis`, it may be a dict or tuple, as `task` may.
        temperature: divides each sample's logits, or those behind its probabilities, before they are averaged.
            `sample` and `iter_samples` return the model's own outputs.
        tolerance: stop sampling an example once the standard error of its mean, the largest over its outputs, is under
            this. Probabilities take at least 3 / tolerance samples, and a regression 64. `sample` ignores it.
        chunk_size: samples in one pass. By default, as many as `memory_budget` allows.
        memory_budget: bytes for a chunk's activations; a chunk has at least one sample. By default 256 MiB on the
            CPU, and an eighth of a GPU's memory.
        extra_layers: other stochastic layers, as classes or modules. They run in training mode, so they draw from
            torch's generator and not from `seed`.
        functional: False leaves off the dropout that is not a known layer: `F.dropout`, attention's, `DropPath`.
        cuda_graphs: replay a CUDA graph when a shape repeats.
    """

    def __init__(
        self,
        model: nn.Module,
        samples: int = 30,
        *,
        seed: int | None = None,
        masks: str = "independent",
        stratified: bool = False,
        task: tasks.Names = "classification",
        class_axis: tasks.Axes = None,
        outputs: tasks.Names = None,
        temperature: float = 1.0,
        tolerance: float | None = None,
        chunk_size: int | None = None,
        memory_budget: int | None = None,
        extra_layers: Iterable[type[nn.Module] | nn.Module] = (),
        functional: bool = True,
        cuda_graphs: bool = True,
    ) -> None:
        self.model = model
        self.samples = samples
        self.seed = seed
        self.masks = masks
        self.stratified = stratified
        self.task = task
        self.class_axis = class_axis
        self.outputs = outputs
        self.temperature = temperature
        self.tolerance = tolerance
        self.chunk_size = chunk_size
        self.memory_budget = memory_budget
        self.extra_layers = check_extra_layers(extra_layers)
        self.functional = functional
        self.cuda_graphs = cuda_graphs
        self._engine = ResolvingEngine()
        self._functional_version = VERSION
        self._options()

    def __call__(self, *args: object, first_example: int = 0, **kwargs: object) -> Tree:
        """The `Prediction` for `model(*args, **kwargs)`; if the model returns several tensors, one in each place."""
        return self._reduce((args, kwargs), self.seed, first_example)

    def sample(self, *args: object, first_example: int = 0, **kwargs: object) -> Tree:
        """The samples of `model(*args, **kwargs)`, each tensor in it as (samples, *shape), whatever the tolerance.

        `first_example` is the number of the batch's first row. With a seed, an example's masks depend on its number.
        """
        return self._reduce((args, kwargs), self.seed, first_example, raw=True)

    @interruptible
    def iter_samples(self, *args: object, first_example: int = 0, **kwargs: object) -> Iterator[Tree]:
        """Yields the samples of `model(*args, **kwargs)` in turn, whatever their shapes, such as a detector's boxes."""
        settings = dataclasses.replace(self._options().settings, tolerance=None)
        with torch.no_grad():
            inputs = copied((args, kwargs))  # the caller may overwrite its input between two samples
        call = self._call(inputs, self.seed, first_example, settings)
        return one_by_one(functools.partial(self._engine.chunks, *call), settings.samples)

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

        In a process group, rank 0 draws the seed and writes the directory, and every rank gets a returned result. A
        callback runs on the rank that computed the batch, so it must not communicate. If one rank raises, all do.

        Args:
            loader: a DataLoader that does not shuffle, or any iterable of batches.
            inputs: where the model's input is in a batch: an index, a key, or a function that returns it, a tuple of
                arguments or a dict of keywords. It is moved to the model's device.
            callback: called as `callback(prediction, batch, first_example)` for each batch, on the model's device.
                Shapes may then vary between batches.
            directory: a new directory to write the results to, for `load_prediction`. Until it is whole, its name ends
                in `.partial-<random>`.
            progress: show a progress bar.
            shard: in a torch.distributed process group, share the batches out. Every rank must then make this call.
                With False, this rank predicts what its loader yields.
        """
        check_model(self.model)
        job = Job(unwrap(self.model), self._reduce, inputs, callback, directory, self._heads)
        return job.run(loader, self._settings, progress, shard)

    def tiled(
        self,
        x: Array,
        tile: int | Sequence[int],
        overlap: float | Sequence[float] = 0.25,
        blend: str = "gaussian",
        *,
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
            tile: the size of a window. A shorter axis of `x` is padded with zeros. A window may have 2**27 cells, and
                beyond 2**22 at most 64 for each that `x` fills.
            overlap: the share of a window that the next one covers too, for all axes or for each. At most 512 windows
                may cover a cell, which allows 0.95 in 2d and 0.875 in 3d.
            blend: "gaussian" gives a window's middle the most weight, and "constant" all its cells the same.
            crop: the cells that the network cuts off each side of a window. By default, if an output has another size
                than the window, a few plain passes measure it.
            directory: a new directory to write the maps to, for `load_prediction`. The result is then None.
            progress: show a progress bar.
            shard: in a torch.distributed process group, share the windows out. Every rank must then make this call.
        """
        check_model(self.model)
        job = Tiled(unwrap(self.model), self._reduce, None, None, directory, self._heads, tile, overlap, blend, crop)
        return job.run(x, self._settings, progress, shard)

    @interruptible
    def export(self, *args: object, dynamic_shapes: Tree = None, **kwargs: object) -> torch.export.ExportedProgram:
        """This predictor as one graph of ATen ops, for inputs like these. It returns a dict of `Prediction`'s fields.

            program = mc.export(images, dynamic_shapes=({0: torch.export.Dim("batch")},))
            mean = program.module()(images)["mean"]

        `dynamic_shapes` is as for `torch.export.export`, which must take the model. The program holds copies of the
        weights, and numbers its rows from 0. With several outputs, a name starts with its place: "out.mean", "0.mean".
        """
        return export(self._engine, self._options(), self.seed is not None, (args, kwargs), dynamic_shapes)

    @interruptible
    @torch.no_grad()
    def explain(self, *args: object, **kwargs: object) -> str:
        """The plan for this input: what is shared, fused and skipped, on which backend, and why not.

            print(mc.explain(images))

        The plans of 16 kinds of input are kept. A new one must match its traced pass to 1e-4 of the largest value. In
        half precision and on a GPU it may err four times as much as that pass does against a more precise one; where
        none can run, by 3%, or 9% in bfloat16. The insides of the standard library's objects count as constant.
        """
        return explain(self._engine, self._options(), (args, kwargs))

    def __repr__(self) -> str:
        options = f"samples={self.samples}, seed={self.seed}, masks={self.masks!r}"
        options += ", stratified=True" if self.stratified else ""
        options += "" if self.temperature == 1 else f", temperature={self.temperature}"
        options += "" if self.functional else ", functional=False"
        tolerance = "" if self.tolerance is None else f", tolerance={self.tolerance}"
        return f"MonteCarlo({type(self.model).__name__}, {options}{tolerance})"

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(_compat.predictor_state(state))
        if not isinstance(self._engine, ResolvingEngine):  # pickles name the plain one
            self._engine = ResolvingEngine()

    def _heads(self) -> tasks.Heads:
        """The resolved options of each output tensor, once `predict` or `tiled` has reduced a batch."""
        return self._engine.resolver.latest[repr(dataclasses.replace(self._options().task, by_example=True))]

    def _options(self) -> Options:
        """The attributes may be set at any time. They are checked again only if one has been."""
        attributes, known = [v for v in vars(self).values() if v is not self._engine], self._engine.options
        if known is not None and len(known[0]) == len(attributes) and all(map(is_, known[0], attributes)):
            return known[1]
        check_model(self.model)
        extra_layers = check_extra_layers(self.extra_layers)
        seed, strata = 0 if self.seed is None else self.seed, self.samples if self.stratified else None
        key = Key(seed, masks=self.masks, stratified=self.stratified, samples=strata)
        if self.stratified:
            check_stratifiable(self.model, extra_layers)
            if self.tolerance is not None:
                raise ValueError(
                    f"tolerance={self.tolerance} cannot be used with stratified=True: the masks are balanced only over "
                    "all the samples, and the standard error overstates their error"
                )
        settings = Settings(
            check_int("samples", self.samples, 1, SAMPLES),
            None if self.chunk_size is None else check_int("chunk_size", self.chunk_size, 1),
            None if self.memory_budget is None else check_int("memory_budget", self.memory_budget, 1),
            extra_layers,
            bool(self.cuda_graphs),
            check_tolerance(self.tolerance),
            check_functional(self.functional) * self._functional_version,
        )
        task = tasks.Task(self.task, self.class_axis, self.outputs, len(settings.rounds) > 1, self.temperature)
        self._engine.options = attributes, (options := Options(unwrap(self.model), key, settings, task))
        return options

    def _settings(self) -> dict[str, object]:
        """The options that results depend on, as ranks compare them and a directory keeps them."""
        _, _, checked, task = self._options()
        seed = None if self.seed is None else int(self.seed)
        drawn = new_seed() if seed is None else seed
        counts = {"samples": checked.samples, "tolerance": checked.tolerance}
        masks: dict[str, object] = {"masks": self.masks, "stratified": self.stratified}
        masks |= {"functional": True} if self.functional else {}
        return {**counts, "seed": seed, "drawn_seed": drawn, **masks, **task.as_json()}

    def _call(
        self, inputs: Inputs, seed: int | None, first_example: int, settings: Settings
    ) -> tuple[nn.Module, Inputs, Key, Settings]:
        model, key, *_ = self._options()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            _check_capturable(seed, settings)
        if seed != key.seed or type(first_example) is not int or first_example:
            key = dataclasses.replace(key, seed=new_seed() if seed is None else seed, first_example=first_example)
        return model, inputs, key, settings

    @interruptible
    def _reduce(self, inputs: Inputs, seed: int | None, first: int, joined: bool = False, raw: bool = False) -> Tree:
        _, _, settings, task = self._options()
        settings = dataclasses.replace(settings, tolerance=None) if raw else settings
        task = dataclasses.replace(task, by_example=True) if joined else task
        call = self._call(inputs, seed, first, settings)
        heads = functools.partial(self._engine.heads, task, inputs)

        def attempt() -> Tree:
            if raw:
                return stacks(functools.partial(self._engine.chunks, *call), settings.samples)
            return self._engine.reduced(*call, lambda chunks: predictions(chunks, settings, task, heads), repr(task))

        with torch.set_grad_enabled(False):
            try:
                return attempt()
            except torch.OutOfMemoryError:
                if not self._engine.graphs.forget():
                    raise
            return attempt()


def new_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def _check_capturable(seed: int | None, settings: Settings) -> None:
    if seed is None:
        raise RuntimeError("seed=None would be frozen into this CUDA graph; MonteCarlo captures graphs of its own")
    if len(settings.rounds) > 1:
        raise RuntimeError("tolerance reads results while it samples, which a CUDA graph cannot; pass tolerance=None")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside data-parallel and compiled wrappers. DistributedDataParallel would wait for other ranks."""
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrap(model.module)
    inner = vars(model).get("_modules", {}).get("_orig_mod")
    return model if inner is None else unwrap(inner)
