"""`MonteCarlo.predict` in one process: batches, callbacks and the disk format."""

import json
import os
import weakref

import numpy
import pytest
import torch
from support import assert_same
from test_tasks import Mixed
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler, TensorDataset

from structdrop_fast import Dropout, MonteCarlo, acquire
from structdrop_fast.mc import load_prediction
from structdrop_fast.mc._dataset import stores as _stores


@pytest.fixture
def x():
    return torch.randn(11, 3)


def sampler(model=None, **options):
    """Its results are exact, so they can be compared bit for bit between batch sizes."""
    return MonteCarlo(Dropout() if model is None else model, 4, **{"seed": 0, "task": "regression", **options})


class Stream(IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return iter(self.x)


@pytest.mark.parametrize("batch_size", [1, 4, 20])
def test_the_batch_size_does_not_show(batch_size):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), Dropout(), nn.Conv2d(8, 4, 1))
    mc, x = MonteCarlo(model, 5, seed=1, task="segmentation"), torch.randn(11, 3, 6, 7)
    result = mc.predict(DataLoader(TensorDataset(x, torch.arange(11)), batch_size))
    torch.testing.assert_close(vars(result), vars(mc(x)))


def test_without_a_seed_a_call_draws_one(x):
    mc = sampler(seed=None)
    torch.manual_seed(1)
    first, second = mc.predict(x.split(2)), mc.predict(x.split(2))
    torch.manual_seed(1)
    assert_same(vars(mc(x)), vars(first))
    assert not torch.equal(first.mean, second.mean)
    assert mc.seed is None


@pytest.mark.parametrize(
    ("batch", "inputs"),
    [
        (lambda x: x, None),
        (lambda x: x.numpy(), None),
        (lambda x: (x, ["name"] * len(x)), None),
        (lambda x: {"image": x, "label": -x}, None),
        (lambda x: {"scan": x}, None),
        (lambda x: {"scan": x, "image": -x}, "scan"),
        (lambda x: [-x, x], 1),
        (lambda x: {"a": [-x]}, lambda batch: -batch["a"][0]),
    ],
)
def test_the_input_is_found(x, batch, inputs):
    assert_same(vars(sampler().predict(map(batch, x.split(4)), inputs=inputs)), vars(sampler()(x)))


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = Dropout()

    def forward(self, left, right, scale=1.0):
        return (self.drop(left) - right) * scale


@pytest.mark.parametrize(
    ("batch", "inputs"),
    [
        (lambda x: (x, 2 * x, 3 * x), None),
        (lambda x: {"right": 2 * x, "label": 3 * x, "left": x}, None),
        (lambda x: x, lambda x: (x, 2 * x)),
        (lambda x: x, lambda x: {"left": x, "right": 2 * x}),
    ],
)
def test_several_inputs(x, batch, inputs):
    mc = sampler(Two())
    assert_same(vars(mc.predict(map(batch, x.split(4)), inputs=inputs)), vars(mc(x, 2 * x)))


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_the_signature_is_read_through_wrappers(x, wrap):
    assert_same(vars(sampler(wrap(Two())).predict([(x, 2 * x, None)])), vars(sampler(Two())(x, 2 * x)))


def test_streams_and_empty_batches(x):
    for loader in (DataLoader(Stream(x), 4), [x[:0], x[:5], x[:0], x[5:]]):
        assert_same(vars(sampler().predict(loader)), vars(sampler()(x)))


def test_inputs_move_to_the_device_of_the_model(x, monkeypatch):
    mc, devices = sampler(nn.Linear(3, 3, device="meta")), []
    monkeypatch.setattr(mc, "_reduce", lambda inputs, *_: devices.append(inputs[0][0].device.type))
    mc.predict(x.split(6), callback=lambda *_: None)
    assert devices == ["meta", "meta"]


def test_the_progress_bar(x, capsys):
    sampler().predict(x.split(4))
    assert "3/3" in capsys.readouterr().err
    sampler().predict(x.split(4), progress=False)
    assert capsys.readouterr() == ("", "")


