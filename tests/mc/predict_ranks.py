"""One of two gloo ranks: `python predict_ranks.py RANK FOLDER` runs each case, and writes their failures as JSON.

The cases share one process group, so each also shows that the one before left the ranks in step.
"""

import datetime
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

import structdrop_fast as sd
from structdrop_fast.mc import load_prediction
from structdrop_fast.mc._dataset import stores as _stores

X = torch.randn(11, 3, generator=torch.Generator().manual_seed(0))
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def sampler(model=None, **options):
    return sd.MonteCarlo(model or sd.Dropout(), 4, **{"seed": 0, "task": "regression", **options})


def assert_same(actual, expected):
    torch.testing.assert_close(vars(actual), vars(expected), rtol=0, atol=0)


def fails_on(rank, culprit, kind, message):
    return pytest.raises(
        kind if rank == culprit else RuntimeError, match=message if rank == culprit else f"rank {culprit} .*{message}"
    )


class Counted(Dataset):
    def __init__(self, broken=None):
        self.read, self.broken = [], broken

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        if index == self.broken:
            raise OSError("unreadable example")
        self.read.append(index)
        return X[index], index


@case
def each_rank_loads_only_its_own_batches(rank, folder):
    for batch_size in (1, 2, 4, 11):
        data = Counted()
        assert_same(sampler().predict(DataLoader(data, batch_size)), sampler()(X))
        assert data.read == [index for index in range(11) if index // batch_size % 2 == rank]


@case
def workers_and_custom_batches(rank, folder):
    order = [[0], [1, 2, 4], [], [5, 9], [10]]
    loader = DataLoader(range(11), batch_sampler=order, collate_fn=X.__getitem__, num_workers=1)
    assert_same(sampler().predict(loader), sampler()(X[[0, 1, 2, 4, 5, 9, 10]]))


@case
def any_iterable(rank, folder):
    for sizes in ([11], [1, 7, 3]):
        assert_same(sampler().predict(iter(X.split(sizes))), sampler()(X))
    with pytest.raises(ValueError, match="no examples"):
        sampler().predict([])


@case
def a_drawn_seed_is_that_of_rank_0(rank, folder):
    torch.manual_seed(0)
    expected = sampler(seed=None)(X)
    torch.manual_seed(rank)
    assert_same(sampler(seed=None).predict(DataLoader(X, 2)), expected)


@case
def examples_stop_as_in_one_process(rank, folder):
    mc = sd.MonteCarlo(sd.Dropout(), 250, seed=0, task="regression", tolerance=0.1)
    assert len(mc(X).samples.unique()) > 2
    torch.testing.assert_close(vars(mc.predict(DataLoader(X, 3))), vars(mc(X)))
    with pytest.raises(ValueError, match="agree on tolerance"):
        sampler(tolerance=1 + rank).predict([X])


@case
def class_axis_and_outputs(rank, folder):
    mc = sampler(nn.Sequential(sd.Dropout(), nn.Softmax(-1)), task="classification", outputs="probabilities")
    mc.class_axis, x = -1, torch.stack([X, -X], 1)
    torch.testing.assert_close(vars(mc.predict(x.split(4))), vars(mc(x)))
    with pytest.raises(ValueError, match="agree on class_axis"):
        sampler(class_axis=1 - 2 * rank).predict([X])


@case
def a_distributed_sampler_is_undone(rank, folder):
    for options in ({}, {"shuffle": False, "drop_last": True}):
        assert_same(sampler().predict(DataLoader(X, 4, sampler=DistributedSampler(X, **options))), sampler()(X))
    batches = BatchSampler(DistributedSampler(X), 4, False)
    assert_same(sampler().predict(DataLoader(X, None, sampler=batches)), sampler()(X))
    with pytest.raises(ValueError, match="cannot undo"):
        sampler().predict(DataLoader(X, 4, sampler=type("Own", (DistributedSampler,), {})(X)))


@case
def sharding_can_be_off(rank, folder):
    if rank == 1:
        indices = DistributedSampler(X, shuffle=False)
        result = sampler().predict(DataLoader(X, 4, sampler=indices), shard=False)
        assert_same(result, sampler()(X[list(indices)]))


@case
def distributed_data_parallel(rank, folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(3), sd.Dropout(), nn.Linear(3, 2))
    mc = sampler(nn.parallel.DistributedDataParallel(model), task="classification")
    assert_same(mc.predict(DataLoader(X, 4)), sampler(model, task="classification").predict(X.split(4), shard=False))
    if rank == 0:
        assert mc(X).mean.shape == (11, 2)


@case
def all_ranks_predict_with_one_model(rank, folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(3), sd.Dropout(), nn.Linear(3, 2))
    for predictor in (sampler(model, task="classification"), sd.DeepEnsemble([model, model])):
        model[0].running_mean.zero_()
        expected = predictor.predict(X.split(4), shard=False)
        model[0].running_mean += rank
        own = predictor(X)
        assert_same(predictor.predict(DataLoader(X, 4)), expected)
        with fails_on(rank, 0, ZeroDivisionError, "division"):
            predictor.predict([X], callback=lambda *_: 1 / 0)
        assert_same(predictor(X), own)
        assert model[0].running_mean.tolist() == [rank] * 3
    model[2].bias.data += rank
    with pytest.raises(ValueError, match=r"2\.bias differs between ranks 0 and 1"):
        sampler(model).predict([X])
    with pytest.raises(ValueError, match=r"0\.p differs"):
        sampler(nn.Sequential(nn.Dropout(0.1 + rank / 2))).predict([X])


@case
def callback_and_directory(rank, folder):
    firsts = []
    sampler().predict(DataLoader(X, 4), directory=folder / "results", callback=lambda p, b, first: firsts.append(first))
    assert firsts == [[0, 8], [4]][rank]
    assert_same(load_prediction(folder / "results"), sampler()(X))
    with fails_on(rank, 0, FileExistsError, "exists"):
        sampler().predict([X], directory=folder / "results")


@case
def ranks_that_disagree_are_refused(rank, folder):
    loaders = [
        X[rank : rank + 10].split(2),
        X.split(2)[: 4 + rank],
        DataLoader(X, 2 + rank),
        DataLoader(X, 2, sampler=range(rank, 10 + rank)),
    ]
    for loader in loaders:
        with pytest.raises(ValueError, match="loaders differ"):
            sampler().predict(loader)
    with pytest.raises(ValueError, match="agree on seed"):
        sampler(seed=rank).predict([X])
    with pytest.raises(ValueError, match="where results go"):
        sampler().predict([X], callback=print if rank else None)
    with pytest.raises(ValueError, match="3 rows of 4"):
        sampler().predict(DataLoader(X, 4, collate_fn=lambda rows: torch.stack(rows[1:])))


@case
def acquisition_equals_one_process(rank, folder):
    mc, x = sampler(task="classification"), torch.cat([X[:9], X[2:4]])
    for score in ("bald", "power_bald", "batch_bald", "variance"):
        for batch_size in (2, 11):  # the second leaves rank 1 with nothing
            options = {"score": score, "exclude": [3], "batch_size": batch_size, "progress": False}
            assert sd.acquire(mc, x, 10, **options).equal(sd.acquire(mc, x, 10, shard=False, **options))
        chosen = [None, None]
        dist.all_gather_object(chosen, sd.acquire(sampler(task="classification", seed=None), X, 9, **options))
        assert chosen[0].equal(chosen[1])


@case
def a_failure_reaches_every_rank(rank, folder):
    with fails_on(rank, 1, OSError, "unreadable"):
        sampler().predict(DataLoader(Counted(broken=6), 2), directory=folder / "failed")
    with fails_on(rank, 0, ZeroDivisionError, "division"):
        sampler().predict(DataLoader(X, 4), callback=lambda p, b, first: 1 / (8 - first))
    with fails_on(rank, 1, ValueError, "shuffles"):
        sampler().predict(DataLoader(X, 4, shuffle=rank == 1))
    with pytest.MonkeyPatch.context() as patch:
        for method in ("finish", "_write"):
            patch.setattr(_stores.DiskStore, method, lambda *_: (folder / "absent").read_bytes())
            with fails_on(rank, 0, FileNotFoundError, "absent"):
                sampler().predict(DataLoader(X, 4), directory=folder / "failed")
    dist.barrier()
    assert not list(folder.glob("failed*"))


@case
def ranks_share_the_windows_of_one_input(rank, folder):
    x, mc, numbers = X[None, None], sampler(), []
    expected = mc.tiled(x, (4, 3), shard=False, progress=False)
    mc._reduce = lambda *arguments, reduce=mc._reduce: numbers.append(arguments[2]) or reduce(*arguments)
    assert_same(mc.tiled(x, (4, 3), progress=False), expected)
    assert numbers == [rank, rank + 2]
    assert mc.tiled(x, (4, 3), directory=folder / "maps", progress=False) is None
    assert_same(load_prediction(folder / "maps"), expected)
    assert_same(mc.tiled(x, 12, progress=False), mc.tiled(x, 12, shard=False, progress=False))  # rank 1 has none
    torch.manual_seed(0)
    crops = sampler(nn.Sequential(nn.Conv2d(1, 2, 3), sd.Dropout()))
    for tile in (6, 14):
        assert_same(crops.tiled(x, tile, progress=False), crops.tiled(x, tile, crop=1, shard=False, progress=False))
    with pytest.raises(ValueError, match="inputs differ"):
        mc.tiled(x + rank, 4, progress=False)
    with pytest.raises(ValueError, match="agree on tile"):
        mc.tiled(x, 4 + rank, progress=False)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    failures = dict.fromkeys(CASES)
    for name, function in CASES.items():
        try:
            function(rank, folder)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()
