"""`structdrop predict`: from a classifier and images to CSV rows, a batch at a time."""

import argparse
import contextlib
import hashlib
import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ... import _tree
from ..._files import atomic
from ..._version import __version__
from ...mc import Prediction
from ...mc._tune.data import scores_of
from .._errors import SOME_UNREADABLE, CommandError, say
from ..data._images import warn_if_dark
from ..data._inputs import Inputs, open_inputs
from ..report import _csv
from ..storage._journal import Row, journal
from ..training import _devices
from ..training._classifier import Classifier
from . import _model, _options

_BATCH_IMAGES = 64
_BATCH_PIXELS = _BATCH_IMAGES * 32 * 32
_STATISTICS = operator.attrgetter("mean", "entropy", "mutual_information")
_FLAGS = ("samples", "seed", "stratified", "tolerance", "model", "image_size", "mean", "std", "crop", "outputs")


def run(args: argparse.Namespace) -> None:
    device = _devices.alone("predict", args.device).device
    classifier, out = _model.classifier(args), args.out
    inputs = open_inputs(args.images, classifier.mean.shape, classifier.crop)
    files = [*_model.files(args), *inputs.listing.images]
    target = None if out is None else _options.target(out, files, args, _csv.is_ours)
    size = args.batch_size or max(1, min(_BATCH_IMAGES, _BATCH_PIXELS // classifier.mean[0].numel()))
    measure = _measure(classifier, device, args)
    if inputs.listing.others:
        say(f"files passed over for their extension: {inputs.listing.others}")
    for folder, reason in inputs.listing.unreadable:
        say(f"cannot list {folder}: {reason}")

    if target is None:
        batches = _batches(inputs, measure, size, done=[], progress=not sys.stdout.isatty())
        count, unreadable = _write(sys.stdout.buffer, classifier, batches)
    else:
        job = _digest([size, device.type, *(getattr(args, name) for name in _FLAGS), *_options.precision(args)], files)
        with journal(target.with_name(f"{target.name}.resume"), job) as log:
            if log.discarded:
                say("starting again: the unfinished run had other images, weights or flags")
            if done := [index for batch in log.replay() for index, _, _ in _name_unreadable(batch)]:
                say(f"resuming after {len(done)} images")
            for batch in _batches(inputs, measure, size, done=done, progress=True):
                log.append(batch)
            with atomic(target) as file:
                count, unreadable = _write(file, classifier, log.replay())
    if out is not None or unreadable:
        say(f"predicted {count - unreadable} of {count} images" + ("" if out is None else f"; wrote {out}"))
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
    model, mc = classifier.model, classifier.predictor(device, args.samples, args.seed, args.precision)
    mc.stratified, mc.tolerance = args.stratified or (mc.stratified and args.tolerance is None), args.tolerance
    if deterministic := not classifier.samples:
        say("this network is deterministic: it runs once, and mutual information is 0; see structdrop tune")

    @torch.no_grad()
    def measure(images: Tensor) -> Tensor:
        inputs = classifier.preprocess(images.to(device))
        if deterministic:
            scores = scores_of(model(inputs)).double()
            mean = scores.softmax(1) if classifier.outputs == "logits" else scores
            entropy, information = torch.special.entr(mean).sum(1), mean.new_zeros(len(mean))
        else:
            # Of several outputs, only the scores have a task, and the others come back as None.
            found: list[Prediction | None] = []
            _tree.tree_map(found.append, mc(inputs), lambda part: isinstance(part, Prediction))
            mean, entropy, information = _STATISTICS(next(part for part in found if part is not None))
        confidence, index = mean.max(1)
        outcomes = torch.stack([column.double() for column in (index, confidence, entropy, information)], 1)
        if not outcomes.isfinite().all():
            raise CommandError("the network's output is not finite; its training may have diverged")
        return outcomes

    return measure


def _batches(
    inputs: Inputs, measure: Callable[[Tensor], Tensor], size: int, *, done: list[int], progress: bool
) -> Iterator[list[Row]]:
    """`done` has the file's index for each row so far. After [0, 1, 1], the next is the third page of file 1."""
    start, brightest = max(done, default=0), -1
    pages = ((index, *page) for index in range(start, inputs.length) for page in inputs.read(index))
    left = itertools.islice(pages, done.count(start), None)
    with tqdm(total=inputs.length, initial=start, unit="image", disable=None if progress else True, leave=False) as bar:
        while batch := list(itertools.islice(left, size)):
            readable = [pixels for _, _, pixels in batch if not isinstance(pixels, str)]
            brightest = max([brightest, *(int(pixels.max()) for pixels in readable)])
            outcomes = iter(measure(torch.from_numpy(np.stack(readable))).tolist() if readable else [])
            yield _name_unreadable([(i, name, x if isinstance(x, str) else next(outcomes)) for i, name, x in batch])
            bar.update(batch[-1][0] + 1 - bar.n)
    if brightest >= 0:
        warn_if_dark("this input", brightest)


def _name_unreadable(batch: list[Row]) -> list[Row]:
    for _, name, outcome in batch:
        if isinstance(outcome, str):
            say(f"cannot read image {name}: {outcome}")
    return batch


def _write(file: IO[bytes], classifier: Classifier, batches: Iterable[list[Row]]) -> tuple[int, int]:
    """Returns the number of rows, and of empty ones."""
    count = empty = 0
    file.write(_csv.HEADER)
    for batch in batches:
        for _, name, outcome in batch:
            if isinstance(outcome, str):
                file.write(_csv.empty_row(name))
                empty += 1
            else:
                file.write(_csv.row(name, classifier.classes[int(outcome[0])], outcome[1:]))
        count += len(batch)
        file.flush()
    return count, empty
