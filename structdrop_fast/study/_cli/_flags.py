"""The flags of the commands that need the study extra. Showing them does not need it."""

from argparse import ArgumentParser, Namespace, _ActionsContainer
from pathlib import Path

from ..._keys.key import SAMPLES, SEEDS
from ...mc._runtime.precision import PRECISIONS
from ...models._preact_resnet import _DEPTHS
from .._presets import (
    ACQUISITIONS,
    ALL_ACQUISITIONS,
    COMMON_RATE,
    DATA_SETS,
    DEFAULT_PRESET,
    DEMO_RATES,
    KINDS,
    MAX_ENSEMBLE,
    PRESETS,
)
from . import _values

_MANY = 10**9
_RATE = ("-p", "--p")  # torchrun takes the second for an abbreviation of its own flags
_SOURCE = f"an image folder, an .npz file or one of {', '.join(DATA_SETS)}"


def demo(parser: ArgumentParser) -> None:
    rates, shown = ", ".join(f"{kind} {p}" for kind, p in DEMO_RATES.items()), "(default: %(default)s)"
    parser.add_argument("--dropout", choices=KINDS, default="channel", help=f"what is dropped {shown}")
    parser.add_argument("--p", type=_values.rate, help=f"the dropout rate (default: {rates})")
    parser.add_argument("--samples", type=_values.integer(2, SAMPLES), default=30, help=f"per image {shown}")
    parser.add_argument("--epochs", type=_values.integer(1, 10_000), default=12, help=f"of training {shown}")
    parser.add_argument("--seed", type=_values.integer(0, SEEDS - 1), default=0, help=f"of weights and masks {shown}")
    parser.add_argument("--picture", type=_values.picture, metavar="FILE", help="a .png or .svg of the results")
    _overwrite(parser)


def train(parser: ArgumentParser) -> None:
    _out(parser)
    parser.add_argument("--dropout", choices=[*KINDS, "none"], default="channel", help="(default: %(default)s)")
    parser.add_argument(*_RATE, type=_values.positive_rate, help="the dropout rate (default: the preset's)")
    _seed_and_device(parser)
    _data(parser, validation=True, fewest_tests=0)
    parser.set_defaults(unfamiliar=None)
    _recipe(parser)


def evaluate(parser: ArgumentParser) -> None:
    about = "a model.pt or its folder, or the result of tune; several are evaluated as a deep ensemble"
    parser.add_argument("checkpoints", nargs="+", type=Path, metavar="CHECKPOINT", help=about).required = False
    parser.usage = "%(prog)s (CHECKPOINT [CHECKPOINT ...] | --model MODEL) [options]"
    parser.set_defaults(
        finish=lambda args: args.checkpoints or args.model or parser.error("CHECKPOINT or --model is required")
    )
    parser.add_argument("--data", help="what it was trained on, for the validation images and any held-out test images")
    parser.add_argument("--test-data", help=_SOURCE)
    _unfamiliar(parser)
    _no_groups(parser)
    parser.add_argument("--out", type=Path, help="a folder for results.json and report.html")
    _samples(parser)
    _precision(parser)
    _tune_and_shift(parser, "the first network")
    _seed_and_device(parser)
    _own_model(parser, parser)


def study(parser: ArgumentParser) -> None:
    _out(parser)
    parser.add_argument(*_RATE, type=_values.positive_rate, nargs="+", help="the rates to try (default: the preset's)")
    _samples(parser)
    _precision(parser)
    size = _values.integer(2, MAX_ENSEMBLE)
    parser.add_argument("--ensemble-size", type=size, default=5, metavar="N", help="(default: 5)")
    _tune_and_shift(parser, "the deterministic network")
    _seed_and_device(parser)
    _unfamiliar(_data(parser, validation=True, fewest_tests=1))
    _recipe(parser)


