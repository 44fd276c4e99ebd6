"""A copy of a model's structure, for torch.fx to trace without touching the model."""

import copy
import functools
import types
from collections import OrderedDict

import torch
from torch import nn

from .._tree import Tree

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}


def structural_copy(model: nn.Module) -> nn.Module:
    """New modules, in eval mode and uncompiled, around the same parameters and buffers."""
    copies: dict[int, nn.Module] = {}
    own = {id(module) for module in model.modules()}

    def visit(value: Tree) -> Tree:
        if isinstance(value, nn.Module):
            return copies[id(value)] if id(value) in copies else copy_module(value)
        if isinstance(value, types.MethodType) and id(value.__self__) in own:
            return types.MethodType(value.__func__, visit(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(visit(value.func), *visit(value.args), **visit(value.keywords))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, visit(item)) for key, item in value.items())
        return type(value)(map(visit, value)) if type(value) in (list, tuple, set) else value

    def copy_module(module: nn.Module) -> nn.Module:
        if type(module).__name__ == "OptimizedModule" and type(module).__module__.startswith("torch."):
            return visit(module._orig_mod)
        if isinstance(module, nn.parallel.DistributedDataParallel):  # its forward pass would wait for the other ranks
            return visit(module.module)
        if isinstance(module, torch.jit.ScriptModule):  # its flags live in C++, where a shallow copy would share them
            return copies.setdefault(id(module), copy.deepcopy(module).eval())
        new = copies[id(module)] = object.__new__(type(module))
        for name, value in list(vars(module).items()):
            vars(new)[name] = copy.copy(value) if name in _BOOKKEEPING else visit(value)
        vars(new).update(training=False, _compiled_call_impl=None)
        return new

    return visit(model)
