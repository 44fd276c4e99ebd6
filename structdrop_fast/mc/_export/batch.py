"""Runs a captured op on all the samples at once. Shapes may be symbolic, so no rule compares sizes at run time.

A sampled value of shape (n, ...) is a tensor of (samples * n, ...), and a scalar is one of (samples,). A chain of
convolutions then has no reshape in it, which would stop a runtime from fusing them or keeping its own layout.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._compiler.traits import Axes, Trait, aten, name_of, schema_of, trait_of
from ..._tree import Tree

Node: TypeAlias = Tree  # an `fx.Node`, the types of whose arguments depend on its op

_RESIZERS = ["upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"]
_BY_DIMS = ["adaptive_avg_pool{}d", "max_pool{}d", "upsample_nearest{}d", "_upsample_nearest_exact{}d"]
_BY_DIMS += ["reflection_pad{}d", "replication_pad{}d"]

# Ops that are not taken apart, by name: runtimes have kernels for them as they are.
WHOLE = {
    **dict.fromkeys([*_RESIZERS, *[name.format(dims) for name in _BY_DIMS for dims in (1, 2, 3)]], Trait(Axes.FIRST)),
    **dict.fromkeys(["instance_norm", "group_norm", "_native_batch_norm_legit_no_training"], Trait(Axes.FIRST)),
    **dict.fromkeys(["linear", "layer_norm"], Trait(Axes.BUT_LAST)),
    "prelu": Trait(Axes.FIRST),
    "scaled_dot_product_attention": Trait(Axes.FIRST, operands=(0, 1, 2, 3)),
}


def shape_of(node: Node) -> torch.Size:
    """Of one sample; of the first result, if there are several."""
    value = node.meta["val"]
    return (value[0] if isinstance(value, (tuple, list)) else value).shape


class Batcher:
    """Each rule returns None where it does not apply."""

    def __init__(self, samples: int, values: Mapping[fx.Node, Tree], sampled: Container[fx.Node]) -> None:
        self._samples, self._values, self._sampled = samples, values, sampled

    def shape(self, node: Node) -> tuple[int, ...]:
        """Of one sample, in the sizes of this trace."""
        shape = self._values[node].shape
        if node not in self._sampled:
            return shape
        return (shape[0] // self._samples, *shape[1:]) if shape_of(node) else ()

    def stacked(self, node: Node) -> Tensor:
        """The value as (samples, *shape)."""
        x, shape = self._values[node], (self._samples, *self.shape(node))
        return x.reshape(shape) if node in self._sampled else x.expand(shape)

    def folded(self, node: Node) -> Tensor:
        """The value as a sampled one, whether it is or not."""
        return self._values[node] if node in self._sampled else _fold(self.stacked(node))

    def run(self, node: Node) -> Tree:
        op = node.target
        if not isinstance(op, OpOverload) or not any(a in self._sampled for a in node.all_input_nodes):
            return self._call(node, (), self.folded)  # it is shared, or takes one of several results
        if op is aten.sym_size.int:
            return self.shape(node.args[0])[node.args[1]]
        if op is aten.sym_numel.default:
            return self._values[node.args[0]].numel() // self._samples
        if op is aten._assert_tensor_metadata.default:
            return None
        if op is aten.as_strided.default:
            raise ValueError("cannot export as_strided of a sampled value: a graph's tensors have no fixed layout")
        rule = _RULES.get(_trait(op).axes)
        result = rule and rule(self, node)
        return self._each_sample(node) if result is None else result

    def _call(self, node: Node, operands: Container[Node], form: Callable[[Node], Tensor], args: Tree = None) -> Tree:
        """The op, with the `operands` in this form and its other inputs as they are."""

        def take(a: Node) -> Tree:
            return form(a) if a in operands else self._values[a]

        given: Tree = fx.map_arg((node.args if args is None else args, node.kwargs), take)
        keywords = {name: a for name, a in given[1].items() if not (operands and name == "memory_format")}
        return node.target(*given[0], **keywords)

    def _only(self, node: Node, operands: list[Node]) -> bool:
        """Whether the op's other inputs are all shared."""
        return all(a in operands or a not in self._sampled for a in node.all_input_nodes)

    def _on_rows(self, node: Node, operands: list[Node]) -> Tree:
        """The samples as one long batch, if the first axis of each operand is the result's."""
        fits = all(_has_rows(a, node) for a in operands) and self._only(node, operands)
        return self._call(node, operands, self.folded) if fits else None

    def _broadcasts(self, operand: Node, node: Node) -> bool:
        """Whether the operand is the same for all rows of all samples."""
        a = shape_of(operand)
        return operand not in self._sampled and (len(a) < len(shape_of(node)) or statically_known_true(a[0] == 1))

    def _pointwise(self, node: Node) -> Tree:
        operands, rank = _tensors(node.all_input_nodes), len(shape_of(node))
        varying, expands = [a for a in operands if a in self._sampled], node.target is aten.expand.default
        if not all(map(shape_of, varying)) and len({a.meta["val"].dtype for a in operands}) > 1:
            return None  # with an axis of samples, a scalar would have a say in the result's type
        if rank and not expands:
            result = self._on_rows(node, [a for a in operands if not self._broadcasts(a, node)])
            if result is not None:
                return result

        def aligned(a: Node) -> Tensor:
            return self._values[a].reshape(self._samples, *[1] * (rank - len(shape_of(a))), *self.shape(a))

        return _fold(self._call(node, varying, aligned, (node.args[0], [-1, *node.args[1]]) if expands else None))

    def _by_rows(self, node: Node) -> Tree:
        carried = _trait(node.target).operands
        operands = _tensors(a for at, a in enumerate(node.args) if at in carried)
        others = _tensors(a for at, a in enumerate(node.args) if at not in carried)
        if len(shape_of(node)) < _least_rank(name_of(node.target)) or {*operands} & {*others}:
            return None
        return self._on_rows(node, [a for a in operands if _has_rows(a, node) or not self._broadcasts(a, node)])

    def _leading(self, node: Node) -> Tree:
        """An op on the last axes of its first operand."""
        x, *others = node.args
        if any(a in self._sampled for a in _tensors(others)):
            return None
        return _fold(self._call(node, [x], self.stacked))

    def _along_given(self, node: Node) -> Tree:
        op = node.target
        args: Tree = (*node.args, *schema_of(op).defaults[len(node.args) :])
        at, operands = _trait(op).at, list(args[0] if op is aten.cat.default else args[:1])
        given, rank = args[at], len(shape_of(operands[0]))
        if not rank or given in (None, []) or any(len(shape_of(a)) != rank for a in operands):
            return None
        if not self._only(node, operands) or any(a in operands for a in _tensors(args[1:])):
            return None
        axes = [axis % rank for axis in ([given] if isinstance(given, int) else given)]
        if 0 not in axes:
            return self._call(node, operands, self.folded)
        shifted = axes[0] + 1 if isinstance(given, int) else [axis + 1 for axis in axes]
        return _fold(self._call(node, operands, self.stacked, (*args[:at], shifted, *args[at + 1 :])))

    def _reshaped(self, node: Node) -> Tree:
        x, op = node.args[0], node.target
        given: Tree = fx.map_arg(node.args[1:], self._values.__getitem__)
        shape = given[0] if name_of(op).endswith("view") else op(self.stacked(x)[0], *given).shape
        rows = -1 if isinstance(first := [*shape, 1][0], int) and first == -1 else self._samples * first
        return self._values[x].reshape(rows, *shape[1:])

    def _permuted(self, node: Node) -> Tree:
        x, order = node.args
        axes = [axis % len(order) for axis in order]
        if axes[:1] == [0]:
            return self._call(node, [x], self.folded)
        return _fold(self.stacked(x).permute(0, *[axis + 1 for axis in axes]))

    def _each_sample(self, node: Node) -> Tree:
        """For an op without a rule, the graph gets one copy for each sample."""
        parts = {a: self.stacked(a).unbind() for a in node.all_input_nodes if a in self._sampled}
        samples = [dict(zip(parts, tensors, strict=True)) for tensors in zip(*parts.values(), strict=True)]
        each = [self._call(node, sample, sample.__getitem__) for sample in samples]
        if isinstance(each[0], (tuple, list)):
            return [_fold(torch.stack(place)) for place in zip(*each, strict=True)]
        return None if each[0] is None else _fold(torch.stack(each))


