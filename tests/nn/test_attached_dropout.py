"""The dropout that `add_dropout` attaches, under tools that compile, copy, swap or fuse modules; `remove_dropout`."""

import copy
import functools
import inspect
import pickle

import pytest
import timm
import torch
import torchvision
from support import LAYERS, assert_matches_plain_passes, assert_same, plain_pass, randomise_norms
from timm.layers import convert_sync_batchnorm, freeze_batch_norm_2d
from torch import nn
from torch.ao.quantization import fuse_modules
from torch.nn.utils import parametrizations, parametrize

import structdrop_fast as sd
from structdrop_fast.nn import _attach
from structdrop_fast.nn._masks import MaskLayer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IMAGES, VOLUMES = (torch.linspace(-1, 2, 8 * 4 * 6**d).sin().view(8, 4, *[6] * d) for d in (2, 3))


def blocks():
    block = torchvision.models.resnet.BasicBlock
    strided = block(4, 4, 2, nn.Sequential(nn.Conv2d(4, 4, 1, 2), nn.BatchNorm2d(4)))
    return randomise_norms(nn.Sequential(nn.Conv2d(4, 4, 1), block(4, 4), strided))


def volumetric():
    return nn.Sequential(nn.Conv3d(4, 4, 1), nn.Conv3d(4, 4, 3))


def varies(model, x):
    return not torch.allclose(model(x), model(x), atol=1e-4)


def sample(model, x):
    return plain_pass(model, x, sample=1)


def as_released(model):
    """The model as an earlier release pickled it: hooks call the layers, and nothing marks them."""
    for module in model.modules():
        slots = _attach.unmask(module)
        for name in ("_slots", "_added", "_added_dropout"):
            vars(module).pop(name, None)
        if _attach.INPUT in slots:
            module.register_forward_pre_hook(_attach.mask_input, with_kwargs=True)
        if _attach.OUTPUT in slots:
            hook = _attach.mask_output if slots[_attach.OUTPUT] else _attach.mask_output_in_training
            module.register_forward_hook(hook)
    return pickle.loads(pickle.dumps(model))


stored = pytest.mark.parametrize("store", [lambda model: model, as_released], ids=["new", "released"])


@stored
@pytest.mark.parametrize(("make", "kind", "x"), [(volumetric, "channel", VOLUMES), (blocks, "layer", IMAGES)])
def test_compiling_after_a_plain_model(make, kind, x, store):
    torch.compiler.reset()
    plain, compiled = make(), functools.partial(torch.compile, backend="eager", fullgraph=True)
    assert not varies(compiled(plain), x)
    model = store(sd.add_dropout(copy.deepcopy(plain), kind, 0.5))
    assert varies(compiled(model), x)
    assert not varies(compiled(sd.remove_dropout(model)), x)


@stored
@pytest.mark.parametrize(
    "tool", [nn.SyncBatchNorm.convert_sync_batchnorm, convert_sync_batchnorm, freeze_batch_norm_2d]
)
def test_swapped_norms_keep_the_dropout(tool, store):
    model = sd.add_dropout(blocks(), "layer", 0.5)
    expected = sample(model, IMAGES)
    model = tool(store(model))
    assert not isinstance(model[1].bn2, nn.BatchNorm2d)
    torch.testing.assert_close(sample(model, IMAGES), expected)
    assert varies(model[2].train(), IMAGES)  # it drops in training only
    assert_matches_plain_passes(pickle.loads(pickle.dumps(model)), IMAGES)


class OwnConv(nn.Conv2d):
    def forward(self, x, gain=1.0):
        return super().forward(x) * gain


def like(old, cls=nn.Conv2d):
    new = cls(4, 4, 3, padding=1, bias=False)
    new.load_state_dict(old.state_dict())
    return new


@pytest.mark.parametrize(
    "replace",
    [
        like,
        lambda old: like(old, OwnConv),
        lambda old: nn.Sequential(like(old), nn.Identity()),
        lambda old: nn.Sequential(nn.Identity(), old),
        lambda old: nn.Sequential(nn.Identity(), copy.deepcopy(old)),
        copy.deepcopy,
    ],
)
def test_an_assigned_module_takes_the_dropout_once(replace):
    model = sd.add_dropout(blocks(), "block", 0.3)
    expected = sample(model, IMAGES)
    model[1].conv1 = replace(model[1].conv1)
    torch.testing.assert_close(sample(model, IMAGES), expected)
    assert not varies(sd.remove_dropout(model), IMAGES)


