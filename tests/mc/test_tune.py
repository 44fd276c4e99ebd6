"""`tune`: what it returns, what it leaves alone, and the models and batches that it takes."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import structdrop_fast as sd
from structdrop_fast.mc._tune import places, search, tail
from structdrop_fast.mc._tune.candidate import Dropout
from structdrop_fast.mc._tune.scores import Samples


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))

    def forward(self, x):
        return (x + self.branch(x)).relu_()


def network(*own):
    model = nn.Sequential(nn.Conv2d(2, 8, 1), Block(), Block(), nn.Flatten(), *own, nn.Linear(128, 4))
    model[-1].weight.data *= 10
    return model.eval()


@torch.no_grad()
def drawn(model, x, temperature=2.0, axis=1):
    """Labels for which the model is overconfident by that temperature."""
    return torch.distributions.Categorical(logits=model(x).movedim(axis, -1) / temperature).sample()


def tune(model, x, y, **options):
    return sd.tune(model, [(x, y)], progress=False, **options)


def rebuilt(result, model):
    return eval(result.code, {"sd": sd, "model": copy.deepcopy(model)})


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(search, "_RATES", (0.03,))
    monkeypatch.setattr(search, "_HEAD_RATES", (0.01,))
    monkeypatch.setattr(places, "_DEPTHS", 1)


@pytest.fixture(scope="module")
def tuned():
    torch.manual_seed(0)
    model, x = network(nn.Dropout(0.9)), torch.randn(6000, 2, 4, 4)
    y = drawn(model, x)
    order = y[:2000].argsort()  # as an image folder has them
    before = pickle.dumps(model.train())
    result = sd.tune(model, DataLoader(TensorDataset(x[order], y[order]), 100), progress=False)
    return model, before, result, x[2000:], y[2000:]


def test_the_model_is_left_as_it_was(tuned):
    model, before, result, *_ = tuned
    assert pickle.dumps(model) == before
    assert not {p.data_ptr() for p in model.parameters()} & {p.data_ptr() for p in result.predictor.model.parameters()}


def test_the_winner_samples_and_matches_temperature_scaling_on_fresh_data(tuned):
    model, _, result, x, y = tuned
    prediction, logits = result.predictor(x), copy.deepcopy(model).eval()(x)
    scaled = sd.metrics.apply_temperature(logits, sd.metrics.fit_temperature(logits, y))
    assert sd.metrics.nll(prediction.mean, y) < sd.metrics.nll(scaled, y) + 0.01
    assert (prediction.mutual_information > 0).float().mean() > 0.9
    assert result.scaled.temperature == pytest.approx(2, rel=0.1)
    assert result.scaled.nll < result.plain.nll - 0.1


def test_the_table_shows_every_kind_and_the_line_that_rebuilds_the_winner(tuned):
    model, _, result, x, _ = tuned
    rows, text = (*result.finalists, *result.dropped), str(result)
    assert {row.dropout.kind for row in rows} == {"element", "channel", "block", "layer", "own"}
    assert {row.examples for row in result.finalists} == {1000}
    assert min(row.examples for row in result.dropped) == 128
    assert all(f"{row.name} " in text and f"{row.nll:.3f}" in text for row in rows)
    assert "Dropout does not help" in text
    assert text.endswith(f"\n{result.code}")
    assert torch.equal(rebuilt(result, model)(x[:20]).mean, result.predictor(x[:20]).mean)


def test_it_finds_the_dropout_that_made_the_labels():
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8)), torch.randn(2000, 4)
    model[3].weight.data *= 30
    result = tune(model, x, drawn(model.train(), x, 1), samples=32)
    assert result.winner.name == "own dropout"
    assert result.helps
    assert "Dropout helps" in str(result)


def test_the_reported_half_chooses_nothing(brief):
    model, x = network(), torch.randn(200, 2, 4, 4)
    y = drawn(model, x)
    report = torch.randperm(200, generator=torch.Generator().manual_seed(0))[100:]
    first, second = tune(model, x, y), tune(model, x, y.index_fill(0, report, 0))
    assert (first.winner.dropout, first.winner.temperature) == (second.winner.dropout, second.winner.temperature)
    assert first.dropped == second.dropped
    mc = rebuilt(first, model)
    mc.temperature = first.winner.temperature
    probs = mc(x[report], first_example=100).mean
    assert first.winner.nll == pytest.approx(sd.metrics.nll(probs, y[report]), abs=1e-5)
    assert first.winner.ece == pytest.approx(sd.metrics.ece(probs, y[report]), abs=1e-5)
    assert first.winner.auroc == pytest.approx(
        sd.metrics.auroc(sd.metrics.entropy(probs), probs.argmax(1) != y[report])
    )


def test_one_sample_gets_the_temperature_of_temperature_scaling():
    logits = 4 * torch.randn(500, 5)
    y = drawn(nn.Identity(), logits, 3)
    found = Samples(logits[None], y, torch.arange(500)).best_temperature()
    assert found == pytest.approx(sd.metrics.fit_temperature(logits, y), rel=0.005)


class Functional(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.first, self.second, self.head, self.p = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3), p
        self.head.weight.data *= 20

    def forward(self, x):
        return self.head(self.second(nn.functional.dropout(self.first(x), self.p, self.training)))


@pytest.mark.parametrize("kind", ["own", "element"])
def test_functional_dropout_is_the_models_own_and_off_in_the_other_candidates(brief, kind, monkeypatch):
    model, x = Functional(0.3).eval(), torch.randn(200, 6)
    monkeypatch.setattr(search.Search, "_promising", lambda self, trials: [trial for trial in trials if trial.mc])
    seen = {}

    def choose(self, finalists):
        winner = next(trial for trial in finalists if trial.dropout.kind == kind)
        seen.update(batch=self.batches[0], logits=winner.logits[0], known=winner.known)
        return winner

    monkeypatch.setattr(search.Search, "_choose", choose)
    result = tune(model, x, drawn(model, x))
    assert ("functional=False" in result.code) == (kind != "own")
    assert kind != "own" or seen["known"] == ["first"]
    (inputs,), _ = seen["batch"].inputs
    for predictor in (result.predictor, rebuilt(result, model)):
        torch.testing.assert_close(predictor.sample(inputs, first_example=seen["batch"].first), seen["logits"])


class Stashing(nn.Module):
    """Its first part leaves a result in an attribute, so it cannot be skipped."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 2)
        self.first.register_forward_hook(lambda module, _, output: setattr(module, "kept", output))

    def forward(self, x):
        return self.last(self.first(x) + self.first.kept)


