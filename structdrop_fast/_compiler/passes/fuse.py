"""What surrounds a convolution or a mask goes into its kernel, and all the norms among that are folded at once."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from ..._kernels import Activation, ConvGeometry, geometry_of
from ..._keys.spec import DTYPES
from .. import functions
from ..graph import Node, Site, Value, needed
from ..traits import activation_of, aten

Chain = list[Node | None]


@dataclasses.dataclass(frozen=True)
class Fused:
    """The op of one kernel, with the arguments (x, in_scale, in_shift, weight, scale, shift, residual).

    Without a `geometry` it is only the prologue.
    """

    parts: tuple[object, ...]  # the ops that it stands for
    activation: Activation
    mask: Site | None
    geometry: ConvGeometry | None = None
    row_mask: Site | None = None
    last_activation: Activation = Activation.NONE
    needed_rows: Site | None = None  # a later layer mask, which discards the other rows

    @property
    def sites(self) -> list[Site]:
        return [site for site in (self.mask, self.row_mask) if site is not None]


def fuse(nodes: Sequence[Node], outputs: Sequence[Value], sampled: set[Value]) -> list[Node]:
    """A prologue's nodes stay as well if something else reads them."""
    fuser = _Fuser(nodes, outputs, sampled)
    # Of two convolutions that are added, the later one takes the sum.
    tails = {node: fuser.epilogue(node) for node in reversed(nodes) if fuser.geometry(node)}
    last = {[conv, *filter(None, tail)][-1]: conv for conv, tail in tails.items()}
    fused: list[Node] = []
    for node in nodes:
        if node in last:
            fused += fuser.kernel(fuser.prologue(last[node].args[0], for_conv=True), last[node], tails[last[node]])
        elif node not in fuser.taken and node not in tails:
            head = fuser.prologue(node.outputs[0], for_conv=False) if len(node.outputs) == 1 else [None] * 3
            fused += fuser.kernel(head) if head[0] or head[2] else [node]
    return _fold_together(needed(fused, outputs))


