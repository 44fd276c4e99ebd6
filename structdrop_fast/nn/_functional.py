"""Dropout that is not a module: samples it, or notes where eval mode leaves it off.

Modules stay in eval mode. While a context is open, `training` is a property of `nn.Module` that looks at who reads it.
A test that decides only dropout gets True. Code that hands the flag on gets `OFF`, which is false, but which the
dropout functions know from a False of the model's own.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import _ops
from .._keys import MaskSpec, check_probability
from .._keys.state import Sampling, current, holder_of
from .._tree import Tree
from .._warn import warn
from . import _attention
from ._branches import has_rate, line_of
from ._masks import drop_nested
from ._sites import ExtraLayers, is_named

_ELEMENTS = MaskSpec("element")
_DROPOUTS: dict[object, MaskSpec | None] = {
    F.dropout: _ELEMENTS,
    torch.dropout: _ELEMENTS,
    F.dropout1d: MaskSpec("channel", 1),
    F.dropout2d: MaskSpec("channel"),  # 3 axes are (N, C, L)
    F.dropout3d: MaskSpec("channel", 3),
    F.alpha_dropout: None,  # we have no such mask
    F.feature_alpha_dropout: None,
}

_lock = threading.Lock()
_open: dict[Sampling, "FunctionalDropout"] = {}


class _Off(int):
    """A training flag in eval mode, on its way to a function."""

    __class__ = bool  # type: ignore[assignment]  # Module.train takes nothing else

    def __bool__(self) -> bool:
        frame = sys._getframe(1)
        line = line_of(frame) if current.get() in _open and _is_models(frame) else None
        return line is not None and line.rates is not None

    @classmethod
    def __torch_function__(cls, func: Callable[..., Tree], types: Tree, args: Tree = (), kwargs: Tree = None) -> Tree:
        keywords = {name: False if a is OFF else a for name, a in (kwargs or {}).items()}
        return func(*[False if a is OFF else a for a in args], **keywords)


OFF = _Off()


def _is_models(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in ("torch", "structdrop_fast") or frame.f_code is nn.MultiheadAttention.forward.__code__


def _get_training(module: nn.Module) -> object:
    if "training" not in vars(module):  # a TorchScript module's is found by its __getattr__
        raise AttributeError("training")
    flag, dropout = vars(module)["training"], _dropout_of(module)
    return flag if flag or dropout is None else dropout.answer(module, sys._getframe(1))


def _set_training(module: nn.Module, flag: bool) -> None:
    vars(module)["training"] = False if flag is OFF else flag


_TRAINING = property(_get_training, _set_training, lambda module: vars(module).pop("training"))


def _dropout_of(module: nn.Module) -> "FunctionalDropout | None":
    return dropout_in(holder_of(module))


def dropout_in(state: Sampling | None) -> "FunctionalDropout | None":
    return None if state is None else _open.get(state)


class FunctionalDropout(TorchFunctionMode):
    """For one `sampling` context. Stochastic layers and `extra_layers` see to their own dropout."""

    def __init__(self, model: nn.Module, state: Sampling, extra_layers: ExtraLayers, on: bool) -> None:
        super().__init__()
        self._model, self._state, self._on = model, state, on
        self._exempt = {m for m in model.modules() if id(m) in state.sites or is_named(m, extra_layers)}
        self.running: list[nn.Module] = []  # the innermost last
        self.left_off: dict[nn.Module, None] = {}
        self._asked = self._drew = False  # whether a flag has been read since the last dropout; whether any has drawn

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with _lock:
                _open[self._state] = self
                nn.Module.training = _TRAINING  # type: ignore[assignment]
            stack.callback(self._close)
            with self:
                yield

    def _close(self) -> None:
        with _lock:
            del _open[self._state]
            if not _open:
                del nn.Module.training

    def _enter(self, module: nn.Module, _: object) -> None:
        self._check_not_replayed()
        if _dropout_of(module) is self:
            self.running.append(module)

    def _leave(self, module: nn.Module, *_: object) -> None:
        if _dropout_of(module) is self and self.running[-1:] == [module]:
            self.running.pop()
            self._asked &= bool(self.running)

    def _check_not_replayed(self) -> None:
        if self._drew and torch._C._current_graph_task_id() != -1:  # backward runs outside function modes
            raise RuntimeError("activation checkpointing cannot replay the masks of sampling(functional=True)")

    def answer(self, module: nn.Module, frame: FrameType) -> object:
        """The training flag of a module in eval mode, for the code in `frame`."""
        # With no module running, it is a method that was called directly, or else the user's program.
        if not _is_models(frame) or not (self.running or frame.f_code.co_varnames[:1] == ("self",)):
            return False
        owner = self.running[-1] if self.running else self._model
        if owner in self._exempt:
            return False
        self._check_not_replayed()
        self._asked, line = True, line_of(frame)
        if line is None and "scaled_dot_product_attention" in frame.f_code.co_names:
            self.left_off[owner] = None
            if self._on:
                warn(f"the rate of {type(module).__name__}'s attention cannot be found without its source file")
        if self._on:
            return OFF if line is None or line.passes else line.rates is not None
        if line is not None and line.rates and has_rate(line.rates, frame):
            self.left_off[owner] = None
        return False

    def __torch_function__(self, func: Tree, types: Tree, args: Tree = (), kwargs: Tree = None) -> Tree:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
            p, flag, spec = given["p"], given.get("training", given.get("train")), _DROPOUTS[func]
            if (owner := self._sampled(p, flag, spec is not None)) is not None and spec is not None:
                return self._drop(owner, given["input"], p, spec, given.get("inplace", False))
        elif func is F.scaled_dot_product_attention:
            if (owner := self._sampled(args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0), True)) is not None:
                return _attention.scaled_dot_product_attention(functools.partial(self._drop, owner), *args, **kwargs)
        elif (
            func is F.multi_head_attention_forward
            and (owner := self._sampled(args[10], kwargs["training"])) is not None
        ):
            drop = functools.partial(self._drop, owner)
            return _attention.multi_head_attention_forward(drop, *args, **kwargs | {"training": True})
        return func(*args, **kwargs)

    def _sampled(self, p: float, flag: object, has_mask: bool = True) -> nn.Module | None:
        """The module whose site a dropout with this rate and flag draws at, or None if it is left to PyTorch."""
        asked, self._asked = self._asked, False
        owner = self.running[-1] if self.running else self._model if asked else None
        if owner is None or owner in self._exempt or _dropout_of(owner) is not self or p == 0:
            return None
        if self._on and has_mask:
            return owner if flag is OFF or flag else None
        if flag is OFF or (not self._on and asked and not flag):
            self.left_off[owner] = None
        return None

    def _drop(self, owner: nn.Module, x: Tensor, p: float, spec: MaskSpec = _ELEMENTS, inplace: bool = False) -> Tensor:
        if x.is_nested and spec is _ELEMENTS:
            return drop_nested(x, lambda ones: self._drop(owner, ones, p))
        spec.check_input(x)
        self._drew, site = True, len(self._state.sites) + self._state.modules[id(owner)]
        return _ops.drop(x, spec, _ops.rate_tensor(check_probability(p)), self._state.draw_at(site, spec, x), inplace)
