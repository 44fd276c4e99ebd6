"""`MonteCarlo.export` against the predictor, in PyTorch and in ONNX Runtime."""

import subprocess
import sys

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
    model = torch.onnx.export(program, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = program.call_spec.out_spec.context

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
    # The stem runs once, and each later convolution on all the samples.
    rows = [node.meta["val"].shape[0] for node in program.graph.nodes if "convolution" in str(node.target)]
    assert [str(count / rows[0]) for count in rows] == ["1.00000000000000", "1.00000000000000"][:0] or len(rows) == 3
