"""Temporary changes to a model or to torch, which are undone even after Ctrl-C, and in the child of a fork.

`try` and `finally` are not enough: Ctrl-C can strike just after a change, or in the `finally`. So each step that undoes
a change is noted before the change is made, can be repeated, and stays noted until it has run to its end.
"""

import contextlib
import functools
import inspect
import os
import threading
import traceback
from _thread import RLock
from collections.abc import Callable, Iterator, MutableMapping
from types import TracebackType
from typing import ParamSpec, TypeVar, cast

import torch

P = ParamSpec("P")
K = TypeVar("K")
V = TypeVar("V")

_open: dict["Undo", int] = {}  # to the thread that opened it, oldest first
_MISSING = object()


class Undo:
    """Like `contextlib.ExitStack`: `with Undo() as undo: undo.set_item(table, key, hook)`."""

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[[], object], bool]] = []  # and whether each is thread-local

    def __enter__(self) -> "Undo":
        _open[self] = threading.get_ident()
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> None:
        try:
            if isinstance(error, KeyboardInterrupt):
                self._close_abandoned(frames)
            self.close()
        finally:
            self.close()

    def close(self) -> None:
        while self._steps:
            try:
                self._steps[-1][0]()
            except Exception:  # it would fail again
                self._steps.pop()
                self.close()
                raise
            self._steps.pop()
        _open.pop(self, None)

    def callback(self, step: Callable[..., object], *args: object, thread_local: bool = False) -> None:
        """Call this before the change. `thread_local` marks a step that only this thread can take."""
        self._steps.append((functools.partial(step, *args), thread_local))

    def set_item(self, table: MutableMapping[K, V], key: K, value: V) -> None:
        self.callback(*(table.__setitem__, key, table[key]) if key in table else (table.pop, key, None))
        table[key] = value

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        self.callback(_restore_attribute, owner, name, vars(owner).get(name, _MISSING))
        setattr(owner, name, value)

    def hold(self, lock: RLock) -> None:
        if not _is_owned(lock):
            self.callback(lambda: _is_owned(lock) and lock.release(), thread_local=True)  # type: ignore[func-returns-value]
            lock.acquire()

    def set_state(self, get: Callable[[], V], put: Callable[[V], object], value: V) -> None:
        """Change one of this thread's settings, such as its grad mode."""
        self.callback(put, get(), thread_local=True)
        put(value)

    def push_mode(self, mode: object) -> None:
        """Enter a `TorchFunctionMode` or a `TorchDispatchMode`."""
        if isinstance(mode, torch.overrides.TorchFunctionMode):
            self.callback(remove_function_mode, mode, thread_local=True)
            torch._C._push_on_torch_function_stack(mode)
        else:  # without the flags that its `__enter__` sets for all threads
            self.callback(_pop_dispatch_modes, torch._C._len_torch_dispatch_stack(), thread_local=True)
            torch._C._push_on_torch_dispatch_stack(mode)  # type: ignore[arg-type]

    def _close_abandoned(self, frames: TracebackType | None) -> None:
        """Finish the inner `with` blocks whose `__enter__` or `__exit__` was interrupted."""
        for frame, _ in traceback.walk_tb(frames):
            if frame.f_globals is vars(contextlib):  # its variables keep a generator suspended, such as one of torch's
                with contextlib.suppress(RuntimeError):  # the frame is still running
                    frame.clear()
        own = [undo for undo, thread in _open.copy().items() if thread == threading.get_ident()]
        while self in own and (inner := own.pop()) is not self:
            inner.close()


def interruptible(function: Callable[P, V]) -> Callable[P, V]:
    """For an entry point: after Ctrl-C, every `Undo` in it is closed, and the grad mode is as it was."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> V:
        undo = Undo()
        try:
            with undo:
                undo.callback(torch._C._set_grad_enabled, torch.is_grad_enabled(), thread_local=True)
                return function(*args, **kwargs)
        finally:
            undo.close()

    @functools.wraps(function)
    def generator(*args: P.args, **kwargs: P.kwargs) -> Iterator[object]:
        items, step = cast(Iterator[object], function(*args, **kwargs)), interruptible(lambda: next(items, _MISSING))
        while (item := step()) is not _MISSING:
            yield item

    return generator if inspect.isgeneratorfunction(function) else wrapper  # type: ignore[return-value]


def fork_safe_lock() -> RLock:
    """A lock that is free in a forked child, if another thread held it."""
    lock = RLock()
    _locks.append(lock)
    return lock


def _is_owned(lock: RLock) -> bool:
    return lock._is_owned()  # type: ignore[attr-defined]


def _restore_attribute(owner: object, name: str, value: object) -> None:
    if value is not _MISSING:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def remove_function_mode(mode: object) -> None:
    """From wherever it lies in this thread's stack: `torch.set_default_device` rearranges that."""
    later = []
    while mode in torch.overrides._get_current_function_mode_stack():
        later.append(torch._C._pop_torch_function_stack())
    for other in reversed(later):
        if other is not mode:
            torch._C._push_on_torch_function_stack(other)


def _pop_dispatch_modes(depth: int) -> None:
    while torch._C._len_torch_dispatch_stack() > depth:
        torch._C._pop_torch_dispatch_stack(None)


def _after_fork() -> None:
    """The other threads are gone, so the child undoes what they had changed."""
    for lock in _locks:
        if not _is_owned(lock):
            lock._at_fork_reinit()  # type: ignore[attr-defined]
    for undo, thread in reversed(_open.copy().items()):
        if thread != threading.get_ident():
            _never_freed.append(undo._steps)  # a guard of `torch._C` would give this thread the other's settings
            undo._steps = [(step, thread_local) for step, thread_local in undo._steps if not thread_local]
            undo.close()


_locks: list[RLock] = []
_never_freed: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
