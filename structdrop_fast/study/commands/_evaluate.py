"""`structdrop evaluate`: the measures of one checkpoint, or of several as an ensemble."""

import argparse
import itertools
import warnings
from pathlib import Path

from .._errors import CommandError
from .._presets import DATA_SETS
from ..data import _splits
from ..data._sources import normal
from ..report import _publish
from ..report._measures import Measures
from ..report._summary import summary
from ..storage import _folders, _formats
from ..storage._results import Results, Setting
from ..training import _checkpoint, _devices, _outputs
from ..training._checkpoint import Checkpoint
from . import _options


def run(args: argparse.Namespace) -> None:
    device = _devices.alone("evaluate", args.device).device
    if args.data is None and args.test_data is None:
        raise CommandError("--test-data is needed, or --data if test images were held out of the training data")
    paths = [_checkpoint.file_of(path) for path in args.checkpoints]
    checkpoints = [(path, _checkpoint.load(path)) for path in paths]
    first = checkpoints[0][1]
    for path, checkpoint in checkpoints:
        if (normal(checkpoint.classes), checkpoint.image_shape) != (normal(first.classes), first.image_shape):
            raise CommandError(f"{path} and {paths[0]} have different classes or image shapes")
    data = _data(args, first)
    if args.data is not None:
        fingerprints = data.fingerprints("train", "validation")
        for path, checkpoint in checkpoints:
            if any(checkpoint.settings.get(name) != value for name, value in fingerprints.items()):
                hint = "give only --test-data, with images that it has not seen"
                raise CommandError(f"{path} was not trained on this split of {args.data}; {hint}")
    if not len(data.test):
        raise CommandError(f"no test images were held out of {args.data}, so --test-data is needed")
    if args.tune and args.data is None:
        raise CommandError("--tune needs --data, for the validation images")
    _warn_if_misleading(checkpoints, data)

    settings: dict[str, Setting] = {"samples": args.samples, "seed": args.seed}
    if args.out is not None:
        origin = {"checkpoints": [_formats.digest(path) for path in paths]}
        _folders.claim(args.out, "evaluate", settings | origin | data.fingerprints("validation", "test", "unfamiliar"))

    samples, sets = args.samples if len(paths) == 1 else 0, _options.measured(data, args)
    outputs = [
        _outputs.compute(checkpoint, sets, device, samples=samples, seed=args.seed, title=str(path))
        for path, checkpoint in checkpoints
    ]
    measures = Measures(validation=data.validation.labels, test=data.test.labels)
    dropout, p = first.architecture.dropout, first.architecture.p
    measures.add_one_pass("deterministic" if dropout is None else "one pass", outputs[0])
    if args.tune:
        tuned = _outputs.tuned(first, sets, device, samples=args.samples, seed=args.seed)
        measures.add_tuned(tuned)
        settings["tuned"] = tuned.result.winner.name
    if len(outputs) > 1:
        measures.add_ensemble(outputs)
    elif dropout is not None:
        measures.add_samples(dropout, p, outputs[0])
        measures.add_agreement(dropout, p, outputs[0]["members"])

    settings["checkpoints"] = [str(path) for path in paths]
    results: Results = {"settings": settings, "data": data.summary(), **measures.results}
    print(summary(results))
    if args.out is not None:
        _publish.publish(args.out, results)


def _warn_if_misleading(checkpoints: list[tuple[Path, Checkpoint]], data: _splits.Splits) -> None:
    for path, checkpoint in checkpoints:
        train = _splits.training_part(data.test, sum(checkpoint.held_out))
        if train.fingerprint(checkpoint.classes) == checkpoint.settings.get("train_data"):
            hint = "give them as --data, to measure on the part that was held out"
            warnings.warn(f"{path} was trained on the test images, so its figures are too good; {hint}", stacklevel=1)
    for (path, one), (other_path, other) in itertools.combinations(checkpoints, 2):
        if "seed" in one.settings and one.settings["seed"] == other.settings.get("seed"):
            hint = "train each member of an ensemble with its own --seed"
            warnings.warn(f"{path} and {other_path} were trained from the same seed; {hint}", stacklevel=1)
            break


def _data(args: argparse.Namespace, checkpoint: Checkpoint) -> _splits.Splits:
    """With --data, the training data is split again as the checkpoint records."""
    shape = checkpoint.image_shape
    if args.data is None:
        test, none = _splits.load_test(args.test_data, checkpoint.classes, shape), _splits.empty(shape)
        unfamiliar = _splits.load_unfamiliar(args.unfamiliar, shape)
        return _splits.Splits(
            _splits.name_of(args.test_data), checkpoint.classes, none, none, test, unfamiliar, held_out=0
        )
    held_out, validation_size = checkpoint.held_out
    return _splits.load(
        args.data,
        test_data=args.test_data,
        test_size=None if args.data in DATA_SETS and not held_out else held_out,
        validation_size=validation_size,
        image_size=shape[1:],
        unfamiliar=args.unfamiliar,
    )
