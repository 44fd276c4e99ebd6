"""The definition of a fused op, and so of every kernel."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ir.activations import ACTIVATIONS
from .._ir.cores import Conv, MatMul, Mean, Pool, Size, WeightGradient, Window
from .._ir.ops import FusedOp, Input
from .._ir.steps import Activate, Add, Drop, Multiply, Normalise, Operand, Step, Store
from ._masks import drop


def evaluate(
    op: FusedOp, tensors: Sequence[Tensor], state: Tensor | None, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """The op's results, each of `op.result_shape`. They are computed in at least `dtype`, and rounded as stored.

    `tensors` are as `op.arguments` lists them, and `state` is a `Draw`'s.
    """
    real = torch.promote_types(op.dtype, dtype)
    given = iter([x.to(real).reshape(argument.shape) for x, argument in zip(tensors, op.arguments, strict=True)])
    x = torch.cat([_addressed(op, source, next(given)) for source in op.inputs], -1)
    x, _ = _steps(op, op.prologue, x, given, state)
    _, results = _steps(op, op.epilogue, _core(op, x, given), given, state)
    return [y.reshape(op.result_shape).to(kind) for y, kind in zip(results, op.results, strict=True)]


def to_channels_first(x: Tensor, size: Size) -> Tensor:
    """From (rows, cells, channels) to (rows, channels, *size), as PyTorch's ops take a map."""
    return x.unflatten(1, size).movedim(-1, 1)


def to_map(x: Tensor) -> Tensor:
    return x.flatten(2).transpose(1, 2)


def _addressed(op: FusedOp, source: Input, x: Tensor) -> Tensor:
    if source.resize is not None:
        x = to_map(F.interpolate(to_channels_first(x, source.resize.size), op.size, mode="nearest-exact"))
    return x if source.sampled else x.repeat(op.samples, 1, 1)


def _steps(
    op: FusedOp, steps: Sequence[Step], y: Tensor, given: Iterator[Tensor], state: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """The values after the steps, and those that they store."""

    def value(operand: Operand | float) -> Tensor | float:
        if not isinstance(operand, Operand):
            return operand
        x = next(given).unflatten(0, (op.samples if operand.samples else 1, -1))
        return x.expand(op.samples, op.examples, -1, -1).flatten(0, 1)

    results = []
    for step in steps:
        match step:
            case Multiply(operand):
                y = y * value(operand)
            case Add(operand):
                y = y + value(operand)
            case Activate("prelu", slope):
                y = torch.where(y > 0, y, y * value(slope))
            case Activate(name):
                y = ACTIVATIONS[name].definition(y)
            case Normalise(None, eps):
                y = F.layer_norm(y, y.shape[2:], eps=eps)
            case Normalise(int(groups), eps):
                grouped = y.mT.reshape(len(y), groups, -1)
                y = F.layer_norm(grouped, grouped.shape[2:], eps=eps).view(y.mT.shape).mT
            case Drop(mask, transposed):
                assert state is not None
                if step.by_row or transposed:
                    y = drop(y.reshape(len(y), mask.channels, -1), mask, state).reshape(y.shape)
                else:
                    y = drop(y.mT, mask, state).mT
            case Store():
                results.append(y)
    return y, results


def _core(op: FusedOp, x: Tensor, given: Iterator[Tensor]) -> Tensor:
    match op.core:
        case MatMul():
            return x @ next(given)
        case Conv() as conv:
            return to_map(convolve(conv, to_channels_first(x, op.size), next(given)))
        case WeightGradient(conv):
            weight, maps = x.new_zeros(conv.weight.shape), to_channels_first(x, op.size)
            return torch.func.vjp(lambda w: to_map(convolve(conv, maps, w)), weight)[1](next(given))[0]
        case Pool(kind, window):
            windows = _padded(to_channels_first(x, op.size), window, 0 if kind == "average" else -torch.inf)
            for axis, (taps, stride, dilation) in enumerate(zip(*window[:3], strict=True), start=2):
                windows = windows.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
            windows = windows.flatten(-len(op.size))
            return to_map(windows.mean(-1) if kind == "average" else windows.amax(-1))
        case Mean():
            return x.mean(1, keepdim=True)
    return x


def convolve(conv: Conv, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of (rows, channels, *space)."""
    if x.dim() == 3:  # ATen would make a 1d input contiguous, and keeps the layout of a 2d one with one line
        window = Window._make([(int(name != "padding"), *n) for name, n in conv.window._asdict().items()])
        line = x.mT.unsqueeze(1).movedim(-1, 1)
        return convolve(dataclasses.replace(conv, window=window), line, weight.unsqueeze(2), bias).squeeze(2)
    if (options := conv.options(x.shape[2:])) is not None:
        return torch.convolution(x, weight, bias, *options)
    _, stride, dilation, _, _ = conv.window
    return torch.convolution(_padded(x, conv.window, 0), weight, bias, stride, [0], dilation, False, [0], conv.groups)


def _padded(x: Tensor, window: Window, value: float) -> Tensor:
    """Just the cells that the windows cover."""
    sides = zip(window.padding, window.spans(window.out_size), x.shape[2:], strict=True)
    return F.pad(x, [n for before, span, size in sides for n in (span - size - before, before)][::-1], value=value)
