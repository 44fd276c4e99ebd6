"""Plans for a GPU, run in Triton's interpreter if there is none: they equal plain passes, and leave PyTorch nothing."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import plain_pass, randomise_norms, relative_error
from torch import nn

import structdrop_fast as sd
from structdrop_fast._compiler.explain import _rows
from structdrop_fast._compiler.traits import trait_of
from structdrop_fast._kernels.gpu import costs
from structdrop_fast._kernels.target import ALGORITHMS, Schedule
from structdrop_fast._keys import Mask

pytest.importorskip("triton.language")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _on_triton(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with sd.use_backend("triton"):
        yield


def sampled_steps(model, x, algorithm="unfused", **options):
    """What each sample's steps compute, once they are known to equal plain passes. PyTorch's own say so."""
    model, x = randomise_norms(model).eval().to(DEVICE), x.to(DEVICE)
    mc = sd.MonteCarlo(model, 2, seed=0, **options)
    with sd.use_route(algorithm):
        for t, sample in enumerate(mc.sample(x)):
            expected = plain_pass(model, x, sample=t, masks=mc.masks, strata=2 if mc.stratified else None)
            assert relative_error(sample, expected) < 1e-4
        _, key, settings, _ = mc._options()
        plan = mc._engine.begin(model, ((x,), {}), key, settings, None).plan  # `explain` would run it again
        assert not plan.opaque
        steps = [step for step in plan.program(2).program.instructions if not trait_of(step.node.op).free]
    ours = [isinstance(step.op, (Schedule, Mask)) for step in steps]
    return ["torch " * (not own) + next(_rows(step))[1] for step, own in zip(steps, ours, strict=True)]


def varied(model):
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("dims", "norm", "activation", "names"),
    [
        (1, lambda: nn.BatchNorm1d(6), nn.ReLU6(), "batch_norm + hardtanh"),
        (1, lambda: nn.InstanceNorm1d(6), nn.GELU(), "instance_norm + gelu"),
        (2, lambda: nn.GroupNorm(2, 6), nn.SiLU(), "group_norm + silu"),
        (2, lambda: nn.LayerNorm((6, 4, 4)), nn.Hardswish(), "native_layer_norm + hardswish"),
        (2, lambda: nn.BatchNorm2d(6, affine=False), nn.LeakyReLU(0.2), "batch_norm + leaky_relu"),
        (3, lambda: nn.InstanceNorm3d(6, affine=True), nn.PReLU(6), "instance_norm + _prelu_kernel"),
        (3, lambda: nn.BatchNorm3d(6), nn.Sigmoid(), "batch_norm + sigmoid"),
    ],
)
def test_one_kernel_lies_between_two_convolutions(dims, norm, activation, names):
    conv = getattr(nn, f"Conv{dims}d")
    layers = [[conv(width, 6, 3, padding=1), norm(), activation, sd.Dropout(0.25)] for width in (3, 6)]
    model = varied(nn.Sequential(*layers[0], *layers[1], conv(6, 2, 1, bias=False)))
    steps = sampled_steps(model, torch.randn(2, 3, *[4] * dims))
    assert steps[-2].endswith(f"conv{dims}d + {names} + element mask (p=0.25)")
    assert steps[-1] == f"conv{dims}d"
    assert len(steps) <= 3
    assert "torch" not in str(steps)


class Model(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.run = forward
        self.conv, self.other = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1, bias=False)
        self.depthwise, self.up = nn.Conv2d(8, 8, 5, padding=2, groups=8), nn.ConvTranspose2d(8, 4, 3, 2, 1, 1, 2)
        self.bn, self.ln, self.gn, self.prelu = nn.BatchNorm2d(8), nn.LayerNorm(8), nn.GroupNorm(4, 8), nn.PReLU()
        self.drop, self.channels, self.rows = sd.DropBlock2d(0.3, 2), sd.DropChannel2d(0.3), sd.StochasticDepth(0.5)
        self.counted, self.gain = sd.DropBlock2d(0.3, 2, normalize="batch"), nn.Parameter(torch.randn(8, 1, 1))
        varied(self)

    def forward(self, x):
        return self.run(self, x)


def pre_activation(m, x):
    x = m.conv(m.drop(x)) + x
    return m.other(m.channels(m.bn(x).relu())) + x


def gated(m, x):
    y = F.silu(m.depthwise(m.channels(x)))
    return m.other(m.drop(y * F.hardsigmoid(m.other(y.mean((2, 3), keepdim=True)))))


def read_before_the_residual_exists(m, x):
    y = m.conv(m.drop(x)).relu()
    return y + F.avg_pool2d(y, 3, 1, 1)


def channels_last_norm(m, x):
    y = m.ln(m.depthwise(m.drop(x)).permute(0, 2, 3, 1))
    return x + m.rows(m.gain * F.gelu(y, approximate="tanh").permute(0, 3, 1, 2)) + y.sum()


BLOCK, CHANNEL, LAYER = "block mask (p=0.3)", "channel mask (p=0.3)", "layer mask (p=0.5)"
FORWARDS = {
    "pre-activation": (pre_activation, f"{BLOCK} + conv2d + add + batch_norm + relu + {CHANNEL}"),
    "first layer": (lambda m, x: m.conv(m.drop(m.bn(m.other(x)).relu())), f"batch_norm + relu + {BLOCK} + conv2d"),
    "a gate": (gated, f"mul + {BLOCK}"),
    "two masks": (lambda m, x: m.drop(x + m.rows(m.other(m.conv(m.drop(x))))), f"conv2d + {LAYER} + add + {BLOCK}"),
    "mask first": (lambda m, x: m.prelu(m.channels(m.gn(m.up(m.drop(x)).repeat(1, 2, 1, 1)))), "conv2d"),
    "a late residual": (read_before_the_residual_exists, f"{BLOCK} + conv2d + relu"),
    "permuted": (
        channels_last_norm,
        "conv2d + native_layer_norm + gelu + mul + " + LAYER + " + add",
    ),
    "a norm of a sum": (lambda m, x: m.gn(m.drop(m.conv(m.drop(x))) + x) * 2 + 1, None),
    "its own operand": (lambda m, x: (y := m.conv(m.drop(x))) * y.sigmoid() + y * y, None),
    "counted": (lambda m, x: m.conv(m.counted(m.conv(m.drop(x)).relu())), f"{BLOCK} + conv2d + relu"),
    "a half type on the way": (lambda m, x: (m.conv(m.drop(x)) * 1e5).half().float().clamp(-1, 1), None),
    "part of a map": (lambda m, x: m.conv(m.drop(x)) * x[:, :, :1] + x[:1, :1], None),
}


@pytest.mark.parametrize(
    ("name", "algorithm"), [*zip(FORWARDS, itertools.cycle(ALGORITHMS)), ("pre-activation", "unfused")]
)
def test_steps_are_fused_in_a_users_model(name, algorithm):
    forward, step = FORWARDS[name]
    steps = sampled_steps(Model(forward), torch.randn(3, 8, 4, 5), algorithm)
    assert step is None or step in steps, steps


@pytest.mark.parametrize("options", [{"masks": "shared"}, {"stratified": True}, {"chunk_size": 1}], ids=str)
def test_each_kind_of_stream(options):
    model = Model(lambda m, x: x + m.rows(m.other(m.channels(m.conv(m.channels(x))))))
    sampled_steps(model, torch.randn(1 + ("masks" in options), 8, 2, 3), "fused", **options)


def test_a_changed_norm_is_folded_again():
    model, x = randomise_norms(Model(pre_activation)).eval().to(DEVICE), torch.randn(2, 8, 4, 4, device=DEVICE)
    mc = sd.MonteCarlo(model, 1, seed=0)
    with sd.use_route("unfused"):
        mc.sample(x)
        model.bn.weight.data = -model.bn.weight.data
        model.bn.running_mean.data += 1
        assert relative_error(mc.sample(x)[0], plain_pass(model, x, sample=0)) < 1e-4


@pytest.mark.usefixtures("stops_from_eight")
def test_stopped_examples_leave_a_fused_op():
    model = Model(lambda m, x: m.channels(m.conv(m.channels(x)) * x.mean((2, 3), keepdim=True) + x).mean((2, 3)))
    x = torch.randn(4, 8, 2, 2, device=DEVICE) * torch.tensor([1e-3, 30, 1e-3, 30], device=DEVICE).view(-1, 1, 1, 1)
    mc = sd.MonteCarlo(model.eval().to(DEVICE), 12, seed=0, task="regression", tolerance=0.01)
    with sd.use_route("unfused"):
        prediction = mc(x)
        assert "stopped examples leave the batch" in mc.explain(x)
    with sd.use_backend("reference"):
        expected = mc(x)
    assert prediction.samples.tolist() == [8, 12, 8, 12]
    assert relative_error(prediction.mean, expected.mean) < 1e-4


def test_under_autocast_a_fused_op_takes_the_casts():
    model, x = randomise_norms(Model(pre_activation)).eval().to(DEVICE), torch.randn(2, 8, 4, 4, device=DEVICE)
    mc, exact = sd.MonteCarlo(model, 1, seed=0), plain_pass(model, x, sample=0)
    with torch.autocast(DEVICE, torch.bfloat16), sd.use_route("fused"):
        assert relative_error(mc.sample(x)[0], exact) <= 2 * relative_error(plain_pass(model, x, sample=0), exact)
        assert f"conv2d + add + batch_norm + relu + {CHANNEL} + _to_copy  [fused" in mc.explain(x)


def test_monais_unet():
    nets = pytest.importorskip("monai.networks.nets")
    model = varied(nets.UNet(3, 1, 3, (4, 8, 8), (2, 2), num_res_units=2, dropout=0.1))
    steps = sampled_steps(model, torch.randn(1, 1, 8, 8, 8))
    assert "conv3d + instance_norm + element mask (p=0.1) + _prelu_kernel + add" in steps
    assert {step for step in steps if "torch" in step} == {"torch cat"}


@pytest.mark.parametrize("name", ["efficientnet", "convnext"])
def test_torchvisions_blocks(name):
    models = pytest.importorskip("torchvision.models")
    if name == "convnext":
        block = models.convnext.CNBlock(8, 0.5, 0.3)
    else:
        block = models.efficientnet.MBConv(models.efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1), 0.3, nn.BatchNorm2d)
    steps = sampled_steps(nn.Sequential(nn.Dropout2d(0.2), varied(block)), torch.randn(2, 8, 5, 5), "fused")
    assert {step for step in steps if "torch" in step} <= {"torch mean"}, steps


class Attends(nn.Module):
    """Attention as Hugging Face's eager code writes it, with the softmax in float32."""

    def __init__(self):
        super().__init__()
        self.qkv, self.drop = nn.Linear(16, 48), nn.Dropout(0.2)
        self.register_buffer("bias", torch.randn(2, 5, 5))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT / 3 + self.bias).softmax(-1, dtype=torch.float32).to(q.dtype)
        return (self.drop(weights) @ v).transpose(1, 2).flatten(2)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 40, activation="gelu", batch_first=True)
    return varied(nn.Sequential(nn.Dropout(0.1), Attends(), layer))


