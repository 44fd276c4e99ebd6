"""Runs the model's own Python, and gives the model back as it was."""

import contextlib
import dataclasses
import functools
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import is_

import torch
from torch import Tensor, nn

from ..._keys import Key
from ..._keys.state import current
from ..._tree import Tree, tree_map
from ...nn import sampling
from ...nn._functional import FunctionalDropout, dropout_in
from ...nn._sites import ExtraLayers
from .guards import ModelGuards, is_users, items_in

lock = threading.RLock()  # held while any model is in a sandbox


class ModelInfo:
    """A model, and what is known of it while its guards hold."""

    def __init__(self, model: nn.Module, extra_layers: ExtraLayers, functional: bool) -> None:
        self.model, self.extra_layers, self.guards = model, extra_layers, ModelGuards(model)
        self.functional = functional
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
    """The model with buffers of its own, outside inference mode, whose tensors would not count their versions."""

    def __init__(self, info: ModelInfo, key: Key) -> None:
        self.info, self.key = info, key
        self.buffers: dict[Tensor, Tensor] = {}  # from each stand-in to the model's own
        self.running: list[nn.Module] = []  # the innermost owns a dropout function that is called now

    @contextlib.contextmanager
    def entered(self, overwritten: Sequence[Tensor] = ()) -> Iterator[None]:
        with lock, torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
            self.before = Snapshot(self.info, overwritten)
            stack.callback(self.before.restore)
            clone = functools.cache(Tensor.clone)  # a buffer that two modules share stays shared
            for module in self.info.names:
                for name, buffer in list(module._buffers.items()):
                    if buffer is not None:
                        stack.callback(module._buffers.__setitem__, name, buffer)
                        module._buffers[name] = clone(buffer)
                        self.buffers[clone(buffer)] = buffer
            # Its forward pass would wait for the other ranks.
            parallel = [m for m in self.info.names if isinstance(m, nn.parallel.DistributedDataParallel)]
            stack.enter_context(intercepted({wrapper: wrapper.module for wrapper in parallel}))
            yield

    @contextlib.contextmanager
    def sampling(self, left_off: dict[nn.Module, None] | None = None) -> Iterator[None]:
        """`left_off` gains the modules whose functional dropout does not sample."""
        key, info = self.key, self.info
        options: dict[str, Tree] = {name: getattr(key, name) for name in ("first_example", "masks", "stratified")}
        options |= {"extra_layers": info.extra_layers, "functional": info.functional}
        with sampling(info.model, seed=key.seed, samples=key.samples, **options), contextlib.ExitStack() as stack:
            state = current.get()
            assert state is not None
            if left_off is not None and not info.functional:
                stack.enter_context(FunctionalDropout(info.model, state, info.extra_layers, on=False).opened())
            self.state = state
            if (dropout := dropout_in(state)) is not None:
                dropout.running, dropout.left_off = self.running, {} if left_off is None else left_off
            yield

    def resume(self, sample: int, calls: Mapping[int, int], running: Sequence[nn.Module]) -> None:
        """Go on with this sample, inside these modules, from a point where each site has been called so often."""
        self.running[:] = running
        self.state.key, self.state.calls = dataclasses.replace(self.key, sample=sample), Counter(calls)


@contextlib.contextmanager
def intercepted(handlers: Mapping[nn.Module, Callable[..., Tree]]) -> Iterator[None]:
    """In this thread, calling a module calls its handler, in the place where `Module.compile` puts its own."""
    thread, slot = threading.get_ident(), "_compiled_call_impl"

    def call(module: nn.Module, /, *args: Tree, **kwargs: Tree) -> Tree:
        return (handlers[module] if threading.get_ident() == thread else module._call_impl)(*args, **kwargs)

    before = {module: vars(module)[slot] for module in handlers if slot in vars(module)}
    try:
        for module in handlers:
            vars(module)[slot] = functools.partial(call, module)
        yield
    finally:
        for module in handlers:
            vars(module).update({slot: before[module]}) if module in before else vars(module).pop(slot, None)


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    kinds = ("cpu", "cuda", "mps", "xpu")
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def copied(tree: Tree) -> Tree:
    """A tensor that stands in two places still does."""
    clone = functools.cache(lambda x: x.clone())
    return tree_map(lambda x: clone(x) if isinstance(x, Tensor) else x, tree)
