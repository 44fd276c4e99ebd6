"""What the script that writes a release's files shares with the tests that open them.

A reader gives the values of one kind of file. The script stores them, and the tests compare today's with those.
"""

import csv
import dataclasses
import inspect
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import structdrop_fast as sd

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


def structdrop(*argv):
    """The exit status of `python -m structdrop_fast`, run in this process."""
    with mock.patch.object(sys, "argv", ["structdrop", *map(str, argv)]):
        try:
            runpy.run_module("structdrop_fast", run_name="__main__")
        except SystemExit as stop:
            return stop.code
    return 0


def save_images(path, count):
    """Three classes of 8x8 images, each brighter in one channel. The noise is a hash, so no generator can change it."""
    noise = np.arange(count * 192, dtype=np.int64) ** 2 % 1_000_003 * 7919 % 1_000_003 % 160
    images, labels = noise.astype(np.uint8).reshape(count, 8, 8, 3), np.arange(count) % 3
    images[np.arange(count), :, :, labels] += 60
    np.savez(path, images=images, labels=labels, classes=("red", "green", "blue"))


class Functions(nn.Module):
    """Every dropout function beside a dropout layer. Stored predictors name this class, so it must not change."""

    def __init__(self, attention=True):
        super().__init__()
        self.attention, self.layer, self.head = attention, nn.Dropout(0.1), nn.Linear(8, 3)

    def forward(self, x):
        x = F.dropout1d(F.dropout(self.layer(x), 0.2, self.training), 0.2, self.training)
        x = F.dropout2d(x.unflatten(2, (2, 4)), 0.1, self.training)
        x = F.dropout3d(x[:, :, None], 0.1, self.training)[:, :, 0].transpose(1, 2)
        if self.attention:
            x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.3 if self.training else 0.0)
        return self.head(x.transpose(1, 2).flatten(2).mean(1))


