"""Prediction sets, against worked values and their guarantee."""

import json
import math

import pytest
import torch

from structdrop_fast import Conformal
from structdrop_fast.metrics import _inputs

NINE = torch.tensor([[p, 1 - p] for p in (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)], dtype=torch.float64), [0] * 9


def draw(*shape):
    """Overconfident probabilities, and their labels."""
    logits = 2 * torch.randn(*shape, 5)
    return (2 * logits).softmax(-1), torch.distributions.Categorical(logits=logits).sample()


def test_lac_by_hand():
    conformal = Conformal.fit(*NINE, level=0.7)  # the 7th of 9 scores
    assert conformal.threshold == pytest.approx(0.7)
    assert conformal([[0.3, 0.7], [0.29, 0.71]]).tolist() == [[True, True], [False, True]]
    assert Conformal.fit(*NINE, level=0.71).threshold == pytest.approx(0.8)
    assert Conformal.fit(*NINE, level=0.9).threshold == pytest.approx(0.9)
    p = torch.arange(1, 100).double() / 100
    assert Conformal.fit(torch.stack([1 - p, p], 1), [0] * 99, level=0.55).threshold == pytest.approx(0.55)


def test_aps_by_hand():
    """For true probabilities the score is uniform, so the set holds 0.9 of them: the last class a half of the time."""
    torch.manual_seed(0)
    probs = torch.tensor([0.3, 0.2, 0.5]).expand(20_000, 3)
    generator = torch.Generator().manual_seed(0)
    conformal = Conformal.fit(probs, torch.multinomial(probs, 1)[:, 0], method="aps", generator=generator)
    assert conformal.threshold == pytest.approx(0.9, abs=0.007)  # three standard errors
    expected = [1, (conformal.threshold - 0.8) / 0.2, 1]
    assert conformal(probs, generator=generator).double().mean(0).tolist() == pytest.approx(expected, abs=0.011)


def covered(sets, labels):
    return sets.gather(1, labels[:, None])[:, 0].double()


def test_aps_gives_one_input_one_set():
    probs, labels = draw(2000)
    state, conformal = torch.get_rng_state(), Conformal.fit(probs, labels, method="aps")
    sets = conformal(probs)
    assert torch.equal(state, torch.get_rng_state())
    assert Conformal.fit(probs.flip(0), labels.flip(0), method="aps").threshold == conformal.threshold
    assert torch.cat([conformal(part) for part in probs.flip(0).split(7)]).flip(0).equal(sets)
    assert conformal(probs.T.reshape(1, 5, 40, 50))[0].flatten(1).T.equal(sets)
    assert (conformal(probs * (1 + 1e-7 * torch.randn(2000, 5))) != sets).sum() <= 1  # the example at the threshold


@pytest.mark.parametrize("generator", [None, torch.Generator().manual_seed(0)], ids=["fixed", "fitted at random"])
def test_aps_covers_easy_and_hard_inputs_alike(generator):
    probs = (6 * torch.randn(40_000, 5)).softmax(1)
    labels = torch.multinomial(probs, 1)[:, 0]
    conformal = Conformal.fit(probs[:20_000], labels[:20_000], 0.8, "aps", generator=generator)
    hit, top = covered(conformal(probs[20_000:]), labels[20_000:]), probs[20_000:].amax(1)
    for part in (top < 0.7, (top > 0.7) & (top < 0.99), top > 0.99):
        assert hit[part].mean() == pytest.approx(0.8, abs=0.025)  # three standard errors


def test_aps_keeps_its_guarantee_where_all_inputs_are_equal():
    probs = torch.tensor([0.3, 0.2, 0.5]).expand(500, 3)
    assert Conformal.fit(probs, torch.multinomial(probs, 1)[:, 0], method="aps")(probs).all()


@pytest.mark.parametrize("method", ["lac", "aps"])
def test_the_guarantee_holds_for_few_examples(method):
    torch.manual_seed(0)
    shares = []
    for probs, labels in zip(*draw(600, 106), strict=True):
        sets = Conformal.fit(probs[:6], labels[:6], 0.75, method)(probs[6:])
        shares.append(covered(sets, labels[6:]).mean())
    assert torch.stack(shares).mean() == pytest.approx(6 / 7, abs=0.016)  # three standard errors


