"""`structdrop study`, `evaluate` and `active`."""

import dataclasses
import json
import shutil
import signal

import numpy as np
import pytest
import torch
from study.command_runs import CLASSES, TINY, colours, contents, refusal, run, save_colours, shallow, start, wait

import structdrop_fast as sd
from structdrop_fast.study import _cli
from structdrop_fast.study.commands import _study
from structdrop_fast.study.data import _splits
from structdrop_fast.study.report import _measures
from structdrop_fast.study.training import _checkpoint, _loop

KINDS = ["element", "block", "channel", "layer"]


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def row(results, section, method):
    (found,) = (entry for entry in results[section] if entry["method"] == method)
    return found


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    images, labels = colours(36)
    labels[::4] = (labels[::4] + 1) % 3  # with no mistakes there is no best temperature
    np.savez(folder / "train.npz", images=images, labels=labels, classes=CLASSES)
    save_colours(folder / "test.npz", 20, seed=1)
    np.savez(folder / "grey.npz", images=colours(7)[0][..., 0])
    return folder


@pytest.fixture(scope="module")
def data(files):
    return ("--data", files / "train.npz", "--test-data", files / "test.npz")


@pytest.fixture(scope="module")
def recipe(data):
    return (*data, *TINY, "--epochs", 2, "--validation-size", 12)


@pytest.fixture(scope="module")
def study(files, recipe):
    return ("study", *recipe, "--samples", 6, "--ensemble-size", 2, "--unfamiliar", files / "grey.npz")


