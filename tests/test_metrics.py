"""ECE, NLL and the Brier score, against worked values and scikit-learn."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from structdrop_fast import metrics
from structdrop_fast.metrics import _inputs, brier, ece, nll
from structdrop_fast.metrics._totals import Totals

each_metric = pytest.mark.parametrize("metric", [ece, nll, brier])


def close(value):
    return pytest.approx(value, rel=1e-12)


def predictions(n=300, classes=5, *space):
    generator = torch.Generator().manual_seed(0)
    probs = (2 * torch.randn(n, classes, *space, dtype=torch.float64, generator=generator)).softmax(1)
    return probs, torch.randint(classes, (n, *space), generator=generator)


def test_the_public_names():
    assert [name for name in dir(metrics) if not name.startswith("_")] == metrics.__all__ == ["brier", "ece", "nll"]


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


@pytest.mark.parametrize("edge", [0.55, 0.6, 0.7, 0.85, 0.95])
def test_a_confidence_on_an_edge_belongs_to_the_lower_bin(edge):
    probs = [[edge, 1 - edge], [edge - 0.01, 1.01 - edge]]
    assert ece(probs, [0, 1]) == close(edge - 0.005 - 0.5)


def test_agrees_with_scikit_learn():
    scores, calibration = pytest.importorskip("sklearn.metrics"), pytest.importorskip("sklearn.calibration")
    probs, labels = (tensor.numpy() for tensor in predictions())
    assert nll(probs, labels) == close(scores.log_loss(labels, probs))
    squared_error = scores.mean_squared_error(np.eye(5)[labels], probs)
    assert brier(probs, labels, over_classes="mean") == close(squared_error)
    assert brier(probs, labels) == close(sum(scores.brier_score_loss(labels == c, probs[:, c]) for c in range(5)))
    accuracy, confidence = calibration.calibration_curve(probs.argmax(1) == labels, probs.max(1), n_bins=20)
    sizes = np.histogram(probs.max(1), 20, (0, 1))[0]
    assert ece(probs, labels) == close(np.average(abs(accuracy - confidence), weights=sizes[sizes > 0]))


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


def test_totals_do_not_depend_on_the_batches():
    probs, labels = predictions()
    totals = Totals()
    for batch in zip(probs.split(70), labels.split(70), strict=True):
        totals.add(*batch)
    assert [totals.ece(), totals.nll(), totals.brier()] == close([f(probs, labels) for f in (ece, nll, brier)])
    with pytest.raises(ValueError, match="5 classes as before, got 2"):
        totals.add([[0.5, 0.5]], [0])


@each_metric
@pytest.mark.parametrize(
    ("probs", "labels", "error", "message"),
    [
        ([[2.0, -1.0]], [0], ValueError, "probs must not be negative, got -1; if these are logits"),
        ([[0.9, 0.6]], [0], ValueError, "probs must sum to 1 .* 1.5; if these are logits"),
        ([[0.5, 0.5], [0.0, 0.0]], [0, 0], ValueError, "probs must sum to 1 .* sum of 0;"),
        ([[math.inf, 0.0]], [0], ValueError, "probs must sum to 1 .* inf"),
        ([[math.inf, -math.inf]], [0], ValueError, "probs must not be negative, got -inf"),
        ([[0.5, 0.5], [math.nan, 1.0]], [0, 1], ValueError, "probs .* got NaN"),
        ([[0.5, 0.5]], [2], ValueError, "labels must be from 0 to 1, .* got 2"),
        ([[0.5, 0.5]], [-100], ValueError, "labels must be from 0 to 1, .* got -100"),
        ([[0.5, 0.5]], [math.nan], TypeError, "labels must be integers, got float64"),
        ([[0.5, 0.5]], torch.zeros(1), TypeError, "labels must be integers, got torch.float32"),
        ([[0.5, 0.5]], ["cat"], TypeError, "labels must hold real numbers"),
        ([[0.5, 0.5]], [[0, 1]], ValueError, r"labels must have shape \(1,\) .* got \(1, 2\)"),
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
        (nll, {"ignore_index": "void"}, TypeError, "ignore_index .* got 'void'"),
        (nll, {"ignore_index": 1}, ValueError, "other than ignore_index=1, got none"),
    ],
)
def test_bad_options_are_named(metric, options, error, message):
    with pytest.raises(error, match=message):
        metric([[0.5, 0.5]], [1], **options)
