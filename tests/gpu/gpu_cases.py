"""What the GPU tests share. In a dry run they take CPU tensors and the cpu backend, unless marked `interpreted`."""

import contextlib
import copy
import os

import pytest
import torch
from support import plain_pass, randomise_norms, relative_error
from torch import nn

import structdrop_fast as sd

ON_GPU = torch.cuda.is_available()
DRY_RUN = not ON_GPU and os.environ.get("STRUCTDROP_GPU_DRY_RUN") == "1"
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
SAMPLES = 4
CALLS = 4  # a plain call, a capture and two replays

needs_device = pytest.mark.skipif(not (ON_GPU or DRY_RUN), reason="runs in `make gpu` and in its dry run")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def interpreted(test):
    """In a dry run, the test runs in Triton's interpreter. That is too slow for all of them."""
    return test if ON_GPU else pytest.mark.parametrize("backend", ["triton"], indirect=True)(test)


def network(width=16, device=DEVICE, dtype=torch.float32):
    """All four kinds of mask, a shared stem and a residual."""

    def unit(dropout):
        return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), sd.DropConv2d(width, width, 3, 1, 1, dropout=dropout))

    model = nn.Sequential(
        nn.Conv2d(8, width, 1),
        unit(sd.DropBlock2d(0.2, 3)),
        sd.DropLayer(unit(sd.DropChannel2d(0.2)), 0.3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        sd.Dropout(0.2),
        nn.Linear(width, 40),
    )
    return randomise_norms(model).eval().to(device, dtype, memory_format=torch.channels_last)


def images(count=None, size=None, device=DEVICE, dtype=torch.float32):
    count, size = count or (9 if ON_GPU else 2), size or (13 if ON_GPU else 4)
    return torch.randn(count, 8, size, size).to(device, dtype, memory_format=torch.channels_last)


def plain_passes(model, x, seed, samples):
    return torch.stack([plain_pass(model, x, seed=seed, sample=t) for t in samples]).cpu()


def assert_samples(result, model, x, seed=0, samples=range(SAMPLES), autocast=None):
    """Against float32 on the CPU: to 1e-4, or in a half type with at most twice the error of plain passes in it."""
    expected = plain_passes(copy.deepcopy(model).to("cpu", torch.float32), x.to("cpu", torch.float32), seed, samples)
    bound = 1e-4
    if result.element_size() == 2:
        with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            plain = plain_passes(model, x, seed, samples)
        assert result.dtype == plain.dtype
        bound = 2 * relative_error(plain, expected)
    assert result.device == x.device
    assert relative_error(result.cpu(), expected) <= bound


def assert_planned(mc, x, backend, replayed=ON_GPU):
    plan = mc.explain(x)
    assert f"backend: {backend} " in plan
    assert "plain passes" not in plan
    assert ("CUDA graph: replayed" in plan) == replayed, plan
    return plan


@contextlib.contextmanager
def never_waiting():
    """Makes it an error for the host to wait for the device."""
    with contextlib.ExitStack() as stack:
        if ON_GPU:
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        yield
