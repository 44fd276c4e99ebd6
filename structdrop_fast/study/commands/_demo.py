"""`structdrop demo`: train, sample, and print what is measured."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ... import metrics
from ..._kernels import backends
from ...mc import MonteCarlo, Prediction
from .._presets import DEMO_RATES
from ..data import _digits
from ..report import _drawing
from ..training import _baseline
from ..training._checkpoint import Architecture

_DRAWN_IMAGES = 4
_TIMED_IMAGES = 64
_TIMED_ROUNDS = 5


def run(args: argparse.Namespace) -> None:
    dropout, p = args.dropout, DEMO_RATES[args.dropout] if args.p is None else args.p
    train, test = _digits.load(_digits.TRAIN), _digits.load(_digits.TEST)
    backend = backends.choose(test.inputs.device)
    print(f"Backend: {backend.NAME} ({backend.describe()})")
    print(f"Model:   PreAct-ResNet-18 of width {_digits.WIDTH}, {dropout} dropout, p = {p:g}")
    print(f"Data:    handwritten digits, {len(train.labels)} to train on and {len(test.labels)} to test\n", flush=True)

    torch.manual_seed(args.seed)
    model = Architecture(18, _digits.WIDTH, dropout, p).build(classes=10, channels=1)
    _digits.train(model, train, epochs=args.epochs)

    with torch.no_grad():
        one_pass = model(test.inputs).softmax(1)
    mc = MonteCarlo(model, samples=args.samples, seed=args.seed)
    prediction = mc(test.inputs)
    print(_calibration({"one pass, no dropout": one_pass, f"{mc.samples} samples": prediction.mean}, test.labels))
    print(f"\n{_most_uncertain(prediction, test)}\n", flush=True)
    print(_speed(mc, test.inputs[:_TIMED_IMAGES]))


def _calibration(rows: dict[str, Tensor], labels: Tensor) -> str:
    lines = [f"{'On the test images':24}{'accuracy':>10}{'confidence':>12}{'NLL':>8}{'ECE':>8}"]
    for name, probs in rows.items():
        accuracy, confidence = metrics.accuracy(probs, labels), probs.amax(1).mean().item()
        nll, ece = metrics.nll(probs, labels), metrics.ece(probs, labels)
        lines.append(f"  {name:22}{accuracy:10.1%}{confidence:12.1%}{nll:8.3f}{ece:8.1%}")
    return "\n".join([*lines, "A calibrated model is as confident as it is accurate. Lower NLL and ECE are better."])


def _most_uncertain(prediction: Prediction, data: _digits.Digits) -> str:
    assert prediction.entropy is not None
    rows = prediction.entropy.topk(_DRAWN_IMAGES).indices
    captions = []
    for row in rows:
        probs, digits = (values.tolist() for values in prediction.mean[row].topk(2))
        guesses = ", ".join(f"{digit}: {prob:.0%}" for digit, prob in zip(digits, probs, strict=True))
        captions.append([f"label {data.labels[row]}", guesses, f"entropy {prediction.entropy[row]:.2f}"])
    drawing = _drawing.side_by_side(data.ink[rows], captions, encoding=sys.stdout.encoding)
    return f"The most uncertain images, with their two likeliest digits\n{drawing}"


def _speed(mc: MonteCarlo, x: Tensor) -> str:
    title = f"Time for {mc.samples} samples of {len(x)} images, median of {_TIMED_ROUNDS}"
    try:
        plain = _baseline.plain_copy(mc.model)
    except ImportError as error:
        (ours,) = _median_seconds(lambda: mc(x))
        return f"{title}\n{_time_row('MonteCarlo', ours)}\n  The plain PyTorch loop needs torchvision ({error})."
    loop, ours = _median_seconds(lambda: _baseline.mean_of_passes(plain, x, samples=mc.samples), lambda: mc(x))
    ratio = f"{loop / ours:.1f} times the loop's speed"
    return f"{title}\n{_time_row('plain PyTorch loop', loop)}\n{_time_row('MonteCarlo', ours)}   {ratio}"


def _time_row(name: str, seconds: float) -> str:
    return f"  {name:22}{1000 * seconds:7.0f} ms"


def _median_seconds(*jobs: Callable[[], object]) -> list[float]:
    """The jobs take turns, so that a change in the machine's load reaches them all. The first round warms up."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(1 + _TIMED_ROUNDS):
        for job, seconds in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in times]
