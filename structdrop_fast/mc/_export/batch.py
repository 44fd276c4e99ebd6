"""Runs a captured op on all the samples at once. Shapes may be symbolic, so no rule compares sizes at run time.

A sampled value of shape (n, ...) is a tensor of (samples * n, ...), and a scalar is one of (samples,). A chain of
convolutions then has no reshape in it, which would stop a runtime from fusing them or keeping its own layout.
"""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from ..._compiler import batch
from ..._compiler.functions import tensors_in
from ..._compiler.graph import Call, Node, Value, name_of
from ..._compiler.traits import Axes, aten, schema_of, trait_of
from ..._ir.cores import TensorType

_NOWHERE = Call(print, "op", "", None, 0)


def shape_of(node: Any) -> torch.Size:
    """Of one sample; of the first result, if there are several."""
    value = node.meta["val"]
    return (value[0] if isinstance(value, (tuple, list)) else value).shape


class Batcher:
    """Applies the rules of `_compiler.batch` to the nodes of an exported graph."""

    def __init__(self, samples: int, values: Mapping[fx.Node, Any], sampled: Container[fx.Node]) -> None:
        self._samples, self._values, self._sampled = samples, values, sampled

    def shape(self, node: Any) -> tuple[int, ...]:
        """Of one sample, in the sizes of this trace."""
        shape = self._values[node].shape
        if node not in self._sampled:
            return shape
        return (shape[0] // self._samples, *shape[1:]) if shape_of(node) else ()

    def stacked(self, node: Any) -> Tensor:
        """The value as (samples, *shape)."""
        x, shape = self._values[node], (self._samples, *self.shape(node))
        return x.reshape(shape) if node in self._sampled else x.expand(shape)

    def folded(self, node: Any) -> Tensor:
        """The value as a sampled one, whether it is or not."""
        return self._values[node] if node in self._sampled else _fold(self.stacked(node))

    def run(self, node: Any) -> Any:
        op = node.target
        if not isinstance(op, OpOverload) or not any(a in self._sampled for a in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
            return op(*args, **kwargs)  # it is shared, or takes one of several results
        if op is aten.sym_size.int:
            return self.shape(node.args[0])[node.args[1]]
        if op is aten.sym_numel.default:
            return self._values[node.args[0]].numel() // self._samples
        if op is aten._assert_tensor_metadata.default:
            return None
        if op is aten.as_strided.default:
            raise ValueError("cannot export as_strided of a sampled value: a graph's tensors have no fixed layout")
        if trait_of(op).axes is Axes.RESHAPED:
            return self._reshaped(node)
        if op is aten.expand.default:
            x, sizes = node.args[0], fx.map_arg(node.args[1], self._values.__getitem__)
            aligned = self.stacked(x)[(slice(None), *[None] * (len(sizes) - len(shape_of(x))))]
            return _fold(aligned.expand(-1, *sizes))
        ours, inputs = self._converted(node)
        sampled = [a in self._sampled for a in inputs]
        if (rows := _with_rows(ours, sampled)) is not None:
            return batch.bind(ours)(
                *[self.folded(a) if r else self._values[a] for a, r in zip(inputs, rows, strict=True)]
            )
        call = batch.by_rule(ours, sampled, self._samples) or batch.looped(batch.bind(ours), sampled, self._samples)
        results = _fold(call(*[self.stacked(a) if a in self._sampled else self._values[a] for a in inputs]))
        unpacks = isinstance(results, list) and not isinstance(node.meta["val"], (tuple, list))
        return next(iter(results), None) if unpacks else results

    def _converted(self, node: Any) -> tuple[Node, list[fx.Node]]:
        """The node as a plan would have it for the example's sizes, and where its inputs come from."""
        inputs = []

        def convert(a: Any) -> object:
            if isinstance(a, (list, tuple)):
                return [convert(item) for item in a]
            if isinstance(a, fx.Node) and isinstance(a.meta.get("val"), Tensor):
                inputs.append(a)
                return _value(a.meta["val"])
            return self._values[a] if isinstance(a, fx.Node) else a

        args = (*map(convert, node.args), *schema_of(node.target).defaults[len(node.args) :])
        args = args[: min([len(args), *[schema_of(node.target).names.index(name) for name in node.kwargs]])]
        kwargs = {name: convert(a) for name, a in node.kwargs.items() if name != "memory_format"}
        outputs = tuple(map(_value, tensors_in([node.meta["val"]])))
        return Node(node.target, args, kwargs, outputs, _NOWHERE, 0), inputs

    def _reshaped(self, node: Any) -> Tensor:
        x, op = node.args[0], node.target
        given: Any = fx.map_arg(node.args[1:], self._values.__getitem__)
        shape = given[0] if name_of(op).endswith("view") else op(self.stacked(x)[0], *given).shape
        rows = -1 if isinstance(first := [*shape, 1][0], int) and first == -1 else self._samples * first
        return self._values[x].reshape(rows, *shape[1:])


def _value(x: Tensor) -> Value:
    """A dynamic size is never 1 in the example, so broadcasting reads the same for every size."""
    shape = [n if isinstance(n, int) else n.node.hint or 2 for n in x.shape]
    return Value(TensorType((), (), x.dtype, x.device).resized(shape))


def _with_rows(node: Node, sampled: list[bool]) -> list[bool] | None:
    """Which inputs to fold, if the op can take the samples as one long batch."""
    if not node.outputs or not node.outputs[0].shape or (rows := batch.paired(node, sampled)) is None:
        return None
    broadcasts = trait_of(node.op).axes is Axes.ALL and node.outputs[0].shape[0] == 1
    return sampled if broadcasts else rows


def _fold(y: Any) -> Any:
    """From (samples, *shape) to a sampled value, for one result or several."""
    if isinstance(y, (tuple, list)):
        return [_fold(part) for part in y]
    if y.dim() < 2:
        return y
    shape = (y.shape[0] * y.shape[1], *y.shape[2:])
    if not all(isinstance(size, int) for size in shape[1:]):
        y = y.reshape(-1)  # or a stride would be the minimum of two products, which torch cannot simplify
    return y.reshape(shape)
