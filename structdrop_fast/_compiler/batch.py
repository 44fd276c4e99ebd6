"""Launches PyTorch's ops on all the samples of a chunk at once, so that each gets what it would get alone.

A sampled value is a tensor of (samples, *shape). A shared one has just its shape.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from .._kernels.workspace import LEAST_POOLED
from .._warn import is_out_of_memory
from . import functions
from .axes import Mixed, carried_by, sources
from .graph import Node, Unplannable, name_of
from .passes.canonicalize import AsRecorded
from .program import Launch, Results, Run
from .traits import Axes, aten, given_axes, trait_of

Rule = Callable[..., Results]  # from a node's inputs to its outputs


def batched(node: Node, sampled: Sequence[bool], count: int) -> Launch:
    """`sampled[i]` is True if input i has a leading axis of samples."""
    if any(sampled) and (launch := _into_workspace(node, sampled, count)):
        return launch
    call = _call(node, sampled, count)
    return lambda run, *tensors: call(*tensors)


def _call(node: Node, sampled: Sequence[bool], count: int) -> Rule:
    if isinstance(node.op, AsRecorded):
        return _as_recorded(node, sampled, count)
    if trait_of(node.op).axes is Axes.RESHAPED or node.op is aten.expand.default:
        shape, align = (count,) * any(sampled) + node.outputs[0].shape, _aligned(node, sampled)[0]
        return (lambda x: align(x).expand(shape)) if node.op is aten.expand.default else (lambda x: x.reshape(shape))
    return (by_rule(node, sampled, count) or _mapped(node, sampled, count)) if any(sampled) else bind(node)


def by_rule(node: Node, sampled: Sequence[bool], count: int) -> Rule | None:
    """The op on sampled inputs, by the rule for its axes, or None if there is none. No rule reads a size as it runs."""
    trait = trait_of(node.op)
    carried = carried_by(node, None if trait.axes is Axes.ALL else trait.operands)
    fits = all(carries or not varies for carries, varies in zip(carried, sampled, strict=True))
    return _RULES[trait.axes](node, sampled, count) if fits and trait.axes in _RULES else None


def paired(node: Node, sampled: Sequence[bool]) -> list[bool] | None:
    """For each input, whether its rows are the result's. None if the samples cannot be taken as further rows."""
    try:
        rows = [axis == 0 if axis is not None else None for axis in sources(node, 0)]
    except (Mixed, IndexError):
        return None
    fits = all(same or (same is None and not varies) for varies, same in zip(sampled, rows, strict=True))
    return list(map(bool, rows)) if fits else None


def bind(node: Node) -> Rule:
    """The node's op as a function of its inputs."""
    op, count, kwargs = node.op, len(node.inputs), node.kwargs
    if list(node.args[:count]) == node.inputs:  # as in most
        rest = node.args[count:]
        return lambda *tensors, **more: op(*tensors, *rest, **kwargs, **more)

    def call(*tensors: Tensor, **more: Tensor) -> Results:
        args, kwargs = node.fill(tensors)
        return op(*args, **kwargs, **more)

    return call


def _aligned(node: Node, sampled: Sequence[bool]) -> list[Callable[[Tensor], Tensor]]:
    """For each input, a function after which broadcasting lines the samples up."""
    missing = [(len(node.outputs[0].shape) - len(x.shape)) * s for x, s in zip(node.inputs, sampled, strict=True)]
    return [operator.itemgetter((slice(None), *[None] * n)) if n > 0 else (lambda x: x) for n in missing]


def _pointwise(node: Node, sampled: Sequence[bool], count: int) -> Rule | None:
    varying = [value for value, varies in zip(node.inputs, sampled, strict=True) if varies]
    if any(not value.shape for value in varying) and len({value.type[2:] for value in node.inputs}) > 1:
        return None  # with an axis of samples, a scalar would have a say in the result's type
    aligners, call = _aligned(node, sampled), bind(node)
    return lambda *tensors, **out: call(*[align(x) for align, x in zip(aligners, tensors, strict=True)], **out)


def _by_rows(node: Node, sampled: Sequence[bool], count: int) -> Rule | None:
    """The samples become one long batch."""
    if (rows := paired(node, sampled)) is None:
        return None
    call, lead = bind(node), (count, node.outputs[0].shape[0])

    def rule(*tensors: Tensor) -> list[Tensor]:
        given = zip(tensors, sampled, rows, strict=True)
        result = call(*[(x if s else x.expand(count, *x.shape)).flatten(0, 1) if p else x for x, s, p in given])
        return [y.unflatten(0, lead) for y in functions.tensors_in([result])]

    return rule


