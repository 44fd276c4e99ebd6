"""Outputs that are not logits with the classes on axis 1: tokens, probabilities, losses and detections."""

import copy

import pytest
import torch
import torchvision
import transformers
from lightning_utilities import apply_to_collection
from support import assert_same
from test_tasks import formulas
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import structdrop_fast as sd

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:most of the work")
NO_BAR = {"progress": False}


class Then(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.body, self.function = nn.Sequential(*layers or [sd.Dropout(0.3)]), function

    def forward(self, x):
        return self.function(self.body(x))


def tokens(*more):
    return nn.Sequential(nn.Linear(6, 8), sd.Dropout(0.3), nn.Linear(8, 4), *more)


def loop(model, samples, *args, **kwargs):
    outputs = []
    for sample in range(samples):
        with torch.no_grad(), sd.sampling(model, seed=0, sample=sample):
            outputs.append(model(*args, **kwargs))
    return outputs


def assert_measures(prediction, logits, task="classification", axis=1):
    expected = formulas(logits.movedim(axis + (axis > 0), 2), task)
    expected.mean, expected.variance = expected.mean.movedim(1, axis), expected.variance.movedim(1, axis)
    for name in ("mean", "variance", "entropy", "mutual_information", "variation_ratio"):
        torch.testing.assert_close(getattr(prediction, name), getattr(expected, name).float(), rtol=0, atol=2e-6)
    assert prediction.samples.shape == prediction.standard_error.shape == logits.shape[1:2]


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 5, 4), -1), ((2, 1, 4), 2), ((3, 4), -1), ((2, 3, 4, 9), 2), ((2, 3, 5, 4), -1)]
)
def test_the_classes_may_lie_on_any_axis(shape, axis):
    mc, x = sd.MonteCarlo(sd.Dropout(), 7, seed=0, class_axis=axis, chunk_size=3), torch.randn(shape)
    assert_measures(mc(x), mc.sample(x), axis=axis)
    assert mc(x[:0]).mean.shape == (0, *shape[1:])


@pytest.mark.parametrize("outputs", ["logits", "probabilities"])
@pytest.mark.usefixtures("stops_from_eight")
def test_the_options_hold_in_stopping_predict_and_acquire(outputs, tmp_path):
    model, x = tokens(), torch.randn(9, 5, 6) * torch.logspace(-1, 1, 9)[:, None, None]
    options = {"seed": 0, "tolerance": 0.03}
    expected = sd.MonteCarlo(Then(lambda y: y.mT, *model), 32, **options)(x)
    assert len(expected.samples.unique()) > 1
    expected.mean, expected.variance = expected.mean.mT, expected.variance.mT
    if outputs == "probabilities":
        model.append(nn.Softmax(-1))
    mc = sd.MonteCarlo(model, 32, class_axis=-1, outputs=outputs, **options)
    mc.predict(x.split(4), directory=tmp_path / "results", **NO_BAR)
    for result in (mc(x), mc.predict(x.split(4), **NO_BAR), sd.load_prediction(tmp_path / "results")):
        torch.testing.assert_close(vars(result), vars(expected))
    assert '"class_axis": "-1"' in (tmp_path / "results" / "manifest.json").read_text()
    assert_same(sd.acquire(mc, x, 3, **NO_BAR), expected.mutual_information.mean(1).topk(3).indices)
    assert "tolerance 0.03" in mc.explain(x)


@pytest.mark.parametrize(
    ("last", "task"), [(nn.Softmax(1), "classification"), (nn.Sigmoid(), "multilabel")], ids=["softmax", "sigmoid"]
)
def test_probabilities_get_their_plain_mean(last, task):
    models, x = [tokens(last) for _ in range(3)], 5 * torch.randn(7, 6)
    mc = sd.MonteCarlo(models[0], 9, seed=0, task=task, outputs="probabilities", chunk_size=4)
    assert_measures(mc(x), sd.MonteCarlo(models[0][:-1], 9, seed=0).sample(x), task)
    ensemble = sd.DeepEnsemble(models, task=task, outputs="probabilities")
    assert_measures(ensemble.predict(x.split(4), **NO_BAR), sd.DeepEnsemble([m[:-1] for m in models]).sample(x), task)


def test_rounded_and_certain_probabilities_are_taken_as_they_are():
    p = torch.tensor([[0.333, 0.333, 0.333], [0, 1, 0]], dtype=torch.bfloat16)
    prediction = sd.DeepEnsemble([nn.Identity()] * 2, outputs="probabilities")(p)
    assert_same(prediction.mean, p.float())
    assert prediction.entropy[1] == prediction.mutual_information[1] == 0


