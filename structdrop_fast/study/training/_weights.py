"""The weights in another program's checkpoint, and what it says of them. No code that a file names is run."""

import argparse
import collections
import contextlib
import json
import pickle
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..._warn import describe
from ...nn._checks import some
from .._errors import CommandError, reason

StateDict = Mapping[str, Tensor]
Notes = Mapping[str, object]

_AVERAGED = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE).search  # "state_dict_ema", "ema.module."; not "schema"
_KEYS = ("state_dict", "model_state_dict", "model", "net")  # where scripts save the raw weights, the best first
_HUB_FILES = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
_USUAL = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")  # a score's objects
_HINT = "other objects could run code, so save the weights with torch.save(model.state_dict(), ...)"


class Weights(NamedTuple):
    state_dict: StateDict
    notes: Notes  # the checkpoint's other entries, or a model folder's config.json
    choice: str  # a line that says which weights these are, if the file has several; otherwise ""


class _Placeholder:
    """Takes the place of any class or function that a checkpoint names, such as `pathlib.PosixPath`."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _DictPlaceholder:
    """The same for a `defaultdict` and its kin: torch's loader puts items only into its own dict types."""

    def __new__(cls, *_: object) -> "collections.OrderedDict[object, object]":  # type: ignore[misc]
        return collections.OrderedDict()


def files_of(path: Path) -> list[Path]:
    """A file itself, or the weights in a folder of `save_pretrained`."""
    return next(filter(None, (sorted(path.glob(pattern)) for pattern in _HUB_FILES)), [path])


def read(path: Path) -> Weights:
    """From safetensors or `torch.save`, alone or in a training script's checkpoint, or from a model's folder."""
    files, config = files_of(path), {}
    try:
        content = {key: value for file in files for key, value in _load(file).items()}
        if any(map(files[0].match, _HUB_FILES)) and files[0].with_name("config.json").exists():
            config = dict(json.loads(files[0].with_name("config.json").read_bytes()))
    except OSError as error:
        raise CommandError(f"cannot read {path}: {reason(error)}") from None
    except pickle.UnpicklingError:
        raise CommandError(f"{path} is no file of tensors and plain values; {_HINT}") from None
    except Exception as error:  # a damaged file raises many types
        raise CommandError(f"cannot read the weights in {path}: {describe(error)}") from None
    if not _holds_weights(content):
        raise CommandError(f"{path} holds no state dict; {_HINT}")
    weights, choice = _chosen(content, path)
    if not all(value.isfinite().all() for value in weights.values()):
        raise CommandError(f"the weights in {path} are not finite")
    return Weights(weights, config | content, choice)


def is_foreign(path: Path) -> bool:
    """Whether this is another program's checkpoint."""
    with contextlib.suppress(CommandError):  # then it is not, and reading it as ours will say why
        return not str(read(path).notes.get("format")).startswith("structdrop_fast.")
    return False


def unprefixed(weights: StateDict, wanted: Collection[str]) -> tuple[StateDict, str]:
    """The weights by a model's `wanted` keys, and the prefix that a wrapper had put before those.

    DataParallel saves "fc.bias" as "module.fc.bias", and a LightningModule as, say, "backbone.fc.bias". Of several
    copies of the model, one whose prefix has "ema" is taken, or else the one under "model." or "net.".
    """
    weights = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}  # torch.compile's, at any depth
    cuts = ((key, at) for key in weights for at in range(len(key)) if at == 0 or key[at - 1] == ".")
    counts = collections.Counter(key[:at] for key, at in cuts if key[at:] in wanted)
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())] or [""]
    averaged = list(filter(_AVERAGED, best))
    prefix, *rivals = averaged or [prefix for prefix in best if prefix in ("", "model.", "net.")] or best
    if rivals and counts[prefix] == len(wanted):
        raise CommandError(f"the weights fit the model under each of {some([prefix, *rivals])}; save one alone")
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}, prefix


def _load(path: Path) -> Mapping[str, object]:
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else _USUAL
    types = {name: _DictPlaceholder if name.lower().endswith("dict") else _Placeholder for name in names}
    allowed = types | {"argparse.Namespace": argparse.Namespace}  # timm's flags, which name its preprocessing
    with torch.serialization.safe_globals([(kind, name) for name, kind in allowed.items()]):
        content = torch.load(path, map_location="cpu", weights_only=True)
    return content if isinstance(content, Mapping) else {}


def _chosen(content: Notes, path: Path) -> tuple[StateDict, str]:
    """The averaged weights, or else those under the best of `_KEYS`, or else the only ones. Also `Weights.choice`."""
    parts = {str(key): part for key, part in content.items() if isinstance(part, Mapping) and part}
    if not (found := [key for key, part in parts.items() if _holds_weights(part)]):
        return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}, ""
    raw = [key for key in _KEYS if key in found][:1]
    key, *rivals = list(filter(_AVERAGED, found)) or raw or found
    if rivals:
        raise CommandError(f"{path} has weights under each of {some([key, *rivals])}; save one alone")
    weights, choice = _chosen(parts[key], path)
    if raw and set(weights) < set(whole := _chosen(parts[raw[0]], path)[0]):  # an average may leave out the buffers
        weights = {**whole, **weights}
    if others := [name for name in parts if name != key and (name in found or _AVERAGED(name))]:
        kind = "averaged weights" if _AVERAGED(key) else "weights"
        choice = choice or f"using the {kind} under {key!r}, and not {some(others)}"
    return weights, choice


def _holds_weights(content: object) -> bool:
    """Whether it is a state dict, or has one at any depth. An optimizer's state is none, and nor are a few scores."""
    if not isinstance(content, Mapping) or "param_groups" in content:
        return False
    flat = all(isinstance(x, Tensor) for x in content.values())
    return any(x.dim() if flat else _holds_weights(x) for x in content.values())
