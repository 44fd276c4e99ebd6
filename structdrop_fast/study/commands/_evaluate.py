"""`structdrop evaluate`: the measures of a checkpoint or an ensemble of them, or the report on any other classifier."""

import argparse
import itertools
import sys
from pathlib import Path

import torch

from ... import _compat
from ...mc import DeepEnsemble
from .._errors import CommandError, warn
from .._presets import DATA_SETS
from ..data import _splits
from ..data._sources import normal
from ..report import _publish
from ..report._measures import Measures
from ..report._report import report
from ..report._summary import summary
from ..storage import _folders, _formats
from ..storage._results import Results, Setting
from ..training import _checkpoint, _classifier, _devices, _outputs
from ..training._checkpoint import Checkpoint
from . import _model, _options, _tune

_BATCH = 16


def run(args: argparse.Namespace) -> None:
    device = _devices.alone("evaluate", args.device).device
    if args.data is None and args.test_data is None:
        raise CommandError("--test-data is needed, or --data if test images were held out of the training data")
    args.checkpoints = args.checkpoints or []
    paths = [_checkpoint.file_of(path) for path in args.checkpoints]
    if args.model is not None or any(map(_classifier.FORMAT.matches, paths)):
        return _report(args, device)
    if given := [name for name in _model.OWN_FLAGS if getattr(args, name) is not None]:
        raise CommandError(f"--{given[0].replace('_', '-')} goes with --model")
    checkpoints = [(path, _checkpoint.load(path)) for path in paths]
    first = checkpoints[0][1]
    for path, checkpoint in checkpoints:
        if (normal(checkpoint.classes), checkpoint.mean.shape) != (normal(first.classes), first.mean.shape):
            raise CommandError(f"{path} and {paths[0]} have different classes or image shapes")
    if args.tune and args.data is None:
        raise CommandError("--tune needs --data, for the validation images")
    data = _data(args, checkpoints)
    for (path, one), (other_path, other) in itertools.combinations(checkpoints, 2):
        if "seed" in one.settings and one.settings["seed"] == other.settings.get("seed"):
            hint = "train each member of an ensemble with its own --seed"
            warn(f"{path} and {other_path} were trained from the same seed; {hint}")
            break

    settings: dict[str, Setting] = {"samples": args.samples, "seed": args.seed, **_options.precision(args)}
    if args.out is not None:
        origin = {"checkpoints": [_formats.digest(path) for path in paths]}
        _folders.claim(args.out, "evaluate", settings | origin | data.fingerprints("validation", "test", "unfamiliar"))

    sampling, sets = _outputs.Sampling(args.samples, args.seed, args.precision), _options.measured(data, args)
    each = sampling if len(paths) == 1 else sampling._replace(samples=0)
    outputs = [_outputs.compute(checkpoint, sets, device, each, str(path)) for path, checkpoint in checkpoints]
    measures = Measures(data.validation.labels, data.test.labels, data.test_groups())
    dropout, p = first.architecture.dropout, first.architecture.p
    measures.add_one_pass("deterministic" if dropout is None else "one pass", outputs[0])
    if args.tune:
        tuning, means = _outputs.tuned(first, sets, device, sampling)
        measures.add_tuned(tuning, means)
        settings["tuned"] = tuning.winner.name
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


def _report(args: argparse.Namespace, device: torch.device) -> None:
    """`sd.report`, for a tuned file or the user's own model."""
    if args.checkpoints[1:] or args.tune or args.shift or args.unfamiliar:
        raise CommandError("ensembles, --tune, --shift and --unfamiliar are only for checkpoints of structdrop train")
    args.checkpoint, data = next(iter(args.checkpoints), None), args.test_data or args.data
    classifier = _model.classifier(args)
    mc = classifier.predictor(device, args.samples, args.seed, args.precision)
    classifier, images = _tune.labelled(args, data, classifier, device)
    if classifier.seen is not None:
        images = images.unseen(data, classifier.seen, "training or tuning")
    elif args.checkpoint is not None:
        warn(f"{args.checkpoint} does not list the images that it was tuned on, so make sure that none is in {data}")
    if args.out is not None:
        settings: dict[str, Setting] = {"samples": args.samples, "seed": args.seed, "model": args.model}
        settings |= {name: str(getattr(args, name)) for name in ("image_size", "mean", "std", "crop", "outputs")}
        settings["files"] = list(map(_formats.digest, _model.files(args)))
        settings["data"] = images.fingerprint(classifier.classes)
        _folders.claim(args.out, "evaluate", settings | _options.precision(args))
    batches = zip(map(classifier.preprocess, images.pixels.split(_BATCH)), images.labels.split(_BATCH), strict=True)
    predictor = mc if classifier.samples else DeepEnsemble([mc.model], task=mc.task, outputs=mc.outputs)
    title, progress = f"{args.checkpoint or args.model} on {_splits.name_of(data)}", sys.stderr.isatty()
    try:
        page = report(
            predictor, batches, title=title, classes=classifier.classes, groups=images.groups, progress=progress
        )
    except ValueError as error:
        raise CommandError(str(error)) from None
    print(page)
    if args.out is not None:
        _publish.publish(args.out, page.results, page.html)


def _data(args: argparse.Namespace, checkpoints: list[tuple[Path, Checkpoint]]) -> _splits.Splits:
    """The images of --data are told apart by their hashes. The test images are those that no checkpoint has seen."""
    first_path, first = checkpoints[0]
    classes, shape, split = first.classes, first.mean.shape, _options.split(args)
    split = "images" if first.settings.get("split") == "images" else split
    by_row = args.data is not None and _compat.is_split_by_row(first.settings)
    held_out = args.data not in DATA_SETS or first.settings.get("test_size")
    test_data = args.test_data or (None if held_out else args.data)
    given = _splits.load_set(args.data, classes, shape, split, train=True, first_pages=by_row)
    whole, _ = _splits.shuffled(given, None if by_row else split)
    test = _splits.load_set(test_data, classes, shape, split, first_pages=by_row) if test_data else whole
    seen = [checkpoint.recognise(given if args.data else test) for _, checkpoint in checkpoints]
    for (path, _), known in zip(checkpoints, seen, strict=True):
        if args.data and not any(given.among(hashes).any() for hashes in known.values()):
            hint = "give only --test-data, with images that it has not seen"
            raise CommandError(f"{path} was not trained on this split of {args.data}; {hint}")
        if not known:
            warn(f"{path} {_checkpoint.UNLISTED}")
    none = test.hashes[:0]
    trained, chose = (torch.cat([each.get(name, none).flatten() for each in seen]) for name in ("train", "validation"))
    train, validation = whole[whole.among(trained)], whole[whole.among(chose) & ~whole.among(trained)]
    if args.tune and not len(validation):
        raise CommandError(f"--tune needs the validation images of {first_path}, and {args.data} has none")
    used = torch.cat([trained, chose])
    if test_data is None and torch.isin(whole.hashes[:, 0], used).all():
        raise CommandError(f"no test images were held out of {args.data}, so --test-data is needed")
    test = test.unseen(test_data or args.data, used)
    unfamiliar = _splits.load_set(args.unfamiliar, None, shape, split, first_pages=by_row).unseen(args.unfamiliar, used)
    return _splits.Splits(_splits.name_of(args.data or args.test_data), classes, train, validation, test, unfamiliar)
