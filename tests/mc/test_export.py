"""`MonteCarlo.export` against the predictor, in PyTorch and in ONNX Runtime."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import structdrop_fast as sd

BATCH = ({0: Dim("batch")},)


def in_torch(program):
    assert {node.target.namespace for node in program.graph.nodes if hasattr(node.target, "namespace")} == {"aten"}
    return program.module()


def in_onnx_runtime(program):
    onnxruntime = pytest.importorskip("onnxruntime")
    names = program.call_spec.out_spec.context
    model = torch.onnx.export(program, output_names=names, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert [y.name for y in session.get_outputs()] == names

    def run(*args, **kwargs):
        feed = dict(zip([x.name for x in session.get_inputs()], args, strict=False)) | kwargs
        results = session.run(None, {name: x.numpy() for name, x in feed.items()})
        return dict(zip(names, map(torch.from_numpy, results), strict=True))

    return run


def fields(prediction, prefix=""):
    return {prefix + name: x for name, x in vars(prediction).items() if x is not None}


def assert_same(actual, prediction):
    expected = prediction if isinstance(prediction, dict) else fields(prediction)
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


class Forward(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.drop = function, nn.Dropout(0.3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def all_kinds():
    branch = sd.DropLayer(nn.Conv2d(40, 40, 1), 0.3)
    convolution = sd.DropConv2d(40, 6, 3, dropout=sd.DropBlock2d(0.3, 2))
    stem = [nn.Conv2d(3, 40, 3), nn.BatchNorm2d(40), nn.ReLU(), sd.DropChannel2d(0.2), branch]
    return nn.Sequential(*stem, convolution, nn.Dropout(0.4, inplace=True), nn.Flatten(), nn.Linear(54, 5))


@pytest.mark.parametrize("stratified", [False, True])
def test_all_kinds_of_mask_for_any_batch(stratified):
    mc = sd.MonteCarlo(all_kinds(), 6, seed=2**64 - 3, stratified=stratified)
    program = mc.export(torch.randn(2, 3, 7, 7), dynamic_shapes=BATCH)
    for run in (in_torch(program), in_onnx_runtime(program)):
        for x in (3 * torch.randn(1, 3, 7, 7), 3 * torch.randn(5, 3, 7, 7)):
            assert mc(x).mutual_information.min() > 0.005
            assert_same(run(x), mc(x))
    rows = [node.meta["val"].shape[0] for node in program.graph.nodes if "convolution" in str(node.target)]
    assert [count.node.expr / rows[0].node.expr for count in rows] == [1, 6, 6]  # the stem runs once


def test_without_a_seed_each_run_differs():
    layers = [sd.Dropout(0.25), sd.DropChannel1d(0.25), sd.DropBlock1d(0.25, 2, exact_rate=True)]
    model = Forward(
        lambda m, x: torch.stack([layer(x) == 0 for layer in m.layers], 1).float(), layers=nn.ModuleList(layers)
    )
    x = torch.ones(8, 50, 6)
    program = sd.MonteCarlo(model, 40, task="regression").export(x)
    for run in (in_torch(program), in_onnx_runtime(program)):
        first, second = run(x)["mean"], run(x)["mean"]
        assert (first != second).transpose(0, 1).flatten(1).any(1).all()
        torch.testing.assert_close(first.mean((0, 2, 3)), torch.full((3,), 0.25), rtol=0, atol=0.02)  # 6 errors


def test_without_a_seed_masks_are_still_stratified():
    x = torch.ones(2, 40)
    run = in_torch(sd.MonteCarlo(nn.Dropout(0.3), 4, task="regression", stratified=True).export(x))
    first, second = run(x)["mean"], run(x)["mean"]
    assert not torch.equal(first, second)
    assert set((first * 0.7 * 4).round().flatten().tolist()) == {2, 3}


def test_the_options_of_masks():
    timm = pytest.importorskip("timm")
    layers = [
        sd.DropBlock2d(0.3, 3, normalize="batch", couple_channels=True),
        sd.DropBlock3d(0.3, 2, exact_rate=True),  # which takes this input for one unbatched volume
        timm.layers.DropBlock2d(0.3, 4),
        timm.layers.DropPath(0.3, scale_by_keep=False),
        sd.StochasticDepth(0.5, "batch"),
        sd.DropBlock2d(1.0, 2),
        nn.Dropout(1.0),
    ]

    def forward(m, x):
        odd = m.drop(x.sum()) + m.drop(x[0, 0, 0]) + m.drop(x.half()).float()
        return torch.stack([odd, *[layer(x) for layer in m.layers]], 1)

    x = torch.randn(2, 3, 5, 6)
    mc = sd.MonteCarlo(Forward(forward, layers=nn.ModuleList(layers)), 5, seed=1, task="regression")
    assert_same(in_torch(mc.export(x))(x), mc(x))


def mixing(m, x):
    y = m.drop(x)
    parts = [
        y - y.mean(0),
        y.softmax(0) * x,
        y.transpose(0, 1).contiguous().t(),
        torch.cat([x, y]).flip(0)[::2],
        y @ y.t() @ x,
        y.gather(1, y.argsort(1, descending=True)) / y.abs().sum().clamp_min(1),
        y[0].expand_as(x) + y.view(-1, 2).amax(1, keepdim=True).repeat(1, 2).view(y.shape),
        F.batch_norm(y, None, None, training=True),
    ]
    y[:, 1] += y[:, 0]
    return torch.stack([*parts, y], 1)


def test_ops_across_the_batch_do_not_mix_the_samples():
    mc, x = sd.MonteCarlo(Forward(mixing), 3, seed=0, task="regression"), torch.randn(5, 4)
    assert_same(in_torch(mc.export(x[:3].clone(), dynamic_shapes=BATCH))(x), mc(x))


def test_tasks_and_several_outputs():
    def forward(m, x):
        y = m.drop(x)
        return {"a": y, "b": (y.softmax(-1), y.sigmoid(), y.argmax(1)), "c": (y + 1000, y / 2), "d": x, "e": y}

    task = {"a": "segmentation", "b": ("classification", "multilabel", None), "c": "gaussian", "d": "multilabel"}
    options = {"task": task, "class_axis": {"b": -1}, "outputs": {"b": "probabilities"}, "temperature": 1.5}
    mc, x = sd.MonteCarlo(Forward(forward), 4, seed=0, masks="shared", **options), torch.randn(2, 3, 5)
    p = mc(x)
    parts = {"a.": p["a"], "b.0.": p["b"][0], "b.1.": p["b"][1], "c.": p["c"], "d.": p["d"]}
    expected = {name: y for prefix, part in parts.items() for name, y in fields(part, prefix).items()}
    assert_same(in_torch(mc.export(x))(x), expected)


def test_no_value_or_input_takes_the_name_of_an_output():
    class Pooling(nn.Sequential):
        def forward(self, samples):
            return super().forward(samples - samples.mean())

    model = Pooling(nn.Conv2d(3, 4, 1), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    mc, x = sd.MonteCarlo(model, 3, seed=0), torch.randn(2, 3, 4, 4)
    program = mc.export(x, dynamic_shapes={"samples": BATCH[0]})
    for run in (in_torch(program), in_onnx_runtime(program)):
        assert_same(run(x), mc(x))


def test_any_key_names_its_output():
    keys, x = ["size[mm]", "size[mm] x2", "it's", 3], torch.randn(2, 3)
    mc = sd.MonteCarlo(Forward(lambda m, x: {key: m.drop(x) for key in keys}), 3, seed=0, task="regression")
    expected = {name: y for key, part in mc(x).items() for name, y in fields(part, f"{key}.").items()}
    assert_same(in_torch(mc.export(x))(x), expected)
    keys.append("3")
    with pytest.raises(ValueError, match=r"both named 3\.mean"):
        mc.export(x)


def test_a_dropped_infinity_gives_zero():
    x = torch.tensor([torch.inf, -torch.inf, torch.nan]).repeat(4, 5)
    mc = sd.MonteCarlo(Forward(lambda m, x: m.drop(x).nan_to_num(1, 2, 3)), 4, seed=0, task="regression")
    program = mc.export(x)
    for run in (in_torch(program), in_onnx_runtime(program)):
        assert_same(run(x), mc(x))


def test_a_transformer_with_keywords_and_any_length():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=8, n_layers=1, n_heads=2, hidden_dim=8, initializer_range=0.5
    )
    mc = sd.MonteCarlo(transformers.DistilBertForSequenceClassification(config), 3, seed=0, functional=True)

    def batch(rows, length):
        mask = torch.arange(length) < length - torch.arange(rows)[:, None]
        return {"input_ids": torch.randint(20, (rows, length)), "attention_mask": mask.long()}

    axes, later = {0: Dim("batch"), 1: Dim("length", max=100)}, batch(3, 37)
    program = mc.export(**batch(2, 5), dynamic_shapes={"input_ids": axes, "attention_mask": axes})
    assert_same(in_torch(program)(**later), mc(**later).logits)


def test_what_the_model_assumes_of_shapes_is_kept():
    mc = sd.MonteCarlo(Forward(lambda m, x: m.drop(x) * (2 if x.shape[0] > 3 else 1)), 2)
    run = mc.export(torch.ones(5, 2), dynamic_shapes=({0: Dim.AUTO},)).module()
    assert run(torch.ones(7, 2))["mean"].shape == (7, 2)
    with pytest.raises((AssertionError, RuntimeError), match=">= 4"):
        run(torch.ones(2, 2))


def test_a_saved_program_has_weights_of_its_own(tmp_path):
    model, x = nn.Sequential(nn.BatchNorm1d(3), sd.Dropout(), nn.Linear(3, 2)), torch.randn(2, 3)
    mc = sd.MonteCarlo(model, 2, seed=0)
    program, expected = mc.export(x), mc(x)
    assert all(module.training for module in model.modules())
    nn.init.zeros_(model[2].weight)
    torch.export.save(program, tmp_path / "mc.pt2")
    assert_same(in_torch(torch.export.load(tmp_path / "mc.pt2"))(x), expected)


def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, y: 2 * y)
    return nn.Sequential(nn.Dropout(), layer)


@pytest.mark.filterwarnings("ignore:most of the work")
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Dropout(), {"tolerance": 0.1}, "tolerance=0.1"),
        (hooked(), {}, "a forward hook on 1"),
        (Forward(lambda m, x: x if m.drop(x).sum() > 0 else -x), {}, "reads a value that depends on the sample"),
        (nn.Sequential(nn.RReLU()), {"extra_layers": [nn.RReLU]}, "cannot export.*(random|extra_layers)"),
        (Forward(lambda m, x: m.drop(sd.functional.dropout(x, key=sd.Key(1)))), {}, "a key of its own"),
        (sd.DropBlock1d(0.2, 2), {}, "DropBlock for the dynamic shape"),
    ],
)
def test_what_cannot_be_exported_is_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        sd.MonteCarlo(model, 2, class_axis=1, **options).export(torch.randn(2, 3, 8), dynamic_shapes=({2: Dim.AUTO},))