def active(parser: ArgumentParser) -> None:
    _out(parser)
    parser.add_argument("--study", type=Path, metavar="FOLDER", help="a study whose report is to show these curves too")
    parser.add_argument("--dropout", choices=KINDS, default="channel", help="(default: %(default)s)")
    parser.add_argument(*_RATE, type=_values.positive_rate, default=COMMON_RATE, help="its rate (default: %(default)s)")
    _samples(parser)
    _precision(parser)
    _seed_and_device(parser)
    group = parser.add_argument_group("labelling", "Numbers default to the preset's.")
    group.add_argument(
        "--acquisitions", choices=ALL_ACQUISITIONS, nargs="+", default=ACQUISITIONS, help="(default: the first four)"
    )
    group.add_argument("--initial-labels", type=_values.integer(2, _MANY), metavar="N", help="drawn at random")
    group.add_argument("--acquire", type=_values.integer(1, _MANY), metavar="N", help="labels added in each round")
    group.add_argument("--final-labels", type=_values.integer(3, _MANY), metavar="N", help="in the last round")
    group.add_argument("--repeats", type=_values.integer(1, 1000), metavar="N", help="from different initial labels")
    _data(parser, validation=False, fewest_tests=1)
    parser.set_defaults(validation_size=0, unfamiliar=None)
    _recipe(parser)


