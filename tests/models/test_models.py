"""The PreAct-ResNets: their arithmetic, where their masks are, and their state dict."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import structdrop_fast as sd
from structdrop_fast.models import preact_resnet
from structdrop_fast.nn._masks import MaskLayer

SETTINGS = ["element", "channel", "block", "layer", None]
BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def small(depth=18, dropout="channel", p=0.25):
    """A narrow model whose BatchNorms all differ from the identity."""
    model = preact_resnet(depth, 5, dropout=dropout, p=p, width=4)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                nn.init.normal_(tensor, std=0.1)
    return model


def forward_from_checkpoint(state, depth, x):
    """The network written out over its state dict. It pins every key, so a renamed module fails here."""
    state = {key: value for key, value in state.items() if not key.endswith("num_batches_tracked")}

    def activate(x, name):
        return F.batch_norm(
            x, *[state.pop(f"{name}.{k}") for k in ("running_mean", "running_var", "weight", "bias")]
        ).relu()

    def conv(x, name, kernel, stride=1):
        return F.conv2d(x, state.pop(f"{name}.weight"), None, stride, kernel // 2)

    x = conv(x, "stem", 3)
    for stage, length in enumerate(BLOCKS[depth], start=1):
        for number in range(1, length + 1):
            block = f"stage{stage}.block{number}"
            stride = 2 if number == 1 and stage > 1 else 1
            if number == 1 and (stage > 1 or depth >= 50):
                y = activate(x, f"stage{stage}.bn")
                x = conv(y, f"{block}.shortcut", 1, stride)
            else:
                y = activate(x, f"{block}.branch.bn1")
            if depth < 50:
                y = conv(y, f"{block}.branch.conv1", 3, stride)
                y = conv(activate(y, f"{block}.branch.bn2"), f"{block}.branch.conv2", 3)
            else:
                y = conv(y, f"{block}.branch.conv1", 1)
                y = conv(activate(y, f"{block}.branch.bn2"), f"{block}.branch.conv2", 3, stride)
                y = conv(activate(y, f"{block}.branch.bn3"), f"{block}.branch.conv3", 1)
            x = x + y
    logits = F.linear(
        activate(x, "head.bn").mean((2, 3)), state.pop("head.linear.weight"), state.pop("head.linear.bias")
    )
    assert not state
    return logits


@pytest.mark.parametrize("depth", BLOCKS)
def test_eval_output_and_keys_follow_the_definition(depth):
    model, x = small(depth).eval(), torch.randn(2, 3, 17, 12)
    torch.testing.assert_close(model(x), forward_from_checkpoint(model.state_dict(), depth, x))


@pytest.mark.parametrize("depth", BLOCKS)
def test_convolutions_have_the_shapes_of_torchvisions(depth):
    torchvision = pytest.importorskip("torchvision")

    def shapes(model):
        return sorted((m.weight.shape, m.stride) for m in [m for m in model.modules() if isinstance(m, nn.Conv2d)][1:])

    with torch.device("meta"):
        assert shapes(preact_resnet(depth, 10)) == shapes(torchvision.models.get_model(f"resnet{depth}"))


@pytest.mark.parametrize("depth", [18, 50])
@pytest.mark.parametrize("dropout", SETTINGS)
def test_one_checkpoint_loads_into_every_setting(depth, dropout):
    source, target, x = small(depth, "channel").eval(), small(depth, dropout).eval(), torch.randn(2, 3, 8, 8)
    target.load_state_dict(source.state_dict(), strict=True)
    torch.testing.assert_close(target(x), source(x))


@pytest.mark.parametrize("depth", [18, 50])
@pytest.mark.parametrize("dropout", SETTINGS)
def test_masks_are_where_the_method_puts_them(depth, dropout):
    model = small(depth, dropout)
    convs = [name for name, m in model.named_modules() if isinstance(m, nn.Conv2d) and ".branch." in name]
    blocks = {name.split(".branch.")[0] for name in convs}
    assert len(convs) == depth - 2
    owners, layer = {
        "element": (convs, sd.Dropout(0.25)),
        "channel": (convs, sd.DropChannel2d(0.25)),
        "block": (convs, sd.DropBlock2d(0.25, 3)),
        "layer": (blocks, sd.StochasticDepth(0.25)),
        None: ([], None),
    }[dropout]
    expected = {f"{name}.dropout": repr(layer) for name in owners} | {"head.dropout": repr(sd.Dropout(0.1))}
    assert {name: repr(m) for name, m in model.named_modules() if isinstance(m, MaskLayer)} == expected


@pytest.mark.parametrize("depth", [18, 50])
def test_downsampling_blocks_drop_in_training_only(depth):
    model, x = small(depth, "layer", p=1.0), torch.randn(2, 3, 16, 16)
    kept = []
    for name, block in model.named_modules():
        if isinstance(block, sd.DropLayer):

            def record(block, inputs, output, name=name):
                if not torch.equal(output, inputs[0] if block.shortcut is None else block.shortcut(inputs[0])):
                    kept.append(name)

            block.register_forward_hook(record)
    model(x)
    assert kept == []
    with sd.sampling(model, seed=0):
        model(x)
    assert kept == ["stage2.block1", "stage3.block1", "stage4.block1"]


@pytest.mark.parametrize("dropout", SETTINGS)
def test_every_parameter_gets_a_gradient(dropout):
    model = preact_resnet(18, 5, dropout=dropout, width=8)
    F.cross_entropy(model(torch.randn(8, 3, 16, 16)), torch.arange(8) % 5).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("size", [(1, 1), (7, 5), (33, 40)])
def test_any_image_size_can_be_sampled(size):
    model, x = preact_resnet(18, 7, dropout="block", width=6, in_channels=1), torch.randn(2, 1, *size)
    samples = []
    for sample in (0, 1):
        with sd.sampling(model, seed=0, sample=sample):
            samples.append(model(x))
    assert samples[0].shape == (2, 7)
    assert not torch.allclose(*samples)


@pytest.mark.parametrize("dropout", SETTINGS)
def test_fx_traces_it_in_the_order_of_registration(dropout):
    class Tracer(fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, MaskLayer | sd.DropConv2d) or super().is_leaf_module(module, name)

    model, x = small(18, dropout).eval(), torch.randn(2, 3, 8, 8)
    graph = Tracer().trace(model)
    torch.testing.assert_close(fx.GraphModule(model, graph)(x), model(x))
    called = [node.target for node in graph.nodes if node.op == "call_module" and "shortcut" not in node.target]
    assert called == [name for name, _ in model.named_modules() if name in called]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("depth", 20, ValueError),
        ("depth", "18", TypeError),
        ("num_classes", 0, ValueError),
        ("dropout", "spatial", ValueError),
        ("dropout", 0.1, ValueError),
        ("p", 1.5, ValueError),
        ("p", float("nan"), ValueError),
        ("width", 0.5, TypeError),
        ("in_channels", -1, ValueError),
    ],
)
def test_a_bad_argument_is_named_with_its_value(name, value, error):
    with pytest.raises(error, match=f"^{name} must .* got {value!r}$"):
        preact_resnet(**{"depth": 18, "num_classes": 10, "dropout": None, name: value})
