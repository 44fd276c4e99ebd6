"""augment="flips", against plain passes on mirrored inputs."""

import pytest
import torch
from torch import nn

import structdrop_fast as sd


class Segmenter(nn.Module):
    def __init__(self, p=0.2, ending=lambda y: y):
        super().__init__()
        self.conv, self.drop, self.ending = nn.Conv2d(2, 3, 3, padding=1), sd.Dropout2d(p), ending

    def forward(self, x, prompt=0):
        return self.ending(self.drop(self.conv(x + prompt)))


FLIPS = [[], [-1], [-2], [-2, -1]]


@pytest.mark.filterwarnings("ignore:no stochastic layer")
def test_each_sample_has_one_flip_undone():
    model, x, prompt = Segmenter(0), torch.randn(2, 2, 5, 6), torch.randn(2, 1, 5, 6)
    mc = sd.MonteCarlo(model, 10, augment="flips")
    passes = torch.stack([model(x.flip(axes), prompt.flip(axes)).flip(axes) for axes in FLIPS]).detach()
    samples = passes.repeat_interleave(torch.tensor([3, 3, 2, 2]), 0)
    torch.testing.assert_close(mc.sample(x, prompt=prompt), samples)
    torch.testing.assert_close(
        mc(x, prompt).mutual_information, sd.metrics.mutual_information(samples.softmax(2)).float()
    )
    mc.augment, mc.samples = (3,), 2
    torch.testing.assert_close(torch.stack(list(mc.iter_samples(x, prompt))), passes[:2])


@pytest.mark.filterwarnings("ignore:no stochastic layer")
@pytest.mark.parametrize(
    ("ending", "options"),
    [
        (lambda y: y.movedim(1, -1), {}),
        (lambda y: y[:, 0], {"task": "multilabel"}),
        (lambda y: y.mean((2, 3)), {}),
        (lambda y: nn.functional.avg_pool2d(y, 2), {}),
    ],
)
def test_other_outputs(ending, options):
    model, x = Segmenter(0), torch.randn(2, 2, 4, 6)
    expected = torch.stack([ending(model(x.flip(axes)).flip(axes)) for axes in FLIPS]).detach()
    model.ending = ending
    torch.testing.assert_close(sd.MonteCarlo(model, 4, augment="flips", **options).sample(x), expected)


@pytest.mark.parametrize("stratified", [False, True])
def test_the_flips_have_masks_of_their_own(stratified):
    model, x = Segmenter(0.5), torch.randn(8, 2, 1, 1)  # which no flip changes
    mc = sd.MonteCarlo(model, 8, seed=0, augment="flips", stratified=stratified)
    samples = mc.sample(x)
    assert len(samples.unique(dim=0)) == 8
    assert samples[:2].equal(sd.MonteCarlo(model, 2, seed=0, stratified=stratified).sample(x))
    assert samples[:, 3:].equal(mc.sample(x[3:], first_example=3))


@pytest.mark.filterwarnings("ignore:no stochastic layer")
def test_stopping_sees_every_flip():
    model, x = Segmenter(0), torch.randn(2, 2, 4, 4)
    x[0] = 0
    stopped = sd.MonteCarlo(model, 200, augment="flips", tolerance=0.025)(x * 9)
    assert stopped.samples[0] == 120
    torch.testing.assert_close(stopped.mean, sd.MonteCarlo(model, 4, augment="flips")(x * 9).mean)


def test_what_cannot_be_flipped_is_refused():
    x = torch.randn(2, 2, 4, 6)
    with pytest.raises(ValueError, match="augment must be None, 'flips'"):
        sd.MonteCarlo(Segmenter(), augment="flip")
    with pytest.raises(ValueError, match="spatial axes"):
        sd.MonteCarlo(Segmenter(), augment=(1,))(x)
    with pytest.raises(ValueError, match="needs an input of shape"):
        sd.MonteCarlo(sd.Dropout(), augment="flips")(x.flatten(1))
    with pytest.raises(ValueError, match="cannot undo a flip"):
        sd.MonteCarlo(Segmenter(ending=lambda y: y.flatten(2)), augment="flips")(x)
    with pytest.raises(ValueError, match="cannot export augment"):
        sd.MonteCarlo(Segmenter(), augment="flips").export(x)


def test_flips_without_dropout_are_not_called_identical():
    with pytest.warns(UserWarning, match="differ only by their flips"):
        sd.MonteCarlo(nn.Conv2d(1, 2, 3), 4, augment="flips")(torch.randn(1, 1, 5, 5))
