"""What the flags of several commands mean, with the preset's defaults filled in."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from ... import _compat
from .._errors import CommandError
from .._presets import DATA_SETS, DEFAULT_PRESET, PRESETS, Preset, Recipe, Schedule
from ..data import _shifts, _splits
from ..data._sets import Images
from ..storage import _folders
from ..training._devices import Ranks

_DATA_FLAGS = ("test_data", "test_size", "validation_size", "image_size", "unfamiliar")
_Defaults = TypeVar("_Defaults", Recipe, Schedule)


def training(args: argparse.Namespace, ranks: Ranks) -> tuple[Preset, Recipe, _splits.Splits]:
    """A run that has begun in --out keeps the default preset and the split with which it began."""
    name, by = args.preset or DEFAULT_PRESET, split(args)
    if _compat.is_split_by_row(ranks.lead(lambda: _folders.earlier_settings(args.out))):
        name, by = args.preset or _compat.DEFAULT_PRESET, None
    if args.data is None and name not in DATA_SETS:
        raise CommandError(f"--data is needed: a folder, an .npz file or one of {', '.join(DATA_SETS)}")
    flags = {flag: getattr(args, flag) for flag in _DATA_FLAGS}
    data = _splits.load(name if args.data is None else args.data, split=by, **flags)
    recipe = overridden(PRESETS[name].recipe, args, "depth", "width", "batch_size", "learning_rate", "augment")
    return PRESETS[name], recipe.with_epochs(args.epochs or recipe.epochs), data


def split(args: argparse.Namespace) -> _splits.Split:
    return "images" if args.no_groups else "groups"


def precision(args: argparse.Namespace) -> dict[str, str]:
    """As a run's folder records it. The default is left out, as in the folders of releases without the flag."""
    return {} if args.precision == "exact" else {"precision": args.precision}


def measured(data: _splits.Splits, args: argparse.Namespace) -> dict[str, Images]:
    """The sets that a network is not trained on, without the empty ones."""
    shifted = _shifts.shifted(data.test) if args.shift else {}
    sets = {"validation": data.validation, "test": data.test, "unfamiliar": data.unfamiliar}
    return {name: images for name, images in sets.items() if len(images)} | shifted


def target(out: Path, sources: Sequence[Path | str], args: argparse.Namespace, ours: Callable[[Path], bool]) -> Path:
    """The file to replace, checked before any work is done. `ours` says whether this command wrote a file."""
    file = Path(os.path.realpath(out))
    if out.exists():
        if not out.is_file():
            raise CommandError(f"the output must be a regular file, and {out} is not one")
        if any(os.path.exists(source) and out.samefile(source) for source in sources):
            raise CommandError(f"--out would overwrite the input {out}")
        if out.stat().st_size and not args.overwrite and not ours(out):
            raise CommandError(f"{out} exists, and this command did not write it; --overwrite replaces it")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def overridden(defaults: _Defaults, args: argparse.Namespace, *names: str) -> _Defaults:
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    return dataclasses.replace(defaults, **given)
