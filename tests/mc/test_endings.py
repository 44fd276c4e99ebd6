"""With no options, a predictor reads from the model's last ops what it returns, and where the classes are."""

import json
import pickle

import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
import transformers
from test_outputs import BERT, NO_BAR, Then, assert_measures, tokens
from torch import nn

import structdrop_fast as sd
from structdrop_fast.mc._reduce import resolve

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:most of the work")
ROWS, TOKENS, SQUARE, MAP = (3, 6), (2, 5, 6), (2, 4, 6), (2, 6, 4, 4)


def body(shape):
    """Four logits: on axis 1 of a map, and otherwise last."""
    return [sd.Dropout(0.3), nn.Conv2d(6, 4, 1)] if shape == MAP else tokens()


def predictors(model, **options):
    return sd.MonteCarlo(model, 3, seed=0, **options), sd.DeepEnsemble([model, model], **options)


def stepwise(y):
    out = y.new_zeros(len(y), 4, 5)
    for step in range(5):
        out[:, :, step] = y[:, step]
    return out


def windows(y):
    total, count = torch.zeros_like(y), torch.zeros(4)
    for part in (slice(3), slice(1, 4)):
        total[..., part] += y[..., part].softmax(1)
        count[part] += 1
    return total / count


def branching(y):
    return y.softmax(-1) if y.sum() > 0 else (-y).softmax(-1)


WEIGHTS = nn.Parameter(torch.linspace(-1, 1, 16).view(4, 4))
BUFFER = WEIGHTS.detach().abs()
LOGITS = {
    "tokens": (TOKENS, lambda y: y, -1),
    "square": (SQUARE, lambda y: y, -1),
    "square, turned": (SQUARE, lambda y: y.mT.contiguous(), 1),
    "one token": ((2, 1, 6), lambda y: y, -1),
    "map": (MAP, lambda y: y, 1),
    "map, classes last": (MAP, lambda y: y.permute(0, 2, 3, 1), -1),
    "anchors": (MAP, lambda y: y.view(2, 2, 2, 4, 4).permute(0, 3, 4, 1, 2).reshape(2, -1, 2), -1),
    "pixel shuffle": (MAP, lambda y: F.pixel_shuffle(y.repeat(1, 2, 1, 1), 2), 1),
    "instance norm": (MAP, lambda y: F.instance_norm(y).movedim(1, 2), 2),
    "pooled": (MAP, lambda y: y.relu().mean(2).mT, -1),
    "log_softmax": (SQUARE, lambda y: y.log_softmax(1), 1),
    "log of a softmax": (TOKENS, lambda y: (y.softmax(-1) + 1e-8).log(), -1),
    "gated": (TOKENS, lambda y: y * y.mean(1, keepdim=True).sigmoid(), -1),
    "capped": (TOKENS, lambda y: 30 * (y / 30).tanh(), -1),
    "stacked steps": (TOKENS, lambda y: torch.stack(y.unbind(1), 1), -1),
    "written steps": (TOKENS, stepwise, 1),
    "chosen tokens": (TOKENS, lambda y: y[:, [0, 3, 1, 2]].double().float(), -1),
    "weights on the left": (MAP, lambda y: torch.einsum("kc,bchw->bhkw", WEIGHTS, y), 2),
    "weights across tokens": (SQUARE, lambda y: WEIGHTS @ y, 1),
    "fixed prototypes": (SQUARE, lambda y: F.normalize(y, dim=-1) @ BUFFER, -1),
    "attention pooling": (SQUARE, lambda y: (y @ y.mT).softmax(-1) @ y, -1),
    "similarities": (ROWS, lambda y: (z := F.normalize(y.abs())) @ z.T, 1),
    "hidden sigmoid": (ROWS, lambda y: F.linear(y.sigmoid(), BUFFER / 9, BUFFER[0] / 9), 1),
}
SOFTMAX = {
    "plain": (ROWS, lambda y: y.softmax(1), 1),
    "tokens": (SQUARE, lambda y: y.softmax(-1), -1),
    "across tokens": (SQUARE, lambda y: y.softmax(1), 1),
    "flattened": (SQUARE, lambda y: y.view(-1, 4).softmax(1).view(y.shape).mT, 1),
    "exp of log_softmax": (TOKENS, lambda y: y.log_softmax(2).exp(), -1),
    "by hand": (TOKENS, lambda y: (e := y.exp()) / e.sum(2, keepdim=True), -1),
    "upsampled": (MAP, lambda y: F.interpolate(y.softmax(1), scale_factor=2, mode="bilinear")[..., 1:, :], 1),
    "flips": (MAP, lambda y: (y.softmax(1) + (2 * y).flip(3).softmax(1)) / 2, 1),
    "stacked": (TOKENS, lambda y: torch.stack([y.softmax(2), (-y).softmax(2)]).mean(0), -1),
    "mixture": (TOKENS, lambda y: (y[..., :1].softmax(1) * y.softmax(2)).sum(1), 1),
    "windows": (MAP, windows, 1),
    "complements": (MAP, lambda y: torch.cat([1 - (p := y[:, :1].sigmoid()), p], 1), 1),
    "opaque": (TOKENS, branching, -1),
}
SEPARATE = {
    "sigmoid": (ROWS, torch.sigmoid),
    "in place": (TOKENS, lambda y: (y[:].sigmoid_(), y)[1]),
    "one channel": (MAP, lambda y: y[:, :1].sigmoid()),
    "squeezed": (ROWS, lambda y: y[:, 0].sigmoid()),
    "exp of logsigmoid": (ROWS, lambda y: F.logsigmoid(y).exp()),
    "one class of a softmax": (MAP, lambda y: y.softmax(1)[:, 1]),
    "some classes": (TOKENS, lambda y: y.softmax(2)[..., :-1]),
    "flattened softmax": (MAP, lambda y: y.softmax(1).flatten(1)),
    "heat map": (MAP, lambda y: y.flatten(2).softmax(2).view(y.shape)),
}


