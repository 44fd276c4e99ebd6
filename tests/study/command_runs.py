"""Tiny runs of the commands, in this process or in another."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from structdrop_fast.models import _preact_resnet
from structdrop_fast.study._cli import main

CLASSES = ("red", "green", "blue")
TINY = ("--preset", "quick", "--width", 8, "--batch-size", 12, "--device", "cpu")


def colours(count, seed=0):
    """Noisy NHWC images in which the label's channel is brighter, and their labels."""
    images, labels = np.random.default_rng(seed).integers(0, 60, (count, 8, 8, 3), np.uint8), np.arange(count) % 3
    images[np.arange(count), :, :, labels] += 180
    return images, labels


def save_colours(path, count, seed=0):
    images, labels = colours(count, seed)
    np.savez(path, images=images, labels=labels, classes=CLASSES)
    return path


def save_files(folder, images):
    """`images` has NHWC pixels by their paths within the folder."""
    for name, pixels in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
    return folder


@contextlib.contextmanager
def shallow():
    """Depth 18 with one block in each stage, on one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with mock.patch.dict(_preact_resnet._DEPTHS, {18: (_preact_resnet._BASIC, (1, 1, 1, 1))}):
            yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def separable():
    """No batch statistics or dropout in the head, so that a gradient does not depend on how its batch is shared."""

    def affine(norm, x):
        return x * norm.weight[:, None, None] + norm.bias[:, None, None]

    with mock.patch("torch.nn.BatchNorm2d.forward", affine), mock.patch.object(_preact_resnet, "_HEAD_P", 0):
        yield


def run(*argv, patch=contextlib.nullcontext):
    with shallow(), patch():
        return main([str(argument) for argument in argv])


def refusal(capsys, *argv):
    """The one line with which a command fails."""
    capsys.readouterr()
    assert run(*argv) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"structdrop {argv[0]}: error: ")
    return line


def start(*argv, environment=None, die_at=None, patch=contextlib.nullcontext):
    """The command in a process of its own. They are all forked from one server, so torch is imported only once.

    With `die_at` n it gets SIGKILL at step n, counted from 1, where writing a file has two: before and after renaming.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["structdrop_fast.study.commands._study", "torch._dynamo"])
    process = context.Process(target=_child, args=(argv, environment or {}, die_at, patch), daemon=True)
    process.start()
    return process


def wait(*processes):
    try:
        for process in processes:
            process.join(300)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def contents(folder):
    """Every file's content, with tensors as bytes."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return value.numpy().tobytes() if isinstance(value, torch.Tensor) else value

    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {
        str(path.relative_to(folder)): plain(torch.load(path)) if path.suffix == ".pt" else path.read_bytes()
        for path in files
    }


def _child(argv, environment, die_at, patch):
    os.environ.update(environment)
    steps = itertools.count(1)

    def then_step(function):
        def wrapped(*args):
            function(*args)
            if next(steps) == die_at:
                os.kill(os.getpid(), signal.SIGKILL)

        return wrapped

    with mock.patch("os.fsync", then_step(os.fsync)), mock.patch("pathlib.Path.replace", then_step(Path.replace)):
        sys.exit(run(*argv, patch=patch))