@pytest.mark.parametrize("task", ["classification", {"a": "classification", "b": "classification"}])
def test_each_output_can_have_its_own_options(task):
    model, x = Then(lambda y: {"a": y, "b": (y.softmax(1), y)}), torch.randn(2, 5, 4)
    options = {"task": task, "class_axis": (-1, (None, 2)), "outputs": {"b": ("probabilities", "logits")}}
    result, logits = sd.MonteCarlo(model, 5, seed=0, **options)(x), sd.MonteCarlo(model, 5, seed=0).sample(x)["a"]
    for prediction, axis in zip((result["a"], *result["b"]), (-1, 1, 2), strict=True):
        assert_measures(prediction, logits, axis=axis)


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (nn.Identity(), {"class_axis": 0}, "class_axis cannot be 0"),
        (nn.Identity(), {"class_axis": -3}, r"class_axis=-3 .*\(2, 5, 4\)"),
        (nn.Identity(), {"class_axis": 3}, r"class_axis=3 .*\(2, 5, 4\)"),
        (nn.Identity(), {"class_axis": "last"}, "class_axis .*'last'"),
        (nn.Identity(), {"outputs": "variance"}, "outputs='variance' is for task='gaussian'"),
        (nn.Identity(), {"class_axis": {"logits": -1}}, "class_axis names 'logits'"),
        (nn.Identity(), {"outputs": "probs"}, "outputs .*'probs'"),
        (nn.Identity(), {"outputs": ("logits", "logits")}, "outputs has 2 entries"),
        (nn.Identity(), {"outputs": "probabilities"}, "runs from -"),
        (nn.LogSoftmax(1), {"outputs": "probabilities"}, "log-probabilities take outputs='logits'"),
        (nn.Softmax(-1), {"class_axis": 1}, "sum to 1 over class_axis=1; pass another class_axis"),
        (nn.Sigmoid(), {"outputs": "probabilities"}, "sum to 1 .*multilabel"),
    ],
)
def test_bad_options(last, options, message):
    for make in (sd.MonteCarlo, lambda model, **options: sd.DeepEnsemble([model], **options)):
        with pytest.raises((TypeError, ValueError), match=message):
            make(tokens(last), **options)(torch.randn(2, 5, 6))


def test_later_calls_read_no_value():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **kwargs or {})

    ensemble, counts = sd.DeepEnsemble([nn.Softmax(1)], outputs="probabilities"), []
    for rows in (2, 2, 5):
        with Reads() as reads:
            ensemble(torch.randn(rows, 3))
        counts.append(reads.count)
    assert counts[0] > counts[1] == counts[2] == 0


BERT = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.parametrize("tolerance", [None, 1e-9])
@pytest.mark.parametrize(("head", "classes"), [("Token", 4), ("Sequence", 4), ("Sequence", 1)])
@pytest.mark.usefixtures("stops_from_eight")
def test_a_hugging_face_batch_with_labels(head, classes, tolerance):
    config = transformers.BertConfig(num_labels=classes, initializer_range=0.5, attention_probs_dropout_prob=0, **BERT)
    model = getattr(transformers, f"BertFor{head}Classification")(config)
    inputs = {"input_ids": torch.randint(20, (2, 5)), "attention_mask": torch.ones(2, 5, dtype=torch.int64).tril(2)}
    labels = torch.rand(2) if classes == 1 else torch.randint(4, (2, 5) if head == "Token" else (2,))
    task = "regression" if classes == 1 else "classification"
    mc = sd.MonteCarlo(model, 9, seed=0, task=task, tolerance=tolerance)
    result = mc.predict([transformers.BatchEncoding(inputs | {"labels": labels})], **NO_BAR)
    logits = torch.stack([output.logits for output in loop(model, 9, **inputs)])
    assert result.loss is None
    real = inputs["attention_mask"][..., None] if head == "Token" else 1
    torch.testing.assert_close(result.logits.mean, (logits if classes == 1 else logits.softmax(-1)).mean(0) * real)


def test_one_call_still_averages_a_scalar_quantity():
    mc, x = sd.MonteCarlo(Then(lambda y: (y.sum(), y)), seed=0, task="regression"), torch.randn(3, 4)
    torch.testing.assert_close(mc(x)[0].mean, mc.sample(x)[0].mean(0))


@pytest.mark.parametrize("chunk_size", [1, 2])
def test_iter_samples_yields_the_samples_and_leaves_no_state(chunk_size):
    model, x = Then(lambda y: {"y": y, "sum": y.sum(), "name": "a"}, *tokens()), torch.randn(3, 6)
    mc = sd.MonteCarlo(model, 13, seed=0, chunk_size=chunk_size, tolerance=10)
    expected, seen = mc.sample(x, first_example=4), []
    for output in mc.iter_samples(x, first_example=4):
        assert torch.is_grad_enabled()
        assert model.training
        assert not output["y"].requires_grad
        mc(x.normal_())
        seen.append(output)
    assert [output["name"] for output in seen] == ["a"] * 13
    for key in ("y", "sum"):
        assert_same(torch.stack([output[key] for output in seen]), expected[key])
    with pytest.raises(ValueError, match="first_example"):
        mc.iter_samples(x, first_example=-1)


