"""Leaves a segmentation head's last upsampling to the reduction, so that no sample's full logits reach memory."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from .._ir.ops import FusedOp
from .._ir.steps import Store
from ..reference.fused import evaluate
from .graph import Graph, Node, Value
from .passes.strided import Strided, follow


def small_outputs(graph: Graph) -> tuple[Graph, list[FusedOp | None]] | None:
    """The sampled nodes without the linear resizes that make outputs of (examples, channels, *size), and those ops."""
    views: dict[Value, Strided] = {}
    for node in graph.nodes:
        follow(views, node)

    def resize_of(y: Value) -> Node | None:
        node = graph.makers[views[y].root] if y in views and y in graph.sampled else None
        if node is None or node.op.core or len(node.inputs) > 1 or node.op.epilogue != (Store(torch.float32),):
            return None
        op, resize = node.op, node.op.inputs[0].resize
        channels_last = views[y].permuted([0, *range(2, len(y.shape)), 1])
        plain = y.shape == (op.examples, op.channels, *op.size) and channels_last.is_whole
        return node if plain and resize and resize.mode == "linear" and op.device.type == "cpu" else None

    if not any(resizes := list(map(resize_of, graph.outputs))):
        return None
    outputs = tuple(node.inputs[0] if node else y for node, y in zip(resizes, graph.outputs, strict=True))
    sampled = Graph((), (), outputs).with_nodes(list(filter(graph.runs_for_each_sample, graph.nodes)))
    return sampled, [node.op if node else None for node in resizes]


class Resized(Tensor):
    """What `op` makes of (samples, examples, cells, channels). Only an op of PyTorch's that reads it computes that."""

    small: Tensor
    op: FusedOp
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, small: Tensor, op: FusedOp) -> "Resized":
        shape = (len(small), op.examples, op.channels, *op.size)
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=small.dtype, device=small.device)
        self.small, self.op = small, op.resized(len(small), op.examples)
        return self

    def whole(self) -> Tensor:
        return evaluate(self.op, [self.small], None)[0].movedim(-1, 1).unflatten(0, self.shape[:2])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _pytree.tree_map_only(Resized, Resized.whole, (args, kwargs or {}))
        return func(*args, **kwargs)