def scans(count, pixels=200):
    """Masks with 7% foreground and an easy background. How well the organ shows varies between images."""
    labels = (torch.rand(count, pixels) < 0.07).long()
    p = (torch.where(labels == 1, 2 * torch.randn(count, 1), -6) + 0.3 * torch.randn(count, pixels)).sigmoid()
    return torch.stack([1 - p, p], 1), labels


@pytest.mark.parametrize("method", ["lac", "aps"])
def test_each_class_of_a_segmentation_is_covered(method):
    """With 10 images, a quantile of the pooled pixels would cover 88% of a new image's organ."""
    shares = []
    for _ in range(150):
        conformal, (probs, labels) = Conformal.fit(*scans(10), method=method), scans(30)
        hit = covered(conformal(probs), labels)
        shares.append([hit[labels == 0].mean(), hit[labels == 1].mean()])
    assert (conformal.by, len(conformal.threshold)) == ("class", 2)
    assert torch.tensor(shares).mean(0).min() >= 0.9
    assert not conformal(probs)[:, 1][labels == 0].all()


def test_one_threshold_for_all_misses_the_organ():
    probs, labels = scans(400)
    hit = covered(Conformal.fit(probs[:200], labels[:200], by="all")(probs[200:]), labels[200:])
    assert hit.mean() == pytest.approx(0.9, abs=0.015)
    assert hit[labels[200:] == 1].mean() < 0.1


@pytest.mark.parametrize("by", ["all", "class"])
def test_an_image_counts_once_whatever_its_size(by, monkeypatch):
    monkeypatch.setattr(_inputs, "_CHUNK_VALUES", 20)
    probs, labels = draw(70)
    pixels = labels[:, None].repeat(1, 9).masked_fill(torch.arange(9) > torch.randint(9, (70, 1)), 255)
    conformal = Conformal.fit(probs[..., None].expand(70, 5, 9).numpy(), pixels, 0.77, by=by, ignore_index=255)
    assert conformal.threshold == Conformal.fit(probs, labels, 0.77, by=by).threshold


def test_a_class_with_too_few_examples_is_in_every_set():
    probs = torch.cat([NINE[0], torch.zeros(9, 1)], 1).repeat(2, 1)[:11]
    with pytest.warns(UserWarning, match=r"at least 3 .* classes \[1, 2\], with \[2, 0\], are in every set"):
        conformal = Conformal.fit(probs, [0] * 9 + [1] * 2, 0.7, by="class")
    assert conformal.threshold[0] == pytest.approx(0.7)
    loaded = Conformal()
    loaded.load_state_dict(json.loads(json.dumps(conformal.state_dict(), allow_nan=False)))
    assert loaded([[1, 0, 0], [0, 1, 0]]).tolist() == [[True, True, True], [False, True, True]]


def test_the_state_dict():
    fitted, loaded = Conformal.fit(*NINE, 0.8, "aps"), Conformal()
    with pytest.raises(RuntimeError, match="is empty"):
        loaded(NINE[0])
    state = json.loads(json.dumps(fitted.state_dict()))
    loaded.load_state_dict(state)
    assert vars(loaded) == vars(fitted)
    for damaged in (
        {},
        state | {"version": 3},
        state | {"threshold": None},
        state | {"threshold": math.nan},
        state | {"by": "class"},
    ):
        with pytest.raises(ValueError, match="must be"):
            loaded.load_state_dict(damaged)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Conformal.fit(*NINE, 0.95), "level=0.95 needs at least 19 labelled examples, got 9"),
        (lambda: Conformal.fit(*NINE, ignore_index=0), "at least 9 labelled examples, got 0"),
        (lambda: Conformal.fit(*scans(8)), "at least 9 labelled examples of a class, got 8; an image counts once"),
        (lambda: Conformal.fit(*NINE, by="image"), "by must be one of"),
        (lambda: Conformal.fit(*NINE, 90), "level must be a number between 0 and 1"),
        (lambda: Conformal.fit(*NINE, method="raps"), "method must be one of"),
        (lambda: Conformal.fit(NINE[0].log(), NINE[1]), "if these are logits"),
        (lambda: Conformal.fit(*NINE)(torch.eye(3)), "3 classes on axis 1, but the fit had 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
