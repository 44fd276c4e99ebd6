"""What `sampling`, `MonteCarlo` and `DeepEnsemble` make of a model's own `train`, a scheduler's rates and shards."""

import copy
import pickle
import sys

import pytest
import timm
import torch
import torch.distributed as dist
from support import assert_same, plain_pass
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import structdrop_fast as sd
from structdrop_fast.nn._checks import check_gathered

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:most of the work")

X = torch.linspace(-1, 1, 24).view(6, 4)

USES = {
    "sampling": lambda model, x: plain_pass(model, x, sample=1),
    "MonteCarlo": lambda model, x: sd.MonteCarlo(model, 2, seed=0).sample(x)[1],
    "DeepEnsemble": lambda model, x: sd.DeepEnsemble([model]).sample(x)[0],
}
uses = pytest.mark.parametrize("use", USES.values(), ids=USES)
modes = pytest.mark.parametrize("training", [True, False])


class Caches(nn.Linear):
    def __init__(self, cleared_by):
        super().__init__(4, 4)
        self.cleared_by, self.cache = cleared_by, {}

    def train(self, mode=True):
        if mode in self.cleared_by:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        if not self.cache:
            self.cache["weight"] = self.weight.tanh()
        return x @ self.cache["weight"]


@uses
@modes
@pytest.mark.parametrize("cleared_by", [(True,), (False,), (True, False)])
def test_new_weights_count_where_train_clears_a_cache(use, training, cleared_by):
    model, fresh = (nn.Sequential(Caches(cleared_by), sd.Dropout()).train(training) for _ in range(2))
    mc = sd.MonteCarlo(model, 2, seed=0)
    for _ in range(3):
        use(model, X)
        mc.sample(X)
    model.load_state_dict(fresh.state_dict())
    assert_same(use(model, X), use(fresh, X))
    assert_same(mc.sample(X), sd.MonteCarlo(fresh, 2, seed=0).sample(X))


@uses
@pytest.mark.parametrize("name", ["tiny_vit_5m_224", "levit_128s"])
def test_timms_attention_biases_follow_the_weights(use, name):
    depths = {"depths": [1] * 4} if name.startswith("tiny") else {"depth": (1, 1, 1), "img_size": 64}
    model, x = timm.create_model(name, num_classes=3, drop_rate=0.1, **depths), torch.randn(1, 3, 64, 64)
    model = nn.Sequential(randomised(model), sd.Dropout(0.1))
    fresh = randomised(copy.deepcopy(model), "attention_biases")
    before = use(model, x)
    for ours, theirs in zip(model.parameters(), fresh.parameters(), strict=True):
        ours.data.copy_(theirs)
    assert_same(use(model, x), use(fresh, x))
    assert not torch.equal(use(model, x), before)


def randomised(model, ending=("bn.weight", "head.fc.weight")):
    for name, parameter in model.named_parameters():
        if name.endswith(ending):
            parameter.data.uniform_(0.5, 1.5)
    return model


class Merges(nn.Linear):
    """As LoRA: in eval mode the update is part of the weight. Whole numbers keep that exact."""

    def __init__(self):
        super().__init__(4, 4)
        self.weight.data.copy_(torch.randint(9, (4, 4)))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -1 if mode else 1
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x.sum(1, keepdim=True) if self.training else 0)


@uses
def test_weights_that_eval_merges_count_and_are_unmerged_again(use):
    model = nn.Sequential(Merges(), Merges().eval(), sd.Dropout())
    before, expected = copy.deepcopy(model.state_dict()), use(copy.deepcopy(model).eval(), X)
    for _ in range(2):
        torch.testing.assert_close(use(model, X), expected)
    with pytest.raises(RuntimeError, match="shapes"):
        use(model, X[:, :3])
    assert [(module.training, module.merged) for module in model[:2]] == [(True, False), (False, True)]
    assert_same(model.state_dict(), before)


class StaysOn(nn.Sequential):
    def train(self, mode=True):
        return super().train(True)


class Fits(nn.Sequential):
    def train(self, epochs=10):
        raise AssertionError("this is a training loop")


@uses
@pytest.mark.parametrize("cls", [StaysOn, Fits])
def test_a_train_method_that_does_not_switch(use, cls):
    layers = nn.BatchNorm1d(4), nn.Dropout()
    assert_same(use(cls(*layers), X), use(nn.Sequential(*layers), X))
    assert layers[0].training
    assert not layers[0].running_mean.any()


def test_an_exported_module_has_no_modes():
    model = nn.Linear(4, 2)
    exported = torch.export.export(model, (X,)).module()
    assert_same(sd.DeepEnsemble([exported]).sample(X)[0], model(X).detach())


@pytest.mark.parametrize("use", [USES["sampling"], USES["MonteCarlo"]])
@pytest.mark.parametrize("keep", [torch.optim.swa_utils.AveragedModel, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_made_during_a_ramp_is_reported(use, keep):
    model = nn.Sequential(nn.Linear(4, 4), sd.Dropout(), nn.Dropout())
    scheduler, copies = sd.DropoutScheduler(model, 2), []
    with pytest.warns(UserWarning, match="samples are identical"):
        use(model, X)
    for _ in range(2):
        copies.append(keep(model))
        scheduler.step()
        use(model, X)
    use(keep(model), X)
    for each, message in zip(copies, ("p <= 0, so the samples are identical", "p <= 0.25"), strict=True):
        with pytest.warns(UserWarning, match=f"DropoutScheduler.*{message}"):
            use(each, X)
        getattr(each, "module", each)[1].p = 0.5
        assert_same(use(each, X), use(model, X))


def test_a_ramp_that_is_pickled_with_its_model_goes_on():
    model = sd.Dropout()
    model, scheduler = pickle.loads(pickle.dumps((model, sd.DropoutScheduler(model, 2))))
    scheduler.step()
    assert_same(plain_pass(model, X, sample=0), plain_pass(sd.Dropout(0.25), X, sample=0))


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_fsdp2(mesh):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 2)))
    whole = copy.deepcopy(sd.add_dropout(model, "element", 0.5, where=["0.1", "1.0"]))
    for part in (model[0][1], model[0], model):
        fully_shard(part, mesh=mesh)
    with pytest.raises(ValueError, match=r"sharded by FSDP2.*get_model_state_dict"):
        sd.MonteCarlo(model[1])(X)  # only a call of the whole model gathers this part
    with pytest.raises(ValueError, match="shard=False"):
        check_gathered(model, hooks_run=False)
    for use in USES.values():
        torch.testing.assert_close(use(model, X), use(whole, X))
    sd.remove_dropout(model)(X).sum().backward()
    torch.testing.assert_close(model(X), whole.eval()(X))