_RULES: dict[Axes, Callable[[Batcher, Node], Tree]] = {
    Axes.ALL: Batcher._pointwise,
    Axes.FIRST: Batcher._by_rows,
    Axes.BUT_LAST: Batcher._leading,
    Axes.BUT_GIVEN: Batcher._along_given,
    Axes.RESHAPED: Batcher._reshaped,
    Axes.PERMUTED: Batcher._permuted,
}


def _fold(y: Tree) -> Tree:
    """From (samples, *shape) to a sampled value, for one result or several."""
    if isinstance(y, (tuple, list)):
        return [_fold(part) for part in y]
    if y.dim() < 2:
        return y
    shape = (y.shape[0] * y.shape[1], *y.shape[2:])
    if not all(isinstance(size, int) for size in shape[1:]):
        y = y.reshape(-1)  # or a stride would be the minimum of two products, which torch cannot simplify
    return y.reshape(shape)


def _trait(op: OpOverload) -> Trait:
    if trait_of(op).identity or op is aten.full_like.default:
        return Trait(Axes.ALL)
    return WHOLE.get(name_of(op)) or trait_of(op)


def _has_rows(operand: Node, node: Node) -> bool:
    """Whether the operand's first axis is the result's, with no broadcasting."""
    a, b = shape_of(operand), shape_of(node)
    return len(a) == len(b) > 0 and statically_known_true(a[0] == b[0])


def _least_rank(name: str) -> int:
    """With fewer axes, this op's input has no batch."""
    name = name.removesuffix("_with_indices")
    return int(name[-2]) + 2 if name[-2:] in ("1d", "2d", "3d") else 3 if "attention" in name else 1


def _tensors(arguments: Iterable[object]) -> list[Node]:
    return [a for a in arguments if isinstance(a, fx.Node) and isinstance(a.meta.get("val"), Tensor)]
