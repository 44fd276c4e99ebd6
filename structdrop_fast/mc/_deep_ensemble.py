"""Separately trained networks, read as samples: the folds of a segmenter, or the baseline for Monte Carlo dropout."""

import collections
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from .. import _compat, _tree
from .._compiler.capture import sandbox
from .._tree import Inputs, Tree
from .._undo import interruptible
from ..nn._modes import eval_mode
from ..nn._structure import structural_copy
from ._dataset.batches import without_cache
from ._export.capture import Function
from ._export.program import _as_dict
from ._monte_carlo import MonteCarlo
from ._prediction import Prediction
from ._predictor import Predictor, new_seed, unwrap
from ._reduce import tasks
from ._reduce.padding import exported_masking
from ._reduce.pool import pooled
from ._reduce.resolve import Resolver
from ._runtime.read import Reading, predictions
from ._runtime.settings import Settings
from ._tiled.blend import predictions_in

_DEFAULTS = {"task": "classification", "class_axis": None, "outputs": None}


class DeepEnsemble(Predictor):
    """The samples of several members, with equal weight for each member. It has the methods of a `MonteCarlo`.

        prediction = sd.DeepEnsemble([model_1, model_2, model_3])(images)
        folds = sd.DeepEnsemble([sd.MonteCarlo(fold, samples=8) for fold in models], task="segmentation")

    A module gives one sample, in eval mode, and is left as it was. To read its last ops, the first call runs it once
    more, unless `class_axis` and `outputs` are both given. A `MonteCarlo` gives all its samples, by its own options.

    Args:
        models: modules or `MonteCarlo`s that take the same inputs, and return the same structure and shapes. They may
            be on different devices; results are then on the first one's.
        task, class_axis, outputs: what they return, as for `MonteCarlo`. By default, what a member says.
        temperature: divides each model's logits, after any temperature of a member's own.
    """

    seed = None  # a member has its own, or draws one

    # Named here, or the reference would leave them out.
    sample, predict, tiled = Predictor.sample, Predictor.predict, Predictor.tiled

    def __init__(
        self,
        models: Iterable[nn.Module | MonteCarlo],
        *,
        task: tasks.Names = "classification",
        class_axis: tasks.Axes = None,
        outputs: tasks.Names = None,
        temperature: float = 1.0,
    ) -> None:
        if not isinstance(models, Iterable) or (isinstance(models, nn.Module) and type(models) is not nn.ModuleList):
            raise TypeError(f"models must be a list of modules, got one {type(models).__name__}")
        self.models = list(models)
        self.task = task
        self.class_axis = class_axis
        self.outputs = outputs
        self.temperature = temperature
        self._members()

    @property
    def samples(self) -> int:
        """Of all the members together; with a tolerance, the most."""
        return sum(member.samples for member in self._members())

    def iter_samples(self, *args: object, first_example: int = 0, **kwargs: object) -> Iterator[Tree]:
        """Yields the samples of each member in turn, whatever their shapes."""
        placed = self._placed(sandbox.copied(self._inputs(args, kwargs)))
        return (y for member, (a, k) in placed for y in member.iter_samples(*a, first_example=first_example, **k))

    def explain(self, *args: object, **kwargs: object) -> str:
        """Each member's plan for this input."""
        plans = [member.explain(*a, **k) for member, (a, k) in self._placed(self._inputs(args, kwargs))]
        return "\n\n".join(f"models[{number}]:\n{plan}" for number, plan in enumerate(plans))

    def export(self, *args: object, dynamic_shapes: Tree = None, **kwargs: object) -> torch.export.ExportedProgram:
        """The ensemble as one graph of ATen ops, as from `MonteCarlo.export`. The members must share a device."""
        args, kwargs = inputs = self._inputs(args, kwargs)
        self._reduce(inputs, None, 0, Reading())
        heads = [head for head in self._heads(False) if head and not head.is_noise]
        parts = [member.export(*args, dynamic_shapes=dynamic_shapes, **kwargs).module() for member in self._members()]

        def predict(*args: object, **kwargs: object) -> dict[str, Tensor]:
            results, outputs = [part(*args, **kwargs) for part in parts], dict[str, Tensor]()
            prefixes = dict.fromkeys(name[: name.rfind(".") + 1] for name in results[0])  # "out." of "out.mean"
            for prefix, head in zip(prefixes, heads, strict=True):
                own = [
                    Prediction(*map(fields.get, (prefix + name for name in Prediction.__annotations__)))
                    for fields in results
                ]
                outputs |= {prefix + name: x for name, x in vars(pooled(own, head, True)).items() if x is not None}
            return outputs

        module = Function(predict, self._module()).eval()
        module.parts = nn.ModuleList(parts)
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)

    def __repr__(self) -> str:
        temperature = "" if self.temperature == 1 else f", temperature={self.temperature}"
        return f"DeepEnsemble({len(self.models)} models, task={self.task!r}{temperature})"

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_resolvers"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(_compat.ensemble_state(state))

    @functools.cached_property
    def _resolvers(self) -> dict[int, Resolver]:
        return collections.defaultdict(Resolver)

    def _members(self) -> "list[MonteCarlo | _Plain]":
        """Each with the ensemble's options, or where those are the defaults, with its own or another member's."""
        tasks.Task(self.task, self.class_axis, self.outputs, False, self.temperature)
        if not self.models:
            raise ValueError("models must hold at least one module, got none")
        sampling, members = [model for model in self.models if isinstance(model, MonteCarlo)], []
        for number, model in enumerate(self.models):
            if not isinstance(model, (nn.Module, MonteCarlo)):
                raise TypeError(f"models[{number}] must be an nn.Module or a MonteCarlo, got {type(model).__name__}")
            if isinstance(model, torch.jit.ScriptModule):
                raise TypeError(f"models[{number}] is a TorchScript module; pass the Python module")
            member = (
                copy.copy(model) if isinstance(model, MonteCarlo) else _Plain(unwrap(model), self._resolvers[number])
            )
            for name, default in _DEFAULTS.items():
                given = (getattr(source, name, default) for source in (self, member, *sampling))
                setattr(member, name, next((value for value in given if value != default), default))
            member.temperature = member.temperature if self.temperature == 1 else member.temperature * self.temperature
            members.append(member)
        return members

    def _module(self) -> nn.Module:
        """It runs as the first member's model does."""
        modules = [member._module() for member in self._members()]
        together = nn.ModuleList(modules)
        vars(together)["forward"] = modules[0].forward
        return together

    def _heads(self, joined: bool = True) -> tasks.Heads:
        return self._members()[0]._heads(joined)

    def _temperatures(self) -> list[float]:
        return [member.temperature for member in self._members()]

    def _settings(self) -> dict[str, object]:
        settings: dict[str, object] = dict.fromkeys(["tolerance", "seed", "drawn_seed", "masks", "stratified"])
        own = [member._settings() for member in self._members() if isinstance(member, MonteCarlo)]
        for options in own:
            del options["drawn_seed"]
        settings |= {"members": own} if own else {}
        settings |= {"drawn_seed": new_seed()} if any(options["seed"] is None for options in own) else {}
        task = tasks.Task(self.task, self.class_axis, self.outputs, False, self.temperature)
        return settings | {"samples": self.samples, **task.as_json()}

    def _subnetworks(self, purpose: str) -> "DeepEnsemble":
        if len(set(counts := [member.samples for member in self._members()])) > 1:
            raise ValueError(f"{purpose} weighs all samples alike, so each member needs as many; they have {counts}")
        shared = copy.copy(self)
        shared.models = [m._subnetworks(purpose) if isinstance(m, MonteCarlo) else m for m in self.models]
        vars(shared)["_resolvers"] = self._resolvers
        return shared

    def _placed(self, inputs: Inputs) -> "Iterator[tuple[MonteCarlo | _Plain, Inputs]]":
        """Each member, with the inputs on its device. If all share one, the inputs stay where the caller put them."""
        members, tensors = self._members(), _tree.leaves(inputs, Tensor)
        stored = (itertools.chain(module.parameters(), module.buffers()) for module in (m._module() for m in members))
        devices = [next((x.device for x in own), None) for own in stored]
        for member, device in zip(members, devices, strict=True):
            apart = len(set(devices) - {None}) > 1
            yield member, _tree.replace(inputs, Tensor, [x.to(device) for x in tensors]) if apart else inputs

    @interruptible
    @torch.no_grad()
    def _reduce(self, inputs: Inputs, seed: int | None, first: int, reading: Reading) -> Tree:
        results, outlines, heads = [], [], list[tasks.Heads]()
        for number, (member, own) in enumerate(self._placed(inputs)):
            drawn = member.seed if member.seed is not None or seed is None else seed + number
            results.append(member._reduce(own, drawn, first, reading))
            heads.append([] if reading.raw and not reading.joined else member._heads(reading.joined))
            outlines.append(repr(_tree.tree_map(_shape, results[-1], lambda node: isinstance(node, Prediction))))
            if outlines[-1] != outlines[0]:  # as text, so that the order of a dict's keys counts
                raise ValueError(
                    f"models[{number}] returns the shapes {outlines[-1]}, but models[0] returns {outlines[0]}"
                )
            if heads[-1] != heads[0]:
                raise ValueError(
                    f"models[{number}] returns {tasks.heads_as_json(heads[-1])}, but models[0] returns "
                    f"{tasks.heads_as_json(heads[0])}; end them all alike, or pass outputs= and class_axis= if they do"
                )
        if reading.raw:
            places = zip(*[_tree.leaves(result, Tensor) for result in results], strict=True)
            return _tree.replace(results[0], Tensor, [torch.cat([y.to(ys[0].device) for y in ys]) for ys in places])
        found = zip(*[predictions_in(result, heads[0]) for result in results], strict=True)
        joined = (pooled([prediction for prediction, _ in parts], parts[0][1]) for parts in found)
        return _tree.tree_map(
            lambda x: next(joined) if isinstance(x, Prediction) else x, results[0], lambda x: isinstance(x, Prediction)
        )


