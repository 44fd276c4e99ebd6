"""Adds dropout to a model that has none, and takes it out again."""

import fnmatch
from collections.abc import Callable, Iterable, Sequence

from torch import nn

from .._keys import check_choice, check_int, check_probability
from .._keys.spec import KINDS
from .._warn import warn
from . import _masks
from ._attach import attach, detach, upgrade
from ._checks import check_model, some
from ._convert import Model
from ._residuals import CONVOLUTIONS, SHORTCUT_NAME, find_residuals, transformer_ends
from ._sites import masking_of
from ._swaps import record_places

Test = Callable[[str, nn.Module], bool]
Where = Test | str | Sequence[str]
Places = tuple[list[str], dict[str, bool]]  # the names that were chosen; from each place to whether it downsamples


def add_dropout(
    model: Model, kind: str, p: float | tuple[float, float] = 0.1, *, where: Where | None = None, block_size: int = 3
) -> Model:
    """Add dropout to `model`, in place, and return it. Its state-dict keys and its output in eval mode stay the same.

    A second call replaces what the first put in the same places.

    **Places.** `where` must match the convolutions or the branches' ends themselves, and not only their stage. A
    pattern that matches nothing warns, and no place at all raises `ValueError`. Convolutions may be 1d, 2d, 3d or
    transposed. A linear layer's input is read as (N, *positions, features): "channel" drops a feature at all positions,
    and "block" at neighbouring ones; on (N, features) both drop single values. `nn.MultiheadAttention` never calls its
    `out_proj`, so that is no place.

    **Branches** are found by tracing the model or, failing that, its blocks. A branch is the side of an addition with
    more convolutions or linear layers, where the other side has at most one or is named as a shortcut. A warning names
    those that end in no module of their own. If tracing finds none, `where` can name the modules whose output is one.
    In torch's transformer layers, branches end in `dropout1`, `dropout2` and `dropout3`, and drop whole sequences.

    **Modules.** An `nn.Conv2d` becomes a `DropConv2d`, and a `DropConv1d`, 2d or 3d gets a new `dropout`. Others get a
    child, `input_dropout` or `output_dropout`, and their class becomes a subclass of the same name that calls it. A
    branch that ends in stochastic depth gets that layer's rate set. New layers take their parent's mode.

    **Other tools.** The dropout stays under `torch.compile`, `torch.export`, `torch.fx`, pickle, deepcopy,
    parametrizations and lazy modules.

    - It moves to a module that `setattr` or `add_module` puts in its module's place, unless that wraps or copies the
      old one. The package registers a global module-registration hook for this.
    - It stays, by hooks, beside a `forward` set on the instance. On a `DropConv2d`, that has to call the `forward` that
      it replaces.
    - It is lost with a whole block that is replaced, which warns, and to a tool that writes to `_modules`, of which
      only `MonteCarlo` and `sampling` warn.
    - A tool that tests for an exact class, such as `quantize_dynamic`, passes its module over, and `fuse_modules`
      raises `TypeError`. Use `remove_dropout` first.

    **Upgrading.** Some pickles of earlier releases attach the dropout by hooks, which compiled code can overlook.
    `sampling`, `MonteCarlo`, `torch.compile(model)`, `convert` and `add_dropout` upgrade them in place. Call one of
    those before `model.compile()`, or before compiling a function that calls the model.

    Args:
        model: any module.
        kind: "element", "channel" and "block" mask the input of convolutions. "layer" drops residual branches; those
            that downsample drop in training only. "own" adds nothing, and sets the rate of the dropout that the model
            has; 0 turns it off.
        p: the rate, or (first, last) for one that changes evenly from the first place to the last.
        where: the places, as glob patterns for module names or as a test of (name, module). A place is a convolution,
            or the module that ends a branch. By default: every branch, or every convolution but the stem and the
            shortcuts. A pattern that matches no convolution may name linear layers; a test sees none. For "own" the
            places are dropout layers, by default those that the model has a rate above 0 for.
        block_size: the side of a block, for "block".
    """
    check_model(model)
    check_choice("kind", kind, (*KINDS, "own"))
    check_int("block_size", block_size, 1)
    if isinstance(p, (tuple, list)) and len(p) != 2:
        raise ValueError(f"p must be a rate or a pair (first, last), got {p!r}")
    first, last = map(check_probability, p if isinstance(p, (tuple, list)) else (p, p))
    modules = dict(model.named_modules())
    patterns = _patterns(where)
    chosen = where if where is None or callable(where) else lambda name, _: bool(_matches([name], patterns))

    if kind == "layer":
        what, (matched, places) = "end of a residual branch", _branch_ends(model, chosen)
    elif kind == "own":
        what, (matched, places) = "dropout layer", _own_layers(model, chosen)
    else:
        what, (matched, places) = "convolution or linear layer", _inputs(model, chosen, patterns)
    if idle := [pattern for pattern in patterns if not _matches(matched, [pattern])]:
        warn(f"add_dropout found no {what} that matches {', '.join(map(repr, idle))} in `where`")
    for module in modules.values():
        upgrade(module)
    sequences = transformer_ends(model) if kind == "layer" else {}
    for index, (name, downsamples) in enumerate(places.items()):
        share = index / (len(places) - 1) if len(places) > 1 else 1.0
        rate = last if share == 1 else first + (last - first) * share
        module, masking = modules[name], masking_of(modules[name])
        if masking is not None and (kind == "own" or masking.spec.kind == "layer"):  # the model has a layer for this
            vars(module).setdefault("_own_rate", getattr(module, _rate_name(module)))
            setattr(module, _rate_name(module), rate)
        else:
            layer = (
                _masks.DropSequence(rate, sequences[name])
                if name in sequences
                else _mask_layer(kind, module, rate, block_size)
            )
            attach(module, layer.train(module.training), on_output=kind == "layer", sample_at_test=not downsamples)
    record_places(model)
    return model


