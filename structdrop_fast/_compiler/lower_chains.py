"""Lowers the nodes that `passes.chain` makes, and the fold of their norms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels import Mask, TensorType
from .._kernels.chain import dispatch
from .._kernels.chain.descriptions import Chain, ChainedConv
from .._kernels.chain.launches import Context, Counters
from .._keys import Key
from .._keys.chain import Link, Operand, Store, operands_of
from . import functions
from .batch import bind
from .graph import Node, Site, Value
from .passes.chain import Chained
from .passes.links import Order
from .program import Run, Step


class Chains:
    """The chains of one program. Their channel and layer masks are drawn in one launch, before the first of them."""

    def __init__(self, nodes: Sequence[Node], sampled: set[Value], key: Key, count: int) -> None:
        self._sampled, self._key, self._count = sampled, key, count
        self._calls = {node: self._describe(node) for node in nodes if isinstance(node.op, Chained)}
        masks: dict[torch.device, list[Mask]] = {}
        for node, call in self._calls.items():
            masks.setdefault(node.outputs[0].type.device, []).extend(call.masks)
        self._draws = {device: dispatch.prepare_words(own, device) for device, own in masks.items() if own}

    def step(self, node: Node) -> Step | None:
        if node.op is functions.fold_norms and node.outputs[0].type.dtype == torch.float32:
            return _fold(node) if dispatch.serves(node.outputs[0].type.device) else None
        if (call := self._calls.get(node)) is None:
            return None
        op, device, rank = node.op, node.outputs[0].type.device, len(node.outputs[0].shape)
        kernel = dispatch.prepare_chain(call) if isinstance(call, Chain) else dispatch.prepare_conv(call)
        orders = [tuple(range(rank))] * len(operands_of(op.before)) + list(op.orders)
        operands = list(zip(operands_of([*op.before, *op.links]), orders, strict=False))
        varies, weights = node.args[0] in self._sampled, node.args[1] is not None
        rows = (self._count, -1) if node.outputs[0] in self._sampled else None

        def launch(run: Run, x: Tensor, *tensors: Tensor) -> list[Tensor]:
            given = [_upright(y, *operand) for y, operand in zip(tensors[weights:], operands, strict=True)]
            results = kernel.run(
                [x.flatten(0, 1) if varies else x, *tensors[:weights], *given], self._context(run, device)
            )
            results = [y.permute(order) for y, order in zip(results, orders[len(operands) :], strict=True)]
            return results if rows is None else [y.unflatten(0, rows) for y in results]

        return Step(node, launch, kernel.note, kernel.fused)

    def _context(self, run: Run, device: torch.device) -> Context:
        if device not in run.contexts:
            state = run.state(device) if device in self._draws else None
            words = {} if state is None else self._draws[device](state)
            run.contexts[device] = Context(run.workspace, state, words, Counters())
        return run.contexts[device]

    def _describe(self, node: Node) -> Chain | ChainedConv:
        op, (x, weight, *_), y = node.op, node.args, node.outputs[0]
        samples, order = self._count if y in self._sampled else 1, op.orders[-len(node.outputs)]
        shape, fans_out = tuple(y.shape[order.index(axis)] for axis in range(len(order))), x not in self._sampled

        def chain(links: Sequence[Link | Site], shape: tuple[int, ...], fans_out: bool) -> Chain:
            masked = tuple(self._mask(link, shape) if isinstance(link, Site) else link for link in links)
            return Chain(shape, samples, x.type.dtype, x.type.device, masked, fans_out)

        if op.geometry is None:
            return chain(op.links, shape, fans_out)
        before = chain([*op.before, Store(x.type.dtype)], x.shape, fans_out) if op.before else None
        rows = TensorType((x.shape[0] * (1 if fans_out else samples), *x.shape[1:]), *x.type[1:])
        needed = op.needed_rows and self._mask(op.needed_rows, shape).over()
        return ChainedConv(rows, weight.type, op.geometry, chain(op.links, shape, False), before, needed)

    def _mask(self, site: Site, shape: tuple[int, ...]) -> Mask:
        return site.mask(shape, self._key, self._count)


def _upright(x: Tensor, operand: Operand, order: Order) -> Tensor:
    """An operand as (rows, channels, *space)."""
    if not (operand.samples or operand.examples or operand.cells):
        return x.reshape(1, -1, *[1] * (len(order) - 2))
    x = x if operand.samples else x[None]
    x = x[(slice(None), *[None] * (len(order) + 1 - x.dim()))].flatten(0, 1)
    return x.permute([order.index(axis) for axis in range(len(order))])


def _fold(node: Node) -> Step:
    from .._kernels.triton.chain.norms import fold

    call = bind(node.doing(fold, *node.args, outputs=node.outputs))
    return Step(node, lambda run, *tensors: call(*tensors), "triton kernel", True)
