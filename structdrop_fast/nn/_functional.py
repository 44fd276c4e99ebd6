"""Samples the dropout that is not one of the stochastic layers: `F.dropout`, attention's, and `DropPath`.

Modules stay in eval mode. While a `sampling` context is open, `training` is a property of `nn.Module` that looks at the
code that reads it (`_bytecode.py`). Where the flag decides only dropout, it is True. Code that hands the flag on gets
`OFF`, which is false, but which dropout functions can tell from a False of the model's own. A `TorchFunctionMode` then
puts our masks in the place of torch's.
"""

import builtins
import functools
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CellType, FrameType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .. import _ops
from .._keys import MaskSpec, check_probability
from .._keys.state import Sampling, current, holder_of
from .._tree import Args, Kwargs, Tree
from .._undo import Undo, remove_function_mode
from . import _replacements
from ._bytecode import drops_unannounced, flag_use, tests_of_false
from ._masks import drop_nested
from ._sites import looks_stochastic

# Version 1 is that of stored predictors. Version 2 adds `DropPath` and other unknown layers, alpha and recurrent
# dropout, layers behind `if self.training:`, and masks for attention that do not depend on the padded length.
VERSION = 2

_ELEMENTS = MaskSpec("element")
_CHANNELS = MaskSpec("channel")
_ATTENTION = MaskSpec("attention")
_DROPOUTS: dict[object, MaskSpec] = {
    F.dropout: _ELEMENTS,
    torch.dropout: _ELEMENTS,
    F.dropout1d: MaskSpec("channel", 1),
    F.dropout2d: _CHANNELS,  # 3 axes are (N, C, L)
    F.dropout3d: MaskSpec("channel", 3),
}
_FIRST_DROPOUTS = tuple(_DROPOUTS)  # those of version 1
_DROPOUTS |= dict.fromkeys((torch.dropout_, torch.native_dropout), _ELEMENTS)
_DROPOUTS |= dict.fromkeys((torch.feature_dropout, torch.feature_dropout_), _CHANNELS)
_ALPHA_DROPOUTS: dict[object, MaskSpec] = {
    **dict.fromkeys((F.alpha_dropout, torch.alpha_dropout, torch.alpha_dropout_), _ELEMENTS),
    **dict.fromkeys((F.feature_alpha_dropout, torch.feature_alpha_dropout, torch.feature_alpha_dropout_), _CHANNELS),
}
_DROP_FUNCTIONS = {*_DROPOUTS, *_ALPHA_DROPOUTS, F.scaled_dot_product_attention, F.multi_head_attention_forward}
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_CASTS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.contiguous)
_DROP_FUNCTION = re.compile("drop_?(path|connect|block)|stochastic_?depth", re.IGNORECASE)
_CALL_MODULE = nn.Module._call_impl.__code__


class _Off(int):
    """A training flag in eval mode, on its way to a function."""

    __class__ = bool  # type: ignore[assignment]  # Module.train takes nothing else

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        module = next(_running_modules(frame), None)
        dropout = functional_of(holder_of(module) or current.get())
        return dropout is not None and not _is_library(frame.f_globals) and dropout.test_flag(frame)

    def __repr__(self) -> str:
        return "False"

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Tree:
        keywords = {name: False if a is OFF else a for name, a in (kwargs or {}).items()}
        return func(*[False if a is OFF else a for a in args], **keywords)


OFF = _Off()


def _get_training(module: nn.Module) -> object:
    if (flag := vars(module).get("training")) is None:  # a TorchScript module's is found by its __getattr__
        raise AttributeError("training")
    dropout = None if flag else functional_of(holder_of(module))
    return flag if dropout is None else dropout.read_flag(module, sys._getframe(1))


def _set_training(module: nn.Module, flag: bool) -> None:
    vars(module)["training"] = False if flag is OFF else flag


TRAINING = property(_get_training, _set_training, lambda module: vars(module).pop("training"))


def functional_of(state: Sampling | None) -> "FunctionalDropout | None":
    return None if state is None else state.functional  # type: ignore[return-value]


