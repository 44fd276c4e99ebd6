"""Launches an opaque part: the model's own Python, once for each sample."""

import functools
from collections import deque
from collections.abc import Sequence
from operator import is_

import torch
from torch import Tensor, nn

from ... import _tree
from ..._tree import Tree
from ..._undo import Undo
from ..._warn import is_out_of_memory
from .. import functions
from ..graph import Call, Node, Opaque, Value
from ..program import Launch, Run
from .guards import is_plain
from .sandbox import compact_strides, copied, intercept


class Mismatch(Exception):
    """An opaque part has done what the rest of the plan was not made for, so it has to take in its caller."""

    def __init__(self, part: Opaque) -> None:
        self.part = part


class ModelError(Exception):
    """Carries an error of the model's own, as its cause. Running again would only repeat it."""


def launch_opaque(node: Node, sampled: Sequence[bool]) -> Launch:
    part: Opaque = node.op
    call, expected = part.call, _outline(part.call.result)
    answered = [value for queue in part.precomputed.values() for a in filter(None, queue) for value in _values(a[0])]
    strides = {value: compact_strides(value.shape, value.type.strides) for value in [*part.inputs, *answered]}

    def launch(run: Run, *tensors: Tensor) -> list[Tensor]:
        stacks = [functions.allocate(v.type, [run.count], functions.dense_strides(v.type)) for v in node.outputs]
        queues: dict[nn.Module, deque[Tree]] = {}
        own: dict[Value, Tensor] = {}
        given: dict[Value, Tensor] = {}

        def copy_of(leaf: Tree) -> Tree:
            """Code may keep or overwrite it. A value that is not given is one that nothing will read."""
            if type(leaf) is Value and leaf not in own:
                x = functions.allocate(leaf.type, (), strides[leaf])
                x = x.copy_(given[leaf]) if leaf in given else x
                own[leaf] = x if leaf.metadata is None else leaf.metadata.put_on(x)
            return own[leaf] if type(leaf) is Value else leaf

        def precomputed_call(module: nn.Module, /, *args: Tree, **kwargs: Tree) -> Tree:
            if not queues[module] or (found := queues[module].popleft()) is None:
                return module._call_impl(*args, **kwargs)
            assert run.sandbox is not None
            run.sandbox.state.calls.update(found[1])
            own.clear()
            return _tree.tree_map(copy_of, found[0].result)

        with Undo() as undo:
            intercept(undo, {module: functools.partial(precomputed_call, module) for module in part.precomputed})
            for kind, dtype in call.autocast:
                _enter_autocast(undo, kind, dtype)
            for t in range(run.count):
                if run.first + t == 0 and run.first_pass is not None and call in run.first_pass:
                    result, overwritten = run.first_pass[call]
                else:
                    given = {v: x[t] if s else x for v, x, s in zip(part.inputs, tensors, sampled, strict=True)}
                    own, queues = {}, {module: deque(queue) for module, queue in part.precomputed.items()}
                    arguments = copied(run.inputs) if call.parent is None else _tree.tree_map(copy_of, call.arguments)
                    result, overwritten = _call(part, run, run.first + t, arguments, dict(own))
                if call.parent is None:
                    run.outputs.append(_tree.tree_map(_bare_copy, result))
                elif _outline(result) != expected or [y.shape for y in overwritten] != _shapes(call):
                    raise Mismatch(part)
                for place, y in zip(stacks, _tree.leaves((result, overwritten), Tensor) if stacks else (), strict=True):
                    place[t] = y
        return stacks

    return launch


def _enter_autocast(undo: Undo, kind: str, dtype: torch.dtype) -> None:
    undo.callback(torch.clear_autocast_cache, thread_local=True)
    undo.set_state(lambda: torch.get_autocast_dtype(kind), functools.partial(torch.set_autocast_dtype, kind), dtype)
    undo.set_state(lambda: torch.is_autocast_enabled(kind), functools.partial(torch.set_autocast_enabled, kind), True)


