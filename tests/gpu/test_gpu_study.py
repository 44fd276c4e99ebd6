"""The metrics, ensembles, acquisition and commands on a GPU, against the CPU."""

import copy
import csv
import json

import numpy as np
import pytest
import torch
from gpu_cases import DEVICE, SAMPLES, images, needs_device, network

import structdrop_fast as sd

pytestmark = needs_device


def test_metrics_take_tensors_on_the_device():
    logits, labels = 3 * torch.randn(4, 200, 5), torch.randint(5, (200,))
    members = logits.softmax(2)
    for measure, values in (
        (sd.metrics.ece, members[0]),
        (sd.metrics.nll, members[0]),
        (sd.metrics.interrater_agreement, members),
        (sd.metrics.fit_temperature, logits[0] + 3 * torch.eye(5)[labels]),
    ):
        assert measure(values.to(DEVICE), labels.to(DEVICE)) == pytest.approx(measure(values, labels))


@pytest.mark.usefixtures("backend")
def test_ensembles_and_acquisition_score_a_pool_on_the_host():
    models, pool = [network(), network()], images(12, device="cpu")
    with sd.use_backend("reference"):
        on_host = [copy.deepcopy(model).cpu() for model in models]
        expected = [sd.DeepEnsemble(on_host)(pool).entropy, sd.MonteCarlo(on_host[0], SAMPLES, seed=0)(pool).entropy]
    predictors = [sd.DeepEnsemble(models), sd.MonteCarlo(models[0], SAMPLES, seed=0)]
    for predictor, entropy in zip(predictors, expected, strict=True):
        chosen = sd.acquire(predictor, pool, 3, score="entropy", batch_size=5, progress=False)
        torch.testing.assert_close(entropy[chosen], entropy.topk(3).values)


def test_the_commands_train_repeatably_and_predict_as_on_the_cpu(tmp_path, monkeypatch):
    pytest.importorskip("PIL")
    pytest.importorskip("matplotlib")
    from structdrop_fast.study._cli import main

    def run(*argv, device=DEVICE):
        assert main([*map(str, argv), "--device", str(device)]) == 0

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)  # to restore it
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    data = tmp_path / "data.npz"
    np.savez(data, images=np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8), labels=np.arange(40) % 3)
    recipe = ("--data", data, "--width", 8, "--epochs", 1, "--batch-size", 12)
    for name in ("first", "second"):
        run("train", *recipe, "--out", tmp_path / name)
    first, second = (torch.load(tmp_path / name / "model.pt")["state_dict"] for name in ("first", "second"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    scores, entropies = [], []
    for name, device in (("device", DEVICE), ("host", "cpu")):
        out, flags = tmp_path / name, ("--samples", SAMPLES, "--out")
        run("evaluate", tmp_path / "first", "--data", data, *flags, out, device=device)
        run("predict", tmp_path / "first", data, *flags, out / "rows.csv", device=device)
        scores.append([row["nll"]["value"] for row in json.loads((out / "results.json").read_text())["methods"]])
        entropies.append([float(row["entropy"]) for row in csv.DictReader((out / "rows.csv").read_text().splitlines())])
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert entropies[0] == pytest.approx(entropies[1], abs=1e-4)

    labels = ("--initial-labels", 6, "--acquire", 4, "--final-labels", 10, "--repeats", 1, "--acquisitions", "bald")
    run("active", *recipe, *labels, "--samples", SAMPLES, "--out", tmp_path / "active")
    acquired = json.loads((tmp_path / "active/repeat-1/start/6.json").read_text())["acquired"]["bald"]
    assert len(set(acquired)) == 4
