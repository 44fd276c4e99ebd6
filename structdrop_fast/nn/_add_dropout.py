"""Adds dropout to a model that has none."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from .._keys import check_choice, check_int, check_probability
from .._keys.spec import KINDS
from .._warn import warn
from . import _masks
from ._anatomy import CONVOLUTIONS, anatomy_of
from ._attach import attach_after, attach_before
from ._convert import Model
from ._sampling import check_model
from ._sites import masking_of

Where = Callable[[str, nn.Module], bool] | str | Sequence[str]

_SHORTCUT_NAME = re.compile(r"(^|\.)(shortcut|skip|downsample)(\.|$)")


def add_dropout(
    model: Model, kind: str, p: float | tuple[float, float] = 0.1, *, where: Where | None = None, block_size: int = 3
) -> Model:
    """Add dropout to `model`, in place, and return it. Its state-dict keys and its output in eval mode stay the same.

    A second call replaces what the first put in the same places.

    Args:
        model: any module.
        kind: "element", "channel" and "block" mask the input of convolutions. "layer" drops residual branches; those
            that downsample drop in training only.
        p: the rate, or (first, last) for one that changes evenly from the first place to the last.
        where: the places, as glob patterns for module names or as a test of (name, module). A place is a convolution,
            or the module that ends a branch. By default: every branch, or every convolution but the stem and the
            shortcuts.
        block_size: the side of a block, for "block".
    """
    check_model(model)
    check_choice("kind", kind, KINDS)
    check_int("block_size", block_size, 1)
    if isinstance(p, (tuple, list)) and len(p) != 2:
        raise ValueError(f"p must be a rate or a pair (first, last), got {p!r}")
    first, last = map(check_probability, p if isinstance(p, (tuple, list)) else (p, p))
    modules: dict[str, Any] = dict(model.named_modules())
    chosen = None if where is None else _matcher(where)

    places = _branch_ends(model, chosen) if kind == "layer" else _convolutions(model, chosen)
    for index, (name, downsamples) in enumerate(places.items()):
        share = index / (len(places) - 1) if len(places) > 1 else 1.0
        rate = last if share == 1 else first + (last - first) * share
        if kind == "layer":
            _drop_branch(modules[name], rate, sample_at_test=not downsamples)
        else:
            attach_before(modules[name], _mask_layer(kind, len(modules[name].kernel_size), rate, block_size))
    return model


def _matcher(where: Where) -> Callable[[str, nn.Module], bool]:
    if callable(where):
        return where
    patterns = [where] if isinstance(where, str) else where
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"where must be glob patterns or a function of (name, module), got {where!r}")
    return lambda name, _: any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _convolutions(model: nn.Module, chosen: Callable[[str, nn.Module], bool] | None) -> dict[str, bool]:
    convolutions = {name: module for name, module in model.named_modules() if isinstance(module, CONVOLUTIONS)}
    if chosen is not None:
        names = [name for name, module in convolutions.items() if chosen(name, module)]
    else:
        anatomy = anatomy_of(model)
        traced = anatomy.first_convolution is not None
        left_out = {anatomy.first_convolution if traced else next(iter(convolutions), None), *anatomy.shortcuts}
        names = [name for name in convolutions if name not in left_out and (traced or not _SHORTCUT_NAME.search(name))]
    if not names:
        if not convolutions:
            raise ValueError("the model has no convolution to mask; use kind='layer', or insert sd.Dropout yourself")
        which = "matches `where`" if chosen else "is left beside the stem and the shortcuts, which `where` can name"
        raise ValueError(f"no convolution {which}; the model has {_some(list(convolutions))}")
    return dict.fromkeys(names, False)


def _branch_ends(model: nn.Module, chosen: Callable[[str, nn.Module], bool] | None) -> dict[str, bool]:
    anatomy = anatomy_of(model)
    ends = anatomy.branch_ends
    modules = dict(model.named_modules())
    if ends or chosen is None:
        places = {name: ends[name] for name in modules if name in ends and (not chosen or chosen(name, modules[name]))}
    else:  # nothing could be traced, so take the user's word, down to the last layer of a Sequential
        names = [name for name, module in modules.items() if chosen(name, module)]
        outermost = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
        places = {_last_layer(name, modules[name]): False for name in outermost}
    if not places and ends:
        raise ValueError(f"no residual branch matches `where`; the model's end in {_some(list(ends))}")
    if not places:
        found = f" that ends in a module of its own (those of {_some(anatomy.unreachable)} do not)" * bool(
            anatomy.unreachable
        )
        raise ValueError(f"no residual branch was found{found}; name the modules whose output is a branch with `where`")
    if anatomy.unreachable and chosen is None:
        warn(f"add_dropout left out the branches of {_some(anatomy.unreachable)}: none ends in a module of its own")
    return places


def _last_layer(name: str, module: nn.Module) -> str:
    while isinstance(module, nn.Sequential) and len(module):
        key = next(reversed(module._modules))
        name, module = f"{name}.{key}".lstrip("."), module[-1]
    return name


def _drop_branch(end: Any, p: float, sample_at_test: bool) -> None:
    masking = masking_of(end)
    if masking is not None and masking.spec.kind == "layer":  # the model has its own layer for this
        setattr(end, "drop_prob" if hasattr(end, "drop_prob") else "p", p)
    else:
        attach_after(end, _masks.StochasticDepth(p), sample_at_test)


def _mask_layer(kind: str, dims: int, p: float, block_size: int) -> _masks.MaskLayer:
    if kind == "element":
        return _masks.Dropout(p)
    if kind == "channel":
        return (_masks.DropChannel1d, _masks.DropChannel2d, _masks.DropChannel3d)[dims - 1](p)
    return (_masks.DropBlock1d, _masks.DropBlock2d, _masks.DropBlock3d)[dims - 1](p, block_size)


def _some(names: list[str]) -> str:
    return (", ".join(map(repr, names[:4])) or "none") + (f" and {len(names) - 4} more" if len(names) > 4 else "")