class _Plain:
    """A module as a member, which answers as a `MonteCarlo` of one sample with its dropout off would."""

    samples, seed, temperature = 1, 0, 1.0
    task: tasks.Names = "classification"
    class_axis: tasks.Axes = None
    outputs: tasks.Names = None

    def __init__(self, model: nn.Module, resolver: Resolver) -> None:
        self._model, self._resolver = model, resolver

    @torch.no_grad()
    def iter_samples(self, *args: object, first_example: int = 0, **kwargs: object) -> Iterator[Tree]:
        args, kwargs = sandbox.copied(without_cache(self._model, (args, kwargs)))  # a model may overwrite its input
        with sandbox.lock, eval_mode(self._model):
            output = self._model(*args, **kwargs)
        yield output

    def explain(self, *args: object, **kwargs: object) -> str:
        return "one plain pass"

    def export(self, *args: object, dynamic_shapes: Tree, **kwargs: object) -> torch.export.ExportedProgram:
        heads, model = self._heads(False), structural_copy(self._model)
        masked = exported_masking(model, (args, kwargs), heads)

        def predict(*args: object, **kwargs: object) -> dict[str, Tensor]:
            outputs = zip(_tree.leaves(model(*args, **kwargs), Tensor), heads, strict=True)
            stacks = masked((args, kwargs), [y[None] for y, head in outputs if head])
            return _as_dict(list(filter(None, heads)), stacks, self.temperature)

        module = Function(predict, model).eval()
        module.model = model
        return copy.deepcopy(torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False))

    def _module(self) -> nn.Module:
        return self._model

    def _task(self, joined: bool) -> tasks.Task:
        return tasks.Task(self.task, self.class_axis, self.outputs, joined, self.temperature)

    def _heads(self, joined: bool) -> tasks.Heads:
        return self._resolver.latest[repr(self._task(joined))]

    def _reduce(self, inputs: Inputs, seed: int | None, first: int, reading: Reading) -> Tree:
        (output,), task = self.iter_samples(*inputs[0], first_example=0, **inputs[1]), self._task(reading.joined)
        if not (tensors := _tree.leaves(output, Tensor)):
            raise TypeError(f"the models must return tensors, or containers of them, got {type(output)}")
        chunk = _tree.replace(output, Tensor, [y.as_subclass(Tensor)[None] for y in tensors])
        if reading.raw and not reading.joined:
            return chunk
        heads = self._resolver.heads(task, self._model, inputs, chunk)
        if reading.raw:
            return chunk
        reducers = reading.reducers(heads, chunk, task, self._model, inputs, self._resolver)
        return predictions(lambda _: iter([chunk]), Settings(1, None, None), lambda _: reducers)


def _shape(x: object) -> list[int] | None:
    """Of one sample."""
    return list(x.mean.shape) if isinstance(x, Prediction) else list(x.shape[1:]) if isinstance(x, Tensor) else None
