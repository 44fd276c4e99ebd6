"""The model that --model names, with weights that load without running code."""

import contextlib
import os
import pickle
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from ..._tree import Tree
from ..._warn import describe
from ...nn._checks import some
from .._errors import CommandError, reason

TIMM = "timm:"
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")  # keys under which training scripts save the weights
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")


def build(name: str, weights: Mapping[str, Tensor] | None, origin: Path | None) -> nn.Module:
    """In eval mode, on the CPU. Without weights, timm's model has its pretrained ones."""
    try:
        model = _timm(name.removeprefix(TIMM), weights) if name.startswith(TIMM) else _factory(name)
    except (CommandError, MemoryError):
        raise
    except Exception as error:  # whatever the user's code, or a download, raises
        raise CommandError(f"cannot build --model {name}: {describe(error)}") from None
    if weights is not None:
        _load(model, weights, f"{origin} does not fit --model {name}")
    return model.cpu().float().eval()


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict from safetensors or `torch.save`, alone or in a training script's checkpoint."""
    try:
        content = _load_file(path)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {reason(error)}") from None
    except pickle.UnpicklingError:
        raise CommandError(
            f"{path} is no file of tensors and plain values alone, and other objects could run code; "
            "save the weights with torch.save(model.state_dict(), ...)"
        ) from None
    except Exception as error:  # a damaged file raises many types
        raise CommandError(f"cannot read the weights in {path}: {describe(error)}") from None
    while isinstance(content, Mapping) and (keys := [k for k in _WRAPPERS if isinstance(content.get(k), Mapping)]):
        content = content[keys[0]]
    if not isinstance(content, Mapping) or not content or not all(isinstance(x, Tensor) for x in content.values()):
        raise CommandError(f"{path} holds no state dict, alone or under {some(_WRAPPERS)}")
    if not all(value.isfinite().all() for value in content.values()):
        raise CommandError(f"the weights in {path} are not finite")
    return {str(key): value for key, value in content.items()}


def holds_weights(path: Path) -> bool:
    """Whether this is another program's checkpoint."""
    with contextlib.suppress(Exception):  # then it is not, and reading it as ours will say why
        return not str(_load_file(path).get("format")).startswith("structdrop_fast.") and bool(read_weights(path))
    return False


def _load_file(path: Path) -> Tree:
    if path.suffix != ".safetensors":
        return torch.load(path, map_location="cpu", weights_only=True)
    from safetensors.torch import load_file

    return load_file(path)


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


def _timm(name: str, weights: Mapping[str, Tensor] | None) -> nn.Module:
    """The numbers of classes and of input channels follow the weights."""
    import timm

    if not timm.is_model(name):
        raise CommandError(f"timm has no model {name!r}; timm.list_models() names them")
    if weights is None:
        return timm.create_model(name, pretrained=True)
    with torch.device("meta"):
        template = timm.create_model(name)
    weights, sizes = _unprefixed(weights, template), {}
    for argument, layer, axis in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        names = template.pretrained_cfg.get(layer)
        weight = weights.get(f"{names[0] if isinstance(names, (tuple, list)) else names}.weight")
        if weight is not None and (layer == "classifier" or weight.shape[axis] == 1):
            sizes[argument] = weight.shape[axis]
    return timm.create_model(name, **sizes)


def _unprefixed(weights: Mapping[str, Tensor], model: nn.Module) -> Mapping[str, Tensor]:
    """Without what DataParallel, torch.compile or a LightningModule put before the keys."""
    wanted = model.state_dict().keys()
    while wanted.isdisjoint(weights) and (found := [p for p in _PREFIXES if any(k.startswith(p) for k in weights)]):
        weights = {key.removeprefix(found[0]): value for key, value in weights.items() if key.startswith(found[0])}
    return weights


def _load(model: nn.Module, weights: Mapping[str, Tensor], failure: str) -> None:
    try:
        missing, unexpected = model.load_state_dict(_unprefixed(weights, model), strict=False)
    except RuntimeError as error:
        raise CommandError(f"{failure}: {str(error).splitlines()[1].strip()}") from None
    if missing or unexpected:
        raise CommandError(f"{failure}: it lacks {some(missing)}, and has {some(unexpected)} too many")
