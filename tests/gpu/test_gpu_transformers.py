"""Transformers and precision="fast" on a GPU, through replays of their graphs."""

import pytest
import torch
from gpu_cases import (
    CALLS,
    DEVICE,
    ON_GPU,
    SAMPLES,
    assert_planned,
    assert_samples,
    images,
    interpreted,
    needs_device,
    network,
)
from support import relative_error
from torch import nn

import structdrop_fast as sd
from structdrop_fast._kernels.gpu import costs
from structdrop_fast._kernels.target import ALGORITHMS

pytestmark = needs_device

WIDTH, TOKENS = (128, 197) if ON_GPU else (16, 5)


class Encoder(nn.Module):
    """Padded, so that attention has a bias."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, activation="gelu", batch_first=True)
        self.register_buffer("padding", torch.arange(TOKENS) >= torch.tensor([[TOKENS], [3]]))

    def forward(self, x):
        return self.layer(x, src_key_padding_mask=self.padding)


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16] if ON_GPU else [torch.bfloat16])
def test_an_encoder_layer(backend, dtype):
    model, x = Encoder().eval().to(DEVICE, dtype), torch.randn(2, TOKENS, WIDTH).to(DEVICE, dtype)
    mc = sd.MonteCarlo(model, SAMPLES, seed=0, task="regression")
    results = [mc.sample(x) for _ in range(CALLS if ON_GPU else 1)]
    assert_samples(results[0], model, x)
    assert all(torch.equal(result, results[0]) for result in results)
    plan = assert_planned(mc, x, backend)
    assert (plan.count("[triton attention kernel]"), plan.count("[PyTorch's matrix product")) == (1, 4), plan


@interpreted
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_fast_plan_is_replayed(backend, algorithm, monkeypatch):
    for rate in ("FLOAT32", "TF32"):
        monkeypatch.setattr(costs, rate, 1e6)  # or no layer this small would gain
    layers = nn.Dropout(0.3), nn.Conv2d(8, 64, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 40)
    model, x = (network(64), images()) if ON_GPU else (nn.Sequential(*layers).eval(), images(size=1))
    fast, exact = (sd.MonteCarlo(model, SAMPLES, seed=0, precision=name) for name in ("fast", "exact"))
    with sd.use_route(algorithm):
        expected = exact.sample(x)
        for _ in range(CALLS if ON_GPU else 1):
            assert 1e-5 < relative_error(fast.sample(x), expected) < 2e-2
        assert "layers in bf16" in assert_planned(fast, x, backend)