def test_a_callback_gets_each_batch_and_nothing_is_held(x):
    expected, firsts, earlier = sampler()(x), [], []

    def callback(prediction, batch, first):
        assert_same(prediction.mean, expected.mean[batch[1]])
        assert all(reference() is None for reference in earlier)
        earlier.extend(map(weakref.ref, (prediction.mean, batch[0])))
        firsts.append(first)

    assert sampler().predict(DataLoader(TensorDataset(x, torch.arange(11)), 4), callback=callback) is None
    assert firsts == [0, 4, 8]


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (lambda x: x, {}, "split"),
        (TensorDataset, {}, "DataLoader .*TensorDataset"),
        (lambda x: [], {}, "no examples"),
        (lambda x: DataLoader(x, shuffle=True), {}, "shuffles"),
        (lambda x: DataLoader(x, batch_sampler=BatchSampler(RandomSampler(x), 2, False)), {}, "shuffles"),
        (lambda x: DataLoader(x, num_workers=2, in_order=False), {}, "in_order"),
        (lambda x: [{"a": x, "b": x}], {}, r"\['a', 'b'\].*inputs="),
        (lambda x: [{"a": x}], {"inputs": "b"}, r"inputs='b' .*\['a'\]"),
        (lambda x: [x], {"inputs": 0}, "one tensor"),
        (lambda x: [x], {"inputs": 0.5}, "inputs .*0.5"),
        (lambda x: [("name", x)], {}, "no tensor .*str"),
        (lambda x: [x], {"callback": 3}, "callback .*3"),
        (lambda x: [x], {"directory": 3}, "directory .*3"),
        (lambda x: [x, x[:, :2, None]], {}, r"example 11 on .*\(2, 1\).*\(3,\)"),
    ],
)
def test_bad_input(x, loader, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sampler().predict(loader(x), **options)


def test_an_output_without_a_batch_axis(x):
    with pytest.raises(ValueError, match=r"11 examples .*\(33,\)"):
        sampler(nn.Sequential(Dropout(), nn.Flatten(0))).predict([x])


def test_ranks_without_a_process_group_are_told(x, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="init_process_group"):
        sampler().predict([x])


class OwnLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


class OwnBatches(BatchSampler):
    pass


def test_drop_last_loses_no_example(x):
    batches = BatchSampler(range(11), 4, drop_last=True)
    loaders = [kind(data, 4, drop_last=True) for kind in (DataLoader, OwnLoader) for data in (x, Stream(x))]
    for loader in (*loaders, DataLoader(x, batch_sampler=batches), DataLoader(x, None, sampler=batches)):
        with pytest.warns(UserWarning, match="drop_last=True is ignored"):
            assert_same(vars(sampler().predict(loader)), vars(sampler()(x)))
        assert len(list(loader)) == 2
    with pytest.raises(ValueError, match=r"OwnBatches .* drop_last=False"):
        sampler().predict(DataLoader(x, batch_sampler=OwnBatches(range(11), 4, drop_last=True)))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "loader",
    [
        lambda x, order: DataLoader(x, sampler=order),
        lambda x, order: DataLoader(x, 4, sampler=iter(order)),
        lambda x, order: DataLoader(x, 4, sampler=torch.tensor(order)),
        lambda x, order: DataLoader(x, batch_sampler=numpy.array_split(order, 3)),
        lambda x, order: DataLoader(x, None, sampler=BatchSampler(order, 4, False)),
        lambda x, order: OwnLoader(x, 4, sampler=order),
    ],
)
def test_any_sampler_that_shuffles_is_refused(x, loader):
    order = [0, 1, 2, 3, 8, 9, 10, 4, 5, 6, 7]
    for shard in (True, False):
        with pytest.raises(ValueError, match=r"shuffles.*iter\(loader\)"):
            sampler().predict(loader(x, order), shard=shard)
    for score in ("bald", "batch_bald", "random"):
        with pytest.raises(ValueError, match="shuffles"):
            acquire(sampler(task="classification"), loader(x, order), 2, score=score)
    assert_same(vars(sampler().predict(iter(loader(x, order)))), vars(sampler()(x[order])))
    assert_same(vars(sampler().predict(loader(x, sorted(order)))), vars(sampler()(x)))


@pytest.mark.parametrize("kind", [DataLoader, OwnLoader])
def test_a_distributed_sampler_without_a_process_group(x, kind):
    loader, mc = kind(x, 4, sampler=DistributedSampler(x, 1, 0)), sampler(task="classification")
    assert_same(vars(sampler().predict(loader)), vars(sampler()(x)))
    assert acquire(mc, loader, 3).equal(acquire(mc, x, 3))
    with pytest.raises(ValueError, match="shuffles"):
        sampler().predict(loader, shard=False)
    part = kind(x, 4, sampler=DistributedSampler(x, 2, 1, shuffle=False))
    with pytest.raises(ValueError, match=r"one rank's part.*shard=False"):
        sampler().predict(part)
    assert_same(vars(sampler().predict(part, shard=False)), vars(sampler()(x[[1, 3, 5, 7, 9, 0]])))


class More(Two):
    def forward(self, input_ids, **more):
        return self.drop(input_ids) * more.get("attention_mask", 1)


class Masked(Two):
    def forward(self, ids, attention_mask=None):
        return self.drop(ids) * (1 if attention_mask is None else attention_mask)


class OnlyKeywords(More):
    def forward(self, **inputs):
        return super().forward(**inputs)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_attention_mask_reaches_the_model(x):
    mask = torch.arange(3) <= torch.arange(11)[:, None] % 3
    batch = {"input_ids": x, "attention_mask": mask, "label": x, "text": ["a"] * 11}
    expected, by_key = vars(sampler(More())(x, attention_mask=mask)), {"x": x, "attention_mask": mask}
    for model, batches in [
        (More, [batch, by_key]),
        (OnlyKeywords, [batch]),
        (Masked, [by_key, (x, mask, x), (x, mask)]),
    ]:
        for given in batches:
            assert_same(vars(sampler(model()).predict([given])), expected)
    for target in (x, mask.roll(1, 1)):
        assert_same(vars(sampler(Masked()).predict([(x, target)])), vars(sampler()(x)))
    for model, batches in [(More, [(x, mask, x)]), (Masked, [(x, x, x)]), (Masked, [(x, mask), (x, ~mask)])]:
        with pytest.raises(ValueError, match=r"\['attention_mask'\].*inputs="):
            sampler(model()).predict(batches)


