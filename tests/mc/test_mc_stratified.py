"""`MonteCarlo(stratified=True)` on each of its routes."""

import json

import pytest
import torch
from support import LAYERS, assert_matches_plain_passes, assert_same, randomise_norms
from torch import nn

import structdrop_fast as sd

pytestmark = pytest.mark.filterwarnings("error:the model draws")


def stratified(model, samples=8, **options):
    return sd.MonteCarlo(model, samples, **{"seed": 0, "stratified": True, "task": "regression"} | options)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_fused_plan_gives_the_plain_passes(kind):
    model = randomise_norms(sd.models.preact_resnet(18, 10, dropout=kind, p=0.25, width=8))
    masks = "shared" if kind == "channel" else "independent"
    plan = assert_matches_plain_passes(model, torch.randn(2, 3, 16, 16), 4, stratified=True, masks=masks, chunk_size=3)
    assert "[fused convolution" in plan
    assert "masks: stratified over 4 samples" in plan


@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize("seed", [0, None])
def test_each_unit_is_dropped_its_expected_number_of_times(planned, seed):
    model, x = nn.Sequential(nn.Dropout(0.25)), torch.ones(3, 50)
    if not planned:
        model.register_forward_hook(lambda *_: None)
    mc = stratified(model, seed=seed)
    assert ("opaque:" not in mc.explain(x)) == planned
    assert (mc.sample(x) == 0).sum(0).eq(2).all()
    prediction = mc(x)
    torch.testing.assert_close(prediction.mean, x)
    torch.testing.assert_close(prediction.standard_error, torch.full((3,), (1 / 3 / 7) ** 0.5))  # as if independent


@pytest.mark.parametrize("layer", [sd.DropBlock2d(0.3, 2, normalize="batch"), sd.StochasticDepth(0.3, "batch")])
def test_chunks_change_nothing(layer):
    x = torch.randn(3, 5, 4, 4)
    assert_same(stratified(layer, 30, chunk_size=7).sample(x), stratified(layer, 30).sample(x))
    assert_matches_plain_passes(layer, x, 5, stratified=True, chunk_size=2)


def test_predict_numbers_the_examples_and_records_the_scheme(tmp_path):
    mc, x = stratified(sd.Dropout(0.3)), torch.randn(7, 20)
    mc.predict(x.split(3), directory=tmp_path / "saved", progress=False)
    torch.testing.assert_close(sd.load_prediction(tmp_path / "saved").mean, mc(x).mean)
    assert json.loads((tmp_path / "saved/manifest.json").read_text())["stratified"] is True
    assert "stratified=True" in repr(mc)


def test_a_model_with_random_numbers_of_its_own_warns():
    class Noisy(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + torch.rand_like(x)

    with pytest.warns(UserWarning, match="of its own, which stratified=True does not stratify"):
        stratified(Noisy(sd.Dropout())).sample(torch.ones(2, 3))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("tolerance", 0.1, "tolerance=0.1 cannot be used with stratified=True"),
        ("samples", 2**14 + 1, "at most 16384"),
        ("extra_layers", [nn.RReLU], r"cannot stratify RReLU \(1\)"),
    ],
)
def test_what_cannot_be_stratified_is_refused(name, value, message):
    model = nn.Sequential(sd.Dropout(), nn.RReLU())
    with pytest.raises(ValueError, match=message):
        stratified(model, **{name: value})
    mc = stratified(model)
    setattr(mc, name, value)
    with pytest.raises(ValueError, match=message):
        mc(torch.ones(2, 3))
