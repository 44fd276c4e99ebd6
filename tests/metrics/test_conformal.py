"""Prediction sets, against worked values and their guarantee."""

import json

import pytest
import torch

from structdrop_fast import Conformal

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
    conformal = Conformal.fit(probs, torch.multinomial(probs, 1)[:, 0], method="aps")
    assert conformal.threshold == pytest.approx(0.9, abs=0.007)  # three standard errors
    expected = [1, (conformal.threshold - 0.8) / 0.2, 1]
    assert conformal(probs).double().mean(0).tolist() == pytest.approx(expected, abs=0.011)
    assert conformal(probs, generator=torch.Generator()).equal(conformal(probs, generator=torch.Generator()))


@pytest.mark.parametrize("method", ["lac", "aps"])
def test_the_guarantee_holds_for_few_examples(method):
    torch.manual_seed(0)
    covered = []
    for probs, labels in zip(*draw(600, 106), strict=True):
        sets = Conformal.fit(probs[:6], labels[:6], 0.75, method)(probs[6:])
        covered.append(sets.gather(1, labels[6:, None]).double().mean())
    assert torch.stack(covered).mean() == pytest.approx(6 / 7, abs=0.016)  # three standard errors


def test_maps_are_their_pixels():
    torch.manual_seed(0)
    probs, labels = draw(4, 6, 7)
    labels[0] = 255
    conformal = Conformal.fit(probs.movedim(-1, 1).numpy(), labels, ignore_index=255)
    assert conformal.threshold == Conformal.fit(probs[1:].flatten(0, 2), labels[1:].flatten()).threshold
    sets = conformal(probs.movedim(-1, 1))
    assert sets.dtype == torch.bool
    assert sets.movedim(1, -1).flatten(0, 2).equal(conformal(probs.flatten(0, 2)))


def test_the_state_dict():
    fitted, loaded = Conformal.fit(*NINE, 0.8, "aps"), Conformal()
    with pytest.raises(RuntimeError, match="is empty"):
        loaded(NINE[0])
    state = json.loads(json.dumps(fitted.state_dict()))
    loaded.load_state_dict(state)
    assert vars(loaded) == vars(fitted)
    for damaged in ({}, state | {"version": 3}, state | {"threshold": None}, state | {"by": "class"}):
        with pytest.raises(ValueError, match="must be"):
            loaded.load_state_dict(damaged)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Conformal.fit(*NINE, 0.95), "level=0.95 needs at least 19 labelled examples, got 9"),
        (lambda: Conformal.fit(*NINE, ignore_index=0), "at least 9 labelled examples, got 0"),
        (lambda: Conformal.fit(*NINE, 90), "level must be a number between 0 and 1"),
        (lambda: Conformal.fit(*NINE, method="raps"), "method must be one of"),
        (lambda: Conformal.fit(NINE[0].log(), NINE[1]), "if these are logits"),
        (lambda: Conformal.fit(*NINE)(torch.eye(3)), "3 classes on axis 1, but the fit had 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
