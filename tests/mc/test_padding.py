"""Padding counts in no score of `acquire` or `tune`."""

import functools

import pytest
import torch
from torch import nn

import structdrop_fast as sd
from structdrop_fast.mc._tune import data, search

acquire = functools.partial(sd.acquire, k=8, progress=False)
LENGTHS = torch.tensor([6, 2, 3, 1, 5, 4, 6, 2])


class Tagger(nn.Module):
    """Token 0 pads, and gives the highest of scores. Of its dropout, padding moves no unit."""

    def __init__(self, shape=lambda y, mask: y):
        super().__init__()
        self.embed, self.drop, self.head, self.shape = nn.Embedding(20, 8), nn.Dropout1d(0.3), nn.Linear(8, 6), shape
        self.embed.weight.data[0] *= 10

    def forward(self, input_ids, **more):
        y = self.head(self.drop(self.embed(input_ids).mT).mT)
        return self.shape(y, more["attention_mask"][..., None])


def sentences(lengths=LENGTHS):
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1, 20, mask.shape) * mask, "attention_mask": mask}


def one_by_one(batch):
    return ({key: x[[row], :length] for key, x in batch.items()} for row, length in enumerate(LENGTHS))


def pooled(y, mask):
    return (y * mask).sum(1) / mask.sum(1)


@pytest.mark.parametrize(
    ("shape", "options", "scores"),
    [
        (lambda y, _: y, {"class_axis": -1}, ["entropy", "bald", "power_bald", "variation_ratio", "variance"]),
        (lambda y, _: y.mT, {"class_axis": -2}, ["bald", "variance"]),
        (lambda y, _: y[..., 0], {"task": "regression"}, ["variance"]),
        (pooled, {}, ["bald", "batch_bald", "variance"]),
        (pooled, {"task": "multilabel"}, ["bald"]),
    ],
)
def test_acquire_ranks_padded_and_single_sentences_alike(shape, options, scores):
    """There are as many classes as the longest has tokens, so sizes do not tell which axis is padded."""
    mc, batch = sd.MonteCarlo(Tagger(shape), 8, seed=0, **options), sentences()
    for score in scores:
        assert acquire(mc, iter([batch]), score=score).equal(acquire(mc, one_by_one(batch), score=score))


class Given(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def forward(self, x, attention_mask=None, src_key_padding_mask=None):
        return self.shape(x)


@pytest.mark.parametrize("shape", [lambda x: x, lambda x: x.view(len(x), 6, 3), lambda x: x[:, ::2]])
@pytest.mark.parametrize(
    "batch",
    [
        lambda x, mask: (x, mask),
        lambda x, mask: {"x": x, "attention_mask": mask.float().log()},
        lambda x, mask: {"x": x, "src_key_padding_mask": ~mask},
    ],
)
def test_other_masks_fixed_lengths_and_frames(shape, batch):
    x, mask = torch.randn(8, 6, 3), torch.arange(6) < torch.tensor([2, 4, 6, 2] * 2)[:, None]
    ensemble = sd.DeepEnsemble([Given(shape)], class_axis=-1, outputs="logits")
    real = shape(mask[..., None].expand_as(x))[..., 0]
    expected = (ensemble(x).entropy * real).sum(1) / real.sum(1)
    x[~mask] = torch.nan
    assert acquire(ensemble, iter([batch(x, mask)]), score="entropy").equal(expected.argsort(descending=True))


def test_positions_that_the_mask_does_not_explain_are_refused():
    ensemble = sd.DeepEnsemble([Given(lambda x: x[:, 1:])], class_axis=-1, outputs="logits")
    with pytest.raises(ValueError, match="which of 5 positions are padding from a mask of 6"):
        acquire(ensemble, iter([(torch.randn(8, 6, 3), sentences()["attention_mask"])]), score="entropy")


@pytest.mark.filterwarnings("ignore:the model is wrong")
def test_tune_reads_no_label_of_padding(monkeypatch):
    monkeypatch.setattr(search, "_RATES", (0.03,))
    monkeypatch.setattr(search, "_HEAD_RATES", (0.01,))
    model, batch = Tagger(), sentences(LENGTHS.repeat(4))
    labels, padding = torch.randint(6, (32, 6)), batch["attention_mask"] == 0
    tables = {
        str(sd.tune(model, [batch | {"labels": given}], class_axis=-1, samples=4, progress=False))
        for given in (labels.masked_fill(padding, -100), labels, labels.masked_fill(padding, -1))
    }
    assert len(tables) == 1


def test_padding_takes_no_place_among_the_positions_that_tune_draws():
    batch = {key: nn.functional.pad(x, (0, 500)) for key, x in sentences().items()}
    (half,), _ = data.split([batch | {"labels": torch.zeros(8, 506)}], Tagger(), None, None, 0)
    indices, _ = data.Reader(-1, "logits", None, 10_000).positions(half, torch.zeros(4, 506, 6))
    assert indices.equal(half.inputs[1]["attention_mask"].flatten().nonzero()[:, 0])
