"""`structdrop demo`: plain, temperature-scaled and Monte Carlo predictions, on clean and on shifted digits."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ... import metrics
from ..._kernels import select
from ...mc import MonteCarlo, Prediction, tune
from .._presets import DEMO_RATES
from ..data import _digits
from ..report import _drawing
from ..training import _baseline
from ..training._checkpoint import Architecture
from . import _options

_MARK = "Drawn by structdrop demo"  # in the picture's metadata
_DRAWN_IMAGES = 4
_TIMED_IMAGES = 64
_TIMED_ROUNDS = 5


def run(args: argparse.Namespace) -> None:
    dropout, p = args.dropout, DEMO_RATES[args.dropout] if args.p is None else args.p
    picture = args.picture and _options.target(args.picture, [], args, lambda path: _MARK.encode() in path.read_bytes())
    train, validation, test = map(_digits.load, (_digits.TRAIN, _digits.VALIDATION, _digits.TEST))
    backend = select.target_of(test.inputs.device)
    print(f"Backend: {backend.name} ({backend.describe()})")
    sizes = [len(part.labels) for part in (train, validation, test)]
    print("Data:    handwritten digits, {} to train on, {} to tune on and {} to test".format(*sizes))
    print(
        f"Models:  PreAct-ResNet-18 of width {_digits.WIDTH}, trained plain and with {dropout} dropout, p = {p:g}",
        flush=True,
    )

    plain, dropped = _trained(None, 0, train, args), _trained(dropout, p, train, args)
    with torch.no_grad():
        temperature = metrics.fit_temperature(plain(validation.inputs), validation.labels)
    tuning = tune(plain, [validation], seed=args.seed, progress=sys.stderr.isatty())
    print(f"Tuned:   sd.tune gives the plain network {tuning.winner.name}, without training\n", flush=True)
    mc = MonteCarlo(dropped, samples=args.samples, seed=args.seed, stratified=True)
    methods: dict[str, Callable[[Tensor], Tensor]] = {
        "plain": lambda x: plain(x).softmax(1),
        "temperature-scaled": lambda x: metrics.apply_temperature(plain(x), temperature),
        "MC, tuned": lambda x: tuning.predictor(x).mean,
        "MC, trained with dropout": lambda x: mc(x).mean,
    }

    turned, outcomes = test.turned(), {}
    for title, data in {"Clean digits": test, f"Turned by {_digits.DEGREES} degrees": turned}.items():
        with torch.no_grad():
            probs = {name: method(data.inputs) for name, method in methods.items()}
        print(f"{_table(title, probs, data.labels)}\n", flush=True)
        outcomes[title] = data.inputs[:, 0], data.labels, probs
    print("A calibrated model is as confident as it is accurate. Lower NLL and ECE are better.")
    print("The errors left are those that remain when the least certain tenth of the images is set aside.")
    print(f"\n{_most_uncertain(mc(test.inputs), test)}\n", flush=True)
    print(_speed(mc, test.inputs[:_TIMED_IMAGES]))
    if picture:
        from ..report._demo_picture import draw  # only this needs matplotlib

        draw(outcomes, picture, _MARK)
        print(f"\nPicture: {args.picture}")


def _trained(dropout: str | None, p: float, data: _digits.Digits, args: argparse.Namespace) -> nn.Module:
    torch.manual_seed(args.seed)
    model = Architecture(18, _digits.WIDTH, dropout, p).build(classes=10, channels=1)
    _digits.train(model, data, epochs=args.epochs, title=f"training, {dropout or 'no'} dropout")
    return model


def _table(title: str, rows: dict[str, Tensor], labels: Tensor) -> str:
    lines = [f"{title:28}{'accuracy':>9}{'confidence':>12}{'NLL':>7}{'ECE':>7}{'errors':>8}{'left':>6}"]
    kept = len(labels) - len(labels) // 10
    for name, probs in rows.items():
        confidence, wrong = probs.amax(1), probs.argmax(1) != labels
        left = kept * metrics.risk_coverage(-confidence, wrong).risk[kept - 1]
        accuracy, nll, ece = (measure(probs, labels) for measure in (metrics.accuracy, metrics.nll, metrics.ece))
        lines.append(
            f"  {name:26}{accuracy:9.1%}{confidence.mean():12.1%}{nll:7.3f}{ece:7.1%}{wrong.sum():8}{left:6.0f}"
        )
    return "\n".join(lines)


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
