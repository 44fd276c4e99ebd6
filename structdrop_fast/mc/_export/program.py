"""The exported program: the part before the first mask once, the samples as one batch, and then their statistics."""

import dataclasses
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.utils import _pytree

from ..._compiler.explain import reason_of
from ..._compiler.graph import name_of
from ..._compiler.plan import Plan
from ..._tree import Inputs, Tree
from .._prediction import Prediction
from .._reduce.gaussian import NOISES
from .._reduce.moments import statistics
from .._reduce.padding import exported_masking
from .._reduce.tasks import Head, check_head
from .._runtime.read import ResolvingEngine
from .._runtime.settings import Options
from .batch import Batcher
from .capture import Captured, Function, capture
from .masks import Masks, Site


def export(
    engine: ResolvingEngine, options: Options, seeded: bool, inputs: Inputs, dynamic_shapes: Tree
) -> ExportedProgram:
    model, key, settings, task = options
    if settings.tolerance is not None:
        raise ValueError(f"cannot export tolerance={settings.tolerance}: a graph has a fixed number of samples")
    one = dataclasses.replace(settings, samples=1, cuda_graphs=False, fast=False)
    with torch.no_grad():
        chunk, *_ = engine.chunks(model, inputs, key, one)
        plan = engine.begin(model, inputs, key, one, None).plan
    _check_plan(plan)
    heads = engine.heads(task, inputs, chunk)
    found, masked = {at: head for at, head in enumerate(heads) if head}, exported_masking(model, inputs, heads)
    captured = capture(plan.info, key, inputs, dynamic_shapes, list(found))
    _check_ops(captured.graph)
    sites = {node: Site.of(node, captured.stored) for node in captured.graph.nodes if _is_mask(node)}
    names = {node: node.name.replace("_model_", "_", 1) for node in captured.stored}

    def predict(*args: object, **kwargs: object) -> dict[str, Tensor]:
        values = {node: module.get_buffer(name) for node, name in names.items()}
        values |= dict(zip(captured.inputs, _pytree.tree_leaves((args, kwargs)), strict=True))
        _assume_the_same(captured.inputs, values)
        # ONNX names a value after its op, and cannot give an output the name of another value. So the first op called
        # "mean" is one that only an assertion reads, which ONNX leaves out.
        torch.ops.aten._assert_tensor_metadata(torch.zeros(1, dtype=torch.float32).mean(), dtype=torch.float32)
        stacks = _run(captured, values, Masks(sites, key, seeded, settings.samples), settings.samples)
        return _as_dict(list(found.values()), masked((args, kwargs), stacks), task.temperature)

    module = Function(predict, model).eval()
    for node, name in names.items():
        module.register_buffer(name, captured.stored[node])
    with torch._C._DisableAutocast():  # the graph has its casts
        program = torch.export.export(module, *inputs, dynamic_shapes=dynamic_shapes, strict=False)
    program.graph.eliminate_dead_code()  # ops that were only there to give a shape
    # ONNX would also refuse an input that is named as an output, as in DETR's `forward(samples)`.
    signature, count = program.module_call_graph[0].signature, len(inputs[0])
    if signature and (given := signature.forward_arg_names):
        given[:count] = [f"{name}_input" if name in Prediction.__annotations__ else name for name in given[:count]]
    program.graph_module.recompile()
    return program


def _check_plan(plan: Plan) -> None:
    for part in plan.opaque:
        raise ValueError(f"cannot export {part.call.name}, which is opaque because {reason_of(part)}")


def _is_mask(node: fx.Node) -> bool:
    """Whether this is a mask of the sampled pass, which has an empty state, and not one with a key of its own."""
    state = node.args[2] if node.target is torch.ops.structdrop.drop.default else None
    return isinstance(state, fx.Node) and not state.meta["val"].numel()


def _check_ops(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and node.target.namespace != "aten" and not _is_mask(node):
            what = "a mask with a key of its own" if name_of(node.target) == "drop" else node.target.name()
            raise ValueError(f"cannot export {what}, which is not an ATen op")


def _assume_the_same(inputs: Sequence[fx.Node], values: dict[fx.Node, Tree]) -> None:
    """Carries the capture's shape guards, such as `x.shape[0] > 3`, into this trace, where `forward` does not run."""
    tensors = [node for node in inputs if isinstance(node.meta.get("val"), Tensor)]
    before = [node.meta["val"] for node in tensors]
    if any(isinstance(size, torch.SymInt) for x in before for size in x.shape):
        shapes = before[0].fake_mode.shape_env
        holds = shapes.evaluate_guards_for_args(before, [values[node] for node in tensors], ignore_static=False)
        torch._check(bool(holds))  # `bool` adds the guards


def _run(captured: Captured, values: dict[fx.Node, Tree], masks: Masks, samples: int) -> list[Tensor]:
    """The outputs, each as (samples, *shape)."""
    sampled: set[fx.Node] = set()
    batcher = Batcher(samples, values, sampled)
    for node in captured.graph.nodes:
        if node.op != "call_function":
            continue
        if _is_mask(node):
            values[node] = masks.apply(node, batcher.folded(node.args[0]), batcher.shape(node.args[0]))
        else:
            values[node] = batcher.run(node)
        varies = _is_mask(node) or not sampled.isdisjoint(node.all_input_nodes)
        if varies and isinstance(values[node], (Tensor, tuple, list)):  # and not a size
            sampled.add(node)
    return [batcher.stacked(node) for node in captured.outputs]


def _as_dict(found: Sequence[Head], stacks: Sequence[Tensor], temperature: float) -> dict[str, Tensor]:
    """Flat, as ONNX's outputs are. With several outputs, each name starts with its place: "out.mean", "0.mean"."""
    predictions: list[tuple[tuple[Hashable, ...], Prediction]] = []
    for head, stack in zip(found, stacks, strict=True):
        if head.is_noise:
            prediction = predictions.pop()[1]
            prediction.aleatoric_variance = NOISES[head.outputs](stack.to(prediction.mean.dtype)).mean(0)
            predictions.append((head.keys[:-1], prediction))
        else:
            predictions.append((head.keys, statistics(stack, head.link, check_head(head, stack), temperature)))
    outputs: dict[str, Tensor] = {}
    for keys, prediction in predictions:
        prefix = "".join(f"{key}." for key in keys) if len(predictions) > 1 else ""
        if f"{prefix}mean" in outputs:
            raise ValueError(f"cannot export two outputs that are both named {prefix}mean; give one another key")
        outputs |= {prefix + name: x for name, x in vars(prediction).items() if x is not None}
    return outputs