@pytest.mark.parametrize(("shape", "function", "axis"), LOGITS.values(), ids=LOGITS)
def test_logits(shape, function, axis):
    x = torch.randn(shape)
    for predictor in predictors(Then(function, *body(shape))):
        assert_measures(predictor(x), predictor.sample(x), axis=axis)


@pytest.mark.parametrize(("shape", "function", "axis"), SOFTMAX.values(), ids=SOFTMAX)
def test_a_softmax_gets_its_plain_mean(shape, function, axis):
    x = torch.randn(shape)
    for predictor in predictors(Then(function, *body(shape))):
        assert_measures(predictor(x), predictor.sample(x).log(), axis=axis)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
@pytest.mark.parametrize(("shape", "function"), SEPARATE.values(), ids=SEPARATE)
def test_separate_probabilities_get_their_plain_mean(shape, function, task):
    x = torch.randn(shape)
    for predictor in predictors(Then(function, *body(shape)), task=task):
        prediction, mean = predictor(x), predictor.sample(x).mean(0)
        torch.testing.assert_close(prediction.mean, mean)
        torch.testing.assert_close(prediction.entropy, torch.distributions.Bernoulli(mean).entropy())


@pytest.mark.parametrize(
    ("shape", "function", "options", "argument"),
    [
        (ROWS, lambda y: 1 / (1 + (-y).exp()), {"task": "multilabel"}, "outputs='probabilities'"),
        (ROWS, lambda y: (y.tanh() + 1) / 2, {"task": "multilabel"}, "outputs='probabilities'"),
        (ROWS, lambda y: y.clamp(0, 1), {"task": "multilabel"}, "outputs='probabilities'"),
        (ROWS, lambda y: (y > 0).float(), {"task": "multilabel"}, "outputs='probabilities'"),
        (ROWS, lambda y: torch.from_numpy(y.softmax(1).numpy()), {}, "outputs='probabilities'"),
        (ROWS, lambda y: y.softmax(1) @ BUFFER.softmax(1), {}, "outputs='probabilities'"),
        (ROWS, lambda y: 10 * y.softmax(1), {}, "outputs='logits'"),
        (ROWS, lambda y: y.log_softmax(1), {"task": "multilabel"}, "task='classification'"),
        (ROWS, lambda y: y.view(-1, 2, 2), {}, "class_axis=-1"),
        (SQUARE, lambda y: y @ y.mT, {}, "class_axis=-1"),
        (SQUARE, lambda y: y + y.mT, {}, "class_axis=-1"),
        (SQUARE, lambda y: y[..., :1], {}, "task='multilabel'"),
    ],
)
def test_what_is_unclear_is_refused_by_name(shape, function, options, argument):
    x = torch.randn(shape)
    for predictor in predictors(Then(function, *body(shape)), **options):
        for _ in range(2):
            with pytest.raises(ValueError, match=argument):
                predictor(x)


def test_a_segmentation_has_its_classes_on_axis_1_unless_the_ops_say_otherwise():
    x = torch.randn(MAP)
    for function, axis in [(lambda y: y @ BUFFER, 1), (lambda y: y.movedim(1, 3), -1), (lambda y: y @ y.mT, 1)]:
        mc = sd.MonteCarlo(Then(function, *body(MAP)), 3, seed=0, task="segmentation")
        assert_measures(mc(x), mc.sample(x), axis=axis)


def test_given_options_override_and_outlast_a_pickle():
    x = torch.randn(SQUARE)
    for predictor in predictors(tokens(nn.Softmax(2)), outputs="logits", class_axis=1):
        for each in (predictor, pickle.loads(pickle.dumps(predictor))):
            assert_measures(each(x), each.sample(x))


