"""The layers inside the rest of PyTorch, and inside other libraries' MC wrappers."""

import os
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
import torchvision
from support import LAYERS, assert_same, relative_error
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.feature_extraction import create_feature_extractor

import structdrop_fast as sd


def network():
    """Every kind of layer, and both ways in which `add_dropout` attaches one."""
    block = sd.add_dropout(sd.add_dropout(torchvision.models.resnet.BasicBlock(8, 8), "block", where="*"), "layer", 0.3)
    residual = sd.DropLayer(nn.Sequential(sd.Dropout2d(0.2), nn.Conv2d(8, 8, 1)), 0.3)
    return nn.Sequential(nn.Conv2d(3, 8, 3), block, residual, nn.Flatten(), sd.Dropout(0.2), nn.Linear(8 * 36, 4))


@pytest.fixture
def x():
    torch.compiler.reset()
    return torch.randn(6, 3, 8, 8)


@pytest.mark.parametrize("kind", LAYERS)
def test_autocast(kind):
    layer, x = LAYERS[kind](0.3), torch.randn(4, 8, 6, 6, requires_grad=True)
    conv = sd.DropConv2d(8, 8, 3, dropout=layer)
    with torch.autocast("cpu"), sd.sampling(conv, seed=0):
        y = conv(x)
        assert (y.dtype, layer(x).dtype, layer(x.bfloat16()).dtype) == (torch.bfloat16, torch.float32, torch.bfloat16)
    with torch.autocast("cpu"), sd.sampling(layer, seed=0):
        assert_same(y, nn.functional.conv2d(layer(x), conv.weight, conv.bias))
    y.sum().backward()
    assert x.grad.dtype == conv.weight.grad.dtype == torch.float32


def test_a_whole_network_compiles_and_trains_alike(x):
    model, results = network(), []
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(torch.autograd.grad(run(x).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("strict", [False, True])
def test_export(x, strict):
    model, batch = network(), ({0: torch.export.Dim("batch")},)
    training = torch.export.export(model, (x,), dynamic_shapes=batch, strict=strict).module()
    assert not torch.equal(training(x[:5]), training(x[:5]))
    program = torch.export.export(model.eval(), (x,), strict=strict)
    assert "structdrop" not in str(program.graph)
    assert_same(program.module()(x), model(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("seed", [None, 0])
def test_an_export_under_sampling_varies_or_is_refused(x, strict, seed):
    model = network().eval()
    with sd.sampling(model, seed=seed):
        if strict or seed is not None:
            with pytest.raises(Exception, match="cannot be exported"):
                torch.export.export(model, (x,), strict=strict)
            return
        exported = torch.export.export(model, (x,), strict=strict).module()
    assert not torch.equal(exported(x), exported(x))


def test_onnx_in_eval_mode(x, tmp_path):
    model = network().eval()
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert relative_error(torch.from_numpy(y), model(x).detach()) < 1e-5


def test_fx_traces_a_model_in_training_mode(x):
    extractor = create_feature_extractor(network(), ["2.add"])
    assert not torch.equal(extractor(x)["2.add"], extractor(x)["2.add"])
    assert_same(extractor.eval()(x), extractor(x))


def test_the_meta_device(x):
    with torch.device("meta"):
        model = network()
        y = model(torch.ones(6, 3, 8, 8))
        y.sum().backward()
    assert (y.device.type, y.shape) == ("meta", (6, 4))
    model.to_empty(device="cpu").load_state_dict(network().state_dict())
    assert model(x).isfinite().all()


def test_per_example_gradients(x):
    model = network().eval()
    for module in model.modules():
        module.training = isinstance(module, nn.modules.dropout._DropoutNd)

    def loss(parameters, image):
        return torch.func.functional_call(model, parameters, image[None]).sum()

    per_example = torch.vmap(torch.func.grad(loss), (None, 0), randomness="different")
    gradients = per_example(dict(model.named_parameters()), x[:1].expand_as(x))["0.weight"]
    assert not torch.equal(gradients[0], gradients[1])


def test_distributed_data_parallel_with_dropped_branches(tmp_path):
    command = [sys.executable, Path(__file__).with_name("ddp_worker.py")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([*command, str(rank), tmp_path], env=environment) for rank in range(2)]
    assert [process.wait(timeout=180) for process in ranks] == [0, 0]
    assert_same(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"))


def masked_batch(images):
    return sd.functional.drop_block2d(torch.stack(images), 0.3, 3, key=sd.Key(0))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_data_loader_workers_fork_after_the_kernels_have_run(threads):
    threads(2)
    images = list(torch.randn(4, 64, 64, 64))
    expected = masked_batch(images)
    loader = DataLoader(images, 4, num_workers=1, collate_fn=masked_batch, multiprocessing_context="fork", timeout=60)
    assert_same(next(iter(loader)), expected)


def test_inside_torch_uncertainty(x):
    methods = pytest.importorskip("torch_uncertainty.methods")
    model = network()
    samples = methods.mc_dropout(model, num_estimators=2).eval()(x).view(2, 6, 4)
    assert not torch.equal(*samples)
    assert not model[1].bn2.running_mean.any()


def test_inside_baal(x):
    dropout = pytest.importorskip("baal.bayesian.dropout")
    model = dropout.MCDropoutModule(network()).eval()
    assert isinstance(model.parent_module[4], sd.Dropout)
    with sd.sampling(model):
        assert not torch.equal(model(x), model(x))
