"""Runs a captured op on all the samples at once. Shapes may be symbolic, so no rule compares sizes at run time.

A sampled value of shape (n, ...) is a tensor of (samples * n, ...), and a scalar is one of (samples,). A chain of
convolutions then has no reshape in it, which would stop a runtime from fusing them or keeping its own layout.
"""

from collections.abc import Callable, Container, Mapping

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._compiler.traits import Axes, Trait, aten, name_of, schema_of, trait_of
from ..._tree import Tree

# Ops that a recorded pass never holds, since it sees their parts. Runtimes have kernels for them as they are.
_WHOLE = {
    **dict.fromkeys(
        ["instance_norm", "group_norm", "prelu", "_native_batch_norm_legit_no_training"], Trait(Axes.FIRST)
    ),
    **dict.fromkeys(["adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"], Trait(Axes.FIRST)),
    **dict.fromkeys(["linear", "layer_norm"], Trait(Axes.BUT_LAST)),
    "scaled_dot_product_attention": Trait(Axes.FIRST, operands=(0, 1, 2, 3)),
}


def stays_whole(op: OpOverload) -> bool:
    """Whether a rule here is better than one for each of the op's parts."""
    return name_of(op) in _WHOLE or "upsample_" in name_of(op)


def shape_of(node: fx.Node) -> torch.Size:
    """Of one sample; of the first result, if there are several."""
    value = node.meta["val"]
    return (value[0] if isinstance(value, (tuple, list)) else value).shape


