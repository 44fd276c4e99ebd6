"""The ops that a graph has beyond ATen's. They take tensors in any layout."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ir.cores import Heads, TensorType


def dense_strides(like: TensorType) -> tuple[int, ...]:
    """The same order of axes, with no gap and no overlap."""
    strides, step = [0] * len(like.shape), 1
    for axis in sorted(range(len(strides)), key=lambda axis: (like.strides[axis] or math.inf, -axis)):
        strides[axis], step = step, step * max(1, like.shape[axis])
    return tuple(strides)


def allocate(like: TensorType, leading: Sequence[int] = (), strides: Sequence[int] | None = None) -> Tensor:
    """An uninitialised tensor of (*leading, *shape), for at most one leading axis."""
    strides = like.strides if strides is None else strides
    span = 1 + sum((n - 1) * step for n, step in zip(like.shape, strides, strict=True))
    steps = (*[max(span, 1) for _ in leading], *strides)
    return torch.empty_strided((*leading, *like.shape), steps, dtype=like.dtype, device=like.device)


def restrided(x: Tensor, like: TensorType, strides: Sequence[int]) -> Tensor:
    """`x`, of (*leading, *shape), with these strides on the axes of `like`."""
    leading = x.dim() - len(like.shape)
    if all(n < 2 or a == b for n, a, b in zip(like.shape, x.stride()[leading:], strides, strict=True)):
        return x
    return allocate(like, x.shape[:leading], strides).copy_(x)


def window(whole: Tensor, layout: TensorType, view: TensorType, offset: int) -> Tensor:
    """The view that the plain pass had into the memory of `whole`."""
    x, leading = restrided(whole, layout, layout.strides), whole.dim() - len(layout.shape)
    shape, strides = (*x.shape[:leading], *view.shape), (*x.stride()[:leading], *view.strides)
    return x.as_strided(shape, strides, x.storage_offset() + offset)


def scatter(whole: Tensor, part: Tensor, layout: TensorType, view: TensorType, offset: int) -> Tensor:
    """A copy of `whole` in which that view holds `part`."""
    leading = whole.shape[: whole.dim() - len(layout.shape)] or part.shape[: part.dim() - len(view.shape)]
    out = allocate(layout, leading).copy_(whole)
    window(out, layout, view, offset).copy_(part)
    return out


def batch_norm(x: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return torch.batch_norm(x, weight, bias, mean, var, False, 0.0, eps, torch.backends.cudnn.enabled)


def instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return torch.instance_norm(x, weight, bias, None, None, True, 0.0, eps, torch.backends.cudnn.enabled)


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    # The channels-last kernel subtracts squares, and loses the variance of a map that lies far from 0.
    return torch.group_norm(x.contiguous(), groups, weight, bias, eps)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))  # or it would not be fused
    grouped = q.shape[-3] != k.shape[-3]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=grouped)


def as_bias(mask: Tensor, dtype: torch.dtype, true: float, false: float) -> Tensor:
    return torch.full(mask.shape, false, dtype=dtype, device=mask.device).masked_fill_(mask, true)


def visible_keys(bias: Tensor, at: Heads, examples: int, queries: int) -> Tensor:
    """For each example, the first key that any query sees and the one after the last, under one bias for all heads."""
    rows, steps = bias.contiguous(), (at.floats * at.by_example, at.token_step, 1)
    shape = examples, queries if at.token_step else 1, at.width
    rows = rows.as_strided(shape, steps, rows.storage_offset() + at.offset)
    seen = ~((rows - rows.amax(2, keepdim=True) <= -1e30) | rows.isneginf()).all(1)
    key = torch.arange(at.width, dtype=torch.float32, device=bias.device)
    return torch.stack([key.where(seen, at.width).amin(1), (key + 1).where(seen, 0).amax(1)], 1)


def hull(spans: list[Tensor]) -> Tensor:
    """The shortest spans of (examples, 2) that hold all these."""
    firsts, lasts = torch.stack(spans).unbind(2)
    return torch.stack([firsts.amin(0), lasts.amax(0)], 1)


def merged(first: Tensor, first_bias: Tensor | None, second: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The matrix and the bias of two linear layers in a row. A weight is (in, out), or that of a 1x1 convolution."""
    first, second = (w if w.dim() == 2 else w.flatten(1).T for w in (first, second))
    bias = second.new_zeros(second.shape[1]) if bias is None else bias
    return first @ second, bias if first_bias is None else bias + first_bias @ second


def recurrent(
    x: Tensor, states: list[Tensor], weights: list[Tensor], function: Callable[..., Sequence[Tensor]], *options: object
) -> tuple[Tensor, ...]:
    """`torch.lstm` or one of its kin, with the batch first in the input, the states and the results."""
    first = [state.transpose(0, 1).contiguous() for state in states]
    y, *last = function(x, first if function is torch.lstm else first[0], weights, *options, True)
    return y, *[state.transpose(0, 1) for state in last]


def fold_norms(vectors: list[Tensor], eps: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """Any number of BatchNorms as x * scale + shift, in a few launches: all the scales, then all the shifts.

    `vectors` holds all their means, then their variances, weights and biases.
    """
    mean, variance, weight, bias = torch.cat(vectors).to(eps.dtype).view(4, -1)
    scale = (variance + eps).rsqrt_().mul_(weight)
    return *scale.split_with_sizes(sizes), *torch.addcmul(bias, mean, scale, value=-1).split_with_sizes(sizes)


def take_rows(x: Tensor, rows: Tensor, axis: int, each: int) -> Tensor:
    """The part of `x` that belongs to these examples, each of which has `each` places on the axis."""
    index = (rows[:, None] * each + torch.arange(each, device="cpu")).flatten()
    return x[(slice(None),) * axis + (index,)]  # unlike index_select, this keeps the memory format


class OnCopies:
    """An op that overwrites some arguments, as one that returns them before its own results."""

    def __init__(self, op: Callable[..., object], written: Sequence[int | str], fresh: Sequence[int]) -> None:
        self.op, self.written, self.fresh = op, written, fresh
        self.__name__ = op.__name__

    def __call__(self, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
        given: dict = dict(enumerate(args)) | kwargs
        copies = {at: given[at].clone() if isinstance(given[at], Tensor) else [*map(Tensor.clone, given[at])]
                  for at in self.written}  # fmt: skip
        given |= copies
        results = tensors_in([self.op(*[given[at] for at in range(len(args))], **{k: given[k] for k in kwargs})])
        return *tensors_in(list(copies.values())), *[results[at] for at in self.fresh]


def tensors_in(items: Sequence[object]) -> list[Tensor]:
    """In an op's arguments or results."""
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_in(item)
    return found
