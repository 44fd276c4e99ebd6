"""The model that --model names, with its weights."""

import os
import pkgutil
import sys
from pathlib import Path

import torch
from torch import nn

from ..._warn import describe
from ...mc._predictor import unwrap
from ...nn._checks import some
from .._errors import CommandError, say
from ._weights import StateDict, unprefixed

TIMM = "timm:"


def build(name: str, weights: StateDict | None, origin: Path | None) -> nn.Module:
    """In eval mode, on the CPU. Without weights, timm's model has its pretrained ones."""
    try:
        model = _timm(name.removeprefix(TIMM), weights) if name.startswith(TIMM) else unwrap(_factory(name))
    except (CommandError, MemoryError):
        raise
    except Exception as error:  # whatever the user's code, or a download, raises
        raise CommandError(f"cannot build --model {name}: {describe(error)}") from None
    if weights is not None:
        model = _loaded(model, weights, f"{origin} does not fit --model {name}")
    return model.cpu().float().eval()


def _factory(name: str) -> nn.Module:
    if ":" not in name:
        raise CommandError(f"--model must be package.module:factory or timm:NAME, got {name}")
    if os.getcwd() not in sys.path:  # as under `python -m`, but it hides no installed package
        sys.path.append(os.getcwd())
    found = pkgutil.resolve_name(name)
    model = found if isinstance(found, nn.Module) else found()
    if not isinstance(model, nn.Module):
        raise CommandError(f"--model {name} must return an nn.Module, got {type(model).__name__}")
    return model


def _timm(name: str, weights: StateDict | None) -> nn.Module:
    """The numbers of classes and of input channels follow the weights."""
    import timm

    if not timm.is_model(name):
        raise CommandError(f"timm has no model {name!r}; timm.list_models() names them")
    if weights is None:
        return timm.create_model(name, pretrained=True)
    with torch.device("meta"):
        template = timm.create_model(name)
    weights, sizes = unprefixed(weights, template.state_dict())[0], {}
    for argument, layer, axis in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        names = template.pretrained_cfg.get(layer)
        weight = weights.get(f"{names[0] if isinstance(names, (tuple, list)) else names}.weight")
        if weight is not None and (layer == "classifier" or weight.shape[axis] == 1):
            sizes[argument] = weight.shape[axis]
    return timm.create_model(name, **sizes)


def _loaded(model: nn.Module, weights: StateDict, failure: str) -> nn.Module:
    keys = {key.replace("_orig_mod.", ""): key for key in model.state_dict()}  # a part of it may be compiled
    own, prefix = unprefixed(weights, keys)
    try:
        missing, unexpected = model.load_state_dict({keys.get(key, key): x for key, x in own.items()}, strict=False)
        if missing and hasattr(model, "base_model_prefix"):  # Hugging Face renames and ties keys as it saves them
            options = {"config": model.config, "state_dict": dict(own), "output_loading_info": True}
            origin = model.name_or_path  # its image processor is there
            model, found = type(model).from_pretrained(None, **options)  # type: ignore[attr-defined]
            model.name_or_path = origin
            missing, unexpected = sorted(found["missing_keys"]), sorted(found["unexpected_keys"])
    except RuntimeError as error:
        raise CommandError(f"{failure}: {str(error).splitlines()[:2][-1].strip()}") from None
    if missing or unexpected:
        raise CommandError(f"{failure}: it lacks {some(missing)}, and has {some(unexpected)} too many")
    if len(own) < len(weights):
        say(f"using the {len(own)} of {len(weights)} tensors that are under {prefix!r}")
    return model
