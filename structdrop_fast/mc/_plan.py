"""A captured model as steps that run once, and steps that run for each chunk of samples."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn

from .._kernels.workspace import Workspace
from .._keys import Key
from . import _tree
from ._capture import Slot, capture, mask
from ._fuse import fuse
from ._purify import purify
from ._run import Run
from ._samples import Samples, keeps_rows_apart
from ._steps import Step


class Plan:
    """It holds no sizes, so it serves any batch or image size. Raises `Unplannable`."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self._captured = capture(model, inputs)
        self.switched_off = purify(self._captured)
        root, graph = self._captured.root, self._captured.graph
        self.site_words = {node.meta["site"].word for node in graph.nodes if node.target is mask}
        constants = [value for value in vars(root).values() if isinstance(value, Tensor)]
        self.stored_tensors = [*root.parameters(), *root.buffers(), *constants]
        sampled: set[fx.Node] = set()
        for node in graph.nodes:
            if node.target is mask or sampled.intersection(node.all_input_nodes):
                sampled.add(node)
        self.batch_statistics = [
            node.meta["module"] or "the model" for node in graph.nodes if node in sampled and _pools_rows(node, root)
        ]
        self.rows_stay_apart = all(
            node.op == "output" or node.target is mask or keeps_rows_apart(_kind(node, root)) for node in sampled
        )
        steps = fuse(graph, sampled)
        self.shared = [step for step in steps if step.result not in sampled]
        self.sampled = [step for step in steps if step.result in sampled]
        self._inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self._output = graph.output_node()

        last_reader = {node: step for step in self.shared + self.sampled for node in step.inputs}
        self._dead_after: dict[Step, list[fx.Node]] = {step: [] for step in steps}
        for node, step in last_reader.items():
            if node not in self._output.all_input_nodes:
                self._dead_after[step].append(node)

    def start(
        self,
        inputs: Any,
        key: Key,
        workspace: Workspace,
        notes: dict[Any, str] | None = None,
        state: Tensor | None = None,
    ) -> Run:
        """Compute what no mask reaches."""
        run = Run(self._captured.root, key, workspace, notes)
        run.state = state
        run.values.update(zip(self._inputs, _tree.leaves(inputs, Tensor), strict=False))
        for _ in self._advance(run, self.shared):
            pass
        return run

    def chunk(self, start: Run, first: int, count: int, live_bytes: list[int] | None = None) -> Any:
        """The model's output for `count` samples from `first` on, each tensor as (count, *shape).

        `live_bytes` gets the size of the sampled tensors that are alive at each step.
        """
        run = start.for_samples(first, count)
        for step in self._advance(run, self.sampled):
            if live_bytes is not None:
                alive = [value for value in run.values.values() if not isinstance(value, Tensor)]
                # A step that is not fused holds one more tensor, of about its input's or its result's size.
                spare = max(_bytes(run.values.get(node)) for node in (step.result, *step.inputs))
                live_bytes.append(_bytes(alive) + spare)

        def stacked(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.expand(count, *value.shape)
            return value.stack if isinstance(value, Samples) else value

        return _tree.tree_map(stacked, _tree.replace(self._captured.output, Slot, list(run.get(self._output.args[0]))))

    def _advance(self, run: Run, steps: list[Step]) -> Iterator[Step]:
        for step in steps:
            run.values[step.result] = step.compute(run)
            yield step
            for node in self._dead_after[step]:
                del run.values[node]


def _pools_rows(node: fx.Node, root: nn.Module) -> bool:
    """Whether a node normalises over the batch, which can move a result by less than a comparison would show."""
    if node.op == "call_module":
        module = root.get_submodule(str(node.target))
        return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None
    return node.target is mask and node.meta["site"].spec.count_kept


def _bytes(value: Any) -> int:
    return sum(leaf.stack.nbytes for leaf in _tree.leaves(value, Samples))


def _kind(node: fx.Node, root: nn.Module) -> Any:
    return type(root.get_submodule(str(node.target))) if node.op == "call_module" else node.target
