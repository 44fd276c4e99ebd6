"""Launches PyTorch's ops on all the samples of a chunk at once, so that each gets what it would get alone.

A sampled value is a tensor of (samples, *shape). A shared one has just its shape.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from .._kernels.workspace import LEAST_POOLED
from .._tree import Tree
from . import functions
from .axes import Mixed, carried_by, sources
from .graph import Node, name_of
from .passes.canonicalize import AsRecorded
from .program import Launch, Run
from .traits import Axes, aten, given_axes, trait_of


def batched(node: Node, sampled: Sequence[bool], count: int) -> Launch:
    """`sampled[i]` is True if input i has a leading axis of samples."""
    trait, lead = trait_of(node.op), (count,) * any(sampled)
    if isinstance(node.op, AsRecorded):
        return _as_recorded(node, sampled, count)
    if trait.axes is Axes.RESHAPED:
        shape = (*lead, *node.outputs[0].shape)
        return lambda run, x: x.reshape(shape)
    if node.op is aten.expand.default:
        shape, align = (*lead, *node.outputs[0].shape), _aligned(node, sampled, count)[0]
        return lambda run, x: align(x).expand(shape)
    if not lead:
        call = bind(node)
        return lambda run, *tensors: call(*tensors)
    carried = carried_by(node, None if trait.axes is Axes.ALL else trait.operands)
    fits = all(carries or not varies for carries, varies in zip(carried, sampled, strict=True))
    launch = _RULES[trait.axes](node, sampled, count) if fits else None
    return launch or _mapped(node.op, bind(node), sampled)


def bind(node: Node) -> Callable[..., Tree]:
    """The node's op as a function of its inputs."""
    op, count, kwargs = node.op, len(node.inputs), node.kwargs
    if list(node.args[:count]) == node.inputs:  # as in most
        rest = node.args[count:]
        return lambda *tensors, **more: op(*tensors, *rest, **kwargs, **more)

    def call(*tensors: Tensor, **more: Tensor) -> Tree:
        args, kwargs = node.fill(tensors)
        return op(*args, **kwargs, **more)

    return call


def _aligned(node: Node, sampled: Sequence[bool], count: int) -> list[Callable[[Tensor], Tensor]]:
    """For each input, a function after which broadcasting lines the samples up."""
    missing = [(len(node.outputs[0].shape) - len(x.shape)) * s for x, s in zip(node.inputs, sampled, strict=True)]
    return [(lambda x, at=(slice(None), *[None] * n): x[at]) if n else (lambda x: x) for n in missing]  # type: ignore[misc]


def _is_large(node: Node, count: int) -> bool:
    """On the CPU, fresh memory for a large result would cost more than the op. So it goes to the workspace."""
    result = node.outputs[0].type
    alike = all(value.type[2:] == result[2:] for value in node.inputs) and result.dtype.is_floating_point
    return (
        alike and result.device.type == "cpu" and count * node.outputs[0].numel * result.dtype.itemsize >= LEAST_POOLED
    )


def _is_on_gpu(node: Node) -> bool:
    result = node.outputs[0].type
    return result.device.type == "cuda" and all(value.type[2:] == result[2:] for value in node.inputs)


def _pointwise(node: Node, sampled: Sequence[bool], count: int) -> Launch | None:
    varying = [value for value, varies in zip(node.inputs, sampled, strict=True) if varies]
    if any(not value.shape for value in varying) and len({value.type[2:] for value in node.inputs}) > 1:
        return None  # with an axis of samples, a scalar would have a say in the result's type
    aligners, call = _aligned(node, sampled, count), bind(node)
    full = [at for at, value in enumerate(node.inputs) if sampled[at] and value.shape == node.outputs[0].shape]
    with_out = trait_of(node.op).with_out
    if with_out is None or not full or not _is_large(node, count) or node.args[0] is not node.inputs[0]:
        return lambda run, *tensors: call(*[align(x) for align, x in zip(aligners, tensors, strict=True)])
    into = bind(dataclasses.replace(node, op=with_out))

    def launch(run: Run, *tensors: Tensor) -> Tensor:
        operands = [align(x) for align, x in zip(aligners, tensors, strict=True)]
        return into(*operands, out=run.workspace.empty_like(operands[full[0]]))

    return launch


