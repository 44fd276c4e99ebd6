"""A model's structure apart from its numbers: a copy of it, and a fingerprint that shows when it has changed."""

import copy
import enum
import functools
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from ._modes import has_own_switch

_SIMPLE = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, enum.Enum)
_CONTAINERS = (list, tuple, set, dict, OrderedDict)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules", *_HOOKS}


def structural_copy(
    model: nn.Module, copies: dict[int, nn.Module] | None = None, own_buffers: bool = False
) -> nn.Module:
    """New modules, in eval mode and uncompiled, around the same parameters and, unless `own_buffers`, buffers.

    `copies` gets each new module under the id of its original.
    """
    copies = {} if copies is None else copies
    own = {id(module) for module in model.modules()}

    clone = functools.cache(Tensor.clone)  # a buffer that two modules share stays shared

    def visit(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return copies[id(value)] if id(value) in copies else copy_module(value)
        if isinstance(value, types.MethodType) and id(value.__self__) in own:
            return types.MethodType(value.__func__, visit(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(visit(value.func), *visit(value.args), **visit(value.keywords))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, visit(item)) for key, item in value.items())
        return type(value)(map(visit, value)) if type(value) in _CONTAINERS else value

    def copy_module(module: nn.Module) -> nn.Module:
        if type(module).__name__ == "OptimizedModule" and type(module).__module__.startswith("torch."):
            return visit(module._orig_mod)
        if isinstance(module, nn.parallel.DistributedDataParallel):  # its forward pass would wait for the other ranks
            return visit(module.module)
        if isinstance(module, torch.jit.ScriptModule):  # its flags live in C++, where a shallow copy would share them
            return copies.setdefault(id(module), copy.deepcopy(module).eval())
        new = copies[id(module)] = object.__new__(type(module))
        for name, value in list(vars(module).items()):
            # A hook is the user's own callable, and must go on writing to the user's own objects.
            vars(new)[name] = copy.copy(value) if name in _BOOKKEEPING or name in _HOOKS else visit(value)
        vars(new).update(training=False, _compiled_call_impl=None)
        if own_buffers:
            new._buffers.update({name: clone(x) for name, x in new._buffers.items() if x is not None})
        return new

    return visit(model)


def is_self_contained(model: nn.Module) -> bool:
    """Whether a structural copy is sure to run its own modules: there is no hook, closure or helper object.

    Nor is there an override of `train`, which on a copy could change the weights that it shares.
    """

    def plain(value: Any) -> bool:
        if isinstance(value, (*_SIMPLE, Tensor, nn.Module, type)):
            return True
        if type(value) in _CONTAINERS:
            return all(map(plain, list(value.values() if isinstance(value, dict) else value)))
        if isinstance(value, types.FunctionType):  # such as F.relu
            return "<" not in value.__qualname__ and (value.__module__ or "").startswith("torch.nn.")
        return not hasattr(value, "__dict__") and not isinstance(value, types.MethodType)

    attributes = (item for module in model.modules() for item in list(vars(module).items()))
    own_switch = any(map(has_own_switch, model.modules()))
    return not own_switch and all(plain(value) for name, value in attributes if name not in _BOOKKEEPING)


class Identity:
    """Equal only for the same object, which it keeps alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def fingerprint(root: Any) -> list[Any]:
    """All that a trace may have read from `root`: attributes by value, tensors by identity. Not the training flags."""
    marks: list[Any] = []
    seen: set[int] = set()

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, _SIMPLE):
            marks.append(value if value == value else "nan")
        elif isinstance(value, Tensor) or id(value) in seen:
            marks.append(Identity(value))
        elif isinstance(value, (list, tuple, set, dict)):
            marks.append(len(value))
            if value and not isinstance(value, tuple):
                seen.add(id(value))
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                marks.append(key if isinstance(key, _SIMPLE) else Identity(key))
                visit(item, depth)
        elif isinstance(value, nn.Module):
            seen.add(id(value))
            marks.extend((Identity(value), type(value)))
            for name, item in list(vars(value).items()):
                if name in _HOOKS:
                    marks.append(len(item))
                elif name not in _BOOKKEEPING:
                    visit(item, 0)
        elif hasattr(value, "__array_interface__"):
            marks.append(value.tobytes())
        else:
            marks.append(Identity(value))
            if depth < 2 and hasattr(value, "__dict__") and not isinstance(value, (type, types.ModuleType)):
                seen.add(id(value))
                visit(vars(value), depth + 1)  # a configuration object

    visit(root, 0)
    return marks
