"""Accumulators give one answer however the data is split among batches, objects, files and ranks."""

import dataclasses
import datetime
import io
import math
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import structdrop_fast as sd
from structdrop_fast.metrics import EnsembleScores, Scores, _inputs

KINDS = ["scores", "pixels", "classification", "regression"]
each_kind = pytest.mark.parametrize("kind", KINDS)


def filled(kind, *parts):
    generator = torch.Generator().manual_seed(0)
    members = torch.randn(4, 50, 3, generator=generator).softmax(2)
    labels = torch.randint(3, (50,), generator=generator)
    scores = Scores(keep_examples=True) if kind in ("scores", "pixels") else EnsembleScores(task=kind, orders=2)
    labels = labels[:, None].expand(50, 4) if kind == "pixels" else labels
    for part in parts:
        predictions = {
            "scores": members[0, part],
            "pixels": members[:, part].movedim(0, 2),
            "classification": members[:, part],
            "regression": members[:, part, 0],
        }
        scores.update(predictions[kind], labels[part])
    return scores


def results(scores):
    if isinstance(scores, Scores):
        found = [scores.reliability(), scores.calibration_decomposition(), *scores.bootstrap(resamples=5).values()]
    else:
        found = [scores.member_curves(), scores.member_correlation(), scores.ambiguity_decomposition()]
    numbers = [scores.examples, *map(dataclasses.astuple, found)]
    if isinstance(scores, EnsembleScores) and found[0].ece is not None:
        numbers += [scores.interrater_agreement(), scores.entropy(), scores.mutual_information()]
    return numbers


def assert_whole(kind, scores):
    torch.testing.assert_close(results(scores), results(filled(kind, slice(50))), rtol=0, atol=1e-12, equal_nan=True)


@each_kind
def test_batches_and_merging(kind):
    assert_whole(kind, filled(kind, slice(43, 50), slice(0), slice(43)))
    first = filled(kind, slice(20))
    assert_whole(kind, filled(kind).merge(first).merge(filled(kind)).merge(filled(kind, slice(20, 50))))
    assert first.examples == filled(kind, slice(20)).examples


@each_kind
def test_a_saved_state_resumes(kind):
    file = io.BytesIO()
    torch.save(filled(kind, slice(20)).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_whole(kind, filled(kind, slice(5)).load_state_dict(state).merge(filled(kind, slice(20, 50))))


def test_a_failed_update_changes_nothing(monkeypatch):
    scores = filled("scores", slice(50))
    monkeypatch.setattr(_inputs, "_CHUNK_VALUES", 3)
    with pytest.raises(ValueError, match="NaN"):
        scores.update([[1, 0, 0], [math.nan, 0, 0]], [0, 0])
    with pytest.raises(ValueError, match="3 classes as before, got 2"):
        scores.update([[0.5, 0.5]], [0])
    assert_whole("scores", scores)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="agree on bins, got 20 and 10"):
        Scores().merge(Scores(bins=10))
    with pytest.raises(TypeError, match="other must be a Scores, got EnsembleScores"):
        Scores().merge(EnsembleScores())
    with pytest.raises(ValueError, match=r"must come from Scores\.state_dict"):
        Scores().load_state_dict(EnsembleScores().state_dict())
    with pytest.raises(ValueError, match="version 3; this release reads up to 2"):
        Scores().load_state_dict({**Scores().state_dict(), "version": 3})
    with pytest.raises(ValueError, match="4 members as before, got 1"):
        filled("regression", slice(5)).update([[0.0]], [0.0])
    with pytest.raises(ValueError, match="keep_examples=True"):
        Scores().bootstrap()
    with pytest.raises(ValueError, match="interrater_agreement is for task='classification'"):
        filled("regression", slice(5)).interrater_agreement()


@each_kind
def test_all_reduce_without_a_group(kind):
    assert_whole(kind, filled(kind, slice(50)).all_reduce())


@pytest.mark.skipif(not dist.is_available(), reason="torch has no distributed package")
def test_all_reduce_on_two_ranks(tmp_path):
    subprocess.run([sys.executable, __file__, str(tmp_path / "store")], check=True, timeout=180)


def run_rank(rank, store):
    assert not {"matplotlib", "sklearn", "torchvision"} & sys.modules.keys()
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), rank=rank, world_size=2)
    for kind in KINDS:
        assert_whole(kind, filled(kind, slice(rank, 50, 2)).all_reduce())
        assert_whole(kind, filled(kind, slice(50 * rank)).all_reduce())
    with pytest.raises(ValueError, match="agree on bins"):
        Scores(bins=10 + rank).all_reduce()
    check_ensemble_and_acquisition(rank)  # here, since starting ranks is slow
    dist.destroy_process_group()


def check_ensemble_and_acquisition(rank):
    torch.manual_seed(0)
    ensemble, pool = sd.DeepEnsemble([torch.nn.Linear(3, 4) for _ in range(3)]), torch.randn(4, 3).repeat(5, 1)
    torch.testing.assert_close(ensemble.predict(pool.split(4), progress=False).mean, ensemble(pool).mean)
    options = {"exclude": [2], "batch_size": 4, "progress": False}
    assert sd.acquire(ensemble, pool, 7, **options).equal(sd.acquire(ensemble, pool, 7, shard=False, **options))
    torch.manual_seed(rank)
    chosen = sd.acquire(ensemble, torch.utils.data.DataLoader(pool, 4), 7, score="random")
    torch.manual_seed(0)
    assert chosen.equal(sd.acquire(ensemble, pool, 7, score="random", shard=False))


if __name__ == "__main__":
    # Forked from a fresh process, so that torch is imported once and has started no threads.
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), nprocs=2, start_method="fork")
