"""Runs the model's own Python, and gives the model back as it was."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import is_

import torch
from torch import Tensor, nn

from ..._keys import Key
from ..._tree import Tree, tree_map
from ..._undo import Undo, fork_safe_lock
from ...nn._sampling import enter_sampling, resume
from ...nn._sites import ExtraLayers
from .guards import ModelGuards, is_plain, is_users, items_in

lock = fork_safe_lock()  # held while any model is in a sandbox


class ModelInfo:
    """A model, and what is known of it while its guards hold."""

    def __init__(self, model: nn.Module, extra_layers: ExtraLayers, functional: int) -> None:
        self.model, self.extra_layers, self.guards = model, extra_layers, ModelGuards(model)
        self.functional = functional  # the version of functional dropout, or 0
        self.names = {module: name for name, module in model.named_modules()}
        everywhere = (nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)
        tables = [(hooks, "a global forward hook") for hooks in everywhere]
        for module, name in self.names.items():
            own = filter(None, (module._forward_pre_hooks, module._forward_hooks))
            tables += [(hooks, f"a forward hook on {name or 'the model'}") for hooks in own]
        self.hooks = [(hooks, key, name) for hooks, name in tables for key in hooks if is_users(hooks[key])]


class Snapshot:
    """The modules' attributes, and some tensors. If the model has hooks, attributes that change are the user's."""

    def __init__(self, info: ModelInfo, tensors: Iterable[Tensor] = ()) -> None:
        self._info = info
        self._contents = [_contents(container) for container, _ in info.guards.held]
        self._tensors: dict[Tensor, tuple[Tensor, Tensor]] = {}
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        if tensor not in self._tensors:
            self._tensors[tensor] = tensor.data, tensor.detach().clone()

    def restore(self) -> set[nn.Module]:
        """Returns the modules whose attributes had changed."""
        for tensor, (memory, values) in self._tensors.items():
            tensor.data = memory.copy_(values)
        changed = set()
        for (container, owner), before in zip(self._info.guards.held, self._contents, strict=True):
            if len(container) != len(before) or (before and not all(map(is_, items_in(container), items_in(before)))):
                changed.add(owner)
                if not self._info.hooks:
                    _refill(container, before)
        return changed


def _contents(container: Tree) -> Tree:
    if not isinstance(container, dict):
        return list(container)
    keys = OrderedDict.keys(container) if isinstance(container, OrderedDict) else dict.keys(container)
    return dict(zip(keys, items_in(container), strict=True))


def _refill(container: Tree, before: Tree) -> None:
    if isinstance(container, dict):  # never empty, as another thread may be reading a module's attributes
        for key in container.keys() - before.keys():
            del container[key]
    else:
        container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(before)


class Sandbox:
    """The model with buffers of its own. The model's Python may write to it, and the user sees no change."""

    def __init__(self, info: ModelInfo, key: Key) -> None:
        self.info, self.key = info, key
        self.buffers: dict[Tensor, Tensor] = {}  # from each stand-in to the model's own

    @contextlib.contextmanager
    def entered(self, overwritten: Sequence[Tensor] = ()) -> Iterator[None]:
        """On exit the model has its attributes back, and the values of the tensors in `overwritten`."""
        with Undo() as undo:
            undo.hold(lock)
            leave_inference_mode(undo)
            self.before = Snapshot(self.info, overwritten)
            undo.callback(self.before.restore)
            clone = functools.cache(Tensor.clone)  # a buffer that two modules share stays shared
            for module in self.info.names:
                for name, buffer in list(module._buffers.items()):
                    if buffer is not None:
                        undo.set_item(module._buffers, name, clone(buffer))
                        self.buffers[clone(buffer)] = buffer
            # DistributedDataParallel's forward pass would wait for the other ranks.
            parallel = [m for m in self.info.names if isinstance(m, nn.parallel.DistributedDataParallel)]
            intercept(undo, {wrapper: wrapper.module for wrapper in parallel})
            yield

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        info, shared = self.info, self.key.masks == "shared"
        with Undo() as undo:
            key = dataclasses.replace(self.key, sample=0)
            self.state = enter_sampling(undo, info.model, key, shared, info.extra_layers, info.functional)
            yield

    def resume(self, sample: int, calls: Mapping[int, int], owner: nn.Module | None) -> None:
        """Go on with this sample inside a call of `owner`, from a point where each site has masked so often."""
        self.state.key = dataclasses.replace(self.key, sample=sample)
        resume(self.state, calls, owner)


def leave_inference_mode(undo: Undo) -> None:
    """For `no_grad`: the tensors of inference mode would not count their versions."""
    if torch.is_inference_mode_enabled():
        guards: list[torch._C._InferenceMode] = []  # freeing a guard ends it, so only this list may hold it
        undo.callback(guards.clear, thread_local=True)
        guards.extend(map(torch._C._InferenceMode, [False]))
        guards[0].__enter__()
    undo.set_state(torch.is_grad_enabled, torch._C._set_grad_enabled, False)


def stop_caching_casts(undo: Undo) -> None:
    """A weight that autocast has cast before would look like a constant."""
    undo.set_state(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled, False)


def intercept(undo: Undo, handlers: Mapping[nn.Module, Callable[..., Tree]]) -> None:
    """In this thread, calling a module calls its handler, in the place where `Module.compile` puts its own."""
    thread = threading.get_ident()

    def call(module: nn.Module, /, *args: Tree, **kwargs: Tree) -> Tree:
        return (handlers[module] if threading.get_ident() == thread else module._call_impl)(*args, **kwargs)

    for module in handlers:
        undo.set_item(vars(module), "_compiled_call_impl", functools.partial(call, module))


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    kinds = ("cpu", "cuda", "mps", "xpu")
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def copied(tree: Tree) -> Tree:
    """A tensor that stands in two places still does, and a slice is still not contiguous."""
    copy = functools.cache(_copy)
    return tree_map(lambda x: copy(x) if isinstance(x, Tensor) else x, tree)


def _copy(x: Tensor) -> Tensor:
    y = x.clone()
    if is_plain(x) and y.stride() != x.stride():
        y.data = x.new_empty_strided(x.shape, compact_strides(x.shape, x.stride())).copy_(x)
    return y


def compact_strides(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Strides for a copy that has gaps between the same axes, but small ones: (2, 3) with (100, 1) gives (4, 1).

    So `contiguous` and `reshape` copy the copy exactly where they copy the original, which `y.mul_(2)` then shows.
    """
    compact, step, dense = [0] * len(shape), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis] or math.inf, -axis)):
        if shape[axis] > 1:
            step, dense = step + (strides[axis] != dense), strides[axis] * shape[axis]
        compact[axis], step = step, step * max(1, shape[axis])
    return compact
