"""Keeps the tree of calls while a pass runs, and what goes into and comes out of each."""

import functools
import threading
import types
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch.nn.parallel import DistributedDataParallel

from ... import _tree
from ..._tree import Kwargs, Tree
from ..._undo import Undo
from ...nn._sites import is_named, masking_of
from .. import traits
from ..graph import Call, GraphBreak, Lifetime, Node, Trace, Value
from .guards import CONSTANTS, is_plain, state_of
from .memory import Memory, Untrackable
from .metadata import Metadata
from .sandbox import Sandbox, autocast_state, copied, intercept

_PASSABLE = (*CONSTANTS, torch.Size, torch.layout, torch.Generator, nn.Module, type, types.BuiltinFunctionType)


class Calls:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, info = sandbox, sandbox.info
        self.trace = Trace(Call(info.model, "model", "the model", None, 0, autocast_state()))
        self.current, self.time = self.trace.root, 0
        self._known = {x: x for x in info.guards.tensors} | sandbox.buffers
        self.memory = Memory(self._known, lambda op, args, result: self.emit(op, args, {}, [result]))
        self._last_event = self._last_effect = -1
        self._polled, self._generators = 0, list(map(state_of, info.guards.generators))

    def emit(self, op: Tree, args: tuple[Tree, ...], kwargs: Kwargs, outputs: Sequence[Value],
             writes: tuple[Lifetime, ...] = ()) -> None:  # fmt: skip
        self.time += 1
        work = traits.work_of(op, args, outputs) if not any(isinstance(a, Tensor) for a in args) else 0
        self.trace.nodes.append(Node(op, args, kwargs, tuple(outputs), self.current, self.time, work, writes))

    def value_of(self, x: Tensor) -> Value | Tensor:
        try:
            return self.memory.read(x) if is_plain(x) else x
        except Untrackable:
            self.break_whole_graph("it rearranges or reinterprets memory that tensors share")
            return self.memory.define(x, self.time)

    def drawn(self, site: int) -> int:
        return self._sandbox.state.calls[site]

    def before_write(self, x: Tensor) -> None:
        """Save what is older than the pass. What a hook writes to, beyond the parameters, is the user's own."""
        old = self.memory.old_tensor(x) if isinstance(self.value_of(x), Value) else None
        in_hook = any(call.kind == "hook" for call in self.current.ancestry())
        if old is not None and old in self._sandbox.buffers:
            self.trace.writes = True
        elif old is not None and (not in_hook or isinstance(old, nn.Parameter)):
            self._sandbox.before.add(old)
            self.trace.writes, self.trace.overwritten[old] = True, None

    def note_event(self) -> None:
        """Something happens that may make the open calls opaque."""
        self._last_event = self.time
        self.memory.note_deaths(self.time)

    def break_graph(self, reason: str, since: int | None = None) -> None:
        self.note_event()
        self.trace.breaks.append(GraphBreak(self.current, self.time if since is None else since, reason))

    def break_whole_graph(self, reason: str) -> None:
        self.trace.breaks.append(GraphBreak(self.trace.root, 0, reason))

    def poll(self) -> None:
        """See whether Python's or NumPy's generators have been drawn from."""
        if self._generators:
            before, self._generators = self._generators, list(map(state_of, self._sandbox.info.guards.generators))
            if before != self._generators:
                self.break_graph("it draws random numbers of its own", self._polled)
                self.trace.random, self._last_effect = True, self.time
            self._polled = self.time

    @staticmethod
    def copy_of(result: Tree) -> Tree:
        """For use while dispatch is disabled, where cloning a jagged tensor would crash the process."""
        if any(x.is_nested and type(x) is not Tensor for x in _tree.leaves(result, Tensor)):
            raise TypeError("a call returns a jagged tensor")
        return copied(result)

    def run(self, kind: str, target: Callable[..., Any], args: Tree, kwargs: Tree, function: Callable[..., Tree], *,
            name: str | None = None, reason: str | None = None) -> Tree:  # fmt: skip
        """Call `function`, which does what `target` does. With a `reason`, the call is opaque and has effects."""
        outer = self.current
        with DisableTorchFunction():
            self.poll()
            given = _tree.leaves((args, kwargs))
            arguments = self._template((args, kwargs))
        self.time += 1
        call = self.current = Call(target, kind, name or outer.name, outer, self.time, autocast_state())
        call.arguments = arguments
        outer.children.append(call)
        if reason is not None:
            self.break_graph(reason)
            self._last_effect = self.time
        try:
            result = function(*args, **kwargs)
            with DisableTorchFunction():
                after = _tree.leaves((args, kwargs))
                call.separable = len(after) == len(given) and all(map(is_, after, given))
                return self.finish(call, given, result)
        except BaseException:
            call.separable = False
            raise
        finally:
            self.time += 1
            call.stop, self.current = self.time, outer

    def finish(self, call: Call, given: list[Tree], result: Tree) -> Tree:
        self.poll()
        if self._last_event >= call.start and call.kind != "model":
            result = self._distinct(call, result)
        overwritten = []
        for x, before in zip(given, _tree.leaves(call.arguments), strict=True):
            if type(before) is Value and before.life.written >= call.start and before not in call.overwritten:
                call.overwritten[before] = self.memory.read(x)
                overwritten.append(x)
        call.result = self._template(result)
        call.separable &= all(map(_passes, given + _tree.leaves(result)))
        if self._last_effect >= call.start:
            with DisableTorchFunction(), _DisableTorchDispatch():
                call.has_effects, self.trace.first_pass[call] = True, self.copy_of((result, overwritten))
        return result

    def _distinct(self, call: Call, result: Tree) -> Tree:
        """In another sample this call may not return an argument, or one tensor twice. So give each its own name."""
        seen: set[Lifetime] = set()
        parts = _tree.leaves(result)
        others = list(parts)
        for at, x in enumerate(parts):
            is_activation = isinstance(x, Tensor) and not isinstance(x, nn.Parameter) and _passes(x)
            if is_activation and type(value := self.value_of(x)) is Value:
                if (value.life.born < call.start or value.life in seen) and call.kind != "op":
                    with DisableTorchFunction(), _DisableTorchDispatch():
                        view, metadata = x.view_as(x), Metadata.of(x)
                        others[at] = view if metadata is None else metadata.put_on(view)
                    self.emit(traits.aten.alias.default, (value,), {}, [self.memory.define(others[at], self.time)])
                    self.memory.distrust_aliases(x)
                seen.add(value.life)
        return result if all(map(is_, parts, others)) else _tree.replace(result, object, others)

    def _template(self, tree: Tree) -> Tree:
        def described(x: Tree) -> Tree:
            value = self.value_of(x) if isinstance(x, Tensor) else x
            if type(value) is Value and type(x) is not Tensor:
                value.metadata = Metadata.of(x)
            return value

        return _tree.tree_map(described, tree)

    def follow(self, undo: Undo) -> None:
        """See the calls of the model's modules and of the user's hooks."""
        info, thread = self._sandbox.info, threading.get_ident()

        def seen(hook: Callable[..., Tree], name: str, *args: Tree) -> Tree:
            if threading.get_ident() != thread:
                return hook(*args)
            return self.run("hook", hook, args, {}, hook, reason=f"{name} has to see every pass")

        modules = [m for m, name in info.names.items() if name and not isinstance(m, DistributedDataParallel)]
        intercept(undo, {m: functools.partial(self._module, m, info.names[m]) for m in modules})
        for table, key, name in info.hooks:
            if (hook := table.get(key)) is not None:
                undo.callback(_put_back, table, key, hook)
                table[key] = functools.partial(seen, hook, name)

    def _module(self, module: nn.Module, name: str, /, *args: Tree, **kwargs: Tree) -> Tree:
        extras, reason = self._sandbox.info.extra_layers, None
        if extras and is_named(module, extras) and masking_of(module) is None:
            reason, self.trace.random = "it is one of the extra_layers", True
        elif isinstance(module, torch.jit.ScriptModule):
            reason = "it is a TorchScript module"
        return self.run("module", module, args, kwargs, module._call_impl, name=name, reason=reason)


def _put_back(hooks: dict[int, object], key: int, hook: object) -> None:
    if key in hooks:  # a hook may remove itself
        hooks[key] = hook


def _passes(leaf: object) -> bool:
    """Whether a plan can give this to a call, or take it from one."""
    if not isinstance(leaf, Tensor):
        return isinstance(leaf, _PASSABLE)
    return (type(leaf) in (Tensor, nn.Parameter) or Metadata.of(leaf) is not None) and is_plain(leaf)
