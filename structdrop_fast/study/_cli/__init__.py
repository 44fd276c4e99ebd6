"""The `structdrop` command: its arguments, its errors and its exit status."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

import torch

from ..._version import __version__
from .._errors import CommandError
from ..commands import _info
from . import _flags, _help

# Each is the function `run` of the module `commands._<name>`.
_COMMANDS = {
    "demo": (_flags.demo, "train on handwritten digits, then show what dropout does for calibration and errors"),
    "train": (_flags.train, "train one network, on a CPU, on a GPU or under torchrun"),
    "evaluate": (_flags.evaluate, "measure the accuracy and calibration of trained networks"),
    "study": (_flags.study, "compare the kinds and rates of dropout with a deterministic network and an ensemble"),
    "active": (_flags.active, "compare ways of choosing which images to label"),
    "tune": (_flags.tune, "choose dropout and a temperature for a trained model, without training"),
    "predict": (_flags.predict, "write each image's class and uncertainty as CSV"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # messages may quote paths that the encoding lacks
    parser = _parser()
    args = parser.parse_args(argv)
    if args.run is None:
        parser.print_help()
        return 0
    args.finish(args)
    try:
        args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        return 141
    except CommandError as error:
        return _fail(args, str(error))
    except OSError as error:
        return _fail(args, f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, (MemoryError, torch.OutOfMemoryError)) and "allocate memory" not in str(error):
            raise
        return _fail(args, "out of memory; use smaller batches, images or networks, or fewer samples")
    return 0


def _fail(args: argparse.Namespace, message: str) -> int:
    print(f"structdrop {args.command}: error: {' '.join(message.splitlines())}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="structdrop", description="Fast structured dropout and Monte Carlo uncertainty for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"structdrop_fast {__version__}")
    parser.set_defaults(run=None, finish=lambda _: None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")

    about = "show versions, backends and the instruction set"
    commands.add_parser("info", help=about, description=about).set_defaults(run=lambda _: print(_info.report()))

    for name, (add_flags, about) in _COMMANDS.items():
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.epilog, command.formatter_class = _help.DETAILS[name], argparse.RawDescriptionHelpFormatter
        command.set_defaults(run=_run_command)
        add_flags(command)
    return parser


def _run_command(args: argparse.Namespace) -> None:
    packages = {"PIL": "pillow", "tifffile": "tifffile"}
    packages |= {"sklearn": "scikit-learn"} if args.command == "demo" else {}
    if args.command in ("evaluate", "study", "active") or getattr(args, "picture", None):
        packages |= {"matplotlib": "matplotlib", "jinja2": "jinja2"}
    for module, package in packages.items():
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise SystemExit(
                f"structdrop {args.command} needs {package}, which cannot be imported ({error}).\n"
                f"Install the study extra: pip install '.[study]' in the source folder, or "
                f"pip install {' '.join(packages.values())}"
            ) from None
    command = importlib.import_module(f"..commands._{args.command}", __package__)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        command.run(args)