@pytest.fixture(scope="module")
def studied(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    assert run(*study, "--out", folder) == 0
    return folder


def test_the_measures_are_those_of_the_checkpoints(studied, files):
    options = {"test_size": None, "validation_size": 12, "image_size": None, "unfamiliar": str(files / "grey.npz")}
    data = _splits.load(str(files / "train.npz"), test_data=str(files / "test.npz"), **options)
    with shallow():
        names = ("deterministic-1", "deterministic-2", "channel-0.1")
        checkpoints = [_checkpoint.load(studied / "networks" / name) for name in names]
        first, second, channel = (checkpoint.model().requires_grad_(False) for checkpoint in checkpoints)
    validation, test, grey = (
        checkpoints[0].preprocess(x.pixels) for x in (data.validation, data.test, data.unfamiliar)
    )
    mc, labels = sd.MonteCarlo(channel, 6, seed=0), data.test.labels
    members = mc.sample(test).softmax(2)
    results = results_in(studied)
    temperature = row(results, "methods", "temperature")["temperature"]
    assert temperature == pytest.approx(sd.metrics.fit_temperature(first(validation), data.validation.labels))
    assert not torch.equal(first(test), second(test))
    predictions = {
        "deterministic": first(test).softmax(1),
        "temperature": (first(test) / temperature).softmax(1),
        "channel": members.mean(0),
        "ensemble": (first(test).softmax(1) + second(test).softmax(1)) / 2,
    }
    for method, probs in predictions.items():
        found = row(results, "methods", method)
        for name in ("accuracy", "nll", "brier", "ece"):
            assert found[name]["value"] == pytest.approx(getattr(sd.metrics, name)(probs, labels), abs=1e-5)
        assert found["nll"]["standard_error"] > 0
        assert sum(entry["count"] for entry in found["reliability"]) == 20
        parts = dataclasses.asdict(sd.metrics.calibration_decomposition(probs, labels))
        assert found["calibration"] == pytest.approx(parts, abs=1e-5)
    found, law = row(results, "ambiguity", "channel"), sd.metrics.member_correlation(members, labels)
    assert (found["member_error"], found["floor"]) == pytest.approx((law.member_error, law.floor))
    assert found["member_error"] - found["ambiguity"] == pytest.approx(sd.metrics.brier(members.mean(0), labels))
    assert found["enough_members"] == law.members_for(1.01 * law.floor)
    assert row(results, "agreement", "channel")["kappa"] == sd.metrics.interrater_agreement(members[:5], labels)
    assert row(results, "against_members", "channel")["ece"][5] == pytest.approx(
        sd.metrics.ece(members.mean(0), labels)
    )
    assert row(results, "unfamiliar", "channel")["unfamiliar_entropy"] == pytest.approx(mc(grey).entropy.mean().item())
    assert [entry["method"] for entry in results["methods"]] == ["deterministic", "temperature", *KINDS, "ensemble"]
    assert "Unfamiliar inputs" in (studied / "report.html").read_text()


def test_killed_and_then_shared_by_two_processes_it_gives_the_same_bits(study, recipe, studied, tmp_path):
    assert run("train", *recipe, "--dropout", "none", "--seed", 1, "--out", tmp_path / "networks/deterministic-2") == 0
    assert wait(start(*study, "--out", tmp_path, die_at=11)) == [-signal.SIGKILL]  # amid the first predictions
    assert wait(start(*study, "--out", tmp_path), start(*study, "--out", tmp_path)) == [0, 0]
    assert contents(tmp_path) == contents(studied)


def test_agreement_is_at_the_common_rate_whatever_the_grid(study, studied, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("structdrop_fast.study.commands._study.KINDS", ["channel"])
    monkeypatch.setattr("structdrop_fast.study.report._publish.write_report", lambda *_: None)
    shutil.copytree(studied / "networks", tmp_path / "networks")
    assert run(*study, "--out", tmp_path, "--p", 0.3) == 0
    assert "channel-0.1" not in capsys.readouterr().err
    results = results_in(tmp_path)
    assert (row(results, "methods", "channel")["p"], row(results, "against_p", "channel")["p"]) == (0.3, [0.3])
    assert row(results, "agreement", "channel") == row(results_in(studied), "agreement", "channel")


@pytest.mark.filterwarnings("always::UserWarning")
def test_a_rate_that_diverges_is_left_out_of_the_search(study, studied, tmp_path, monkeypatch, capsys):
    fit = _loop.fit

    def explode(job, *args, **options):
        recipe = dataclasses.replace(job.recipe, learning_rate=1e30)
        return fit(dataclasses.replace(job, recipe=recipe), *args, **options)

    monkeypatch.setattr(_loop, "fit", explode)
    monkeypatch.setattr("structdrop_fast.study.commands._study.KINDS", ["channel"])
    for name in ("some", "all"):
        shutil.copytree(studied / "networks", tmp_path / name / "networks")
    assert run(*study, "--out", tmp_path / "some", "--p", 0.1, 0.3) == 0
    assert "warning: channel-0.3 diverged" in capsys.readouterr().err
    results = results_in(tmp_path / "some")
    assert results["diverged"] == ["channel-0.3"]
    assert results["against_p"] == [row(results_in(studied), "against_p", "channel")]
    assert "left out: channel-0.3." in (tmp_path / "some/report.html").read_text()

    assert run(*study, "--out", tmp_path / "all", "--p", 0.3) == 1
    assert "error: channel dropout diverged at every rate" in capsys.readouterr().err
    for name in ("deterministic-2", "channel-0.1"):
        shutil.rmtree(tmp_path / "some/networks" / name)
        assert run(*study, "--out", tmp_path / "some", "--p", 0.1, 0.3) == 1
        assert f"error: {name} diverged in epoch 1" in capsys.readouterr().err


def test_the_rate_is_chosen_on_validation_alone():
    labels = torch.zeros(2, dtype=torch.int64)

    def means(validation, test):
        return {name: torch.tensor([[p, 1 - p]] * 2) for name, p in (("validation", validation), ("test", test))}

    measures = _measures.Measures(validation=labels, test=labels)
    assert measures.add_search("block", {0.3: means(0.0, 0.9), 0.1: means(0.6, 0.8), 0.2: means(0.7, 0.1)}) == 0.2
    assert measures.results["against_p"][0]["validation_nll"][2] is None


def test_risk_curves_end_at_the_error_rate(studied):
    results = results_in(studied)
    for method, curve in zip(results["methods"], results["risk_coverage"], strict=True):
        assert (curve["method"], curve["coverage"][-1]) == (method["method"], 1)
        assert curve["risk"][-1] == pytest.approx(1 - method["accuracy"]["value"])
        assert curve["area"] == pytest.approx(np.mean(curve["risk"]))  # under 100 images, each has its point


def test_studies_with_different_seeds_share_no_member(study):
    arguments = [_cli._parser().parse_args([*map(str, study), "--out", "unused", "--seed", seed]) for seed in "01"]
    seeds = [[network.job.seed for network in _study._Study(args).ensemble] for args in arguments]
    assert seeds == [[0, 1], [1000, 1001]]


def test_a_study_refuses_other_settings_and_torchrun(study, studied, tmp_path, capsys, monkeypatch):
    assert "p (0.1 there, 0.1 0.2 now)" in refusal(capsys, *study, "--out", studied, "--p", 0.2, 0.1)
    assert "copy networks/ there" in refusal(capsys, *study, "--out", studied, "--samples", 7)
    assert "precision (none there, fast now)" in refusal(capsys, *study, "--out", studied, "--precision", "fast")
    assert "is the training data" in refusal(capsys, *study, "--out", tmp_path, "--test-data", study[2])
    shutil.copytree(studied / "networks/layer-0.1", tmp_path / "networks/layer-0.1")
    assert "layer-0.1 was made with other" in refusal(capsys, *study, "--out", tmp_path, "--epochs", 3)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for command in (study, ("active",)):
        assert "does not run under torchrun" in refusal(capsys, *command, "--out", tmp_path)


def test_evaluate_repeats_the_studys_figures(studied, data, files, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("structdrop_fast.study.report._publish.write_report", lambda *_: None)
    networks, flags = studied / "networks", ("--samples", 6, "--device", "cpu")
    assert run("evaluate", networks / "block-0.1", *data[2:], *flags, "--out", tmp_path / "one") == 0
    assert run("evaluate", *sorted(networks.glob("det*/model.pt")), *data, *flags, "--out", tmp_path / "two") == 0
    one, two, whole = results_in(tmp_path / "one"), results_in(tmp_path / "two"), results_in(studied)
    assert [entry["method"] for entry in one["methods"]] == ["one pass", "block"]
    assert one["methods"][1] == row(whole, "methods", "block")
    assert two["methods"] == [row(whole, "methods", name) for name in ("deterministic", "temperature", "ensemble")]

    evaluate = ("evaluate", networks / "block-0.1")
    assert "is a study; name one of its networks" in refusal(capsys, "evaluate", studied, *data)
    assert "--test-data is needed" in refusal(capsys, *evaluate)
    assert "no test images were held out" in refusal(capsys, *evaluate, *data[:2])
    assert "not trained on this split" in refusal(capsys, *evaluate, "--data", files / "test.npz")
    assert "belongs to structdrop study" in refusal(capsys, *evaluate, *data, "--out", studied)


@pytest.mark.filterwarnings("always::UserWarning")
def test_evaluate_warns_of_members_with_one_seed(studied, files, capsys):
    first, second = (studied / "networks" / f"deterministic-{number}" for number in (1, 2))
    assert run("evaluate", first, second, "--test-data", files / "test.npz", "--device", "cpu") == 0
    assert "warning" not in capsys.readouterr().err
    assert run("evaluate", first, first, "--test-data", files / "test.npz", "--device", "cpu") == 0
    assert "were trained from the same seed" in capsys.readouterr().err


@pytest.fixture(scope="module")
def active(data):
    labels = ("--initial-labels", 6, "--acquire", 4, "--final-labels", 12)
    return ("active", *data, *TINY, "--epochs", 1, "--samples", 3, *labels)


def test_active_labels_what_scores_highest_and_resumes(active, studied, files, tmp_path, monkeypatch):
    flags = ("--acquisitions", "bald", "random", "--repeats", 1)
    fit, rounds = _loop.fit, []
    monkeypatch.setattr(_loop, "fit", lambda job, *a, **k: rounds.append((job, fit(job, *a, **k))) or rounds[-1][1])
    study = shutil.copytree(studied, tmp_path / "study")
    assert run(*active, *flags, "--out", tmp_path / "whole", "--study", study) == 0
    sets = [{image.numpy().tobytes() for image in job.train.pixels} for job, _ in rounds]
    assert [len(images) for images in sets] == [6, 10, 12, 10, 12]
    assert sets[0] < sets[1] < sets[2]
    assert sets[0] < sets[3] < sets[4]

    job, checkpoint = rounds[0]
    pool = _splits.load(str(files / "train.npz"), test_data=None, test_size=0, validation_size=0, image_size=None).train
    rest = torch.stack([image for image in pool.pixels if image.numpy().tobytes() not in sets[0]])
    with shallow():
        scores = sd.MonteCarlo(checkpoint.model(), 3, seed=job.seed)(checkpoint.preprocess(rest)).mutual_information
    assert sets[1] - sets[0] == {image.numpy().tobytes() for image in rest[scores.topk(4).indices]}

    (results,) = results_in(tmp_path / "whole")["active"]
    assert [(c["acquisition"], c["labels"]) for c in results["curves"]] == [(n, [6, 10, 12]) for n in flags[1:3]]
    assert results_in(study) == results_in(studied) | {"active": [results]}
    assert "Labels acquired" in (study / "report.html").read_text()

    assert wait(start(*active, *flags, "--out", tmp_path / "killed", die_at=8)) == [-signal.SIGKILL]
    assert run(*active, *flags, "--out", tmp_path / "killed") == 0
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")


def test_active_takes_the_scores_for_batches(active, tmp_path, monkeypatch):
    monkeypatch.setattr("structdrop_fast.study.report._publish.write_report", lambda *_: None)
    names = ["power_bald", "batch_bald"]
    assert run(*active, "--final-labels", 10, "--acquisitions", *names, "--repeats", 1, "--out", tmp_path / "out") == 0
    assert [curve["acquisition"] for curve in results_in(tmp_path / "out")["active"][0]["curves"]] == names


@pytest.mark.filterwarnings("always::UserWarning")
def test_active_adds_repeats_and_kinds_of_dropout(active, studied, files, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("structdrop_fast.study.report._publish.write_report", lambda *_: None)
    fit, jobs = _loop.fit, []
    monkeypatch.setattr(_loop, "fit", lambda job, *a, **k: jobs.append(job) or fit(job, *a, **k))
    study = shutil.copytree(studied, tmp_path / "study")
    flags = (*active, "--final-labels", 10, "--acquisitions", "entropy", "--study", study)
    for repeats in (1, 2):
        assert run(*flags, "--repeats", repeats, "--out", tmp_path / "channel") == 0
    assert [len(job.train) for job in jobs] == [6, 10, 6, 10]
    assert len({job.seed for job in jobs}) == 4
    assert not torch.equal(jobs[0].train.pixels, jobs[2].train.pixels)
    assert "warning" not in capsys.readouterr().err
    assert "raise --repeats" in refusal(capsys, *flags, "--repeats", 1, "--out", tmp_path / "channel")

    other = ("--dropout", "element", "--test-data", save_colours(tmp_path / "other.npz", 6, seed=2))
    assert run(*flags, *other, "--repeats", 1, "--out", tmp_path / "element") == 0
    assert "has other test images" in capsys.readouterr().err
    runs = results_in(study)["active"]
    assert [(r["settings"]["dropout"], len(r["curves"][0]["accuracy"])) for r in runs] == [
        ("channel", 2),
        ("element", 1),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--final-labels", 37), "more than the pool's 36"),
        (("--initial-labels", 12), "must be above"),
        (("--study", "absent"), "absent is not"),
    ],
)
def test_active_refuses_before_it_trains(flags, message, active, tmp_path, capsys):
    assert message in refusal(capsys, *active, "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()