def _is_library(scope: dict[str, object]) -> bool:
    return str(scope.get("__name__")).startswith(("torch.", "structdrop_fast."))


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _running_modules(frame: FrameType) -> Iterator[nn.Module]:
    """The modules that are being called, hooks included, from the innermost out."""
    return (outer.f_locals["self"] for outer in _frames(frame) if outer.f_code is _CALL_MODULE)


class FunctionalDropout(TorchFunctionMode):
    """For one `sampling` context. A dropout draws at the site of its *owner*, the innermost module being called.

    The `exempt` modules see to their own dropout.
    """

    def __init__(self, modules: list[nn.Module], state: Sampling, exempt: Iterable[nn.Module], version: int) -> None:
        super().__init__()
        self._modules, self._state, self._exempt, self._version = modules, state, set(exempt), version
        self._handlers = _HANDLERS[version]
        # Layers that we have no mask for, and that do nothing else with their flag, run their own code for training.
        self._unknown = set(filter(looks_stochastic, modules)) - self._exempt if version > 1 else set()
        kinds = (nn.MultiheadAttention, nn.RNNBase) if version > 1 else nn.MultiheadAttention
        self._torch_layers = {module for module in modules if isinstance(module, kinds)}
        self._weights: Callable[[], Tensor | None] = lambda: None  # the latest softmax that may be attention's
        self._waiting_in: int | None = threading.get_ident()  # until the mode is on that thread's stack
        self._outer_modes = _get_current_function_mode_stack()
        self.outer_owner: nn.Module | None = None  # if the pass is resumed inside a module's call

    def install(self, undo: Undo) -> None:
        """A mode slows every torch function. So it waits for a flag to read True, unless a dropout may come first."""
        undo.set_attribute(self._state, "functional", self)
        undo.callback(remove_function_mode, self, thread_local=True)
        if self._unknown or self._torch_layers or _may_drop_unannounced(self._modules):
            self._push()

    def _push(self) -> None:
        if self._waiting_in == threading.get_ident():
            self._waiting_in = None
            # Modes entered since must stay on top for their exits to pop. That of `set_default_device` is the lowest.
            stack = _get_current_function_mode_stack()
            inner = [mode for mode in stack if mode not in self._outer_modes and not hasattr(mode, "old_device")]
            for mode in [self, *[torch._C._pop_torch_function_stack() for _ in inner][::-1]]:
                torch._C._push_on_torch_function_stack(mode)

    def owner(self, frame: FrameType) -> nn.Module | None:
        """None outside the model, and in a module that is exempt or belongs to an inner context."""
        modules = self._state.modules
        owner = next((module for module in _running_modules(frame) if id(module) in modules), self.outer_owner)
        if owner is None:  # as in `model.encode(x)`
            methods = (outer for outer in _frames(frame) if outer.f_code.co_varnames[:1] == ("self",))
            owner = self._modules[0] if any(id(outer.f_locals.get("self")) in modules for outer in methods) else None
        return None if owner is None or owner in self._exempt or functional_of(holder_of(owner)) is not self else owner

    def read_flag(self, module: nn.Module, frame: FrameType) -> object:
        """The training flag of a module in eval mode, for the code in `frame`."""
        if module in self._unknown:
            return self._may_drop(frame)
        if _is_library(frame.f_globals):
            return module in self._torch_layers and frame.f_code.co_name == "forward" and self._may_drop(frame)
        use = flag_use(frame.f_code, frame.f_lasti, self._layers_of(module))
        if use.only_dropout:
            return self._may_drop(frame)
        if use.hides_dropout and self._version > 1 and self._may_drop(frame):
            name = type(module).__name__
            raise ValueError(
                f"{name}'s dropout cannot sample: in line {frame.f_lineno} of {frame.f_code.co_filename}, the training "
                f"flag decides other things too. Test the flag for the dropout alone; or pass extra_layers=[{name}] to "
                "run all of that module as in training, or functional=False to leave such dropout off"
            )
        takes_off = use.handed_on and all(_takes_off(name, module, frame) for name in use.callees)
        return OFF if takes_off and self._may_drop(frame) else False

    def test_flag(self, frame: FrameType) -> bool:
        """The truth of `OFF`, for the code in `frame`."""
        drops = self._is_drop_function(frame) or flag_use(frame.f_code, frame.f_lasti).only_dropout
        return drops and self._may_drop(frame)

    def _may_drop(self, frame: FrameType) -> bool:
        if self.owner(frame) is None:
            return False
        if self._state.is_recomputing() and any(site >= len(self._state.sites) for site in self._state.calls):
            raise RuntimeError("only the activation checkpointing of torch.utils.checkpoint can replay these masks")
        self._push()
        return True

    def _is_drop_function(self, frame: FrameType) -> bool:
        return self._version > 1 and _DROP_FUNCTION.search(frame.f_code.co_name) is not None

    def _layers_of(self, module: nn.Module) -> frozenset[str]:
        children = module._modules.items() if self._version > 1 else ()
        return frozenset(n for n, m in children if id(m) in self._state.sites or m in self._unknown)

    def __torch_function__(self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Tree:
        if func in self._handlers:
            result = self._handlers[func](self, func, *args, **kwargs or {})
            if result is not None:
                return result
        return func(*args, **kwargs) if kwargs else func(*args)

    def drop(self, owner: nn.Module, x: Tensor, p: float, spec: MaskSpec = _ELEMENTS, inplace: bool = False) -> Tensor:
        if x.is_nested and spec is _ELEMENTS:
            return drop_nested(x, lambda ones: self.drop(owner, ones, p))
        spec.check_input(x)
        rate = _ops.rate_tensor(check_probability(p))
        if spec is not _ATTENTION:
            return _ops.drop(x, spec, rate, self._state.draw(owner, spec, x), inplace)
        y = _ops.drop_attention(x, rate, self._state.draw(owner, spec, x))
        return x.copy_(y) if inplace else y

    def _dropper(self, p: float, flag: object = True) -> _replacements.Drop | None:
        """None if a dropout with this rate and flag is left to PyTorch."""
        owner = self.owner(sys._getframe(1)) if p != 0 and (flag is OFF or flag) else None
        return None if owner is None else functools.partial(self.drop, owner)

    def _attention_dropper(self, p: float, flag: object = True) -> _replacements.Drop | None:
        drop = self._dropper(p, flag)
        return drop and functools.partial(drop, spec=_ATTENTION if self._version > 1 else _ELEMENTS)

    # Each handler takes a function and its arguments. Where it returns None, the function itself is called.

    def _dropout(
        self,
        func: Callable[..., object],
        input: Tensor,
        p: float,
        training: object = False,
        inplace: bool = False,
        train: object = False,
    ) -> object:
        flag, inplace = training if training is OFF or training else train, inplace or func.__name__.endswith("_")
        if func in _ALPHA_DROPOUTS:
            drop = self._dropper(p, flag)
            return drop and _replacements.alpha_dropout(drop, input, p, _ALPHA_DROPOUTS[func], inplace)
        drop, spec = self._dropper(p, flag), _DROPOUTS[func]
        if drop and func is torch.native_dropout:  # it returns the mask too
            scales = drop(torch.ones_like(input), p)
            return input * scales, scales != 0
        return drop and drop(input, p, _ATTENTION if spec is _ELEMENTS and input is self._weights() else spec, inplace)

    def _softmax(self, func: Callable[..., Any], input: Tensor, *args: Tree, **kwargs: Tree) -> Tensor:
        """Attention that is written out drops the result of a softmax over the keys, the last of three or more axes."""
        result, axis = func(input, *args, **kwargs), args[0] if args else kwargs.get("dim")
        if input.dim() > 2 and axis in (-1, input.dim() - 1) and not input.is_nested:
            self._weights = weakref.ref(result)
        return result

    def _cast(self, func: Callable[..., Any], x: Tensor, /, *args: Tree, **kwargs: Tree) -> object:
        result = func(x, *args, **kwargs)
        if x is self._weights() and isinstance(result, Tensor):
            self._weights = weakref.ref(result)
        return result

    def _attention(self, _: object, *args: Tree, **kwargs: Tree) -> Tensor | None:
        drop = self._attention_dropper(args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0))
        return drop and _replacements.scaled_dot_product_attention(drop, *args, **kwargs)

    def _multi_head(self, _: object, *args: Tree, training: object, **kwargs: Tree) -> object:
        drop = self._attention_dropper(args[10], training)
        return drop and _replacements.multi_head_attention_forward(drop, *args, training=True, **kwargs)

    def _recurrent(self, func: Callable[..., Any], *args: Tree, **kwargs: Tree) -> object:
        layers, p, flag = (1, 0, False) if kwargs else args[4:7] if isinstance(args[3], bool) else args[5:8]
        drop = self._dropper(p, flag) if layers > 1 else None
        return drop and _replacements.recurrent(drop, func, *args)

    def _random(self, func: Callable[..., Any], *args: Tree, **kwargs: Tree) -> Tensor | None:
        """Inside an unknown dropout, random numbers come from the mask stream, so that the seed fixes them."""
        frame = sys._getframe(2)
        owner = self.owner(frame) if kwargs.get("generator") is None else None
        if owner is None or not (owner in self._unknown or self._is_drop_function(frame)):
            return None
        return _replacements.random(functools.partial(self.drop, owner), func, *args, **kwargs)


