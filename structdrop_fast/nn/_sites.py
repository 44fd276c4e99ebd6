"""Which modules of a model are stochastic, and the mask that each one draws."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._keys import MaskSpec
from ._masks import MaskLayer


def _torchvision_block(dims: int) -> Callable[[Any], MaskSpec]:
    return lambda layer: MaskSpec.block(dims, layer.block_size, layer.eps, False, "expected", False)


# Other libraries' layers, by class name so that none has to be imported.
_FOREIGN: dict[str, Callable[[Any], MaskSpec]] = {
    "torch.nn.modules.dropout.Dropout": lambda _: MaskSpec("element"),
    "torch.nn.modules.dropout.Dropout1d": lambda _: MaskSpec("channel", 1),
    "torch.nn.modules.dropout.Dropout2d": lambda _: MaskSpec("channel"),  # torch reads three axes as (N, C, L)
    "torch.nn.modules.dropout.Dropout3d": lambda _: MaskSpec("channel", 3),
    "torchvision.ops.drop_block.DropBlock2d": _torchvision_block(2),
    "torchvision.ops.drop_block.DropBlock3d": _torchvision_block(3),
    "torchvision.ops.stochastic_depth.StochasticDepth": lambda layer: MaskSpec.layer(layer.mode),
}


def spec_of(module: nn.Module) -> MaskSpec | None:
    """The mask that `module` draws, or None if it is not a known stochastic layer."""
    if isinstance(module, MaskLayer):
        return module._spec()
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    make = _FOREIGN.get(f"{owner.__module__}.{owner.__qualname__}")
    return None if make is None else make(module)


def stochastic_layers(model: nn.Module) -> list[Any]:
    """The model's stochastic layers, those with p = 0 too. A layer's index in this list is its site."""
    return [module for module in model.modules() if spec_of(module) is not None]