@pytest.mark.parametrize(
    "function",
    [lambda y: y[y > 0], lambda y: list(y[y > 0]), lambda y: y[y > 0].tolist()],
    ids=["shape", "count", "none"],
)
def test_outputs_of_varying_size_are_yielded_and_not_averaged(function):
    model, x = Then(function), torch.rand(20)
    mc = sd.MonteCarlo(model, 5, seed=0, task="regression")
    assert_same(list(mc.iter_samples(x)), loop(model, 5, x))
    for call in (mc, mc.sample):
        with pytest.raises((TypeError, ValueError), match="iter_samples"):
            call(x)


@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_a_torchvision_detector_with_a_capped_count(name):
    options = {"detections_per_img": 5} if "ssd" in name else {"box_detections_per_img": 5, "min_size": 64}
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **options)
    model.transform.fixed_size, images = (64, 64), [torch.rand(3, 64, 64)]
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.backbone(torch.randn(4, 3, 64, 64))  # statistics that keep an untrained network's features in range
    sd.add_dropout(model, "channel", 0.2, where="backbone.extra.*" if "ssd" in name else "backbone.fpn.*")
    samples = list(sd.MonteCarlo(model, 2, seed=0).iter_samples(images))
    torch.testing.assert_close(samples, loop(model, 2, images))
    assert [len(sample[0]["boxes"]) for sample in samples] == [5, 5]
    assert not torch.equal(samples[0][0]["scores"], samples[1][0]["scores"])
    for task in ("classification", "regression"):
        with pytest.raises(ValueError, match=r"detections.*iter_samples"):
            sd.MonteCarlo(model, 2, task=task)(images)


def test_boxes_are_averaged_only_in_fixed_places():
    def ranked(y):
        scores, order = y[..., 4].topk(10)
        return y[..., :4].take_along_dim(order[..., None], 1), scores

    def table(y):
        return 2 * y[0, y[0, :, 4].argsort(descending=True)[:3]][None]

    def experts(y):
        gates, best = y[..., 4].topk(2)
        return (y.take_along_dim(best[..., None], 1) * gates.softmax(1)[..., None]).sum(1)

    x = torch.randn(2, 30, 5)
    detectors = [Then(ranked), Then(lambda y: torch.cat([ranked(y)[0], y[:, :10, 4:]], 2)), Then(table)]
    for predictor in (*[sd.MonteCarlo(m, task="regression") for m in detectors], sd.DeepEnsemble(detectors[:1])):
        with pytest.raises(ValueError, match=r"detections.*iter_samples"):
            predictor(x)
    for model in (Then(experts), nn.Sequential(Then(table, nn.Identity()), sd.Dropout())):
        mc = sd.MonteCarlo(model, seed=0, task="regression")
        torch.testing.assert_close(mc(x).mean, mc.sample(x).mean(0))
    fixed = Then(lambda y: {"boxes": y[..., :4], "scores": y[..., 4]}, sd.Dropout(1e-9))
    for inputs in (x, x[0].sort(0, descending=True).values):  # anchors; one box for each example
        torch.testing.assert_close(sd.MonteCarlo(fixed, task="regression")(inputs)["boxes"].mean, inputs[..., :4])


@pytest.mark.parametrize("task", ["segmentation", "regression"])
def test_a_prediction_is_indexed_by_example(task):
    prediction = sd.MonteCarlo(sd.Dropout(), task=task)(torch.randn(6, 3, 4))
    mask = torch.arange(6) % 2 == 0
    for index in (mask, mask.numpy(), slice(2, 5), [4, 0], torch.tensor([1]), -1, slice(0)):
        assert_same(vars(prediction[index]), {k: x if x is None else x[index] for k, x in vars(prediction).items()})
    for index in ("mean", (0, 1), None, torch.ones(6, 3, dtype=torch.bool)):
        with pytest.raises(IndexError, match="index of its examples"):
            prediction[index]
    with pytest.raises(TypeError, match="iterable"):
        _, _ = prediction[:2]


def test_a_prediction_moves_and_maps_like_a_tuple_of_tensors():
    prediction = sd.MonteCarlo(sd.Dropout(), task="regression")(torch.randn(2, 3))
    before = copy.deepcopy(prediction)
    for moved in (prediction.to("meta"), apply_to_collection([prediction], torch.Tensor, lambda x: x.to("meta"))[0]):
        assert (moved.mean.device.type, moved.samples.device.type, moved.entropy) == ("meta", "meta", None)
        assert moved.samples.dtype == torch.int64
    assert_same(vars(prediction), vars(before))
