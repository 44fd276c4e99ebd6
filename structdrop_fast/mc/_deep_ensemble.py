"""Separately trained networks, read as samples: the baseline that Monte Carlo dropout is compared with."""

import collections
import functools
import itertools
import os
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from .. import _compat, _tree
from .._compiler.capture import sandbox
from .._tree import Tree
from .._undo import interruptible
from ..nn._modes import eval_mode
from ._dataset.batches import Inputs, Selector
from ._dataset.predict import Callback, Job
from ._monte_carlo import unwrap
from ._reduce import tasks
from ._reduce.gaussian import join_pairs
from ._reduce.resolve import Resolver


class DeepEnsemble:
    """Runs each of several models once, in eval mode, and treats their outputs as `MonteCarlo` treats its samples.

        prediction = sd.DeepEnsemble([model_1, model_2, model_3])(images)

    The models are left as they were. To read their last ops, the first call runs each once more, unless `class_axis`
    and `outputs` are both given.

    Args:
        models: modules that take the same inputs, and return the same structure and shapes. They may be on different
            devices; results are then on the first one's.
        task, class_axis, outputs: what they return, as for `MonteCarlo`.
        temperature: divides each model's logits, as for `MonteCarlo`.
    """

    def __init__(
        self,
        models: Iterable[nn.Module],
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

    def __call__(self, *args: object, **kwargs: object) -> Tree:
        """The `Prediction` for `model(*args, **kwargs)`; if the models return several tensors, one in each place."""
        return self._reduce((args, kwargs))

    def sample(self, *args: object, **kwargs: object) -> Tree:
        """The raw outputs of `model(*args, **kwargs)`, each tensor in them as (models, *shape)."""
        return self._stacked((args, kwargs))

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
        """The `Prediction` for all the examples in `loader`. The options are those of `MonteCarlo.predict`."""
        settings: dict[str, object] = dict.fromkeys(["tolerance", "seed", "drawn_seed", "masks", "stratified"])
        settings |= {"samples": len(self.models), **self._task().as_json()}
        job = Job(self._as_one(), self._reduce, inputs, callback, directory, self._heads)
        return job.run(loader, lambda: settings, progress, shard)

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

    def _heads(self, joined: bool = True) -> tasks.Heads:
        """The resolved options of each output tensor, once the first model has run."""
        return self._resolvers[0].latest[repr(self._task(joined))]

    def _task(self, joined: bool = False) -> tasks.Task:
        return tasks.Task(self.task, self.class_axis, self.outputs, joined, self.temperature)

    @interruptible
    @torch.no_grad()
    def _reduce(self, inputs: Inputs, seed: int = 0, first_example: int = 0, joined: bool = False) -> Tree:
        task, reducers = self._task(joined), None
        for output in self._outputs(inputs, task):
            if reducers is None:
                first, reducers = output, tasks.reducers(self._heads(joined), output, task.temperature)
            for reducer, tensor in zip(reducers, _tree.leaves(output, Tensor), strict=True):
                if reducer is not None:
                    reducer.add(tensor)
        return join_pairs(_tree.replace(first, Tensor, [reducer and reducer.result() for reducer in reducers or []]))

    @interruptible
    @torch.no_grad()
    def _stacked(self, inputs: Inputs, task: tasks.Task | None = None) -> Tree:
        outputs = list(self._outputs(inputs, task))
        places = zip(*[_tree.leaves(output, Tensor) for output in outputs], strict=True)
        return _tree.replace(outputs[0], Tensor, [torch.cat(tensors) for tensors in places])

    def _members(self) -> list[nn.Module]:
        self._task()
        if not self.models:
            raise ValueError("models must hold at least one module, got none")
        for number, model in enumerate(self.models):
            if not isinstance(model, nn.Module):
                raise TypeError(f"models[{number}] must be an nn.Module, got {type(model).__name__}")
            if isinstance(model, torch.jit.ScriptModule):
                raise TypeError(f"models[{number}] is a TorchScript module; pass the Python module")
        return [unwrap(model) for model in self.models]

    def _as_one(self) -> nn.Module:
        """One module with all the weights, for ranks to compare, and with the first model's `forward` signature."""
        members = self._members()
        together = nn.ModuleList(members)
        vars(together)["forward"] = members[0].forward
        return together

    def _outputs(self, inputs: Inputs, task: tasks.Task | None) -> Iterator[Tree]:
        """Each model's output, its tensors as (1, *shape). With a task, all must resolve to the same options."""
        members = self._members()
        devices = [next((x.device for x in itertools.chain(m.parameters(), m.buffers())), None) for m in members]
        if len(set(devices) - {None}) < 2:
            devices = [None] * len(members)  # the inputs stay where the caller put them
        home, expected, first = next(filter(None, devices), None), None, None
        for number, (member, device) in enumerate(zip(members, devices, strict=True)):
            # Copies, since a model may overwrite its input.
            args, kwargs = _tree.replace(
                inputs, Tensor, [x.to(device) for x in sandbox.copied(_tree.leaves(inputs, Tensor))]
            )
            with sandbox.lock, eval_mode(member):
                output = member(*args, **kwargs)
            tensors = _tree.leaves(output, Tensor)
            if not tensors:
                raise TypeError(f"models[{number}] must return tensors, or containers of them, got {type(output)}")
            # As text, so that the order of a dict's keys counts.
            outline = repr(_tree.tree_map(lambda y: list(y.shape) if isinstance(y, Tensor) else None, output))
            expected = expected or outline
            if outline != expected:
                raise ValueError(f"models[{number}] returns the shapes {outline}, but models[0] returns {expected}")
            chunk = _tree.replace(output, Tensor, [y.to(home).unsqueeze(0) for y in tensors])
            heads = task and self._resolvers[number].heads(task, member, (args, kwargs), chunk)
            first = first or heads
            if heads and first and heads != first:
                raise ValueError(
                    f"models[{number}] returns {tasks.heads_as_json(heads)}, but models[0] returns "
                    f"{tasks.heads_as_json(first)}; end them all alike, or pass outputs= and class_axis= if they do"
                )
            yield chunk