def tune(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s (CHECKPOINT | --model MODEL) --data DATA --out FILE [options]"
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("checkpoint", nargs="?", type=Path, metavar="CHECKPOINT", help="a model.pt, or its folder")
    parser.add_argument("--data", required=True, help=f"labelled images that it was not trained on: {_SOURCE}")
    _no_groups(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the tuned model, for predict")
    _overwrite(parser)
    _samples(parser, 16)
    _seed_and_device(parser)
    _own_model(parser, source)


def predict(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s (CHECKPOINT | --model MODEL) IMAGES [options]"
    paths = {
        "checkpoint": "a model.pt or its folder, or the result of tune",
        "images": "a folder, one image, or an .npy or .npz file",
    }
    for name, about in paths.items():
        # With nargs="?", argparse would take the checkpoint for the images whenever a flag stands between them.
        parser.add_argument(name, type=Path, metavar=name.upper(), help=about).required = False

    def finish(args: Namespace) -> None:
        if args.images is None:
            if args.model is None or args.checkpoint is None:
                parser.error("IMAGES is required, after CHECKPOINT or with --model")
            args.checkpoint, args.images = None, args.checkpoint

    parser.set_defaults(finish=finish)
    about = "the CSV file; the same command resumes it (default: standard output)"
    parser.add_argument("--out", type=Path, metavar="FILE", help=about)
    _overwrite(parser)
    _samples(parser)
    _precision(parser)
    sampling = parser.add_mutually_exclusive_group()
    about = "spread each unit's drops evenly over the samples (the default for a tuned model)"
    sampling.add_argument("--stratified", action="store_true", help=about)
    about = "stop sampling an image once the standard error of its probabilities is under this"
    sampling.add_argument("--tolerance", type=_values.positive, help=about)
    about = "images at a time (default: 64, or fewer if they are larger than 32x32)"
    parser.add_argument("--batch-size", type=_values.integer(1, 65536), metavar="N", help=about)
    _seed_and_device(parser)
    _own_model(parser, parser)


def _own_model(parser: ArgumentParser, source: _ActionsContainer) -> None:
    source.add_argument("--model", help="package.module:factory, which takes no arguments, or timm:NAME")
    group = parser.add_argument_group("with --model", "Preprocessing defaults to timm's config or Hugging Face's.")
    about = "a checkpoint, a .safetensors file or a folder of save_pretrained (default: the factory's, or timm's)"
    group.add_argument("--weights", type=Path, metavar="PATH", help=about)
    group.add_argument("--image-size", type=_values.image_size, metavar="SIZE", help="a side or HEIGHTxWIDTH")
    about = "keep the image's proportions, and this share of its shorter side (default: stretch it)"
    group.add_argument("--crop", type=_values.fraction, metavar="SHARE", help=about)
    about = "subtracted from pixels of 0 to 1 (default: 0)"
    group.add_argument("--mean", type=_values.several(_values.finite), metavar="R,G,B", help=about)
    about = "divides them after that (default: 1)"
    group.add_argument("--std", type=_values.several(_values.positive), metavar="R,G,B", help=about)
    group.add_argument("--outputs", choices=("logits", "probabilities"), help="(default: read from its last ops)")
    group.add_argument("--classes", type=Path, metavar="FILE", help="their names in the outputs' order, one a line")


def _tune_and_shift(parser: ArgumentParser, network: str) -> None:
    parser.add_argument("--tune", action="store_true", help=f"add {network}, tuned on the validation images")
    parser.add_argument("--shift", action="store_true", help="also test under noise and under blur")


def _out(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, help="the run's folder; the same command resumes it")


def _overwrite(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="replace a file that this command did not write")


def _no_groups(parser: _ActionsContainer) -> None:
    parser.add_argument("--no-groups", action="store_true", help="take a subfolder's images as independent")


def _samples(parser: ArgumentParser, default: int = 30) -> None:
    about = "Monte Carlo samples of each image (default: %(default)s)"
    parser.add_argument("--samples", type=_values.integer(2, 1000), default=default, metavar="N", help=about)


def _precision(parser: ArgumentParser) -> None:
    about = "fast samples in narrow number formats, whose error hides under that of sampling (default: %(default)s)"
    parser.add_argument("--precision", choices=PRECISIONS, default="exact", help=about)


def _seed_and_device(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=_values.integer(0, SEEDS - 1), default=0, help="(default: 0)")
    about = "cpu, cuda or cuda:NUMBER (default: cuda if there is one)"
    parser.add_argument("--device", type=_values.device, help=about)


def _unfamiliar(parser: _ActionsContainer) -> None:
    parser.add_argument("--unfamiliar", metavar="DATA", help="images from outside the classes, to compare entropy on")


def _data(parser: ArgumentParser, *, validation: bool, fewest_tests: int) -> _ActionsContainer:
    group = parser.add_argument_group("data")
    group.add_argument("--data", help=f"{_SOURCE} (default: the preset's name)")
    test = group.add_mutually_exclusive_group()
    test.add_argument("--test-data", metavar="DATA", help="separate test images")
    about = "images held out for testing (default: a fifth, unless the data set has test images)"
    test.add_argument("--test-size", type=_values.integer(fewest_tests, _MANY), metavar="N", help=about)
    if validation:
        about = "images held out for validation (default: a tenth; 10000 of svhn)"
        group.add_argument("--validation-size", type=_values.integer(1, _MANY), metavar="N", help=about)
    about = "a side or HEIGHTxWIDTH to stretch images to (default: 32 for a folder, else their own)"
    group.add_argument("--image-size", type=_values.image_size, metavar="SIZE", help=about)
    _no_groups(group)
    return group


def _recipe(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("recipe", "The other flags override the preset.")
    about = f"quick is a smoke test, and the last three are the paper's (default: {DEFAULT_PRESET})"
    group.add_argument("--preset", choices=PRESETS, help=about)
    group.add_argument("--depth", type=int, choices=_DEPTHS, help="of the PreAct-ResNet")
    group.add_argument("--width", type=_values.integer(1, 1024), metavar="N", help="its first stage's channels")
    group.add_argument("--epochs", type=_values.integer(1, 100_000), metavar="N", help="scales the schedule too")
    group.add_argument("--batch-size", type=_values.integer(2, _MANY), metavar="N", help="over all ranks")
    group.add_argument("--learning-rate", type=_values.positive, metavar="RATE", help="at the start")
    group.add_argument("--augment", type=_values.augmentations, metavar="KINDS", help="crop, flip, crop,flip or none")
