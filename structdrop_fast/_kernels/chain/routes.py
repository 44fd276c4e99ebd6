"""The two routes of a `ChainedConv`. Each takes x, the weight, and then the operands of its chains."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..._keys.chain import Geometry, Store, operands_of
from ..launches import check
from .descriptions import Chain, ChainedConv
from .launches import Binder, Context, Launch

Route = Callable[[Sequence[Tensor], Context], list[Tensor]]


def unfused(conv: ChainedConv, prepare: Callable[[Chain], Launch]) -> Route:
    """PyTorch's convolution, and at most one pass of ours on either side."""
    links, split = conv.after.links, _split(conv)
    stores_product = links[0] == Store(conv.after.dtype)
    before = None if conv.before is None else prepare(conv.before).run
    after = prepare(replace(conv.after, links=links[stores_product:])).run if links[stores_product:] else None

    def route(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        x, weight, first, second = split(tensors)
        x = context.workspace.channels_last(x) if before is None else before([x, *first], context)[0]
        y = context.workspace.channels_last(convolve(x, weight, conv.geometry))
        return [y] * stores_product + ([] if after is None else after([y, *second], context))

    return route


def convolve(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """ATen makes the input of a 1d convolution contiguous, so that one runs as a 2d one of one line."""
    if x.dim() == 3:
        stride, padding, dilation, transposed, more, groups = geometry
        line = Geometry((1, *stride), (0, *padding), (1, *dilation), transposed, (0, *more), groups)
        return convolve(x.movedim(1, -1).unsqueeze(1).movedim(-1, 1), weight.unsqueeze(2), line).squeeze(2)
    with torch._C._DisableAutocast():
        return torch.convolution(x, weight, None, *geometry)


def fused(conv: ChainedConv, prepare: Callable[[Chain], Launch], skips_channels: bool = False) -> Route:
    from ..triton.conv import chained

    split = _split(conv)
    if conv.after.norm is not None:  # whose sums need the whole product
        product = fused(replace(conv, after=replace(conv.after, links=(Store(conv.after.dtype),))), prepare)
        after = prepare(conv.after).run
        return lambda tensors, context: after([*product(tensors, context), *split(tensors)[3]], context)
    bind = Binder(conv.after)
    kernel = chained.prepare(conv, bind.code[1:], skips_channels)

    def route(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
        x, weight, first, second = split(tensors)
        arguments, results = bind(None, second, context)
        kernel(context.workspace.channels_last(x), weight.resolve_neg(), first, arguments[1:], context)
        return results

    return route


def _split(conv: ChainedConv) -> Callable[[Sequence[Tensor]], tuple[Tensor, Tensor, list[Tensor], Sequence[Tensor]]]:
    """A function that checks x, the weight and the operands of the chain before, and returns the others too."""
    before = conv.before
    types = [(conv.x.shape, conv.x.dtype), (conv.weight.shape, conv.weight.dtype)]
    types += [(of.shape(1, before.shape), of.dtype) for of in operands_of(before.links)] if before else []
    names = ("input", "weight", "the norm's scale", "the norm's shift")

    def split(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, list[Tensor], Sequence[Tensor]]:
        x, weight, *first = (check(names[at], tensors[at], *of, conv.x.device) for at, of in enumerate(types))
        return x, weight, first, tensors[len(types) :]

    return split
