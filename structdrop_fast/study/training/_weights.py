"""The weights in another program's checkpoint, and what it says of them. No code that a file names is run."""

import argparse
import collections
import contextlib
import json
import pickle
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

_AVERAGED = ("state_dict_ema", "model_ema")  # as timm and torchvision save them
_KEYS = (*_AVERAGED, "state_dict", "model_state_dict", "model", "net")  # where scripts save weights, the best first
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
    notes, choice = config | content, ""
    while found := {key: part for key in _KEYS if isinstance(part := content.get(key), Mapping) and part}:
        key = next(iter(found))
        if others := [name for name, part in content.items() if name != key and _is_state_dict(part)]:
            choice = f"using the {'averaged ' * (key in _AVERAGED)}weights under {key!r}, and not {some(others)}"
        content = dict(found[key])
    if not _is_state_dict(content):
        raise CommandError(f"{path} holds no state dict, alone or under {some(_KEYS)}; {_HINT}")
    weights = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    if not all(value.isfinite().all() for value in weights.values()):
        raise CommandError(f"the weights in {path} are not finite")
    return Weights(weights, notes, choice)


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
    averaged = [prefix for prefix in best if "ema" in prefix.lower().replace("_", ".").split(".")]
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


def _is_state_dict(content: object) -> bool:
    return isinstance(content, Mapping) and bool(content) and all(isinstance(x, Tensor) for x in content.values())
