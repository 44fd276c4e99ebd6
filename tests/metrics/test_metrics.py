"""The metrics of one predictor, against worked values, scikit-learn and torchmetrics."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from structdrop_fast import metrics
from structdrop_fast.metrics import _inputs, accuracy, brier, ece, nll

each_metric = pytest.mark.parametrize("metric", [ece, nll, brier, accuracy])


def close(value):
    return pytest.approx(value, rel=1e-12)


def predictions(n=300, classes=5, *space):
    generator = torch.Generator().manual_seed(0)
    probs = (2 * torch.randn(n, classes, *space, dtype=torch.float64, generator=generator)).softmax(1)
    return probs, torch.randint(classes, (n, *space), generator=generator)


def test_the_public_names():
    assert [name for name in dir(metrics) if not name.startswith("_")] == metrics.__all__


def test_worked_example():
    probs, labels = [[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4]], [0, 2, 2]
    assert ece(probs, labels) == close((0.3 + 0.8 + 0.6) / 3)
    assert ece(probs, labels, bins=2) == close(2 / 3 * 0.25 + 1 / 3 * 0.6)
    assert ece(probs, labels, bins=1) == close(2 / 3 - 1.9 / 3)
    assert nll(probs, labels) == close(-math.log(0.7 * 0.1 * 0.4) / 3)
    assert brier(probs, labels) == close((0.14 + 1.46 + 0.54) / 3)
    assert brier(probs, labels, over_classes="mean") == close((0.14 + 1.46 + 0.54) / 9)


def test_full_confidence_belongs_to_the_last_bin():
    assert ece([[0.95, 0.05], [1.0, 0.0]], [0, 1], bins=10) == close(0.475)
    assert metrics.reliability([[0.95, 0.05], [1.0, 0.0]], [0, 1], bins=10).count.tolist() == [0] * 9 + [2]
    assert metrics.bootstrap([[0.95, 0.05], [1.0, 0.0]], [0, 1], bins=10, resamples=2)["ece"].value == close(0.475)
    assert metrics.member_curves([[[0.95, 0.05], [1.0, 0.0]]], [0, 1], bins=10).ece.item() == close(0.475)


@pytest.mark.parametrize("edge", [0.55, 0.6, 0.7, 0.85, 0.95])
def test_a_confidence_on_an_edge_belongs_to_the_lower_bin(edge):
    probs = [[edge, 1 - edge], [edge - 0.01, 1.01 - edge]]
    assert ece(probs, [0, 1]) == close(edge - 0.005 - 0.5)


def test_agrees_with_scikit_learn():
    scores, calibration = pytest.importorskip("sklearn.metrics"), pytest.importorskip("sklearn.calibration")
    probs, labels = (tensor.numpy() for tensor in predictions())
    assert accuracy(probs, labels) == close(scores.accuracy_score(labels, probs.argmax(1)))
    assert nll(probs, labels) == close(scores.log_loss(labels, probs))
    squared_error = scores.mean_squared_error(np.eye(5)[labels], probs)
    assert brier(probs, labels, over_classes="mean") == close(squared_error)
    assert brier(probs, labels) == close(sum(scores.brier_score_loss(labels == c, probs[:, c]) for c in range(5)))
    right, confidence = calibration.calibration_curve(probs.argmax(1) == labels, probs.max(1), n_bins=20)
    sizes = np.histogram(probs.max(1), 20, (0, 1))[0]
    assert ece(probs, labels) == close(np.average(abs(right - confidence), weights=sizes[sizes > 0]))
    bins = metrics.reliability(probs, labels)
    assert bins.count.tolist() == sizes.tolist()
    assert bins.edges.tolist() == close(np.linspace(0, 1, 21))
    np.testing.assert_allclose([bins.accuracy[sizes > 0], bins.confidence[sizes > 0]], [right, confidence])
    assert bins.accuracy[sizes == 0].isnan().all()
    bins = metrics.reliability(probs, labels, bins=4, positive_class=2)
    expected = calibration.calibration_curve(labels == 2, probs[:, 2], n_bins=4)
    np.testing.assert_allclose([bins.accuracy, bins.confidence], expected)


def test_agrees_with_torchmetrics():
    theirs = pytest.importorskip("torchmetrics.functional.classification")
    probs, labels = predictions(20, 4, 5, 3)
    labels[:, 0] = 255
    expected = theirs.multiclass_calibration_error(probs, labels, 4, n_bins=20, ignore_index=255)
    assert ece(probs, labels, ignore_index=255) == pytest.approx(expected.item(), abs=1e-6)
    expected = theirs.multiclass_accuracy(probs, labels, 4, average="micro", ignore_index=255)
    assert accuracy(probs, labels, ignore_index=255) == pytest.approx(expected.item())
    expected = theirs.multiclass_calibration_error(probs, labels, 4, n_bins=20, norm="l2", ignore_index=255)
    parts = metrics.calibration_decomposition(probs, labels, ignore_index=255)
    assert parts.calibration_error == pytest.approx(expected.item() ** 2, abs=1e-6)


def test_four_million_fp32_predictions_lose_no_precision():
    generator = torch.Generator().manual_seed(0)
    confidence = 0.5 + 0.5 * torch.rand(4_000_000, generator=generator)
    wrong = torch.rand(len(confidence), generator=generator) >= confidence
    exact = confidence.double().numpy()
    gaps = np.bincount(np.ceil(exact * 20).astype(int), weights=~wrong.numpy() - exact)
    result = ece(torch.stack([confidence, 1 - confidence], 1), wrong.long())
    assert result == pytest.approx(abs(gaps).sum() / len(exact), abs=1e-9)
    assert result < 1e-3


def test_fp16_probabilities_are_taken_as_they_are():
    probs = torch.tensor([[0.75, 0.2495]], dtype=torch.float16)
    assert probs.double().sum().item() == pytest.approx(0.9995, abs=2e-5)
    assert ece(probs, [0]) == 0.25
    assert nll(probs, [0]) == close(-math.log(0.75))
    assert brier(probs, [0]) == close(0.25**2 + probs[0, 1].item() ** 2)


@each_metric
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_dtypes_are_computed_in_float64(metric, dtype):
    probs, labels = predictions(50, 1000)
    probs = (probs.log() / 2).to(dtype).softmax(1)
    result = metric(probs, labels)
    assert type(result) is float
    assert result == close(metric(probs.double(), labels))


def test_probabilities_of_zero_and_one():
    certain = torch.eye(3)
    for probs in (certain, certain * (1 + 2e-7)):
        assert [repr(metric(probs, [0, 1, 2])) for metric in (ece, nll, brier)] == ["0.0"] * 3
    assert [metric(certain, [1, 2, 0]) for metric in (ece, nll, brier)] == [1, math.inf, 2]


@each_metric
def test_tensors_arrays_and_lists_agree_and_are_left_unchanged(metric):
    probs, labels = predictions()
    expected = close(metric(probs, labels))
    frozen = probs.numpy().copy()
    frozen.flags.writeable = False
    assert metric(frozen, labels.numpy().astype(np.uint16)) == expected
    assert metric(probs.numpy()[::-1], labels.numpy()[::-1]) == expected
    assert metric(probs.numpy().astype(">f8"), labels.to(torch.uint8), ignore_index=-256) == expected
    assert metric(probs.tolist(), labels.tolist()) == expected
    assert metric(probs.T.contiguous().T.requires_grad_(), labels.int()) == expected
    torch.testing.assert_close((probs, labels), predictions(), rtol=0, atol=0)


@each_metric
@pytest.mark.parametrize("chunk", [1, 12, 60, 300, 2**18])
@pytest.mark.parametrize("space", [(11,), (5, 7), (2, 3, 4)])
def test_segmentation_equals_the_flattened_pixels(metric, chunk, space, monkeypatch):
    probs, labels = predictions(3, 4, *space)
    labels[1] = labels[..., 2] = 255
    probs[1] = math.nan
    kept = labels != 255
    expected = metric(probs.movedim(1, -1)[kept], labels[kept])
    monkeypatch.setattr(_inputs, "_CHUNK_VALUES", chunk)
    assert metric(probs, labels, ignore_index=255) == close(expected)


def test_ignore_index_may_be_a_class():
    probs, labels = predictions()
    assert nll(probs, labels, ignore_index=0) == close(torch.nn.NLLLoss(ignore_index=0)(probs.log(), labels).item())


def test_one_large_image_is_never_copied_whole():
    sizes = []

    class RecordStorage(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.untyped_storage().nbytes())
            return result

    probs = torch.tensor(0.25).expand(1, 4, 1000, 1000)
    labels = torch.tensor(1).expand(1, 1000, 1000)
    with RecordStorage():
        assert nll(probs, labels) == close(math.log(4))
    assert max(sizes) <= 2**21


@each_metric
@pytest.mark.parametrize(
    ("probs", "labels", "error", "message"),
    [
        ([[2.0, -1.0]], [0], ValueError, "probs must not be negative, got -1; if these are logits"),
        ([[0.9, 0.6]], [0], ValueError, "probs must sum to 1 .* 1.5; if these are logits"),
        ([[0.5, 0.5], [0.0, 0.0]], [0, 0], ValueError, "probs must sum to 1 .* sum of 0;"),
        ([[0.3]], [0], ValueError, "probs must sum to 1 .* two classes take two columns"),
        ([[math.inf, 0.0]], [0], ValueError, "probs must sum to 1 .* inf"),
        ([[math.inf, -math.inf]], [0], ValueError, "probs must not be negative, got -inf"),
        ([[0.5, 0.5], [math.nan, 1.0]], [0, 1], ValueError, "probs .* got NaN"),
        ([[0.5, 0.5]], [2], ValueError, "labels must be from 0 to 1, .* got 2"),
        ([[0.5, 0.5]], [-100], ValueError, "labels must be from 0 to 1, .* got -100"),
        ([[0.5, 0.5]], [math.nan], TypeError, "labels must be integers, got nan"),
        ([[0.5, 0.5]], torch.tensor([0.5]), TypeError, "labels must be integers, got 0.5"),
        ([[0.5, 0.5]], ["cat"], TypeError, "labels must hold real numbers"),
        ([[0.5, 0.5]], np.array([[0, 1]]), ValueError, r"labels must have shape \(1,\) .* got \(1, 2\)"),
        ([0.5, 0.5], [0, 1], ValueError, r"probs must have shape .* got \(2,\)"),
        ([[0.5, 0.5], [1.0]], [0, 0], TypeError, "probs must be a tensor or an array, got list"),
        (None, [0], TypeError, "probs must hold real numbers, got NoneType"),
        (torch.zeros(0, 3), torch.zeros(0, dtype=torch.int64), ValueError, "labels must hold at least one label, got"),
    ],
)
def test_bad_input_is_named(metric, probs, labels, error, message):
    with pytest.raises(error, match=message):
        metric(probs, labels)


@pytest.mark.parametrize(
    ("metric", "options", "error", "message"),
    [
        (ece, {"bins": 0}, ValueError, "bins .* got 0"),
        (ece, {"bins": 2.5}, TypeError, "bins .* got 2.5"),
        (brier, {"over_classes": "none"}, ValueError, "over_classes .* got 'none'"),
        (metrics.reliability, {"positive_class": 2}, ValueError, "positive_class must be from 0 to 1, got 2"),
        (metrics.bootstrap, {"resamples": 1}, ValueError, "resamples .* got 1"),
        (metrics.bootstrap, {"level": 95}, ValueError, "level .* got 95"),
        (metrics.bootstrap, {"seed": None}, TypeError, "seed .* got None"),
        (nll, {"ignore_index": "void"}, TypeError, "ignore_index .* got 'void'"),
        (nll, {"ignore_index": 1}, ValueError, "other than ignore_index=1, got none"),
    ],
)
def test_bad_options_are_named(metric, options, error, message):
    with pytest.raises(error, match=message):
        metric([[0.5, 0.5]], [1], **options)


def test_calibration_decomposition_of_a_forecast_with_two_values():
    probs = [[0.8, 0.2]] * 4 + [[0.1, 0.9]] * 4
    parts = metrics.calibration_decomposition(probs, [0, 0, 0, 1, 0, 0, 1, 1], positive_class=1)
    assert parts.calibration_error == close((0.05**2 + 0.4**2) / 2)
    assert parts.squared_error == close((3 * 0.04 + 0.64 + 2 * 0.81 + 2 * 0.01) / 8)
    assert (parts.resolution, parts.label_variance) == close((0.125**2, 3 / 8 * 5 / 8))
    assert parts.within_bins == pytest.approx(0, abs=1e-15)


def test_within_bins_is_what_rounding_takes_from_the_squared_error():
    probs, labels = predictions()
    confidence, right = probs.amax(1), (probs.argmax(1) == labels).double()
    rounded = metrics.reliability(probs, labels, bins=5).confidence[(confidence * 5).long()]
    expected = ((confidence - right) ** 2 - (rounded - right) ** 2).mean().item()
    assert metrics.calibration_decomposition(probs, labels, bins=5).within_bins == pytest.approx(expected)


def test_bootstrap_matches_the_textbook_standard_errors():
    probs, labels = predictions(10_000)
    bars = metrics.bootstrap(probs, labels, over_classes="mean")
    assert [bar.value for bar in bars.values()] == close(
        [accuracy(probs, labels), nll(probs, labels), brier(probs, labels) / 5, ece(probs, labels)]
    )
    right = (probs.argmax(1) == labels).double()
    each = {
        "accuracy": right,
        "nll": -probs[range(10_000), labels].log(),
        "brier": (probs - torch.eye(5)[labels]).square().mean(1),
        "ece": probs.amax(1) - right,  # random labels leave nearly every bin overconfident
    }
    for name, values in each.items():
        error = values.std().item() / 100
        assert bars[name].standard_error == pytest.approx(error, rel=0.1)  # 4.5 times its own error
        assert bars[name].high - bars[name].low == pytest.approx(2 * 1.96 * error, rel=0.15)
        assert bars[name].low < bars[name].value < bars[name].high


def test_bootstrap_takes_the_image_as_its_unit():
    probs = torch.tensor([0.8, 0.2])[:, None, None].expand(20, 2, 30, 30)
    labels = (torch.arange(20) % 2)[:, None, None].expand(20, 30, 30)
    assert metrics.bootstrap(probs, labels)["accuracy"].standard_error == pytest.approx(0.5 / 20**0.5, rel=0.1)
    with pytest.raises(ValueError, match=r"whole images.* at least 2"):
        metrics.bootstrap(probs[:1], labels[:1])


@pytest.mark.parametrize("chunk", [20, 200, 2**18])
def test_bootstrap_equals_scoring_resampled_images(chunk, monkeypatch):
    monkeypatch.setattr(metrics._inputs, "_CHUNK_VALUES", chunk)
    probs, labels = torch.randn(6, 3, 4, 5).softmax(1), torch.randint(4, (6, 4, 5))
    order = torch.tensor([brier(probs[[i]], labels[[i]], ignore_index=3) * (labels[i] < 3).sum() for i in range(6)])
    generator, bars = np.random.default_rng(0), metrics.bootstrap(probs, labels, resamples=5, ignore_index=3)
    draws = [order.argsort()[generator.integers(6, size=6)] for _ in range(5)]
    for metric in (accuracy, nll, brier, ece):
        values = [metric(probs[drawn], labels[drawn], ignore_index=3) for drawn in draws]
        assert bars[metric.__name__].standard_error == pytest.approx(np.std(values, ddof=1))


def test_bootstrap_follows_its_seed_alone():
    probs, labels = predictions()
    state = torch.get_rng_state()
    first, flipped, other = (
        metrics.bootstrap(*data, resamples=20, seed=seed)["nll"].standard_error
        for data, seed in [((probs, labels), 1), ((probs.flip(0), labels.flip(0)), 1), ((probs, labels), 2)]
    )
    assert first == flipped != other
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("error")
def test_bootstrap_of_degenerate_data():
    assert metrics.bootstrap([[0.7, 0.3]], [0], resamples=50)["accuracy"] == metrics.Estimate(1, 0, 1, 1)
    assert metrics.bootstrap(torch.eye(2), [0, 0], resamples=50)["nll"] == metrics.Estimate(
        math.inf, math.inf, 0, math.inf
    )


@pytest.mark.parametrize("temperature", [0.01, 0.7, 2.5, 300])
def test_the_fitted_temperature_has_the_lowest_nll(temperature):
    logits = 2 * torch.randn(3000, 5)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    logits = logits * temperature
    found = metrics.fit_temperature(logits, labels)
    assert found == pytest.approx(temperature, rel=0.1)
    losses = [nll(metrics.apply_temperature(logits, found * factor), labels) for factor in (1, 0.9999, 1.0001)]
    assert losses[0] < min(losses[1:])


def test_temperature_of_maps_with_a_class_ruled_out():
    logits = torch.randn(6, 3, 4, 5).half()
    logits[:, 2] = -math.inf
    labels = (logits + torch.randn_like(logits)).argmax(1)
    labels[0] = 255
    flat = metrics.fit_temperature(logits[1:, :2].movedim(1, -1).reshape(-1, 2).numpy(), labels[1:].flatten())
    assert metrics.fit_temperature(logits, labels, ignore_index=255) == pytest.approx(flat)
    torch.testing.assert_close(metrics.apply_temperature(logits, 2), (logits.double() / 2).softmax(1))


def test_temperature_without_an_optimum():
    logits = [[2.0, 0.0], [-1.0, 1.0]]
    with pytest.warns(UserWarning, match="no example is wrong"):
        assert metrics.fit_temperature(logits, [0, 1]) == 1
    with pytest.warns(UserWarning, match="no better than chance"):
        assert metrics.fit_temperature(logits, [1, 0]) == 1000


def test_temperature_names_bad_input():
    for logits, labels, message in [
        ([[0.3, 0.7]], [0], "look like probabilities"),
        ([[math.nan, 0.0]], [0], "logits must be finite, got NaN"),
        ([[math.inf, 0.0]], [0], "logits must be finite, got inf"),
        ([[2.0]], [0], "a column for each class"),
        ([[-math.inf, 0.0]], [0], "infinite at every temperature"),
        ([[2.0, 0.0]], [2], "labels must be from 0 to 1"),
        (torch.zeros(0, 2), [], "at least one label"),
    ]:
        with pytest.raises(ValueError, match=message):
            metrics.fit_temperature(logits, labels)
    for temperature in (0, -1, math.nan, math.inf):
        with pytest.raises(ValueError, match="temperature must be positive and finite"):
            metrics.apply_temperature([[2.0, 0.0]], temperature)


def test_probabilities_get_no_second_softmax():
    probs = torch.randn(9, 4).softmax(1)
    for given in (probs[:1], probs.bfloat16()):
        with pytest.raises(ValueError, match="look like probabilities"):
            metrics.apply_temperature(given, 2)
    by_chance = torch.tensor([[0.3, 0.69]], dtype=torch.float64)
    torch.testing.assert_close(metrics.apply_temperature(by_chance, 2), (by_chance / 2).softmax(1))
