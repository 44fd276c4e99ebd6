"""Taggers and question answering: a sentence's result depends neither on its padding nor on its batch."""

import pytest
import torch

import structdrop_fast as sd

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LENGTHS = [3, 4, 2, 7, 5, 6]  # the first batch is as long as there are classes
FIELDS = ("mean", "variance", "entropy", "mutual_information", "variation_ratio", "standard_error")


def predictor(head, **options):
    config = transformers.DistilBertConfig(
        vocab_size=20,
        dim=8,
        n_layers=1,
        n_heads=2,
        hidden_dim=8,
        num_labels=2 if "Q" in head else 4,
        initializer_range=0.5,
    )
    return sd.MonteCarlo(getattr(transformers, f"DistilBertFor{head}")(config), 4, seed=0, **options)


def batches(size):
    sentences = torch.randint(1, 20, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0)).split(LENGTHS)
    for first in range(0, len(LENGTHS), size):
        ids = torch.nn.utils.rnn.pad_sequence(sentences[first : first + size], batch_first=True)
        yield transformers.BatchEncoding({"input_ids": ids, "token_type_ids": ids * 0, "attention_mask": ids.sign()})


def assert_same(ours, theirs):
    torch.testing.assert_close(*([getattr(each, name) for name in FIELDS] for each in (ours, theirs)))


def test_a_tagger(tmp_path):
    mc = predictor("TokenClassification")
    alone, joined = (mc.predict(batches(size), progress=False).logits for size in (1, 3))
    mc.predict(batches(2), directory=tmp_path / "tags", progress=False)
    assert_same(joined, alone)
    assert_same(sd.load_prediction(tmp_path / "tags")["logits"], alone)
    assert joined.mean.sum((1, 2)).tolist() == pytest.approx(LENGTHS)
    assert_same(
        mc(next(batches(1))).logits,
        sd.Prediction(
            **{name: x[:1, :3] if x.dim() > 1 else x[:1] for name, x in vars(alone).items() if x is not None}
        ),
    )
    pooled = sd.DeepEnsemble([mc]).predict(batches(3), progress=False).logits
    assert_same(pooled, alone)
    labels = [batch["input_ids"] % 4 for batch in batches(3)]
    real = joined.mean.any(2)
    flat = torch.cat([batch["input_ids"][0] % 4 for batch in batches(1)])
    assert sd.metrics.nll(joined, labels) == pytest.approx(sd.metrics.nll(joined.mean[real], flat))


def test_an_answer_never_starts_in_the_padding():
    mc = predictor("QuestionAnswering")
    alone, whole = mc.predict(batches(1), progress=False), mc(next(batches(6)))
    assert_same(whole.start_logits, alone.start_logits)
    assert_same(mc.predict(batches(3), progress=False).end_logits, alone.end_logits)
    assert whole.start_logits.mean.count_nonzero(1).tolist() == LENGTHS


def test_classes_are_no_positions_and_an_encoding_is_keywords():
    mc, encoding = predictor("SequenceClassification"), next(batches(3))
    expected = mc.sample(**encoding).logits.softmax(2).mean(0)
    for given in (encoding, dict(encoding)):
        torch.testing.assert_close(mc(given).logits.mean, expected)
    assert sd.metrics.nll(mc(encoding), [0, 1, 2]) == sd.metrics.nll(mc(encoding).logits.mean, [0, 1, 2])
    with pytest.warns(UserWarning, match="everything is referred"):
        assert sd.Referral.fit(mc(encoding), [0, 1, 2])(mc(encoding)).tolist() == [True] * 3
    assert mc.sample(encoding).logits.shape == (4, 3, 4)


def test_a_model_that_takes_a_dict_gets_it():
    class Reader(sd.Dropout):
        def forward(self, x):
            return super().forward(x["x"])

    assert sd.MonteCarlo(Reader(), 2, task="regression")({"x": torch.ones(2, 3)}).mean.shape == (2, 3)


@pytest.mark.parametrize("ensemble", [False, True])
def test_an_exported_answer_never_starts_in_the_padding(ensemble):
    mc = predictor("QuestionAnswering")
    mc = sd.DeepEnsemble([mc.model]) if ensemble else mc
    ids, later = (batch["input_ids"] for batch in batches(3))
    sizes = dict.fromkeys(["input_ids", "attention_mask"], dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC))
    program = mc.export(input_ids=ids + (ids == 0), attention_mask=torch.ones_like(ids), dynamic_shapes=sizes).module()
    inputs = {"input_ids": later[:2], "attention_mask": later[:2].sign()}
    exported, expected = program(**inputs), mc(**inputs).start_logits
    torch.testing.assert_close(
        *zip(*[(exported[f"start_logits.{x}"], getattr(expected, x)) for x in FIELDS[:4]], strict=True)
    )


def test_a_decoder_is_planned_with_defaults():
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    mc, ids = sd.MonteCarlo(transformers.GPT2LMHeadModel(config), 4, seed=0), torch.randint(20, (2, 5))
    assert "opaque:" not in mc.explain(ids)
    assert "opaque:" in mc.explain(ids, use_cache=True)
    expected = mc(ids, use_cache=False).logits
    assert_same(mc(ids).logits, expected)
    assert_same(mc.predict([{"input_ids": ids}], progress=False).logits, expected)
    assert sd.DeepEnsemble([mc, mc.model])(ids).logits.mean.shape == (2, 5, 20)
    torch.testing.assert_close(mc.export(ids).module()(ids)["mean"], expected.mean)
