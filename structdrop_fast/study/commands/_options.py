"""What the flags of several commands mean, with the preset's defaults filled in."""

import argparse
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from .._errors import CommandError
from .._presets import DATA_SETS, PRESETS, Recipe, Schedule
from ..data import _shifts, _splits

_Defaults = TypeVar("_Defaults", Recipe, Schedule)


def recipe(args: argparse.Namespace) -> Recipe:
    preset = PRESETS[args.preset].recipe
    names = ("depth", "width", "batch_size", "learning_rate", "augment")
    return overridden(preset, args, *names).with_epochs(args.epochs or preset.epochs)


def data(args: argparse.Namespace) -> _splits.Splits:
    if args.data is None and args.preset not in DATA_SETS:
        raise CommandError(f"--data is needed: a folder, an .npz file or one of {', '.join(DATA_SETS)}")
    return _splits.load(
        args.preset if args.data is None else args.data,
        test_data=args.test_data,
        test_size=args.test_size,
        validation_size=args.validation_size,
        image_size=args.image_size,
        unfamiliar=args.unfamiliar,
    )


def measured(data: _splits.Splits, args: argparse.Namespace) -> dict[str, _splits.Images]:
    return data.measured() | (_shifts.shifted(data.test) if args.shift else {})


def target(out: Path, sources: Sequence[Path | str]) -> Path:
    """The file to replace. It is checked now, so that no work is lost to a mistake in its name."""
    file = Path(os.path.realpath(out))
    if out.exists():
        if not out.is_file():
            raise CommandError(f"--out must be a regular file, and {out} is not one")
        if any(os.path.exists(source) and out.samefile(source) for source in sources):
            raise CommandError(f"--out would overwrite the input {out}")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def overridden(defaults: _Defaults, args: argparse.Namespace, *names: str) -> _Defaults:
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    return dataclasses.replace(defaults, **given)
