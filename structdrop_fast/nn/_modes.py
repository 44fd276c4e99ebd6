"""Eval mode for a while, by way of a model's own `train` and `eval`, which may clear a cache or merge weights."""

import contextlib
import copy
import inspect
from collections.abc import Iterable, Iterator

from torch import nn

from .._undo import Undo


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Every module of `model` is in eval mode. On exit each has its own flag back."""
    with Undo() as undo:
        enter_eval_mode(undo, model)
        yield


def enter_eval_mode(undo: Undo, model: nn.Module, training: Iterable[nn.Module] = ()) -> None:
    """For every module of `model` but those in `training`."""
    flags = {module: module.training for module in model.modules()}
    switches = [module for module in flags if has_own_switch(module)]
    caches: dict[nn.Module, dict[str, object]] = {}

    def switch_back() -> None:
        for module, flag in flags.items():  # a parent comes before its children
            if module is model or module.training != flag:
                _switch(module, flag)

    undo.callback(lambda: [vars(module).update(empty) for module, empty in caches.items()])
    undo.callback(_set_flags, flags)
    if switches and all(map(_takes_mode, switches)):  # without an override, the methods would only set the flags
        undo.callback(switch_back)
        _switch(model, False)
        caches |= {module: _empty_caches(module) for module in switches if not flags[module]}
    _set_flags(dict.fromkeys(flags, False) | dict.fromkeys(training, True))


def has_own_switch(module: nn.Module) -> bool:
    cls = type(module)
    return cls.train is not nn.Module.train or cls.eval is not nn.Module.eval or "train" in vars(module)


def _takes_mode(module: nn.Module) -> bool:
    """False for a `train` that is a training loop, or no method at all."""
    first = next(iter(inspect.signature(module.train).parameters.values()), None) if callable(module.train) else None
    return first is not None and (first.name in ("mode", "training", "args") or isinstance(first.default, bool))


def _switch(module: nn.Module, training: bool) -> None:
    with contextlib.suppress(NotImplementedError):  # the module of an exported program has only one mode
        module.train(True) if training else module.eval()


def _set_flags(flags: dict[nn.Module, bool]) -> None:
    for module, flag in flags.items():
        if module.training != flag:
            module.training = flag


def _empty_caches(module: nn.Module) -> dict[str, object]:
    """The empty attributes that its `train` names. Only `train(True)` may clear them, and it will not be called."""
    names = getattr(getattr(inspect.unwrap(module.train), "__code__", None), "co_names", ())
    values = {name: vars(module)[name] for name in names if name in vars(module)}
    return {name: copy.copy(x) for name, x in values.items() if x is None or (isinstance(x, dict) and not x)}