@pytest.mark.parametrize(
    ("make", "shape", "where", "known"), [(network, (2, 4, 4), "2.*", ["0", "1"]), (Stashing, (3,), "last", [])]
)
@pytest.mark.filterwarnings("ignore:most of the work")
@torch.no_grad()
def test_the_modules_before_the_first_mask_are_not_run_again(make, shape, where, known):
    model, (one, other) = make(), (((x,), {}) for x in torch.randn(2, 5, *shape))
    calls = places.calls_of(model, one)
    sampled = Dropout("element", 0.3, (where,)).apply(copy.deepcopy(model))
    assert tail.known_before(model, calls, tail.first_mask(sampled, calls, one, False), other) == known
    expected = sd.MonteCarlo(sampled, 3, seed=0).sample(*other[0])
    mc = sd.MonteCarlo(tail.Tail(sampled, known), 3, seed=0)
    for inputs in (one, other):
        found = mc.sample(inputs, tail.plain_pass(model, inputs, known)[1])
    torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_the_places_of_other_libraries_models():
    models = pytest.importorskip("torchvision.models")
    inputs = (torch.randn(1, 3, 32, 32),), {}
    model = models.resnet18().eval()
    head, *stages = places.places_of(model, inputs, places.calls_of(model, inputs))
    assert head == {"element": ("fc",)}
    assert [stage["layer"][0] for stage in stages] == ["layer4.*", "layer3.*", "layer2.*", "layer1.*"]
    assert ["block" in stage for stage in stages] == [False, True, True, True]
    model = models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, aux_loss=True).eval()
    assert places.places_of(model, inputs, places.calls_of(model, inputs))[0]["element"] == ("classifier.4",)


def test_a_transformers_branches_are_candidates(monkeypatch):
    monkeypatch.setattr(search, "_RATES", (0.1,))
    monkeypatch.setattr(search, "_HEAD_RATES", (0.01,))
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 2)
    model, x = nn.Sequential(encoder, nn.Flatten(), nn.Linear(24, 3)).eval(), torch.randn(16, 3, 8)
    result = tune(model, x, torch.arange(16) % 3, samples=4)
    assert Dropout("layer", 0.1, ("0.layers.1.*",)) in [row.dropout for row in result.finalists + result.dropped]


