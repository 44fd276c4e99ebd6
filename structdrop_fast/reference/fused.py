"""The definition of a fused op, and so of every kernel."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ir.activations import ACTIVATIONS
from .._ir.cores import Attention, Conv, Heads, MatMul, Mean, Pool, Size, WeightGradient, Window
from .._ir.formats import EXACT, FORMATS, Format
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
    _, results = _steps(op, op.epilogue, _core(op, x, given, state), given, state)
    return [y.reshape(op.result_shape).to(kind) for y, kind in zip(results, op.results, strict=True)]


def to_channels_first(x: Tensor, size: Size) -> Tensor:
    """From (rows, cells, channels) to (rows, channels, *size), as PyTorch's ops take a map."""
    return x.unflatten(1, size).movedim(-1, 1)


def to_map(x: Tensor) -> Tensor:
    return x.flatten(2).transpose(1, 2)


def _addressed(op: FusedOp, source: Input, x: Tensor) -> Tensor:
    if source.resize is not None:
        size, mode, corners = source.resize
        name = "nearest-exact" if mode == "nearest" else ("linear", "bilinear", "trilinear")[len(size) - 1]
        x = to_map(F.interpolate(to_channels_first(x, size), op.size, mode=name, align_corners=corners or None))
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


def _core(op: FusedOp, x: Tensor, given: Iterator[Tensor], state: Tensor | None) -> Tensor:
    match op.core:
        case MatMul() | Conv():
            return _product(op, x, next(given), given)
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
        case Attention() as core:
            return _attend(op, core, x, given, state)
    return x


def _product(op: FusedOp, x: Tensor, weight: Tensor, given: Iterator[Tensor]) -> Tensor:
    form, core, base = FORMATS[op.compute], op.core, None
    if form.centred:
        centre, base = (next(given).repeat(op.samples, 1, 1) for _ in range(2))
        x = x - centre
    if op.compute != EXACT:
        outputs_first = isinstance(core, Conv) and not core.transposed
        taps = math.prod(weight.shape[2:])
        x = _rounded(x, form, 0, (2,), None if taps == 1 and (outputs_first or weight.dim() == 2) else taps)
        weight = _rounded(weight, form, 1, (int(outputs_first), *range(2, weight.dim())))
    y = to_map(convolve(core, to_channels_first(x, op.size), weight)) if isinstance(core, Conv) else x @ weight
    return y if base is None else y + base


def _rounded(x: Tensor, form: Format, side: int, axes: tuple[int, ...], taps: int | None = None) -> Tensor:
    """With one scale along `axes`; or, for a map under so many `taps`, with the largest that any cell needs."""
    if form.limits is None:
        return x.bfloat16().to(x.dtype)
    size = torch.linalg.vector_norm(x, 2 if form.by_norm else math.inf, axes, keepdim=True)
    if taps is not None:
        size = size.amax(1, keepdim=True) * (taps**0.5 if form.by_norm else 1)
    step = size.clamp_min(1e-15) / form.limits[side]
    return (x / step).round() * step


def _attend(op: FusedOp, core: Attention, x: Tensor, given: Iterator[Tensor], state: Tensor | None) -> Tensor:
    heads, queries, keys = core.queries.number, x.shape[1], core.key_count

    def vectors(rows: Tensor, of: Heads, tokens: int) -> Tensor:
        """As (rows, heads, tokens, width)."""
        rows = rows.reshape(len(rows), -1).repeat(op.rows // len(rows), 1)
        steps = of.floats, of.head_step, of.token_step, 1
        own = rows.as_strided((op.rows, of.number, tokens, of.width), steps, of.offset)
        return own.repeat_interleave(heads // of.number, 1)

    q, k, v = vectors(x, core.queries, queries), *(vectors(next(given), of, keys) for of in (core.keys, core.values))
    scores, key = q * core.scale @ k.mT, torch.arange(keys, device=x.device)
    if core.bias:
        bias = vectors(next(given), core.bias, queries)
        scores = torch.where(bias != 0, bias, scores) if core.fills else scores + bias
    if core.key_span:
        first, last = next(given).repeat(op.samples, 1).T[..., None, None, None]
        unseen = (key < first) | (key >= last)
        scores, v = scores.masked_fill(unseen, -torch.inf), v.masked_fill(unseen.mT, 0)
    if core.causal:
        scores = scores.masked_fill(key > torch.arange(queries, device=x.device)[:, None], -torch.inf)
    weights = torch._safe_softmax(scores, -1) if core.safe else scores.softmax(-1)
    total = weights.sum(-1, keepdim=True)  # 1, but a NaN in it stays even if every weight is dropped
    if core.mask is not None and state is not None:
        order = (0, 3, 2, 1) if core.mask.pitch else (0, 1, 2, 3)
        weights = drop(weights.permute(order), core.mask, state).permute(order)
    return (weights @ v + 0 * total).transpose(1, 2).flatten(2)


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