def test_an_encoder_leaves_pytorch_only_its_matrix_products():
    steps = sampled_steps(encoder(), torch.randn(2, 5, 16))
    assert "torch" not in str(steps)
    assert sum("attention + " in step for step in steps) == 2, steps
    assert sum(step.endswith("addmm + element mask (p=0.1) + add + native_layer_norm") for step in steps) == 2, steps


@pytest.mark.parametrize("autocast", [False, True])
def test_attention_in_a_half_type_is_fused_past_its_casts(autocast):
    model, x = encoder().eval().to(DEVICE), torch.randn(1, 5, 16, device=DEVICE)
    exact = plain_pass(model, x, sample=0)
    model, x = (model, x) if autocast else (model.bfloat16(), x.bfloat16())
    mc = sd.MonteCarlo(model, 1, seed=0, task="regression")
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        assert relative_error(mc.sample(x)[0], exact) <= 2 * relative_error(plain_pass(model, x, sample=0), exact)
        assert mc.explain(x).count("[triton attention kernel]") == 2


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "autotuned"])
def test_fast_multiplies_in_bf16(algorithm, monkeypatch, tmp_path):
    monkeypatch.setattr(costs, "FLOAT32", 1e6)  # or no layer this small would gain
    monkeypatch.setenv("STRUCTDROP_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(
        *(("STRUCTDROP_ROUTE", algorithm) if algorithm in ALGORITHMS else ("STRUCTDROP_AUTOTUNE", "now"))
    )
    layers = nn.Dropout(0.3), nn.Conv1d(16, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 64)
    model, x = nn.Sequential(*layers).eval().to(DEVICE), torch.randn(2, 16, 3, device=DEVICE)
    fast, exact = (sd.MonteCarlo(model, 8, seed=0, task="regression", precision=name) for name in ("fast", "exact"))
    with sd.use_backend("reference"):
        expected = exact.sample(x)
    for _ in range(1 if algorithm in ALGORITHMS else 2):
        assert 1e-4 < relative_error(fast.sample(x), expected) < 2e-2
    plan = fast.explain(x)
    assert "precision: fast, 2 layers in bf16" in plan
    steps = plan.partition("computed for each sample")[2]  # the lines above name whatever took long
    assert [steps.count(text) for text in ("convolution in bf16", "product in bf16", "long enough")] == [1, 1, 0]