def test_modules_that_change_places_keep_their_own():
    model = sd.add_dropout(volumetric(), "element")
    model[0], model[1] = model[1], model[0]
    sample(model, VOLUMES)
    assert [len(module._modules) for module in model] == [1, 0]


def test_the_layer_itself_can_be_replaced():
    model = sd.add_dropout(volumetric(), "channel", 0.5)
    model[1].input_dropout = nn.Dropout(1.0)
    assert_same(sample(model, VOLUMES), model[1].bias.detach().view(4, 1, 1, 1).expand(8, 4, 4, 4, 4))
    assert not varies(sd.remove_dropout(model), VOLUMES)


@pytest.mark.parametrize("use", [sample, lambda model, x: sd.MonteCarlo(model, 2).sample(x)])
def test_dropout_that_a_tool_loses_is_reported(use):
    model = sd.add_dropout(blocks(), "channel")
    use(model, IMAGES)
    model[1]._modules["conv2"] = like(model[1].conv2)
    for each in (model, pickle.loads(pickle.dumps(model))):
        with pytest.warns(UserWarning, match="add_dropout put at '1.conv2.dropout' was lost"):
            use(each, IMAGES)
    use(sd.add_dropout(model, "channel"), IMAGES)
    sd.remove_dropout(model[1])  # on purpose
    use(model, IMAGES)
    with pytest.warns(UserWarning, match="put in '2' is lost, since the Dropout") as caught:
        model[2] = nn.Dropout()  # a training pass would not tell
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="'2.conv1.dropout', '2.conv2.dropout' was lost"):
        use(model, IMAGES)


@stored
def test_remove_dropout_gives_the_model_back(store):
    original = blocks()
    model = copy.deepcopy(original)
    for kind in ("layer", *LAYERS):
        sd.add_dropout(model, kind, 0.5)
    model = store(model)
    parameters = list(model.parameters())
    assert sd.remove_dropout(model) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    for ours, theirs in zip(model.modules(), original.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert b"structdrop" not in pickle.dumps(model)
    assert_same(model(IMAGES), original(IMAGES))


def test_remove_dropout_restores_the_models_own():
    vit = timm.create_model("test_vit", drop_path_rate=0.1)
    sd.convert(sd.add_dropout(sd.add_dropout(vit, "layer", 0.3), "layer", 0.4))
    assert sd.remove_dropout(vit).blocks[-1].drop_path2.drop_prob == pytest.approx(0.1)
    assert type(vit.blocks[0].drop_path1) is nn.Identity

    model = nn.Sequential(sd.DropConv2d(4, 4, 1), sd.DropConv2d(4, 4, 1, dropout=sd.Dropout(0.2)))
    expected = sample(model, IMAGES)
    sd.remove_dropout(sd.add_dropout(sd.add_dropout(model, "block", where="*"), "channel", where="*"))
    assert_same(sample(model, IMAGES), expected)


@pytest.mark.parametrize("kinds", [["channel"], ["layer"], ["block", "layer"]])
@pytest.mark.filterwarnings("ignore:(?s).*torch.ao")
def test_fuse_modules_asks_for_remove_dropout(kinds):
    model, names = blocks().eval(), [["1.conv1", "1.bn1"], ["1.conv2", "1.bn2"]]
    for kind in kinds:
        sd.add_dropout(model, kind)
    with pytest.raises(TypeError, match="remove_dropout"):
        fuse_modules(model, names)
    fused = fuse_modules(sd.remove_dropout(model), names)
    assert type(fused[1].bn2) is nn.Identity
    torch.testing.assert_close(fused(IMAGES), model(IMAGES))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("make", "x"), [(volumetric, VOLUMES), (lambda: nn.Sequential(*blocks()[1].children())[::3], IMAGES)]
)
def test_parametrizations_come_and_go_on_either_side(make, x, first):
    model = make()
    cls, expected = type(model[1]), sample(sd.add_dropout(copy.deepcopy(model), "element"), x)
    steps = [lambda: parametrizations.weight_norm(model[1]), lambda: sd.add_dropout(model, "element")]
    for step in steps if first else steps[::-1]:
        step()
    twin = copy.deepcopy(model)
    assert type(sd.remove_dropout(twin)[1]).__bases__ == (cls,)
    assert not varies(twin, x)
    torch.testing.assert_close(sample(model, x), expected)
    parametrize.remove_parametrizations(model[1], "weight")
    torch.testing.assert_close(sample(model, x), expected)


