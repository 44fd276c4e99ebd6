"""Runs any operation on several samples at once, so that each gets what it would get alone."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from . import _tree
from ._capture import Unplannable


class Samples:
    """A tensor that differs between samples, as (samples, *shape). A bare tensor is the same in all of them."""

    def __init__(self, stack: Tensor) -> None:
        self.stack = stack

    @staticmethod
    def of_rows(rows: Tensor, count: int) -> "Samples":
        return Samples(rows.unflatten(0, (count, rows.shape[0] // count)))

    @property
    def rows(self) -> Tensor:
        """All samples as one batch."""
        return self.stack.flatten(0, 1)


def one(value: Any) -> Any:
    """What the first sample sees of `value`."""
    return value.stack[0] if isinstance(value, Samples) else value


def rows(value: "Tensor | Samples") -> Tensor:
    return value.rows if isinstance(value, Samples) else value


def _named(namespace: Any, names: str) -> list[Any]:
    return [getattr(namespace, name) for name in names.split()]


_ELEMENTWISE = {
    *_named(operator, "add sub mul truediv neg"),
    *_named(torch, "relu sigmoid tanh exp mul"),
    *_named(F, "relu6 leaky_relu hardtanh hardswish hardsigmoid silu gelu elu mish softplus"),
    *_named(nn, "GELU Sigmoid Tanh Softplus"),
}

# Operations that treat each row of their first argument alone, if it has at least this many dimensions.
_ROWWISE: dict[Any, int] = {
    **dict.fromkeys([F.linear, F.batch_norm, F.group_norm, nn.Linear, nn.GroupNorm, nn.PReLU], 2),
    **dict.fromkeys([F.conv1d, F.interpolate, *_named(nn, "Conv1d ConvTranspose1d Upsample")], 3),
    **dict.fromkeys(_named(nn, "MaxPool1d AvgPool1d AdaptiveAvgPool1d InstanceNorm1d"), 3),
    **dict.fromkeys(_named(F, "conv2d max_pool2d avg_pool2d adaptive_avg_pool2d"), 4),
    **dict.fromkeys(_named(nn, "ConvTranspose2d MaxPool2d AvgPool2d AdaptiveAvgPool2d InstanceNorm2d"), 4),
    **dict.fromkeys([F.conv3d, *_named(nn, "Conv3d ConvTranspose3d MaxPool3d AvgPool3d AdaptiveAvgPool3d")], 5),
}


def keeps_rows_apart(kind: Any) -> bool:
    """Whether a function, a module's type or a method's name is known not to compute one row from others."""
    return kind in _ELEMENTWISE or kind in _ROWWISE or kind in (torch.flatten, nn.Flatten, "flatten")


def call(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """`function(*args, **kwargs)`, where any tensor among the arguments may be `Samples`."""
    sampled: list[Samples] = []
    fx.node.map_aggregate((args, kwargs), lambda a: sampled.append(a) if isinstance(a, Samples) else None)
    if not sampled or (function is operator.getitem and isinstance(args[0], (tuple, list, dict))):
        return function(*args, **kwargs)

    def with_tensors(*tensors: Tensor) -> Any:
        left = iter(tensors)
        new: Any = fx.node.map_aggregate((args, kwargs), lambda a: next(left) if isinstance(a, Samples) else a)
        return function(*new[0], **new[1])

    kind = type(function) if isinstance(function, nn.Module) else function
    stacks = [value.stack for value in sampled]
    count, rank = len(stacks[0]), stacks[0].dim() - 1
    if kind in _ELEMENTWISE and broadcasts(rank, args):
        return Samples(with_tensors(*stacks))
    if _is_rowwise(function, kind, rank, sampled, args, kwargs):
        return _wrap(with_tensors(*[value.rows for value in sampled]), lambda y: Samples.of_rows(y, count))
    if count > 1:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                return _wrap(torch.vmap(with_tensors)(*stacks), Samples)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, TypeError):
            pass  # vmap has no rule for it; a real error shows again below
    return _stack([with_tensors(*slices) for slices in zip(*stacks, strict=True)])


def broadcasts(rank: int, args: tuple) -> bool:
    """Whether broadcasting lines the sample axes up, and leaves type promotion as it was."""
    for a in args:
        if (isinstance(a, Samples) and a.stack.dim() - 1 != rank) or (isinstance(a, Tensor) and a.dim() > rank):
            return False
    return rank > 0 and all(isinstance(a, (Samples, Tensor, int, float)) for a in args)


def _is_rowwise(function: Any, kind: Any, rank: int, sampled: list[Samples], args: tuple, kwargs: dict) -> bool:
    if not args or args[0] is not sampled[0] or kwargs.get("training"):
        return False
    if kind is F.scaled_dot_product_attention:
        alike = len(args) == len(sampled) == 3 and len({value.stack.shape[:-3] for value in sampled}) == 1
        return alike and rank >= 4 and list(args) == sampled and kwargs.get("attn_mask") is None
    if kind is nn.LayerNorm:
        return rank > len(function.normalized_shape)
    return len(sampled) == 1 and rank >= _ROWWISE.get(kind, rank + 1)


def _wrap(result: Any, wrap: Callable[[Tensor], Samples]) -> Any:
    return wrap(result) if isinstance(result, Tensor) else _tree.tree_map(wrap, result)


def _stack(results: list[Any]) -> Any:
    stacked = []
    for values in zip(*[_tree.leaves(result) for result in results], strict=True):
        if isinstance(values[0], Tensor) and all(value.shape == values[0].shape for value in values):
            stacked.append(Samples(values[0].unsqueeze(0) if len(values) == 1 else torch.stack(values)))
        elif not isinstance(values[0], Tensor) and all(value == values[0] for value in values):
            stacked.append(values[0])
        else:
            raise Unplannable("a shape or a Python value differs between samples")
    return _tree.replace(results[0], object, stacked)