def test_a_change_of_the_model_or_of_an_argument_counts():
    class Net(Then):
        def forward(self, x, turn=False):
            return super().forward(x).mT if turn else super().forward(x)

    model, x = Net(nn.Identity(), *tokens()), torch.randn(SQUARE)
    for predictor in predictors(model):
        assert_measures(predictor(x), predictor.sample(x), axis=-1)
        assert_measures(predictor(x, turn=True), predictor.sample(x, turn=True))
        with model.function.register_forward_hook(lambda module, args, y: y.softmax(1)):
            assert_measures(predictor(x), predictor.sample(x).log())


def test_a_warm_call_reads_nothing_again(monkeypatch):
    x = torch.randn(TOKENS)
    warm = [(predictor, predictor(x)) for predictor in predictors(tokens(nn.Softmax(2)))]
    for name in ("endings", "record", "given_heads", "_resolved"):
        monkeypatch.setattr(resolve, name, None)
    for predictor, expected in warm:
        assert predictor(x).mean.equal(expected.mean)


def test_the_members_of_an_ensemble_must_end_alike():
    with pytest.raises(ValueError, match=r"models\[1\] returns .*probabilities.*outputs="):
        sd.DeepEnsemble([tokens(), tokens(nn.Softmax(1))])(torch.randn(ROWS))


def test_several_outputs_in_a_directory_and_in_an_export(tmp_path):
    model, x = Then(lambda y: {"a": y, "b": (y.softmax(1), y.sigmoid())}, *tokens()), torch.randn(SQUARE)
    mc = sd.MonteCarlo(model, 3, seed=0)
    logits = mc.sample(x)["a"]
    mc.predict([x], directory=tmp_path / "out", **NO_BAR)
    for result in (mc(x), sd.load_prediction(tmp_path / "out")):
        assert_measures(result["a"], logits, axis=-1)
        assert_measures(result["b"][0], logits)
        assert_measures(result["b"][1], logits, "multilabel")
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert manifest["class_axis"] == "{'a': -1, 'b.0': 1, 'b.1': -1}"
    assert manifest["outputs"] == "{'a': 'logits', 'b.0': 'probabilities', 'b.1': 'probabilities'}"
    exported = mc.export(x).module()(x)
    for name, prediction in zip(("a", "b.0", "b.1"), (result["a"], *result["b"]), strict=True):
        torch.testing.assert_close(exported[f"{name}.entropy"], prediction.entropy)


def test_tiled_acquire_and_tune_read_the_model_too():
    plain, x = nn.Sequential(*body(MAP)), torch.randn(12, *MAP[1:])
    turned = Then(lambda y: y.movedim(1, 3).softmax(3), plain)
    expected, found = (sd.MonteCarlo(model, 3, seed=0).tiled(x[:1], 3, **NO_BAR) for model in (plain, turned))
    torch.testing.assert_close((found.mean.movedim(3, 1), found.entropy), (expected.mean, expected.entropy))

    layers, x, labels = tokens(), torch.randn(40, 4, 6), torch.randint(4, (40, 4))
    models = layers, nn.Sequential(*layers, nn.Softmax(-1))
    chosen = [sd.acquire(sd.MonteCarlo(model, seed=0), x[:, 0], 3, score="batch_bald", **NO_BAR) for model in models]
    assert chosen[0].equal(chosen[1])
    for model in models:
        tuning = sd.tune(model, [(x, labels)], samples=2, **NO_BAR)
        given = sd.tune(layers, [(x, labels)], samples=2, class_axis=-1, outputs="logits", **NO_BAR)
        torch.testing.assert_close(tuning.predictor(x).mean, given.predictor(x).mean, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="separate probabilities"):
        sd.tune(tokens(nn.Sigmoid()), [(x, labels)], **NO_BAR)


@pytest.mark.parametrize("activation", [None, "sigmoid", "softmax2d"])
def test_a_segmenter_with_gates(activation):
    options = {"encoder_weights": None, "encoder_depth": 3, "decoder_channels": (32, 16, 16), "classes": 3}
    model = smp.Unet("resnet18", decoder_attention_type="scse", activation=activation, **options)
    ensemble, x = sd.DeepEnsemble([model], task="segmentation"), torch.randn(1, 3, 16, 16)
    y = ensemble.sample(x)[0]
    torch.testing.assert_close(ensemble(x).mean, y if activation else y.softmax(1))


def test_a_tied_language_model_whose_length_is_its_vocabulary():
    model, ids = transformers.BertForMaskedLM(transformers.BertConfig(**BERT)), torch.randint(20, (2, 20))
    mc = sd.MonteCarlo(model, 2, seed=0, functional=True)
    assert_measures(mc(ids).logits, mc.sample(ids).logits, axis=-1)
