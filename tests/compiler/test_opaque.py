"""What a graph cannot hold makes only its own part opaque."""

import concurrent.futures
import random
import re
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import assert_matches_plain_passes, assert_same, plain_pass, randomise_norms, relative_error
from torch import nn
from torch.nn.utils import prune

import structdrop_fast as sd

pytestmark = pytest.mark.filterwarnings("ignore:most of the work")


@torch.library.custom_op("test_opaque::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


class Lambda(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class BranchesAtTheEnd(torchvision.models.ResNet):
    def forward(self, x):
        y = super().forward(x)
        return y if y[0, 0] > y[0, 0].round() else -y


def resnet(*head, cls=torchvision.models.ResNet):
    model = randomise_norms(cls(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 5))
    model.fc = nn.Sequential(nn.Dropout(0.3), *head, model.fc)
    return model.eval()


def hooked(name, hook, pre=False):
    model = resnet()
    module = model.get_submodule(name)
    (module.register_forward_pre_hook if pre else module.register_forward_hook)(hook)
    return model


HEADS = {
    "a hook that looks": lambda: hooked("fc.1", lambda module, args, y: None),
    "a hook that answers": lambda: hooked("fc.1", lambda module, args, y: y * 2),
    "a hook that overwrites": lambda: hooked("fc.1", lambda module, args, y: y.mul_(2)),
    "a hook before": lambda: hooked("fc", lambda module, args: (args[0] + 1,), pre=True),
    "a hook on the stem": lambda: hooked("bn1", lambda module, args, y: None),
    "a hook on the model": lambda: hooked("", lambda module, args, y: y.softmax(1)),
    "a branch": lambda: resnet(Lambda(lambda m, x: x if x[0, 0] + x[0, 1] > 0 else x + 1)),
    "a branch in the model": lambda: resnet(cls=BranchesAtTheEnd),
    "a float of the input": lambda: nn.Sequential(resnet(), Lambda(lambda m, x: x / x.max().item())),
    "an unknown op": lambda: resnet(Lambda(lambda m, x: twice(x))),
    "NumPy": lambda: resnet(Lambda(lambda m, x: torch.from_numpy(numpy.tanh(x.numpy())))),
    "a sparse tensor": lambda: resnet(Lambda(lambda m, x: (m.eye @ x.T).T, eye=torch.eye(512).to_sparse())),
    "a selection": lambda: resnet(Lambda(lambda m, x: x * x[x > 0.5].sum())),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_backbone_runs_once(name):
    model = HEADS[name]()
    assert_matches_plain_passes(model, torch.randn(2, 3, 32, 32), samples=5, planned=False, chunk_size=3)
    mc, x = sd.MonteCarlo(model, 6, seed=0), 10 * torch.randn(2, 3, 32, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mc.sample(x / 10)
    assert re.search(r"one pass: (99|100)% shared", mc.explain(x))
    with sd.use_route("unfused"):  # so that the profiler sees every convolution
        mc.sample(x)
    with torch.profiler.profile() as profile, sd.use_route("unfused"):
        samples = mc.sample(x)
    assert sum(event.name == "aten::convolution" for event in profile.events()) == 12
    for t in range(6):
        assert relative_error(samples[t], plain_pass(model, x, sample=t)) < 1e-4


def test_a_hook_sees_every_pass_once_and_in_order():
    model, seen, x = resnet(), [], torch.randn(2, 3, 32, 32)
    mc = sd.MonteCarlo(model, 3, seed=0)
    mc.sample(x)
    with model.fc.register_forward_hook(lambda module, args, y: seen.append(y)):
        results = [mc.sample(x), mc.sample(x)]
        assert_same(*results)
        assert relative_error(torch.stack(seen), torch.cat(results)) < 1e-5
        seen.clear()
        with model.layer1.register_forward_pre_hook(lambda module, args: seen.append(module.training)):
            mc.sample(x), mc.sample(x)
        assert [y if y is False else "fc" for y in seen] == [False, "fc"] * 6
        assert "opaque: fc, because a forward hook on fc has to see every pass" in mc.explain(x)
    assert "opaque:" not in mc.explain(x)


def test_a_global_hook_sees_every_module():
    model, seen = nn.Sequential(nn.Linear(3, 3), sd.Dropout()), []
    mc = sd.MonteCarlo(model, 4, seed=0)
    expected = mc.sample(x := torch.randn(2, 3))
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module)):
        assert_same(mc.sample(x), expected)
    assert seen == [*model, model] * 4


def test_what_a_hook_adds_up_stays():
    model, total = nn.Sequential(sd.Dropout()), torch.zeros(2, 3)
    model[0].register_forward_hook(lambda module, args, y: (total.add_(y), None)[1])
    mc = sd.MonteCarlo(model, 4, seed=0)
    torch.testing.assert_close(mc.sample(torch.ones(2, 3)).sum(0) + mc.sample(torch.ones(2, 3)).sum(0), total)


def test_a_hooks_error_is_not_swallowed():
    model, calls = nn.Sequential(sd.Dropout()), iter([1, 1, 0, 1, 1, 1, 1, 1])
    model[0].register_forward_hook(lambda module, args, y: (1 / next(calls), None)[1])
    with pytest.raises(ZeroDivisionError):
        sd.MonteCarlo(model, 4).sample(torch.ones(2, 3))


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)])
def test_torchs_own_hooks_are_planned(wrap):
    assert_matches_plain_passes(nn.Sequential(sd.Dropout(), wrap(nn.Linear(3, 3))), torch.randn(2, 3))