class Classifier(nn.Module):
    """A user's model for `--model`, with a dropout function. Tuned files name this class, so it must not change."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU())
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(F.dropout(self.body(x).mean((2, 3)), 0.3, self.training))


def unpickle(path):
    return torch.load(path, weights_only=False)


def plain(value):
    """Dataclasses become dicts, and tuples lists."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [plain(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def assert_holds(today, stored, where="values"):
    """Dicts may have gained keys. Floats may differ by the rounding of another CPU or kernel; nothing else may."""
    if isinstance(stored, dict):
        for key in stored:
            assert key in today, f"{where} has lost {key!r}"
            assert_holds(today[key], stored[key], f"{where}[{key!r}]")
    elif isinstance(stored, list):
        assert len(today) == len(stored), f"{where} is {today}, and was {stored}"
        for index, pair in enumerate(zip(today, stored, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(stored, (float, torch.Tensor)):
        exact = isinstance(stored, torch.Tensor) and not stored.is_floating_point()
        tolerances = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 2e-5}
        torch.testing.assert_close(today, stored, **tolerances, equal_nan=True, msg=lambda text: f"{where}: {text}")
    else:
        assert today == stored, f"{where} is {today!r}, and was {stored!r}"


def rates(model):
    return {name: module.p for name, module in model.named_modules() if hasattr(module, "p")}


@torch.no_grad()
def read_model(path):
    model, x = unpickle(path)
    values = {"training": model.training, "keys": list(model.state_dict()), "rates": rates(model)}
    values["eval"] = model.eval()(x.clone())
    with sd.sampling(model, seed=2**64 - 1, sample=2, first_example=1000):
        values["sampling"] = model(x.clone())
    for name, options in {"independent": {}, "shared": {"masks": "shared"}, "stratified": {"stratified": True}}.items():
        values[name] = sd.MonteCarlo(model, 4, seed=7, task="regression", **options).sample(x)
    return values


def read_predictor(path):
    predictor, x = unpickle(path)
    _, *names = inspect.signature(type(predictor)).parameters
    options = {name: repr(getattr(predictor, name)) for name in names if hasattr(predictor, name)}
    whole = predictor.predict(x.split(2), progress=False)
    return {"options": options, "call": predictor(x), "sample": predictor.sample(x), "predict": whole}


def read_prediction(path):
    prediction = sd.load_prediction(path) if path.is_dir() else unpickle(path)
    if isinstance(prediction, sd.Prediction) and prediction.entropy is None:
        return {"fields": prediction, "interval": prediction.interval(0.9, noise=0)}
    return {"fields": prediction}


def read_program(path):
    """The program itself says how it draws from torch's generator, so a manual seed fixes its masks."""
    program = torch.export.load(path)
    x = program.example_inputs[0][0].clone().requires_grad_()
    torch.manual_seed(3)
    y = program.module()(x)
    ops = {str(node.target) for node in program.graph.nodes if str(node.target).startswith("structdrop.")}
    return {"ops": sorted(ops), "output": y, "gradient": torch.autograd.grad(y.square().sum(), x)}


def read_export(path):
    program = torch.export.load(path)
    return program.module()(*program.example_inputs[0])


@torch.no_grad()
def read_sites(path):
    """What a new predictor draws at the sites of dropout functions."""
    model, x = unpickle(path)
    with sd.sampling(model, seed=5, sample=1, first_example=2, functional=True):
        plain_pass = model(x)
    return {"sampling": plain_pass, "sample": sd.MonteCarlo(model, 4, seed=7, functional=True).sample(x)}


def read_conformal(path):
    """The sets of a state and of a pickle. "aps" is given the generator that it drew from."""
    pickled, probs = unpickle(path / "pickle.pt")
    loaded = sd.Conformal()
    loaded.load_state_dict(read_json(path / "state.json"))
    return [
        {"level": fit.level, "method": fit.method, "threshold": fit.threshold, "classes": fit.classes}
        | {"sets": fit(probs, generator=torch.Generator().manual_seed(1))}
        for fit in (loaded, pickled)
    ]


def read_scheduler(path):
    """A state is for a model with the same layers, whatever their rates. A pickled scheduler comes with its model."""
    if path.stem == "state":
        model = torch.nn.Sequential(sd.Dropout(0.5), sd.DropBlock2d(0.5, 3))
        scheduler = sd.DropoutScheduler(model, 100)
        scheduler.load_state_dict(torch.load(path, weights_only=True))
    else:
        model, scheduler = unpickle(path)
    ramp = [rates(model)]
    for _ in range(4):
        scheduler.step()
        ramp.append(rates(model))
    return ramp


def read_scores(path):
    """The results of a state and of a pickled accumulator, before and after one more batch."""
    pickled, options, batch = unpickle(path / "pickle.pt")
    loaded = type(pickled)(**options).load_state_dict(torch.load(path / "state.pt", weights_only=True))
    return [[results(scores), results(scores.update(*batch))] for scores in (loaded, pickled)]


def results(scores):
    if isinstance(scores, sd.metrics.Scores):
        names = ["accuracy", "nll", "brier", "ece", "reliability", "calibration_decomposition", "bootstrap"]
    else:
        names = ["ambiguity_decomposition", "member_correlation", "member_curves"]
        if scores.member_curves().accuracy is not None:
            names += ["entropy", "mutual_information", "variation_ratio", "interrater_agreement"]
    return {"examples": scores.examples} | {name: getattr(scores, name)() for name in names}


READERS = {
    "models": read_model,
    "predictors": read_predictor,
    "predictions": read_prediction,
    "programs": read_program,
    "exports": read_export,
    "sites": read_sites,
    "conformal": read_conformal,
    "schedulers": read_scheduler,
    "scores": read_scores,
    "values": unpickle,
}


def read(path):
    return plain(READERS[path.parent.name](path))


def read_json(path):
    return json.loads(path.read_text())


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    return [header, *([*row[:2], *map(float, row[2:])] for row in rows)]
