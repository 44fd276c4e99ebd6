"""Models that do things behind the back of a copy or a trace."""

import copy
import types

import pytest
import torch
from support import assert_matches_plain_passes, assert_same, plain_pass
from torch import nn

import structdrop_fast as sd


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.bn, self.drop = nn.Linear(8, 8), nn.BatchNorm1d(8), sd.Dropout()

    def forward(self, x):
        return self.drop(self.bn(self.linear(x)))


def with_closure():
    model = Base()
    model.forward = lambda x: model.drop(model.bn(x))
    return model


def with_wrapped_forward():
    model = Base()
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    return model


class Collects(Base):
    def __init__(self):
        super().__init__()
        self.features = {}
        self.drop.register_forward_hook(lambda module, args, output: self.features.update(last=output))

    def forward(self, x):
        super().forward(x)
        return self.features["last"]


class Counts(Base):
    def forward(self, x):
        self.bn.num_batches_tracked.add_(1)
        return super().forward(x)


@pytest.mark.parametrize("make", [with_closure, with_wrapped_forward, Collects])
def test_closures_and_hooks_sample_and_leave_the_model_alone(make):
    model = make()
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        assert_matches_plain_passes(model, torch.randn(4, 8), planned=False)
    assert_same(model.state_dict(), before)
    assert all(module.training for module in model.modules())


def test_buffers_that_a_pass_writes_to_are_left_alone():
    model = Counts()
    sd.MonteCarlo(model, 3).sample(torch.randn(4, 8))
    assert model.bn.num_batches_tracked == 0


class Iterates(Base):
    def forward(self, x):
        return self.drop(x) * next(self.linear.parameters()).sum()


class Unpacks(Base):
    def forward(self, batch):
        return self.drop(batch.x * 2) + self.linear.bias


def test_no_tensor_is_frozen_into_a_plan():
    x = torch.randn(4, 8)
    for model, given in ((Iterates(), x), (Unpacks(), types.SimpleNamespace(x=x))):
        mc = sd.MonteCarlo(model, 2, seed=0)
        mc.sample(given)
        x.normal_()
        model.load_state_dict(Base().state_dict())
        assert_same(mc.sample(given)[1], plain_pass(model, given, sample=1))


def test_constants_made_in_forward_are_planned():
    class Constants(Base):
        def forward(self, x):
            return torch.arange(8.0).sqrt() * self.drop(x) + torch.ones(8)

    assert_matches_plain_passes(Constants(), torch.randn(4, 8))


def test_a_warm_up_on_zeros_does_not_pass_a_wrong_plan():
    class Scales(Base):
        def forward(self, x):
            return self.drop(x / 255 if isinstance(x, torch.Tensor) else x)

    mc, x = sd.MonteCarlo(Scales(), 2, seed=0), torch.randn(4, 8)
    mc.sample(torch.zeros(4, 8))
    assert_same(mc.sample(x)[1], plain_pass(mc.model, x, sample=1))


def test_a_mask_that_the_trace_misses_is_noticed_even_on_a_zero_branch():
    class Mine(sd.StochasticDepth):
        def forward(self, x):
            return super().forward(x)

    model, x = nn.Sequential(nn.Linear(8, 8, bias=False), Mine(0.5)), torch.randn(9, 8)
    nn.init.zeros_(model[0].weight)
    mc = sd.MonteCarlo(model, 2, seed=0)
    mc.sample(x)
    nn.init.eye_(model[0].weight)
    assert_same(mc.sample(x)[1], plain_pass(model, x, sample=1))


@pytest.mark.parametrize("make", [Base, Collects])
def test_explain_names_layers_that_never_run(make):
    model = make()
    model.spare = nn.Dropout()
    assert sd.MonteCarlo(model).explain(torch.randn(4, 8)).endswith("does not call them in eval mode: spare")