def test_segmentation_with_ignored_pixels_two_sizes_and_a_softmax(brief):
    model = nn.Sequential(nn.Conv2d(1, 8, 1), Block(), nn.Conv2d(8, 3, 1), nn.Softmax(1)).eval()
    model[2].weight.data *= 10
    batches = []
    for size in (12, 16):
        x = torch.randn(20, 1, size, size)
        y = drawn(model[:-1], x).masked_fill(torch.rand(20, size, size) < 0.3, 255)
        batches.append({"image": x, "mask": y[:, None].float()})
    result = sd.tune(model, batches, task="segmentation", outputs="probabilities", ignore_index=255, progress=False)
    assert result.predictor.temperature == pytest.approx(2, rel=0.15)
    assert torch.equal(rebuilt(result, model)(x).entropy, result.predictor(x).entropy)
    assert result.predictor(x).entropy.shape == (20, 16, 16)


def test_a_hugging_face_model_with_its_labels_in_the_batch(brief, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=20, dim=8, n_layers=1, n_heads=1, hidden_dim=8, num_labels=3)
    model, ids = transformers.DistilBertForTokenClassification(config), torch.randint(20, (16, 5))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": (ids % 3).masked_fill(ids < 3, -100)}
    result = sd.tune(model, [batch], class_axis=-1, samples=4)
    assert result.predictor(ids)["logits"].entropy.shape == (16, 5)
    assert "tune: head" in capsys.readouterr().err


class TwoHeads(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.body, self.policy, self.value, self.pack = nn.Linear(4, 8), nn.Linear(8, 3), nn.Linear(8, 1), pack

    def forward(self, x):
        features = self.body(x).relu()
        return self.pack(self.policy(features), self.value(features))


@pytest.mark.parametrize(
    ("pack", "scored", "other"), [(lambda a, b: (a, b), 0, 1), (lambda a, b: {"v": b, "logits": a}, "logits", "v")]
)
def test_the_predictor_leaves_out_the_outputs_that_were_not_tuned(brief, pack, scored, other):
    model, x = TwoHeads(pack), torch.randn(40, 4)
    result = tune(model, x, torch.arange(40) % 3, samples=4)
    mc, prediction = result.predictor, result.predictor(x)
    assert prediction[other] is None
    torch.testing.assert_close(prediction[scored].mean, (mc.sample(x)[scored] / mc.temperature).softmax(2).mean(0))
    assert torch.equal(rebuilt(result, model)(x)[scored].mean, prediction[scored].mean)
    assert len(sd.acquire(mc, x, 2, progress=False)) == 2


def test_a_model_that_is_never_wrong_keeps_its_temperature(brief):
    model, x = network(), torch.randn(20, 2, 4, 4)
    x = x[model(x).softmax(1).amax(1) > 0.8]
    with pytest.warns(UserWarning, match="wrong on only 0 of"):
        result = tune(model, x, model(x).argmax(1))
    assert result.predictor.temperature == 1


X, Y = torch.ones(8, 2, 4, 4), torch.zeros(8, dtype=torch.int64)


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        ([], {}, "at least 4 examples"),
        ([X], {}, "no labels in the batch"),
        ([(X, Y)], {"labels": "y"}, "no class numbers at 'y'"),
        ([(X, Y + 0.5)], {}, "got fractions"),
        ([(X, Y + 4)], {}, "from 0 to 3, or equal ignore_index, got 4"),
        ([(X, Y[:5])], {}, "8 examples has labels of shape"),
        ([(X, torch.eye(8, 4))], {}, r"class numbers of shape \(4,\)"),
        ([(X, Y)], {"ignore_index": 0}, "too few labels"),
        ([(X * torch.nan, Y)], {}, "not finite"),
        ([(X, Y)], {"outputs": "probabilities"}, "take outputs='logits'"),
        ([(X, Y)], {"class_axis": 2}, "class_axis=2"),
        ([(X, Y)], {"task": "regression"}, "task"),
        ([(X, Y)], {"samples": 1}, "samples"),
    ],
)
def test_bad_input_is_named(loader, options, message):
    with pytest.raises(ValueError, match=message):
        sd.tune(network(), loader, progress=False, **options)


def test_the_own_rates_can_be_set_and_come_back():
    model = nn.Sequential(sd.DropConv2d(2, 2, 1, dropout=sd.Dropout(0.2)), nn.Dropout(0.4), nn.Dropout(0.0))
    sd.add_dropout(sd.add_dropout(model, "own", 0), "own", 0.1)
    assert [model[0].dropout.p, model[1].p, model[2].p] == [0.1, 0.1, 0]
    sd.remove_dropout(sd.add_dropout(model, "channel", 0.3, where="0"))
    assert [model[0].dropout.p, model[1].p, model[2].p] == [0.2, 0.4, 0]
    with pytest.raises(ValueError, match="no dropout layer has a rate above 0"):
        sd.add_dropout(network(), "own")