class _Fuser:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value], sampled: set[Value]) -> None:
        self._sampled, self._outputs = sampled, set(outputs)
        self._makers = {value: node for node in nodes for value in node.outputs}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in node.inputs:
                self._readers[value].append(node)
        self.taken: set[Node] = set()  # by epilogues

    def geometry(self, node: Node) -> ConvGeometry | None:
        if node.op is not aten.convolution.default or node.args[6] or not self._has_fixed_weights(node):
            return None
        x, weight, _, stride, padding, dilation, _, _, groups = node.args
        return geometry_of(x.shape, weight.shape, stride, padding, dilation, groups)

    def prologue(self, value: Value, for_conv: bool) -> Chain:
        """The longest mask(activation(norm(x))) that ends in `value`, from the norm on."""
        chain: Chain = []

        def is_mask(node: Node) -> bool:
            return isinstance(node.op, Site) and not (for_conv and node.op.spec.centred)

        for test in (is_mask, _activation, self._is_norm):
            node = self._makers.get(value)
            chain.insert(0, node if node is not None and node not in self.taken and test(node) else None)
            value = value if chain[0] is None else chain[0].args[0]
        return chain

    def epilogue(self, conv: Node) -> Chain:
        """The norm, layer mask, addition and activation that follow, and that nothing else reads in between."""
        end = conv.outputs[0]

        def is_row_mask(node: Node) -> bool:
            return isinstance(node.op, Site) and node.op.spec.kind == "layer"

        def is_sum(node: Node) -> bool:
            types = [value.type._replace(strides=()) for value in node.inputs]
            return node.op is aten.add.Tensor and not node.kwargs and len(types) == 2 and types[0] == types[1]

        def take(test: Callable[[Node], object]) -> Node | None:
            nonlocal end
            if len(self._readers[end]) != 1 or end in self._outputs:
                return None
            (node,) = self._readers[end]
            # Taking in a sampled node would make a shared convolution run for every sample.
            if node in self.taken or not test(node) or (node.outputs[0] in self._sampled) != (end in self._sampled):
                return None
            self.taken.add(node)
            end = node.outputs[0]
            return node

        return [take(self._is_norm), take(is_row_mask), take(is_sum), take(_activation)]

    def kernel(self, prologue: Chain, conv: Node | None = None, epilogue: Sequence[Node | None] = ()) -> list[Node]:
        """The fused node, after those that fold its norms."""
        parts = list(filter(None, [*prologue, conv, *epilogue]))
        norm, activation, mask = prologue
        op = Fused(tuple(part.op for part in parts), _activation(activation), mask.op if mask else None)
        folds = [] if norm is None else [fold(norm, None)]
        operands: list[Value | None] = [parts[0].args[0], *(folds[0].outputs if folds else (None, None))]
        if conv is not None:
            norm, row_mask, add, activation = epilogue
            after = {"row_mask": row_mask and row_mask.op, "last_activation": _activation(activation)}
            op = dataclasses.replace(op, geometry=self.geometry(conv), **after)  # type: ignore[arg-type]
            folds += [] if norm is None else [fold(norm, conv.args[2])]
            residual = add.args[add.args[0] is (row_mask or norm or conv).outputs[0]] if add else None
            operands += [conv.args[1], *((None, conv.args[2]) if norm is None else folds[-1].outputs), residual]
        node = (conv or parts[-1]).doing(op, *operands, outputs=parts[-1].outputs)
        node.work = sum(part.work for part in parts)
        return [*folds, node]

    def _is_norm(self, node: Node) -> bool:
        return node.op is functions.batch_norm and self._has_fixed_weights(node)

    def _has_fixed_weights(self, node: Node) -> bool:
        x, *weights = node.inputs
        fixed = self._sampled.isdisjoint(weights) and all(w.type.device == x.type.device for w in weights)
        return fixed and x.type.dtype in DTYPES and x.numel > 0


def _activation(node: Node | None) -> Activation:
    found = Activation.NONE if node is None else activation_of(node)[0]
    fits = node is not None and found in (Activation.RELU, Activation.SILU) and node.outputs[0].type.dtype in DTYPES
    return found if fits else Activation.NONE


@functools.lru_cache(maxsize=256)
def _constant(value: float, size: int, dtype: torch.dtype, device: torch.device) -> Value:
    with torch.inference_mode(False):
        return Value.of(torch.full((size,), value, dtype=dtype, device=device))


def fold(norm: Node, bias_before: Value | None) -> Node:
    x, mean, variance, weight, bias, eps = norm.args
    like = x.shape[1], torch.promote_types(x.type.dtype, torch.float32), x.type.device
    zeros = _constant(0.0, *like)
    vectors = [mean, variance, weight or _constant(1.0, *like), bias or zeros, bias_before or zeros]
    outputs = [Value(zeros.type), Value(zeros.type)]
    return Node(
        functions.fold_norms, (vectors, _constant(eps, *like), [like[0]]), {}, (*outputs,), norm.call, norm.time
    )


def _fold_together(nodes: list[Node]) -> list[Node]:
    """One node, at the start, for all the norms of one type whose vectors are stored."""
    groups: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.op is functions.fold_norms and all(value.stored is not None for value in node.inputs):
            groups[node.args[1].type[2:]].append(node)
    merged = []
    for folds in groups.values():
        vectors = [one.args[0][kind] for kind in range(5) for one in folds]
        eps, sizes = Value.of(torch.cat([one.args[1].stored for one in folds])), [f.args[2][0] for f in folds]
        outputs = [one.outputs[kind] for kind in range(2) for one in folds]
        merged.append(folds[0].doing(functions.fold_norms, vectors, eps, sizes, outputs=outputs))
    gone = {one for folds in groups.values() for one in folds}
    return merged + [node for node in nodes if node not in gone]
