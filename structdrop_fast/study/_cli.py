"""The `structdrop` command: its arguments, its errors and its exit status."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence

from .._keys.key import SAMPLES
from .._version import __version__
from . import _info

# The rates published for CIFAR-10.
_RATES = {"element": 0.2, "channel": 0.15, "block": 0.1, "layer": 0.1}
_STUDY_EXTRA = {"sklearn": "scikit-learn", "tqdm": "tqdm"}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # messages may quote paths that the encoding lacks
    parser = _parser()
    args = parser.parse_args(argv)
    if args.run is None:
        parser.print_help()
        return 0
    try:
        args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return 141
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="structdrop", description="Fast structured dropout and Monte Carlo uncertainty for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"structdrop_fast {__version__}")
    parser.set_defaults(run=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    about = "show versions, backends and the instruction set"
    commands.add_parser("info", help=about, description=about).set_defaults(run=lambda _: print(_info.report()))

    about = "train on handwritten digits, then show calibration, uncertain images and speed"
    demo = commands.add_parser("demo", help=about, description=about, allow_abbrev=False)
    demo.set_defaults(run=_run_demo)
    rates = ", ".join(f"{kind} {p}" for kind, p in _RATES.items())
    demo.add_argument("--dropout", choices=_RATES, default="channel", help="what is dropped (default: %(default)s)")
    demo.add_argument("--p", type=_rate, help=f"the dropout rate (default: {rates})")
    demo.add_argument("--samples", type=_integer(2, SAMPLES), default=30, help="per image (default: %(default)s)")
    demo.add_argument("--epochs", type=_integer(1, 10_000), default=12, help="of training (default: %(default)s)")
    demo.add_argument("--seed", type=_integer(0, 2**64 - 1), default=0, help="of weights and masks (default: 0)")
    return parser


def _run_demo(args: argparse.Namespace) -> None:
    for module, package in _STUDY_EXTRA.items():
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise SystemExit(
                f"structdrop demo needs {package}, which cannot be imported ({error}).\n"
                f"Install the study extra: pip install '.[study]' in the source folder, or "
                f"pip install {' '.join(_STUDY_EXTRA.values())}"
            ) from None
    from . import _demo

    p = _RATES[args.dropout] if args.p is None else args.p
    _demo.run(dropout=args.dropout, p=p, samples=args.samples, epochs=args.epochs, seed=args.seed)


def _integer(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:  # argparse reports a ValueError by this function's name
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, got {text}")
        return int(text)

    return integer


def _rate(text: str) -> float:
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, got {text}")