def keeps(m, x):
    m.box.append(x * float(x.sum()))
    return x


def overwrites_sometimes(m, x):
    return x.mul_(2).sum() if x.flatten()[0] == 0 else x.sum()


def raises_sometimes(m, x):
    return torch.linalg.cholesky(x.flatten()[:1, None].abs())


def catches(m, x):
    try:
        return m.inner(m.drop(x))
    except RuntimeError:
        return torch.zeros(1, 1)


def aliased(m, x):
    y = m.drop(x)
    m.inner(y).add_(1)
    return y


def with_drop(outer, inner):
    drop = sd.Dropout()
    return Lambda(outer, drop=drop, inner=Lambda(inner, drop=drop, box=[]))


SAMPLES_DIFFER = {
    "in being the argument": (lambda m, x: m.inner(y := m.drop(x)) + y, lambda m, x: x if x[0, 0] else -x),
    "in being an alias": (aliased, lambda m, x: x if x[0, 0] else -x),
    "in shape": (lambda m, x: m.inner(m.drop(x)).sum(), lambda m, x: x[x != 0]),
    "in a number": (lambda m, x: x * m.inner(m.drop(x)), lambda m, x: int(x.count_nonzero())),
    "in structure": (lambda m, x: x * len(m.inner(m.drop(x))), lambda m, x: [x] * (1 + bool(x[0, 0]))),
    "in writing": (lambda m, x: m.inner(y := m.drop(x)) + y, overwrites_sometimes),
    "in the masks drawn": (lambda m, x: m.drop(m.inner(m.drop(x))), lambda m, x: m.drop(x) if x[0, 0] else x),
    "in what is left behind": (lambda m, x: m.inner(m.drop(x)) + m.inner.box.pop(), keeps),
    "in raising": (catches, raises_sometimes),
}


@pytest.mark.parametrize("first_example", range(4))  # so that sample 0 takes either side
@pytest.mark.parametrize("name", SAMPLES_DIFFER)
def test_samples_may_differ(name, first_example):
    model = with_drop(*SAMPLES_DIFFER[name])
    mc = sd.MonteCarlo(model, 8, seed=0, chunk_size=3)
    for x in (torch.randn(2, 3), 9 * torch.randn(2, 3)):
        expected = [plain_pass(model, x, sample=t, first_example=first_example) for t in range(8)]
        torch.testing.assert_close(mc.sample(x, first_example=first_example), torch.stack(expected))


@pytest.mark.parametrize(
    "noise",
    [
        lambda m, x: F.dropout(x, 0.5),
        lambda m, x: torch.randn_like(x),
        lambda m, x: x + torch.randn(1) * torch.rand(1),
        lambda m, x: x.clone().normal_(),
        lambda m, x: x * random.random(),
        lambda m, x: x * numpy.random.rand(),
        lambda m, x: x * m.generator.random(),
        lambda m, x: x * numpy.random.default_rng().random(),
        lambda m, x: sd.functional.dropout(x),
    ],
)
def test_a_models_own_randomness_is_not_shared(noise):
    mc = sd.MonteCarlo(nn.Sequential(nn.Linear(9, 9), Lambda(noise, generator=numpy.random.default_rng(0))), 3)
    for _ in range(2):
        assert len(mc.sample(torch.ones(9, 9)).unique(dim=0)) == 3


