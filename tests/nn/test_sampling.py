"""`sampling`: sites, call numbers, and leaving the model as it was."""

import contextvars
import threading

import pytest
import torch
import torchvision
from support import assert_same
from torch import nn

import structdrop_fast as sd

X = torch.ones(4, 64)


def expected(site, call=0, **key):
    return sd.reference.dropout(X, key=sd.Key(9, site=site, call=call, **key))


class Sites(nn.Module):
    def __init__(self):
        super().__init__()
        self.off, self.unused, self.foreign, self.ours = sd.Dropout(0), sd.Dropout(), nn.Dropout(), sd.Dropout()

    def forward(self, x):
        return self.ours(self.off(x)), self.foreign(x), self.ours(x)


def test_sites_count_every_stochastic_layer_and_calls_restart_with_each_pass():
    model, key = Sites(), {"sample": 4, "first_example": 10}
    with sd.sampling(model, seed=9, **key):
        for _ in range(2):
            assert_same(model(X), (expected(3, **key), expected(2, **key), expected(3, 1, **key)))


def test_without_a_seed_each_pass_draws_anew():
    model = Sites().eval()
    with sd.sampling(model, masks="shared"):
        for first, second in zip(model(X), model(X), strict=True):
            assert not torch.equal(first, second)
            assert_same(first, first[:1].expand_as(X))


@pytest.mark.parametrize(
    ("theirs", "ours", "shape"),
    [
        (nn.Dropout1d(0.4), sd.Dropout1d(0.4), (30, 5)),
        (nn.Dropout2d(0.4), sd.Dropout2d(0.4), (4, 9, 3, 3)),
        (nn.Dropout3d(0.4), sd.Dropout3d(0.4), (4, 9, 2, 2, 2)),
        (torchvision.ops.DropBlock2d(0.4, 3), sd.DropBlock2d(0.4, 3), (4, 9, 6, 6)),
        (torchvision.ops.DropBlock3d(0.4, 3), sd.DropBlock3d(0.4, 3), (4, 9, 4, 4, 4)),
        (torchvision.ops.StochasticDepth(0.4, "row"), sd.StochasticDepth(0.4), (40, 3)),
    ],
)
def test_foreign_layers_sample_as_ours(theirs, ours, shape):
    with sd.sampling(theirs, seed=1), sd.sampling(ours, seed=1):
        assert_same(theirs(torch.ones(shape)), ours(torch.ones(shape)))


def test_the_model_is_restored_after_an_exception():
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(), nn.BatchNorm1d(64).eval())
    with pytest.raises(ZeroDivisionError), sd.sampling(model, seed=0):
        float(model(X).detach().sum()) / 0
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert not model[0].running_mean.any()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_other_threads_do_not_sample():
    model, seen = Sites().eval(), []
    with sd.sampling(model, seed=9):
        thread = threading.Thread(target=lambda: seen.extend(model(X)))
        thread.start()
        thread.join()
    assert_same(seen, [X, X, X])


def test_a_compiled_model_samples_too():
    model = torch.compile(Sites().eval(), fullgraph=True, backend="eager")
    assert_same(model(X), (X, X, X))
    with sd.sampling(model, seed=9):
        assert_same(model(X), (expected(3), expected(2), expected(3, 1)))
    assert_same(model(X), (X, X, X))


def test_a_recomputation_that_we_cannot_see_is_refused_and_not_wrong():
    model, x = sd.Dropout(), X.clone().requires_grad_()
    x.register_hook(model)
    with sd.sampling(model, seed=0), pytest.raises(RuntimeError, match="checkpointing"):
        x.sum().backward()


def test_checkpointing_replays_masks_in_autograds_own_thread():
    model, x = sd.Dropout().eval(), X.clone().requires_grad_()
    with sd.sampling(model):
        y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True)
        contextvars.Context().run(y.sum().backward)  # as on a GPU, backward sees no context variable
    assert_same(x.grad, y.detach())
