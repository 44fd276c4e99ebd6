"""`structdrop predict`: from a classifier and images to CSV rows, a batch at a time."""

import argparse
import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..._files import atomic
from ..._tree import Tree
from ..._version import __version__
from ...mc import MonteCarlo, Prediction
from ...mc._reduce.tasks import children
from ...mc._tune.data import scores_of
from .._errors import SOME_UNREADABLE, CommandError, printable
from ..data._images import UnreadableImage, warn_if_dark
from ..data._inputs import Inputs, open_inputs
from ..report import _csv
from ..storage._journal import Outcome, journal
from ..training import _devices
from ..training._classifier import Classifier
from . import _model, _options

_BATCH_IMAGES = 64
_BATCH_PIXELS = _BATCH_IMAGES * 32 * 32
_LATER_FLAGS = ("stratified", "tolerance", "model", "image_size", "mean", "std", "crop")  # in the digest only if given


def run(args: argparse.Namespace) -> None:
    device = _devices.alone("predict", args.device).device
    classifier, out = _model.classifier(args), args.out
    inputs = open_inputs(args.images, classifier.image_shape, classifier.crop)
    files = [*_model.files(args), *inputs.listing.images]
    target = None if out is None else _options.target(out, files)
    size = args.batch_size or max(1, min(_BATCH_IMAGES, _BATCH_PIXELS // classifier.mean[0].numel()))
    measure = _measure(classifier, device, args)
    if inputs.listing.others:
        _say(f"files passed over for their extension: {inputs.listing.others}")
    for folder, reason in inputs.listing.unreadable:
        _say(f"cannot list {folder}: {reason}")

    if target is None:
        batches = _batches(inputs, measure, size, start=0, progress=not sys.stdout.isatty())
        unreadable = _write(sys.stdout.buffer, inputs, classifier, batches)
    else:
        added = {name: getattr(args, name) for name in _LATER_FLAGS if getattr(args, name)}
        job = _digest([args.samples, args.seed, size, device.type, *added.items()], files)
        with journal(target.with_name(f"{target.name}.resume"), job) as log:
            if log.discarded:
                _say("starting again: the unfinished run had other images, weights or flags")
            done = 0
            for batch in log.replay():
                _name_unreadable(inputs, done, batch)
                done += len(batch)
            if done:
                _say(f"resuming after {done} of {len(inputs.names)} images")
            for batch in _batches(inputs, measure, size, start=done, progress=True):
                log.append(batch)
            with atomic(target) as file:
                unreadable = _write(file, inputs, classifier, log.replay())
    if out is not None or unreadable:
        summary = f"predicted {len(inputs.names) - unreadable} of {len(inputs.names)} images"
        _say(summary if out is None else f"{summary}; wrote {out}")
    if unreadable or inputs.listing.unreadable:
        raise SystemExit(SOME_UNREADABLE)


def _digest(options: list[object], files: list[Path]) -> str:
    digest = hashlib.sha256(ascii([__version__, torch.__version__, options]).encode())
    for file in files:
        digest.update(os.fsencode(os.path.abspath(file)) + b"\0")
        with contextlib.suppress(OSError):  # reading it will say why
            status = file.stat()
            digest.update(ascii([status.st_size, status.st_mtime_ns, status.st_mode]).encode())
    return digest.hexdigest()


def _measure(classifier: Classifier, device: torch.device, args: argparse.Namespace) -> Callable[[Tensor], Tensor]:
    """A function from uint8 images to their outcomes, (N, 4)."""
    model, temperature = classifier.model.to(device), classifier.temperature
    stratified = args.stratified or (temperature is not None and args.tolerance is None)  # as it was tuned
    options: Tree = {"stratified": stratified, "tolerance": args.tolerance, "temperature": temperature or 1.0}
    # Shared masks make an image's row independent of its place, and so of the other files in the folder.
    mc = MonteCarlo(model, args.samples, seed=args.seed, masks="shared", **options)
    if deterministic := not classifier.samples:
        _say("this network is deterministic: it runs once, and mutual information is 0; see structdrop tune")

    @torch.no_grad()
    def measure(images: Tensor) -> Tensor:
        inputs = classifier.preprocess(images.to(device))
        if deterministic:
            mean = scores_of(model(inputs)).double().softmax(1)
            entropy, information = torch.special.entr(mean).sum(1), mean.new_zeros(len(mean))
        else:
            prediction = _prediction_of(mc(inputs))
            mean, entropy, information = prediction.mean, prediction.entropy, prediction.mutual_information
        confidence, index = mean.max(1)
        outcomes = torch.stack([column.double() for column in (index, confidence, entropy, information)], 1)
        if not outcomes.isfinite().all():
            raise CommandError("the network's output is not finite; its training may have diverged")
        return outcomes

    return measure


def _prediction_of(result: Tree) -> Tree:
    """The one that `scores_of` means, if the model has several outputs."""
    if isinstance(result, Prediction):
        return result
    parts = {key: part for key, part in children(result).items() if part is not None}
    return _prediction_of(parts.get("logits") or parts.get("out") or next(iter(parts.values())))


def _batches(
    inputs: Inputs, measure: Callable[[Tensor], Tensor], size: int, *, start: int, progress: bool
) -> Iterator[list[Outcome]]:
    count, brightest = len(inputs.names), -1
    with tqdm(total=count, initial=start, unit="image", disable=None if progress else True, leave=False) as bar:
        for first in range(start, count, size):
            items = [_read(inputs, index) for index in range(first, min(first + size, count))]
            brightest = max([brightest, *(int(item.max()) for item in items if not isinstance(item, str))])
            batch = _outcomes(items, measure)
            _name_unreadable(inputs, first, batch)
            yield batch
            bar.update(len(batch))
    if brightest >= 0:
        warn_if_dark("this input", brightest)


def _read(inputs: Inputs, index: int) -> np.ndarray | str:
    try:
        return inputs.read(index)
    except UnreadableImage as error:
        return str(error)


def _outcomes(items: list[np.ndarray | str], measure: Callable[[Tensor], Tensor]) -> list[Outcome]:
    readable = [item for item in items if not isinstance(item, str)]
    rows = iter(measure(torch.from_numpy(np.stack(readable))).tolist() if readable else [])
    return [item if isinstance(item, str) else next(rows) for item in items]


def _name_unreadable(inputs: Inputs, first: int, batch: list[Outcome]) -> None:
    for index, outcome in enumerate(batch, first):
        if isinstance(outcome, str):
            _say(f"cannot read image {inputs.names[index]}: {outcome}")


def _write(file: IO[bytes], inputs: Inputs, classifier: Classifier, batches: Iterator[list[Outcome]]) -> int:
    """Returns the number of empty rows."""
    names, empty = iter(inputs.names), 0
    file.write(_csv.HEADER)
    for batch in batches:
        for outcome in batch:
            if isinstance(outcome, str):
                file.write(_csv.empty_row(next(names)))
                empty += 1
            else:
                file.write(_csv.row(next(names), classifier.classes[int(outcome[0])], outcome[1:]))
        file.flush()
    return empty


def _say(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)