def test_extra_layers_draw_as_in_plain_passes():
    model, x = resnet(Noise(), nn.ReLU(), Noise()), torch.randn(2, 3, 32, 32)
    mc = sd.MonteCarlo(model, 4, seed=0, extra_layers=[Noise])
    torch.manual_seed(1)
    expected = []
    for t in range(4):
        with torch.no_grad(), sd.sampling(model, seed=0, sample=t, extra_layers=[Noise]):
            expected.append(model(x))
    for _ in range(2):
        torch.manual_seed(1)
        assert relative_error(mc.sample(x), torch.stack(expected)) < 1e-4
    assert re.search(r"one pass: 100% shared", mc.explain(x))


def in_a_thread(m, x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return m.drop(pool.submit(torch.tanh, x).result())


@pytest.mark.parametrize(
    "forward", [in_a_thread, lambda m, x: m.drop(x).resize_(6), lambda m, x: m.drop(torch.from_dlpack(x))]
)
def test_what_cannot_be_seen_runs_as_plain_passes_and_warns_once(forward):
    model = Lambda(forward, drop=sd.Dropout())
    mc = sd.MonteCarlo(model, 3, seed=0)
    inputs = torch.randn(2, 2, 3)
    with pytest.warns(UserWarning, match="most of the work runs once for each sample") as caught:
        results = [mc.sample(x)[2] for x in inputs]
    assert_same(results, [plain_pass(model, x, sample=2) for x in inputs])
    assert len(caught) == 1
    assert mc.explain(inputs[0]).startswith("time: 0% in our kernels, 0% in PyTorch, 100% opaque")


def test_an_object_in_the_output_is_each_samples_own():
    model = Lambda(
        lambda m, x: torch.distributions.Normal(m.drop(m.linear(x)), 1), drop=sd.Dropout(), linear=nn.Linear(3, 3)
    )
    mc = sd.MonteCarlo(model, 3, seed=0)
    for x in (torch.randn(2, 3), torch.randn(2, 3)):
        torch.testing.assert_close(
            [y.loc for y in mc.iter_samples(x)], [plain_pass(model, x, sample=t).loc for t in range(3)]
        )


def test_an_opaque_part_keeps_its_autocast():
    model = nn.Sequential(sd.Dropout(), Lambda(lambda m, x: m.linear(x) * bool(x.sum() < 1e9), linear=nn.Linear(3, 3)))
    mc, x = sd.MonteCarlo(model, 3, seed=0), torch.randn(2, 3)
    with torch.autocast("cpu"):
        assert_same(mc.sample(x)[2], plain_pass(model, x, sample=2))
        assert "opaque: 1, because" in mc.explain(x)


def test_a_hook_does_not_see_the_pass_that_checks_a_plan_in_half_precision():
    model, seen = sd.models.preact_resnet(50, 10, dropout="channel", width=8), []
    model = randomise_norms(model).bfloat16()
    model.register_forward_hook(lambda module, args, y: seen.append(y.dtype))
    for _ in range(6):
        sd.MonteCarlo(model, 2).sample(torch.randn(1, 3, 16, 16).bfloat16())
    assert seen == [torch.bfloat16] * 12


def jagged():
    return torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(5, 4)], layout=torch.jagged)


def test_a_jagged_input_of_a_linear_layer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Linear(4, 3), Lambda(lambda m, x: x.mean(1)))
    mc, x = sd.MonteCarlo(model, 3, seed=0), jagged()
    assert_same(mc.sample(x), torch.stack([plain_pass(model, x, sample=t) for t in range(3)]))
    assert "cannot be recorded" not in mc.explain(x)
    assert not torch._C._len_torch_dispatch_stack()


def test_a_jagged_output_is_refused():
    with pytest.raises(TypeError, match="returns a nested tensor"):
        sd.MonteCarlo(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)), 2).sample(jagged())