def _may_drop_unannounced(modules: list[nn.Module]) -> bool:
    """By the modules' classes, hooks and functions among their attributes, and the functions that those name."""
    own: list[object] = [x for m in modules for x in (*filter(callable, vars(m).values()), *m._forward_hooks.values())]
    own += [x for m in modules for x in m._forward_pre_hooks.values()]
    own += [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]
    return any(map(_class_drops, set[type](map(type, modules)))) or _any_drops(own)


@functools.lru_cache(maxsize=1024)
def _class_drops(kind: type) -> bool:
    if issubclass(kind, nn.Softmax):
        return True
    return _any_drops([x for base in kind.__mro__ for name, x in vars(base).items() if name != "__init__"])


def _any_drops(pending: list[object]) -> bool:
    seen = set()
    while pending:
        function = pending.pop()
        function = function.func if isinstance(function, functools.partial) else function
        function = function.__func__ if isinstance(function, (MethodType, staticmethod, classmethod)) else function
        if isinstance(function, (FunctionType, BuiltinFunctionType)) and function in _DROP_FUNCTIONS:
            return True
        if isinstance(function, FunctionType) and function not in seen:
            seen.add(function)
            if not _is_library(function.__globals__):
                if drops_unannounced(function.__code__):
                    return True
                pending += map(function.__globals__.get, function.__code__.co_names)
            pending += [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    return False


def _takes_off(name: str, module: nn.Module, frame: FrameType) -> bool:
    """Whether the function of this name may get `OFF`: it may drop, and it does not rely on `training is False`."""
    scopes = (frame.f_globals, *map(vars, (F, torch, builtins, list, dict, set, *type(module).__mro__)))
    function = next((scope[name] for scope in scopes if name in scope), None)
    if isinstance(function, FunctionType) and function.__module__ != F.__name__:
        return all(flag_use(function.__code__, offset).only_dropout for offset in tests_of_false(function.__code__))
    is_native = isinstance(function, (FunctionType, BuiltinFunctionType, MethodDescriptorType, type))
    return not is_native or function in _HANDLERS[VERSION]


_HANDLERS: dict[int, dict[object, Callable[..., object]]] = {}
_HANDLERS[1] = dict.fromkeys(_FIRST_DROPOUTS, FunctionalDropout._dropout) | {
    F.scaled_dot_product_attention: FunctionalDropout._attention,
    F.multi_head_attention_forward: FunctionalDropout._multi_head,
}
_HANDLERS[2] = {
    **_HANDLERS[1],
    **dict.fromkeys(_DROPOUTS | _ALPHA_DROPOUTS, FunctionalDropout._dropout),
    **dict.fromkeys(_SOFTMAXES, FunctionalDropout._softmax),
    **dict.fromkeys(_CASTS, FunctionalDropout._cast),
    **dict.fromkeys(_RECURRENT, FunctionalDropout._recurrent),
    **dict.fromkeys(_replacements.RANDOM, FunctionalDropout._random),
}
