"""The changes to torch's global state that hold while any thread is in a `sampling` context."""

from collections.abc import Callable

import torch
from torch import nn
from torch.utils import checkpoint

from .._keys.state import Sampling, current, open_contexts
from .._tree import Tree
from .._undo import Undo, fork_safe_lock
from ._functional import TRAINING

_lock = fork_safe_lock()
_patches = Undo()


def open_context(undo: Undo, state: Sampling) -> None:
    undo.callback(_close_context, state)
    with _lock:
        if not open_contexts:
            _patches.close()
            _patch()
        open_contexts.append(state)


def _close_context(state: Sampling) -> None:
    with _lock:
        if state in open_contexts:
            open_contexts.remove(state)
        if not open_contexts:
            _patches.close()


def _patch() -> None:
    from torch._dynamo import eval_frame  # a slow import

    # Compiled code would see neither the keys nor the hooks.
    _patches.callback(eval_frame._set_stance, eval_frame._stance)
    torch.compiler.set_stance("force_eager")
    _patches.set_attribute(nn.Module, "training", TRAINING)

    # The two kinds of activation checkpointing each store the function that the backward pass calls again.
    forward, initialise = checkpoint.CheckpointFunction.forward, checkpoint._CheckpointFrame.__init__

    def reentrant_forward(ctx: Tree, function: Callable[..., Tree], *args: Tree) -> Tree:
        replay, result = _replaying(function), forward(ctx, function, *args)
        ctx.run_function = replay
        return result

    def initialise_frame(frame: Tree, recompute_fn: Callable[..., Tree], *args: Tree, **kwargs: Tree) -> None:
        initialise(frame, _replaying(recompute_fn), *args, **kwargs)

    _patches.set_attribute(checkpoint.CheckpointFunction, "forward", staticmethod(reentrant_forward))
    _patches.set_attribute(checkpoint._CheckpointFrame, "__init__", initialise_frame)


def _replaying(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, in this thread's contexts as they are now, even if the backward pass comes after they have closed."""
    state, contexts = current.get(), list[Callable[[Undo], object]]()
    while state is not None:
        contexts.insert(0, state.bookmark(state))
        state = state.outer

    def replay(*args: Tree, **kwargs: Tree) -> Tree:
        with Undo() as undo:
            for reopen in contexts:
                reopen(undo)
            return function(*args, **kwargs)

    return replay if contexts else function