def remove_dropout(model: Model) -> Model:
    """Undo every `add_dropout` on `model`, in place, and return it. The model's own dropout gets its rates back.

    A pickle of an earlier release does not record those. Its stochastic-depth layers keep the rates that they have, and
    every `DropConv2d` with a mask layer becomes an `nn.Conv2d`.
    """
    check_model(model)
    for module in list(model.modules()):
        upgrade(module)
        detach(module)
    for module in model.modules():  # only now are the layers back that added ones had displaced
        if "_own_rate" in vars(module):
            setattr(module, _rate_name(module), vars(module).pop("_own_rate"))
    record_places(model)
    return model


def _rate_name(layer: nn.Module) -> str:
    return "drop_prob" if hasattr(layer, "drop_prob") else "p"


def _patterns(where: Where | None) -> Sequence[str]:
    if where is None or callable(where):
        return ()
    patterns = [where] if isinstance(where, str) else where
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"where must be glob patterns or a function of (name, module), got {where!r}")
    return patterns


def _matches(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def _inputs(model: nn.Module, chosen: Test | None, patterns: Sequence[str]) -> Places:
    modules = dict(model.named_modules())
    convolutions = {name: module for name, module in modules.items() if isinstance(module, CONVOLUTIONS)}
    # nn.MultiheadAttention reads the weights of its `out_proj`, and never calls it.
    uncalled = {module.out_proj for module in modules.values() if type(module) is nn.MultiheadAttention}
    linears = [name for name, module in modules.items() if isinstance(module, nn.Linear) and module not in uncalled]
    if chosen is not None:
        named = _matches(linears, [pattern for pattern in patterns if not _matches(convolutions, [pattern])])
        names = [name for name in modules if name in named or (name in convolutions and chosen(name, modules[name]))]
    else:
        residuals = find_residuals(model)
        traced = residuals.first_convolution is not None
        left_out = {residuals.first_convolution if traced else next(iter(convolutions), None), *residuals.shortcuts}
        names = [name for name in convolutions if name not in left_out and (traced or not SHORTCUT_NAME.search(name))]
    if not names:
        if not convolutions:
            raise ValueError(
                "the model has no convolution to mask; use kind='layer', or let patterns in `where` name linear "
                f"layers, of which it has {some(linears)}"
            )
        which = "matches `where`" if chosen else "is left beside the stem and the shortcuts, which `where` can name"
        raise ValueError(f"no convolution {which}; the model has {some(list(convolutions))}")
    return names, dict.fromkeys(names, False)


def _own_layers(model: nn.Module, chosen: Test | None) -> Places:
    layers = {name: (module, masking.p) for name, module in model.named_modules() if (masking := masking_of(module))}
    names = [
        name
        for name, (module, p) in layers.items()
        if (chosen(name, module) if chosen else vars(module).get("_own_rate") or p)
    ]
    if not names:
        which = "matches `where`" if chosen else "has a rate above 0"
        raise ValueError(f"no dropout layer {which}; the model has {some(list(layers))}")
    return names, dict.fromkeys(names, False)


def _branch_ends(model: nn.Module, chosen: Test | None) -> Places:
    modules, residuals = dict(model.named_modules()), find_residuals(model)
    ends, unreachable = residuals.branch_ends, residuals.unreachable
    names = [name for name in modules if name in ends and (not chosen or chosen(name, modules[name]))]
    places = {name: ends[name] for name in names}
    traced = ends.keys() - transformer_ends(model)
    if not (places or traced or chosen is None):  # take the user's word, down to a Sequential's last layer
        names = [name for name, module in modules.items() if chosen(name, module)]
        outermost = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
        places = {_last_layer(name, modules[name]): False for name in outermost}
    if not places and ends:
        raise ValueError(f"no residual branch matches `where`; the model's end in {some(list(ends))}")
    if not places:
        found = f" that ends in a module of its own (those of {some(unreachable)} do not)" if unreachable else ""
        raise ValueError(f"no residual branch was found{found}; name the modules whose output is a branch with `where`")
    if unreachable and chosen is None:
        warn(f"add_dropout left out the branches of {some(unreachable)}: none ends in a module of its own")
    return names, places


def _last_layer(name: str, module: nn.Module) -> str:
    while isinstance(module, nn.Sequential) and len(module):
        key = next(reversed(module._modules))
        name, module = f"{name}.{key}".lstrip("."), module[-1]
    return name


def _mask_layer(kind: str, module: nn.Module, p: float, block_size: int) -> _masks.MaskLayer:
    if kind in ("element", "layer"):
        return _masks.Dropout(p) if kind == "element" else _masks.StochasticDepth(p)
    if not isinstance(module, CONVOLUTIONS):
        return _masks.DropFeatures(p, block_size if kind == "block" else None)
    dims = len(module.kernel_size)
    if kind == "channel":
        return (_masks.DropChannel1d, _masks.DropChannel2d, _masks.DropChannel3d)[dims - 1](p)
    return (_masks.DropBlock1d, _masks.DropBlock2d, _masks.DropBlock3d)[dims - 1](p, block_size)