@pytest.mark.parametrize(("cls", "x"), [(nn.LazyConv2d, IMAGES), (nn.LazyConv3d, VOLUMES), (nn.LazyLinear, IMAGES)])
def test_lazy_modules(cls, x):
    model = sd.add_dropout(nn.Sequential(cls(4) if cls is nn.LazyLinear else cls(4, 1)), "channel", 0.5, where="0")
    assert all(varies(model, x) for _ in range(2))
    assert type(sd.remove_dropout(pickle.loads(pickle.dumps(model)))[0]) is cls.cls_to_become


def test_a_forward_of_the_class_or_of_the_instance_still_runs():
    own, patched, x = OwnConv(4, 4, 1), nn.Conv2d(4, 4, 1), IMAGES
    patched.forward = forward = functools.partial(own.forward, gain=2.0)
    expected = own(sd.reference.dropout(x, 0.1, key=sd.Key(0, sample=1)), 2.0)
    assert_same(sample(sd.add_dropout(patched, "element", where="*"), x), expected)
    assert sd.remove_dropout(patched).forward is forward
    assert_same(plain_pass(sd.add_dropout(own, "element", where="*"), x=x, gain=2.0, sample=1), expected)
    assert (type(own).__name__, list(inspect.signature(own.forward).parameters)) == ("OwnConv", ["x", "gain"])


def doubled(module, wraps):
    """Give the instance a forward that wraps the one that it has, as accelerate's does, or that ignores it."""
    inner = module.forward if wraps else functools.partial(_attach.base_class(module).forward, module)
    module.forward = lambda x: 2 * inner(x)


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize(
    ("make", "kind", "x", "name"), [(volumetric, "channel", VOLUMES, "1"), (blocks, "layer", IMAGES, "1.bn2")]
)
def test_a_forward_set_after_add_dropout_is_masked_once(make, kind, x, name, wraps):
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, backend="eager", fullgraph=True)
    model = make()
    scaled = copy.deepcopy(model)
    for parameter in scaled.get_submodule(name).parameters():
        parameter.data *= 2
    expected = sample(sd.add_dropout(scaled, kind, 0.5, where=name), x)
    assert varies(compiled(sd.add_dropout(model, kind, 0.5, where=name)), x)
    model.load_state_dict({**model.state_dict(), **dict(scaled.named_buffers())})  # that pass moved the statistics
    doubled(model.get_submodule(name), wraps)
    for _ in range(2):
        torch.testing.assert_close(sample(model, x), expected)
        assert_matches_plain_passes(model, x)
        sd.remove_dropout(model)
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        torch.testing.assert_close(model.eval()(x), scaled.eval()(x))
        sd.add_dropout(model, kind, 0.5, where=name)
    assert varies(compiled(model.train()), x)


def test_a_block_that_keeps_its_dropout_or_a_whole_model_is_replaced_in_silence():
    owner = nn.ModuleDict({"model": sd.add_dropout(blocks(), "channel")})
    model = owner["model"]
    expected = sample(model, IMAGES)
    model[1], model[2] = nn.Sequential(model[1]), copy.deepcopy(model[2])
    assert_same(sample(model, IMAGES), expected)
    owner["model"] = blocks()


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.branch(x)


@pytest.mark.parametrize("kinds", [("layer", "channel"), ("channel", "layer")])
@pytest.mark.parametrize("end", [[], [nn.Dropout(0.1)], [sd.Dropout(0.1)]])
def test_fx_keeps_each_mask_once(kinds, end):
    model = Residual(nn.Conv2d(4, 4, 1), *copy.deepcopy(end))
    for kind in kinds:
        sd.add_dropout(model, kind, 0.4, where="*")
    assert_matches_plain_passes(model, IMAGES)
    traced, results = torch.fx.symbolic_trace(model), []
    for each in (model, traced):
        torch.manual_seed(1)
        results.append(each(IMAGES))
    assert_same(*results)


def test_replicas_for_data_parallel_mask_once():
    model = sd.add_dropout(volumetric(), "channel", 0.5)
    replica = model._replicate_for_data_parallel()
    setattr(replica, "1", model[1]._replicate_for_data_parallel())
    assert sum(isinstance(module, MaskLayer) for module in replica.modules()) == 1
    assert varies(model, VOLUMES)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_refuses_and_does_not_leave_the_dropout_out():
    torch.jit.script(volumetric())
    with pytest.raises((RuntimeError, torch.jit.frontend.NotSupportedError)):
        torch.jit.script(sd.add_dropout(volumetric(), "channel"))
