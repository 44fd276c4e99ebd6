"""Puts a mask layer on a module's input or output without wrapping the module, so its names and keys stay.

The layer becomes a child of the module, and a hook calls it. Pickled models refer to these hooks by name.
"""

from typing import Any

from torch import Tensor, nn

from ._composite import DropConv2d
from ._masks import MaskLayer

INPUT, OUTPUT = "input_dropout", "output_dropout"


def mask_input(module: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    if args:
        return (module.input_dropout(args[0]), *args[1:]), kwargs
    name = "input" if "input" in kwargs else next(iter(kwargs))
    return args, {**kwargs, name: module.input_dropout(kwargs[name])}


def mask_output(module: Any, args: tuple, output: Tensor) -> Tensor:
    return module.output_dropout(output)


def mask_output_in_training(module: Any, args: tuple, output: Tensor) -> Tensor:
    return module.output_dropout(output) if module.training else output


HOOKS = (mask_input, mask_output, mask_output_in_training)


def attach_before(module: nn.Module, layer: MaskLayer) -> None:
    """Mask the module's input, in place of any layer attached there before."""
    layer.train(module.training)
    if type(module) is nn.Conv2d:
        module.__class__ = DropConv2d  # the same object, so optimisers and hooks keep their hold on it
    if isinstance(module, DropConv2d):
        module.dropout = layer
        return
    if INPUT not in module._modules:
        module.register_forward_pre_hook(mask_input, with_kwargs=True)
    module.add_module(INPUT, layer)


def attach_after(module: nn.Module, layer: MaskLayer, sample_at_test: bool) -> None:
    """Mask the module's output, in place of any layer attached there before."""
    if OUTPUT not in module._modules:
        module.register_forward_hook(mask_output if sample_at_test else mask_output_in_training)
    module.add_module(OUTPUT, layer.train(module.training))
