"""The flags of `structdrop predict`. Importing this needs nothing from the study extra."""

import argparse
from pathlib import Path

from .._keys.key import SEEDS
from . import _values

SOME_UNREADABLE = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a model.pt, or its folder")
    parser.add_argument("images", type=Path, metavar="IMAGES", help="a folder, one image, or an .npy or .npz file")
    about = "the CSV file; the same command resumes it (default: standard output)"
    parser.add_argument("--out", type=Path, metavar="FILE", help=about)
    about = "Monte Carlo samples of each image (default: %(default)s)"
    parser.add_argument("--samples", type=_values.integer(2, 1000), default=30, metavar="N", help=about)
    parser.add_argument("--seed", type=_values.integer(0, SEEDS - 1), default=0, help="of the masks (default: 0)")
    about = "images at a time (default: 64, or fewer if they are larger than 32x32)"
    parser.add_argument("--batch-size", type=_values.integer(1, 65536), metavar="N", help=about)
    about = "cpu, cuda or cuda:NUMBER (default: cuda if there is one)"
    parser.add_argument("--device", type=_values.device, help=about)
    parser.epilog = f"An unreadable image is named and gets an empty row; the exit status is then {SOME_UNREADABLE}."


def run(args: argparse.Namespace) -> None:
    from . import _predict

    options = {name: getattr(args, name) for name in ("samples", "seed", "batch_size", "device")}
    if _predict.predict(args.checkpoint, args.images, args.out, **options):
        raise SystemExit(SOME_UNREADABLE)