def test_results_come_back_from_disk(x, tmp_path):
    mc = sampler(Mixed(), task={"heads": ("classification", ("multilabel", "regression")), "rest": "regression"})
    expected, directory = mc.predict(x.split(4)), tmp_path / "new" / "results"
    assert mc.predict(x.split(4), directory=directory, callback=lambda p, *_: p["rest"][0].mean.zero_()) is None
    result = load_prediction(directory)
    assert list(result) == ["heads", "label", "rest"]
    assert (result["label"], result["rest"][1]) == (None, None)
    assert_same(vars(result["heads"]["main"]), vars(expected["heads"].main))
    assert_same(vars(result["heads"]["more"]["depth"]), vars(expected["heads"].more.depth))
    assert_same(vars(result["rest"][0]), vars(expected["rest"][0]))
    assert os.listdir(directory.parent) == ["results"]


@pytest.fixture
def saved(x, tmp_path):
    sampler().predict(x.split(4), directory=tmp_path / "saved")
    return tmp_path / "saved"


def edit_manifest(directory, **changes):
    path = directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_format(x, saved):
    assert json.loads((saved / "manifest.json").read_text()) == {
        "format": "structdrop_fast.prediction",
        "version": 1,
        "examples": 11,
        "samples": 4,
        "tolerance": None,
        "seed": 0,
        "masks": "independent",
        "stratified": False,
        "functional": True,
        "task": "regression",
        "output": {"prediction": {name: f"0.{name}.npy" for name in ("mean", "variance", "samples", "standard_error")}},
    }
    load_prediction(saved).mean.zero_()
    assert_same(numpy.load(saved / "0.mean.npy", allow_pickle=False), sampler()(x).mean.numpy())


def test_a_drawn_seed_is_recorded(x, tmp_path):
    sampler(seed=None).predict(x[:, 0].double().split(4), directory=tmp_path / "a")
    seed = json.loads((tmp_path / "a" / "manifest.json").read_text())["seed"]
    assert_same(vars(load_prediction(tmp_path / "a")), vars(sampler(seed=seed)(x[:, 0].double())))


def test_results_larger_than_memory_can_be_read(saved):
    rows = 2 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 12
    for path in saved.glob("*.npy"):
        with path.open("r+b") as file:
            _stores._write_header(file, numpy.empty((0, 3), numpy.float32), rows)
            file.truncate(file.tell() + 12 * rows)  # a hole, which takes no room
    edit_manifest(saved, examples=rows)
    assert load_prediction(saved).mean[rows - 1].tolist() == [0, 0, 0]
    for path in saved.glob("*.npy"):
        path.unlink()


def test_nothing_is_replaced(x, saved):
    before = {path: path.read_bytes() for path in saved.iterdir()}
    for target in (saved, saved / "manifest.json"):
        with pytest.raises(FileExistsError, match="saved"):
            sampler().predict([2 * x], directory=target)
    assert {path: path.read_bytes() for path in saved.iterdir()} == before


def test_a_name_taken_meanwhile_loses_nothing(x, tmp_path):
    target = tmp_path / "results"
    with pytest.raises(FileExistsError, match="the results are in") as caught:
        sampler().predict([x], directory=target, callback=lambda *_: target.write_text("mine"))
    assert target.read_text() == "mine"
    assert_same(load_prediction(str(caught.value).partition("are in ")[2]).mean, sampler()(x).mean)


def test_an_interrupted_run_leaves_nothing(x, tmp_path):
    def batches():
        yield x
        assert not (tmp_path / "results").exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sampler().predict(batches(), directory=tmp_path / "results")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: (d / "manifest.json").unlink(), "no finished prediction"),
        (lambda d: (d / "manifest.json").write_text("{}"), "damaged"),
        (lambda d: edit_manifest(d, version=2), "version 2 .*version 1"),
        (lambda d: edit_manifest(d, examples=12), "12 examples"),
        (lambda d: edit_manifest(d, output={"prediction": {"mean": "../a.npy"}}), "outside"),
        (lambda d: os.truncate(d / "0.mean.npy", 140), "0.mean.npy is damaged"),
        (lambda d: numpy.save(d / "0.mean.npy", numpy.array([None] * 11)), "0.mean.npy is damaged"),
        (lambda d: (d / "0.mean.npy").unlink(), "0.mean.npy"),
    ],
)
def test_damaged_results_are_refused(saved, damage, message):
    damage(saved)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_prediction(saved)