def _by_rows(node: Node, sampled: Sequence[bool], count: int) -> Launch | None:
    """The samples become one long batch."""
    try:
        paired = [axis is not None for axis in sources(node, 0)]
    except (Mixed, IndexError):
        return None
    if any(varies and not pairs for varies, pairs in zip(sampled, paired, strict=True)):
        return None
    call, rows = bind(node), (count, node.outputs[0].shape[0])

    def launch(run: Run, *tensors: Tensor) -> list[Tensor]:
        given = zip(tensors, sampled, paired, strict=True)
        result = call(*[(x if s else x.expand(count, *x.shape)).flatten(0, 1) if p else x for x, s, p in given])
        return [y.unflatten(0, rows) for y in functions.tensors_in([result])]

    return launch


def _along_given(node: Node, sampled: Sequence[bool], count: int) -> Launch | None:
    at, axes, rank = trait_of(node.op).at, [axis + 1 for axis in given_axes(node)], len(node.inputs[0].shape)
    given = node.args[at]
    if not axes or (not given and given != 0 and name_of(node.op) in ("roll", "flip", "argmax", "argmin")):
        return None
    shifted = axes[0] if isinstance(given, int) else axes
    call = bind(dataclasses.replace(node, args=(*node.args[:at], shifted, *node.args[at + 1 :])))
    if node.op is not aten.cat.default:
        return lambda run, *tensors: call(*tensors)
    if any(len(value.shape) != rank for value in node.inputs):
        return None
    shape, widths = node.outputs[0].shape, [value.shape[axes[0] - 1] for value in node.inputs]
    # With an axis of samples in front, `cat` would lose the channels-last layout that a GPU's convolutions want.
    if rank < 2 or not (_is_large(node, count) or (rank > 2 and _is_on_gpu(node))):
        return lambda run, *parts: call(*[x.expand(count, *x.shape[-rank:]) for x in parts])

    def launch(run: Run, *parts: Tensor) -> Tensor:
        like = parts[sampled.index(True)]
        rows = run.workspace.empty((count * shape[0], *shape[1:]), like, rank > 2 and like.stride(2) == 1)
        out = rows.unflatten(0, (count, shape[0]))
        for place, part in zip(out.split(widths, axes[0]), parts, strict=True):
            place.copy_(part)
        return out

    return launch


def _permuted(node: Node, sampled: Sequence[bool], count: int) -> Launch:
    order = [0, *[axis % len(node.args[1]) + 1 for axis in node.args[1]]]
    return lambda run, x: x.permute(order)


def _leading(node: Node, sampled: Sequence[bool], count: int) -> Launch:
    call = bind(node)
    return lambda run, *tensors: call(*tensors)


_RULES: dict[Axes, Callable[[Node, Sequence[bool], int], Launch | None]] = {
    Axes.ALL: _pointwise,
    Axes.FIRST: _by_rows,
    Axes.BUT_GIVEN: _along_given,
    Axes.BUT_LAST: _leading,
    Axes.PERMUTED: _permuted,
}


def _mapped(op: object, call: Callable[..., Tree], sampled: Sequence[bool]) -> Launch:
    """Under `torch.vmap` if that has a rule for the op, and else in a loop."""
    has_rule = isinstance(op, OpOverload) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), "FuncTorchBatched"
    )
    mapped = torch.vmap(
        lambda *tensors: functions.tensors_in([call(*tensors)]), tuple(0 if s else None for s in sampled)
    )

    def launch(run: Run, *tensors: Tensor) -> list[Tensor]:
        nonlocal has_rule
        if has_rule and run.count > 1:
            try:
                return mapped(*tensors)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError):
                has_rule = False  # for these arguments; a real error shows again below
        each = [[x[t] if s else x for x, s in zip(tensors, sampled, strict=True)] for t in range(run.count)]
        results = [functions.tensors_in([call(*operands)]) for operands in each]
        return [torch.stack(place) for place in zip(*results, strict=True)]

    return launch


def _as_recorded(node: Node, sampled: Sequence[bool], count: int) -> Launch:
    op, call = node.op, bind(dataclasses.replace(node, op=node.op.op))
    inner = _mapped(op.op, call, sampled) if any(sampled) else lambda run, *tensors: [call(*tensors)]
    layouts = [(like, functions.dense_strides(like)) for like in op.operands]
    shapes = [(count,) * any(sampled) + value.shape for value in node.outputs]

    def launch(run: Run, *tensors: Tensor) -> list[Tensor]:
        given = [
            x if x.stride() == like.strides else functions.restrided(x, like, dense)
            for x, (like, dense) in zip(tensors, layouts, strict=True)
        ]
        results = functions.tensors_in(inner(run, *given))
        if [y.shape for y in results] != shapes:
            raise RuntimeError(f"the shape that {name_of(op)} gives in {node.call.name} depends on values")
        return results

    return launch
