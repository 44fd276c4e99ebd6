"""`DeepEnsemble`, against its models run one by one in eval mode."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import structdrop_fast as sd


def networks(count=3):
    return [
        nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 6), nn.BatchNorm1d(6), sd.Dropout(0.5), nn.Linear(6, 3))
        for _ in range(count)
    ]


def one_by_one(models, x):
    return torch.stack([copy.deepcopy(model).eval()(x.clone()) for model in models]).detach()


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, image, *, scale=1.0):
        y = self.linear(image) * scale
        return {"logits": y, "size": y[:, 0], "best": y.argmax(1)}


def test_prediction_follows_its_definition():
    models, x = networks(), torch.randn(7, 4)
    ensemble, logits = sd.DeepEnsemble(iter(models)), one_by_one(models, x)
    torch.testing.assert_close(ensemble.sample(x), logits)
    prediction, probs = ensemble(x), logits.softmax(2)
    torch.testing.assert_close((prediction.mean, prediction.variance), (probs.mean(0), probs.var(0, correction=0)))
    torch.testing.assert_close(prediction.mutual_information, sd.metrics.mutual_information(probs).float())
    assert not prediction.mean.requires_grad
    assert prediction.samples.tolist() == [3] * 7
    torch.testing.assert_close(prediction.standard_error, (probs.var(0) / 3).sqrt().amax(1))
    sampled = sd.MonteCarlo(models[0], samples=3)(x)
    for field in dataclasses.fields(sd.Prediction)[:-2]:  # the last are for task="gaussian" and for tiled
        ours, theirs = getattr(prediction, field.name), getattr(sampled, field.name)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


@pytest.mark.parametrize("closure", [False, True])
def test_models_and_input_are_left_as_they_were(closure):
    (model,), x = networks(1), torch.randn(7, 4)
    model[1].eval()
    expected, before = one_by_one([model], x), copy.deepcopy((x, model.state_dict()))
    flags = [module.training for module in model.modules()]
    if closure:
        model.forward = lambda x: nn.Sequential.forward(model, x)
    ensemble = sd.DeepEnsemble([model])
    torch.testing.assert_close(ensemble.sample(x), expected)
    assert not ensemble(x).variance.any()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ensemble(torch.randn(7, 5))
    assert [module.training for module in model.modules()] == flags
    torch.testing.assert_close((x, model.state_dict()), before, rtol=0, atol=0)


def test_new_weights_and_an_empty_batch():
    ensemble, x = sd.DeepEnsemble(nn.ModuleList(networks())), torch.randn(2, 4)
    ensemble(x)
    ensemble.models[1].load_state_dict(networks(1)[0].state_dict())
    torch.testing.assert_close(ensemble.sample(x), one_by_one(ensemble.models, x))
    assert ensemble(x[:0]).mean.shape == (0, 3)


def test_structured_outputs_and_keyword_inputs():
    ensemble = sd.DeepEnsemble([Heads(), Heads()], task={"logits": "classification", "size": "regression"})
    x = torch.randn(5, 4)
    samples, prediction = ensemble.sample(x, scale=2.0), ensemble(image=x, scale=2.0)
    assert samples["best"].shape == (2, 5)
    assert prediction["best"] is prediction["size"].entropy is None
    torch.testing.assert_close(prediction["size"].mean, samples["size"].mean(0))
    streamed = ensemble.predict([{"image": x, "scale": 2.0, "label": 0}], progress=False)
    torch.testing.assert_close(streamed["logits"].mean, prediction["logits"].mean)


def test_predict_in_memory_and_on_disk(tmp_path):
    ensemble, x = sd.DeepEnsemble(networks()), torch.randn(11, 4)
    loader = DataLoader(TensorDataset(x, torch.zeros(11)), batch_size=4)
    ensemble.predict(loader, directory=tmp_path / "out", progress=False)
    for found in (ensemble.predict(loader, progress=False), sd.load_prediction(tmp_path / "out")):
        torch.testing.assert_close(dataclasses.asdict(found), dataclasses.asdict(ensemble(x)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_bad_models_are_named():
    with pytest.raises(TypeError, match="list of modules, got one Sequential"):
        sd.DeepEnsemble(networks(1)[0])
    with pytest.raises(TypeError, match=r"models\[1\] must be an nn.Module or a MonteCarlo, got str"):
        sd.DeepEnsemble([Heads(), "model.pt"])
    with pytest.raises(TypeError, match=r"models\[0\] is a TorchScript module"):
        sd.DeepEnsemble([torch.jit.script(nn.Identity())])
    with pytest.raises(ValueError, match="at least one module"):
        sd.DeepEnsemble([])
    with pytest.raises(ValueError, match="task must be one of"):
        sd.DeepEnsemble([Heads()], task="ranking")
    with pytest.raises(ValueError, match=r"models\[1\] returns the shapes \[1, 2\], but models\[0\] returns \[1, 3\]"):
        sd.DeepEnsemble([nn.Linear(4, 3), nn.Linear(4, 2)])(torch.randn(1, 4))


def members():
    first, second, plain = networks()
    return [sd.MonteCarlo(first, 2, seed=0, temperature=2), sd.MonteCarlo(second, 6, seed=1), plain]


def test_each_member_has_the_same_weight():
    ensemble, x = sd.DeepEnsemble(members()), torch.randn(7, 4)
    samples, prediction = ensemble.sample(x), ensemble(x)
    torch.testing.assert_close(samples[2:8], ensemble.models[1].sample(x))
    torch.testing.assert_close(torch.stack(list(ensemble.iter_samples(x))), samples)
    samples[:2] /= 2
    probs = samples.softmax(2).repeat_interleave(torch.tensor([3] * 2 + [1] * 6 + [6]), 0)
    torch.testing.assert_close((prediction.mean, prediction.variance), (probs.mean(0), probs.var(0, correction=0)))
    torch.testing.assert_close(prediction.mutual_information, sd.metrics.mutual_information(probs).float())
    assert prediction.samples.tolist() == [9] * 7
    streamed = ensemble.predict(x.split(3), progress=False)
    torch.testing.assert_close(dataclasses.asdict(streamed), dataclasses.asdict(prediction))
    assert ensemble.explain(x).count("models[") == 3
    with pytest.raises(ValueError, match=r"each member needs as many; they have \[2, 6, 1\]"):
        sd.acquire(ensemble, x, 2, score="batch_bald")


def test_it_has_every_method_of_a_monte_carlo():
    assert {name for name in dir(sd.MonteCarlo) if name[0] != "_"} <= {*dir(sd.DeepEnsemble)}


def test_members_say_what_the_ensemble_leaves_open():
    (first, second), x = networks(2), torch.randn(5, 4)
    mc = sd.MonteCarlo(first, 3, task="regression")
    assert sd.DeepEnsemble([second, mc])(x).entropy is None
    assert sd.DeepEnsemble([mc, second], task="multilabel")(x).entropy.shape == (5, 3)
    assert mc.task == "regression"
    twice = sd.DeepEnsemble([mc, mc])  # without a seed, each member draws its own
    assert not torch.equal(*twice.sample(x).chunk(2))
    assert not twice.predict([x], progress=False).mean.equal(twice.predict([x], progress=False).mean)


def test_export():
    ensemble, x = sd.DeepEnsemble(members()), torch.randn(7, 4)
    program = ensemble.export(x[:3], dynamic_shapes=({0: torch.export.Dim("batch")},)).module()
    expected = {name: field for name, field in vars(ensemble(x)).items() if field is not None}
    torch.testing.assert_close(program(x), expected)
    heads = sd.DeepEnsemble([Heads(), Heads()], task={"logits": "classification", "size": "regression"})
    torch.testing.assert_close(heads.export(x).module()(x)["size.variance"], heads(x)["size"].variance)