class Batcher:
    def __init__(self, samples: int, values: Mapping[fx.Node, Tree], sampled: Container[fx.Node]) -> None:
        self._samples, self._values, self._sampled = samples, values, sampled

    def stacked(self, node: fx.Node) -> Tensor:
        """The value as (samples, *shape)."""
        x = self._values[node]
        if node not in self._sampled:
            return x.expand(self._samples, *x.shape)
        return x.reshape(self._samples, x.shape[0] // self._samples, *x.shape[1:]) if shape_of(node) else x

    def folded(self, node: fx.Node) -> Tensor:
        """The value as a sampled one, whether it is or not."""
        return self._values[node] if node in self._sampled else fold(self.stacked(node))

    def run(self, node: fx.Node) -> Tree:
        op: Tree = node.target
        if not isinstance(op, OpOverload):  # it takes one of several results
            return self._call(node, self._values.__getitem__)
        if op is aten.sym_size.int:
            return self.stacked(node.args[0]).shape[1:][node.args[1]]  # type: ignore[arg-type,index]
        if op is aten._assert_tensor_metadata.default:
            return None
        if op is aten.as_strided.default:
            raise ValueError("cannot export as_strided of a sampled value: a graph's tensors have no fixed layout")
        rule = _RULES.get(_trait(op).axes)
        result = rule and rule(self, node)
        return self._each_sample(node) if result is None else result

    def _call(self, node: fx.Node, operand: Callable[[fx.Node], Tree], args: Tree = None) -> Tree:
        """The op, with `operand` of each tensor."""

        def take(a: fx.Node) -> Tree:
            return operand(a) if isinstance(a.meta.get("val"), Tensor) else self._values[a]

        op: Tree = node.target
        kwargs = {name: a for name, a in fx.map_arg(node.kwargs, take).items() if name != "memory_format"}  # type: ignore[union-attr]
        return op(*fx.map_arg(node.args if args is None else args, take), **kwargs)  # type: ignore[misc]

    def _has_rows(self, operand: fx.Node, node: fx.Node) -> bool:
        """Whether the operand's first axis is the result's, with no broadcasting."""
        a, b = shape_of(operand), shape_of(node)
        return len(a) == len(b) > 0 and statically_known_true(a[0] == b[0])

    def _broadcasts(self, operand: fx.Node, node: fx.Node) -> bool:
        """Whether the operand is the same for all rows of all samples."""
        a = shape_of(operand)
        return operand not in self._sampled and (len(a) < len(shape_of(node)) or statically_known_true(a[0] == 1))

    def _pointwise(self, node: fx.Node) -> Tree:
        operands, rank = _tensors(node.all_input_nodes), len(shape_of(node))
        if (
            any(not shape_of(a) and a in self._sampled for a in operands)
            and len({a.meta["val"].dtype for a in operands}) > 1
        ):
            return None  # with an axis of samples, a scalar would have a say in the result's type
        if node.target is not aten.expand.default and rank and (result := self._on_rows(node, operands)) is not None:
            return result

        def aligned(a: fx.Node) -> Tensor:
            return (
                self.stacked(a)[(slice(None), *[None] * (rank - len(shape_of(a))))]
                if a in self._sampled
                else self._values[a]
            )

        args: Tree = node.args
        return fold(
            self._call(node, aligned, (args[0], [-1, *args[1]]) if node.target is aten.expand.default else args)
        )

    def _on_rows(self, node: fx.Node, operands: list[fx.Node]) -> Tree:
        """The samples as one long batch, if each of these operands has the result's rows or is the same for all."""
        rows = [a for a in operands if not self._broadcasts(a, node)]
        others = [a for a in node.all_input_nodes if a not in rows]
        if not all(self._has_rows(a, node) for a in rows) or any(a in self._sampled for a in others):
            return None
        return self._call(node, lambda a: self.folded(a) if a in rows else self._values[a])

    def _by_rows(self, node: fx.Node) -> Tree:
        op, args = node.target, node.args
        if len(shape_of(node)) < _least_rank(node):
            return None
        if op is aten.bmm.default:  # which does not broadcast
            return self._call(node, self.folded)
        carried = _trait(op).operands
        operands, others = ([a for at, a in enumerate(args) if (at in carried) == side] for side in (True, False))
        return (
            None if any(a in _tensors(operands) for a in _tensors(others)) else self._on_rows(node, _tensors(operands))
        )

    def _leading(self, node: fx.Node) -> Tree:
        """An op on the last axes of its first operand."""
        x, others = node.args[0], _tensors([*node.args[1:], *node.kwargs.values()])
        if any(a in self._sampled for a in others):
            return None
        return fold(self._call(node, lambda a: self.stacked(a) if a is x else self._values[a]))

    def _along_given(self, node: fx.Node) -> Tree:
        op: Tree = node.target
        args: Tree = (*node.args, *schema_of(op).defaults[len(node.args) :])
        at, operands = _trait(op).at, args[0] if op is aten.cat.default else args[:1]
        given, rank = args[at], len(shape_of(operands[0]))
        if not rank or given in (None, []) or any(len(shape_of(a)) != rank for a in operands):
            return None
        if any(a in self._sampled and a not in operands for a in node.all_input_nodes):
            return None
        axes = [axis % rank for axis in ([given] if isinstance(given, int) else given)]
        if 0 not in axes:
            return self._call(node, lambda a: self.folded(a) if a in operands else self._values[a])
        args = (*args[:at], axes[0] + 1 if isinstance(given, int) else [axis + 1 for axis in axes], *args[at + 1 :])
        return fold(self._call(node, lambda a: self.stacked(a) if a in operands else self._values[a], args))

    def _reshaped(self, node: fx.Node) -> Tree:
        x, given = node.args[0], fx.map_arg(node.args[1:], self._values.__getitem__)
        stack: Tree = self.stacked(x)  # type: ignore[arg-type]
        op: Tree = node.target
        shape = given[0] if op in (aten.view.default, aten._unsafe_view.default) else op(stack[0], *given).shape  # type: ignore[index,misc]
        return fold(stack.reshape(self._samples, *shape))

    def _permuted(self, node: fx.Node) -> Tree:
        x, order = node.args
        axes = [axis % len(order) for axis in order]  # type: ignore[arg-type,union-attr,operator]
        if axes[:1] == [0]:
            return self._call(node, self.folded)
        return fold(self.stacked(x).permute(0, *[axis + 1 for axis in axes]))  # type: ignore[arg-type]

    def _each_sample(self, node: fx.Node) -> Tree:
        """For an op without a rule, the graph gets one copy for each sample."""
        parts = {a: self.stacked(a).unbind() for a in node.all_input_nodes if a in self._sampled}
        each = [
            self._call(node, lambda a, t=t: parts[a][t] if a in parts else self._values[a])  # type: ignore[misc]
            for t in range(self._samples)
        ]
        if isinstance(each[0], (tuple, list)):
            return [fold(torch.stack(place)) for place in zip(*each, strict=True)]
        return None if each[0] is None else fold(torch.stack(each))


_RULES: dict[Axes, Callable[[Batcher, fx.Node], Tree]] = {
    Axes.ALL: Batcher._pointwise,
    Axes.FIRST: Batcher._by_rows,
    Axes.BUT_LAST: Batcher._leading,
    Axes.BUT_GIVEN: Batcher._along_given,
    Axes.RESHAPED: Batcher._reshaped,
    Axes.PERMUTED: Batcher._permuted,
}


def fold(y: Tree) -> Tree:
    """From (samples, *shape) to a sampled value, for one result or several."""
    if isinstance(y, (tuple, list)):
        return [fold(part) for part in y]
    return y.flatten(0, 1) if y.dim() > 1 else y


def _trait(op: Tree) -> Trait:
    if "upsample_" in name_of(op):
        return Trait(Axes.FIRST)
    if trait_of(op).identity or name_of(op) == "full_like":
        return Trait(Axes.ALL)
    return _WHOLE.get(name_of(op)) or trait_of(op)


def _least_rank(node: fx.Node) -> int:
    """With fewer axes, the op's input has no batch, or its first axis is not rows."""
    name = name_of(node.target).removesuffix("_with_indices")
    return int(name[-2]) + 2 if name[-2:] in ("1d", "2d", "3d") else 3 if "attention" in name else 1


def _tensors(arguments: Tree) -> list[fx.Node]:
    return [a for a in arguments if isinstance(a, fx.Node) and isinstance(a.meta.get("val"), Tensor)]
