"""Which modules of a model are stochastic, and the mask that each one draws."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, cast

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from .._keys import MaskSpec
from ._attach import is_masked
from ._masks import MaskLayer

ExtraLayers = tuple[type[nn.Module] | nn.Module, ...]


class Masking(NamedTuple):
    """What a stochastic layer does."""

    spec: MaskSpec
    p: float


class Foreign(Protocol):
    """The attributes that are read from other libraries' layers. Each class has some of them."""

    p: float
    mode: str
    block_size: int
    eps: float
    drop_prob: float
    gamma_scale: float
    with_noise: bool
    couple_channels: bool
    scale_by_keep: bool


def _torchvision_block(dims: int) -> Callable[[Foreign], Masking]:
    return lambda layer: Masking(MaskSpec.block(dims, layer.block_size, layer.eps, False, "expected", False), layer.p)


def _timm_block(layer: Foreign) -> Masking | None:
    # Before timm 1.0.23 the layer had no `couple_channels`, and drew its masks otherwise.
    if not hasattr(layer, "couple_channels") or layer.with_noise or layer.drop_prob * layer.gamma_scale > 1:
        return None
    spec = MaskSpec.block(2, layer.block_size, 1e-7, False, "expected", layer.couple_channels)
    return Masking(spec._replace(centred=True, rescale=bool(layer.scale_by_keep)), layer.drop_prob * layer.gamma_scale)


def _timm_path(layer: Foreign) -> Masking:
    return Masking(MaskSpec.layer("row")._replace(rescale=bool(layer.scale_by_keep)), layer.drop_prob or 0.0)


# Other libraries' layers, by class name so that none has to be imported.
_FOREIGN: dict[str, Callable[[Foreign], Masking | None]] = {
    "torch.nn.modules.dropout.Dropout": lambda layer: Masking(MaskSpec("element"), layer.p),
    "torch.nn.modules.dropout.Dropout1d": lambda layer: Masking(MaskSpec("channel", 1), layer.p),
    "torch.nn.modules.dropout.Dropout2d": lambda layer: Masking(MaskSpec("channel"), layer.p),  # 3 axes are (N, C, L)
    "torch.nn.modules.dropout.Dropout3d": lambda layer: Masking(MaskSpec("channel", 3), layer.p),
    "torchvision.ops.drop_block.DropBlock2d": _torchvision_block(2),
    "torchvision.ops.drop_block.DropBlock3d": _torchvision_block(3),
    "torchvision.ops.stochastic_depth.StochasticDepth": lambda layer: Masking(MaskSpec.layer(layer.mode), layer.p),
    "timm.layers.drop.DropBlock2d": _timm_block,
    "timm.layers.drop.DropPath": _timm_path,
}

# Dropping patches or tokens changes shapes, which the modules around would have to know.
_STOCHASTIC_NAME = re.compile("(?!.*(patch|token)).*(drop|stochasticdepth|rrelu)", re.IGNORECASE)


def masking_of(module: nn.Module) -> Masking | None:
    """What `module` does, or None if it is not a known stochastic layer."""
    if isinstance(module, MaskLayer):
        return Masking(module._spec(), module._mask_rate())
    owner = _forward_owner(module)
    read = _FOREIGN.get(f"{owner.__module__}.{owner.__qualname__}")
    return None if read is None else read(cast(Foreign, module))


def _forward_owner(module: nn.Module) -> type[nn.Module]:
    return next(cls for cls in type(module).__mro__ if "forward" in vars(cls) and not is_masked(cls))


def stochastic_layers(model: nn.Module) -> list[nn.Module]:
    """The model's stochastic layers, those with p = 0 too. A layer's index in this list is its site."""
    return [module for module in model.modules() if masking_of(module) is not None]


def is_named(module: nn.Module, extra_layers: ExtraLayers) -> bool:
    return any(module is extra or (isinstance(extra, type) and isinstance(module, extra)) for extra in extra_layers)


def drop_path_of(module: nn.Module) -> Masking | None:
    """The stochastic depth of Hugging Face and MONAI. It counts as functional dropout, so that other sites stay."""
    if "drop_prob" not in vars(module):
        return None
    owner = _forward_owner(module)
    if not (owner.__name__.endswith("DropPath") and owner.__module__.startswith(("transformers.", "monai."))):
        return None
    spec = MaskSpec.layer("row")._replace(rescale=getattr(module, "scale_by_keep", True))
    return Masking(spec, vars(module)["drop_prob"] or 0.0)


def looks_stochastic(module: nn.Module) -> bool:
    """Whether `module` is named like a dropout layer, and holds nothing else that its training flag could switch."""
    named = isinstance(module, _DropoutNd) or _STOCHASTIC_NAME.match(type(module).__name__) is not None
    return named and not module._modules and not module._parameters


def by_class(modules: Iterable[tuple[str, nn.Module]]) -> str:
    found: dict[str, list[str]] = {}
    for name, module in modules:
        found.setdefault(type(module).__name__, []).append(name or "the model")
    return ", ".join(
        f"{kind} ({names[0]}{f' and {len(names) - 1} more' if names[1:] else ''})" for kind, names in found.items()
    )
