"""Checks of a model that is about to be sampled."""

from collections.abc import Sequence

import torch
from torch import nn

from .._warn import warn
from ._attach import upgrade
from ._masks import MaskLayer
from ._swaps import lost_places


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is a TorchScript module, whose layers cannot be sampled; pass the Python module")


def check_dropout(model: nn.Module) -> None:
    """Upgrade what an earlier release pickled, and warn if there is less dropout than the model's author meant."""
    held: list[float] = []
    for module in model.modules():
        upgrade(module)
        if lost := lost_places(module):
            warn(
                f"the dropout that add_dropout put at {some(lost)} was lost when a module was replaced. "
                "Call add_dropout again, or remove_dropout to do without."
            )
        if isinstance(module, MaskLayer) and (module._stalled or (module._drops and module.p == 0)):
            held.append(module.p)
    if held:
        effect = "too close together" if any(held) else "identical, as far as those layers go"
        warn(
            f"a DropoutScheduler left {len(held)} layers at p <= {max(held):.3g}, so the samples are {effect}. A copy "
            "of a model, such as an AveragedModel, keeps the rates that it was made with: set each layer's p, or call "
            "add_dropout again."
        )


def check_gathered(model: nn.Module, hooks_run: bool = True) -> None:
    """Refuse FSDP2's shards, but for those that `model` gathers itself, if every rank calls it and so `hooks_run`."""
    if hooks_run and hasattr(type(model), "unshard"):
        return
    if "_is_fsdp_managed_module" in vars(model) and any(hasattr(x, "full_tensor") for x in model._parameters.values()):
        raise ValueError(
            "the model's weights are sharded by FSDP2. Gather them with torch.distributed.checkpoint.state_dict."
            "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), and load them into a model "
            "that is not sharded; or give every rank the whole model and as many batches, with shard=False in predict"
        )
    for child in model.children():
        check_gathered(child, hooks_run)


def some(names: Sequence[str]) -> str:
    return (", ".join(map(repr, names[:4])) or "none") + (f" and {len(names) - 4} more" if len(names) > 4 else "")
