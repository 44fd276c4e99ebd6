"""The public face of the engine."""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from operator import is_

import torch
from torch import nn

from .. import _compat
from .._compiler.capture.sandbox import copied
from .._keys import Key, check_choice, check_int
from .._keys.key import SAMPLES
from .._tree import Inputs, Tree
from .._undo import interruptible
from ..nn._functional import VERSION
from ..nn._sampling import check_extra_layers, check_functional, check_model, check_stratifiable
from ._explain import explain
from ._export.program import export
from ._predictor import Predictor, new_seed, unwrap
from ._reduce import tasks
from ._reduce.moments import Moments
from ._runtime.flips import Augment, check_augment, flipped
from ._runtime.precision import PRECISIONS
from ._runtime.read import Chunks, Reading, ResolvingEngine, one_by_one, predictions, stacks
from ._runtime.settings import Options, Settings
from ._runtime.stopping import check_tolerance


class MonteCarlo(Predictor):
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
        augment: "flips" mirrors the input along some of its spatial axes for each sample, and mirrors a map back. The
            flips share the samples evenly. A tuple names the axes: `(-1,)` keeps a photograph upright.
        precision: "fast" multiplies in int8, int16 or bfloat16, as far as checks against exact samples show that the
            mean moves by under 0.35 of its standard error, and the spread by under 10%.
        cuda_graphs: replay a CUDA graph when a shape repeats.
    """

    # Named here, or the reference would leave them out.
    sample, predict, tiled = Predictor.sample, Predictor.predict, Predictor.tiled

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
        augment: Augment = None,
        precision: str = "exact",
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
        self.augment = augment
        self.precision = precision
        self.cuda_graphs = cuda_graphs
        self._engine = ResolvingEngine()
        self._functional_version = VERSION
        self._options()

    @interruptible
    def iter_samples(self, *args: object, first_example: int = 0, **kwargs: object) -> Iterator[Tree]:
        """Yields the samples of `model(*args, **kwargs)` in turn, whatever their shapes, such as a detector's boxes."""
        settings = dataclasses.replace(self._options().settings, tolerance=None)
        with torch.no_grad():
            inputs = copied(self._inputs(args, kwargs))  # the caller may overwrite its input between two samples
        return one_by_one(self._chunks(self._call(inputs, self.seed, first_example, settings)), settings.samples)

    @interruptible
    def export(self, *args: object, dynamic_shapes: Tree = None, **kwargs: object) -> torch.export.ExportedProgram:
        """This predictor as one graph of ATen ops, for inputs like these. It returns a dict of `Prediction`'s fields.

            program = mc.export(images, dynamic_shapes=({0: torch.export.Dim("batch")},))
            mean = program.module()(images)["mean"]

        `dynamic_shapes` is as for `torch.export.export`, which must take the model. The program holds copies of the
        weights, and numbers its rows from 0. With several outputs, a name starts with its place: "out.mean", "0.mean".
        """
        if self.augment is not None:
            raise ValueError(f"cannot export augment={self.augment!r}; flip the input outside the exported program")
        return export(self._engine, self._options(), self.seed is not None, self._inputs(args, kwargs), dynamic_shapes)

    @interruptible
    @torch.no_grad()
    def explain(self, *args: object, **kwargs: object) -> str:
        """The plan for this input: what is shared, fused and skipped, on which backend, and why not.

            print(mc.explain(images))

        The plans of 128 kinds of input are kept. A new one must match its traced pass to 1e-4 of the largest value. In
        half precision and on a GPU it may err four times as much as that pass does against a more precise one; where
        none can run, by 3%, or 9% in bfloat16. The insides of the standard library's objects count as constant.
        """
        return explain(self._engine, self._options(), self._inputs(args, kwargs))

    def __repr__(self) -> str:
        options = f"samples={self.samples}, seed={self.seed}, masks={self.masks!r}"
        options += ", stratified=True" if self.stratified else ""
        options += "" if self.temperature == 1 else f", temperature={self.temperature}"
        options += "" if self.functional else ", functional=False"
        options += "" if self.augment is None else f", augment={self.augment!r}"
        options += "" if self.precision == "exact" else f", precision={self.precision!r}"
        tolerance = "" if self.tolerance is None else f", tolerance={self.tolerance}"
        return f"MonteCarlo({type(self.model).__name__}, {options}{tolerance})"

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(_compat.predictor_state(state))
        if not isinstance(self._engine, ResolvingEngine):  # pickles name the plain one
            self._engine = ResolvingEngine()

    def _module(self) -> nn.Module:
        check_model(self.model)
        return unwrap(self.model)

    def _heads(self, joined: bool = True) -> tasks.Heads:
        return self._engine.resolver.latest[repr(dataclasses.replace(self._options().task, by_example=joined))]

    def _subnetworks(self, purpose: str) -> "MonteCarlo":
        if self.extra_layers:
            raise ValueError(
                f"{purpose} needs the same masks for all examples and windows, which extra_layers do not give; "
                "use sd.convert on the model"
            )
        shared = copy.copy(self)
        shared.masks, shared.tolerance = "shared", None
        return shared

    def _options(self) -> Options:
        """The attributes may be set at any time. They are checked again only if one has been."""
        attributes, known = [v for v in vars(self).values() if v is not self._engine], self._engine.options
        if known is not None and len(known[0]) == len(attributes) and all(map(is_, known[0], attributes)):
            return known[1]
        check_model(self.model)
        check_augment(self.augment)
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
            check_choice("precision", self.precision, PRECISIONS) == "fast",
            bool(self.stratified),
        )
        task = tasks.Task(self.task, self.class_axis, self.outputs, len(settings.rounds) > 1, self.temperature)
        self._engine.options = attributes, (options := Options(unwrap(self.model), key, settings, task))
        return options

    def _settings(self) -> dict[str, object]:
        _, _, checked, task = self._options()
        seed = None if self.seed is None else int(self.seed)
        drawn = new_seed() if seed is None else seed
        counts = {"samples": checked.samples, "tolerance": checked.tolerance}
        masks: dict[str, object] = {"masks": self.masks, "stratified": self.stratified}
        masks |= {"functional": True} if self.functional else {}
        masks |= {"precision": "fast"} if checked.fast else {}
        masks |= {} if self.augment is None else {"augment": str(self.augment)}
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

    def _chunks(self, call: tuple[nn.Module, Inputs, Key, Settings]) -> Chunks:
        if self.augment is None:
            return functools.partial(self._engine.chunks, *call)
        heads = functools.partial(self._engine.heads, self._options().task, call[1])
        return functools.partial(
            flipped, functools.partial(self._engine.chunks, call[0]), heads, self.augment, *call[1:]
        )

    @interruptible
    def _reduce(self, inputs: Inputs, seed: int | None, first: int, reading: Reading) -> Tree:
        model, _, settings, task = self._options()
        settings = dataclasses.replace(settings, tolerance=None) if reading.raw else settings
        task = dataclasses.replace(task, by_example=True) if reading.joined else task
        call = self._call(inputs, seed, first, settings)

        def reducers(chunk: Tree) -> list[Moments | None]:
            heads = self._engine.heads(task, inputs, chunk)
            return reading.reducers(heads, chunk, task, model, inputs, self._engine.resolver)

        def attempt() -> Tree:
            if reading.raw:
                samples = stacks(self._chunks(call), settings.samples)
                if reading.joined:
                    self._engine.heads(task, inputs, samples)
                return samples
            if self.augment is not None or not reading.repeats:  # one CUDA graph of the whole call would go stale
                return predictions(self._chunks(call), settings, reducers)
            return self._engine.reduced(*call, lambda chunks: predictions(chunks, settings, reducers), repr(task))

        with torch.set_grad_enabled(False):
            try:
                return attempt()
            except torch.OutOfMemoryError:
                if not self._engine.graphs.forget():
                    raise
            return attempt()


def _check_capturable(seed: int | None, settings: Settings) -> None:
    if seed is None:
        raise RuntimeError("seed=None would be frozen into this CUDA graph; MonteCarlo captures graphs of its own")
    if len(settings.rounds) > 1:
        raise RuntimeError("tolerance reads results while it samples, which a CUDA graph cannot; pass tolerance=None")