def _along_given(node: Node, sampled: Sequence[bool], count: int) -> Rule | None:
    at, axes, rank = trait_of(node.op).at, [axis + 1 for axis in given_axes(node)], len(node.inputs[0].shape)
    given = node.args[at]
    if not axes or (not given and given != 0 and name_of(node.op) in ("roll", "flip", "argmax", "argmin")):
        return None
    shifted = axes[0] if isinstance(given, int) else axes
    call = bind(dataclasses.replace(node, args=(*node.args[:at], shifted, *node.args[at + 1 :])))
    if node.op is not aten.cat.default:
        return call
    if any(len(value.shape) != rank for value in node.inputs):
        return None
    return lambda *parts: call(*[x.expand(count, *x.shape[-rank:]) for x in parts])


def _permuted(node: Node, sampled: Sequence[bool], count: int) -> Rule:
    order = [0, *[axis % len(node.args[1]) + 1 for axis in node.args[1]]]
    return lambda x: x.permute(order)


_RULES: dict[Axes, Callable[[Node, Sequence[bool], int], Rule | None]] = {
    Axes.ALL: _pointwise,
    Axes.FIRST: _by_rows,
    Axes.BUT_GIVEN: _along_given,
    Axes.BUT_LAST: lambda node, sampled, count: bind(node),
    Axes.PERMUTED: _permuted,
}


def _into_workspace(node: Node, sampled: Sequence[bool], count: int) -> Launch | None:
    """On the CPU, fresh memory for a large result would cost more than the op.

    On a GPU, `cat` with an axis of samples in front would lose the channels-last layout that convolutions want.
    """
    if len(node.outputs) != 1 or any(x.type[2:] != node.outputs[0].type[2:] for x in node.inputs):
        return None
    (y,), shape, with_out = node.outputs, node.outputs[0].shape, trait_of(node.op).with_out
    large = y.type.device.type == "cpu" and y.type.dtype.is_floating_point and count * y.bytes >= LEAST_POOLED
    full = [at for at, x in enumerate(node.inputs) if sampled[at] and x.shape == shape]
    if with_out and large and full and node.args[0] is node.inputs[0]:
        into = _pointwise(dataclasses.replace(node, op=with_out), sampled, count)
        return into and (lambda run, *tensors: into(*tensors, out=run.workspace.empty_like(tensors[full[0]])))
    if node.op is not aten.cat.default or len(shape) < 2 or any(len(x.shape) != len(shape) for x in node.inputs):
        return None
    (axis,) = given_axes(node)
    widths = [x.shape[axis] for x in node.inputs]

    def launch(run: Run, *parts: Tensor) -> Tensor:
        like = parts[sampled.index(True)]
        rows = run.workspace.empty((count * shape[0], *shape[1:]), like, len(shape) > 2 and like.stride(2) == 1)
        out = rows.unflatten(0, (count, shape[0]))
        for place, part in zip(out.split(widths, axis + 1), parts, strict=True):
            place.copy_(part)
        return out

    return launch if large or (len(shape) > 2 and y.type.device.type == "cuda") else None


def looped(call: Rule, sampled: Sequence[bool], count: int) -> Rule:
    """Once for each sample."""

    def rule(*tensors: Tensor) -> list[Tensor]:
        each = [x.unbind() if varies else [x] * count for x, varies in zip(tensors, sampled, strict=True)]
        results = [functions.tensors_in([call(*operands)]) for operands in zip(*each, strict=True)]
        return [torch.stack(place) for place in zip(*results, strict=True)]

    return rule


def _mapped(node: Node, sampled: Sequence[bool], count: int) -> Rule:
    """Under `torch.vmap` if that has a rule for the op, and else in a loop."""
    op, call, has_kernel = node.op, bind(node), torch._C._dispatch_has_kernel_for_dispatch_key
    has_rule = isinstance(op, OpOverload) and has_kernel(op.name(), "FuncTorchBatched")
    loop = looped(call, sampled, count)
    mapped = torch.vmap(lambda *xs: functions.tensors_in([call(*xs)]), tuple(0 if s else None for s in sampled))

    def rule(*tensors: Tensor) -> Results:
        nonlocal has_rule
        if has_rule and count > 1:
            try:
                return mapped(*tensors)
            except (RuntimeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                has_rule = False  # for these arguments; a real error shows again below
        return loop(*tensors)

    return rule


def _as_recorded(node: Node, sampled: Sequence[bool], count: int) -> Rule:
    op, plain = node.op, dataclasses.replace(node, op=node.op.op)
    inner = _mapped(plain, sampled, count) if any(sampled) else bind(plain)
    layouts = [(like, functions.dense_strides(like)) for like in op.operands]
    shapes = [(count,) * any(sampled) + value.shape for value in node.outputs]

    def rule(*tensors: Tensor) -> list[Tensor]:
        given = [
            x if x.stride() == like.strides else functions.restrided(x, like, dense)
            for x, (like, dense) in zip(tensors, layouts, strict=True)
        ]
        results = functions.tensors_in([inner(*given)])
        if [y.shape for y in results] != shapes:
            raise Unplannable(f"the shape that {name_of(op)} gives in {node.call.name} depends on values")
        return results

    return rule
