"""Eval mode for a while, by way of a model's own `train` and `eval`, which may clear a cache or merge weights."""

import contextlib
import copy
import inspect
from collections.abc import Iterable, Iterator

from torch import nn


@contextlib.contextmanager
def eval_mode(model: nn.Module, training: Iterable[nn.Module] = ()) -> Iterator[None]:
    """Every module of `model` but those in `training` is in eval mode. On exit each has its own flag back."""
    flags = {module: module.training for module in model.modules()}
    switches = [module for module in flags if has_own_switch(module)]
    # Without an override, setting the flags is all that the methods would do.
    call = bool(switches) and all(map(_takes_mode, switches))
    caches: dict[nn.Module, dict[str, object]] = {}
    try:
        if call:
            _switch(model, False)
            caches = {module: _empty_caches(module) for module in switches if not flags[module]}
        _set_flags(dict.fromkeys(flags, False) | dict.fromkeys(training, True))
        yield
    finally:
        try:
            for module, flag in flags.items() if call else ():  # a parent comes before its children
                if module is model or module.training != flag:
                    _switch(module, flag)
        finally:
            _set_flags(flags)
            for module, empty in caches.items():
                vars(module).update(empty)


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