def _call(part: Opaque, run: Run, sample: int, arguments: Tree, own: dict[Value, Tensor]) -> tuple[Tree, list[Tensor]]:
    """The result, and the arguments that the call overwrites."""
    call, (args, kwargs), sandbox = part.call, arguments, run.sandbox
    target = call.target._call_impl if call.kind == "module" else call.target  # type: ignore[attr-defined]
    if sandbox is not None:
        owner = next(outer.target for outer in call.ancestry() if isinstance(outer.target, nn.Module))
        sandbox.resume(sample, part.calls_before, owner)
    if call.parent is None and run.before_sample is not None:
        run.before_sample()
    before = _tree.leaves(arguments)
    versions = {value: x._version for value, x in own.items() if value not in call.overwritten}
    try:
        result = target(*args, **kwargs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if call.kind in ("model", "hook"):
            raise ModelError from error
        raise Mismatch(part) from error  # its caller may catch it
    if call.parent is not None:
        after = _tree.leaves(arguments)
        kept = len(after) == len(before) and all(map(is_, after, before))
        in_step = sandbox is None or all(sandbox.state.calls[site] == n for site, n in part.calls_after.items())
        unwritten = (own[value]._version == version for value, version in versions.items())
        if not (kept and in_step and _keeps_aliases(call, before, result) and all(unwritten)):
            raise Mismatch(part)
    return result, [own[value] for value in call.overwritten]


def _keeps_aliases(call: Call, arguments: list[Tree], result: Tree) -> bool:
    """False if tensors share memory that did not in the trace, where the model goes on to write to one of them."""
    lives = [value.life for value in _tree.leaves((call.arguments, call.result), Value)]
    if all(life.written < call.stop for life in lives):
        return True
    places = [x.untyped_storage()._cdata for x in _tree.leaves((arguments, result), Tensor) if is_plain(x)]
    return len(set(places)) == len(set(zip(places, lives, strict=False)))


def _values(call: Call) -> list[Value]:
    return _tree.leaves(call.result, Value)


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [value.shape for value in call.overwritten.values()]


def _bare_copy(y: Tree) -> Tree:
    """The model may return its own memory, and a subclass such as MetaTensor has no meaning for a stack of samples."""
    return (y.as_subclass(Tensor) if is_plain(y) else y).clone() if isinstance(y, Tensor) else y


def _outline(tree: Tree) -> object:
    """All of a tree but the values in its tensors."""

    def describe(x: Tree) -> object:
        x = x.type if type(x) is Value else x
        if isinstance(x, Tensor) and not is_plain(x):
            return object()
        if hasattr(x, "shape") and hasattr(x, "device") and isinstance(x.dtype, torch.dtype):
            return tuple(x.shape), x.dtype, x.device
        return repr(x) if isinstance(x, (int, float, str, type(None), torch.Size)) else id(x)

    leaves: list[Tree] = []
    return _tree.flatten(tree, leaves), list(map(describe, leaves))


def as_chunks(outputs: list[Tree]) -> list[tuple[Tree, int]]:
    """Single samples' outputs as one chunk, or as one each if they differ in more than their tensors' values."""
    if any(y.is_nested for y in _tree.leaves(outputs, Tensor)):
        raise TypeError(
            "the model returns a nested tensor, which cannot take an axis of samples; "
            "return torch.nested.to_padded_tensor(y, 0.0) or y.unbind() in its place"
        )
    first = _outline(outputs[0])
    if len(outputs) > 1 and all(_outline(output) == first for output in outputs[1:]):
        places = zip(*[_tree.leaves(output, Tensor) for output in outputs], strict=True)
        return [(_tree.replace(outputs[0], Tensor, map(torch.stack, places)), len(outputs))]
    return [(_tree.tree_map(lambda y: y.unsqueeze(0) if isinstance(y, Tensor) else y, output), 1) for output in outputs]
