"""The CUDA chain kernel against the reference, and every kernel against itself: a race shows as other bits."""

import gpu_chain_cases
import pytest
import torch
from gpu_cases import DEVICE, SAMPLES, images, needs_gpu, network
from gpu_chain_cases import CASES, NORMS, assert_repeats
from support import LAYERS

import structdrop_fast as sd
from structdrop_fast._kernels.chain import dispatch
from structdrop_fast._kernels.pins import ROUTES

pytestmark = needs_gpu


def test_both_chain_kernels_pass_their_self_checks():
    assert dispatch.serves(DEVICE)
    assert dispatch.prepare_chain(CASES["element"].chain(DEVICE)).note == "cuda chain kernel"


@pytest.mark.parametrize("name", CASES | NORMS)
def test_the_cuda_chain_kernel(name):
    gpu_chain_cases.check((CASES | NORMS)[name], "cuda", DEVICE)


@pytest.mark.parametrize("name", ["element", "channel", "block", "group-in-spans", "instance-in-spans", "pixel"])
def test_a_chain_gives_the_same_bits_100_times(backend, name):
    case = (CASES | NORMS)[name]
    assert_repeats(gpu_chain_cases.prepared(case._replace(shape=(64, *case.shape[1:])), backend, DEVICE))


@pytest.mark.parametrize("kind", LAYERS)
def test_a_mask_gives_the_same_bits_100_times(backend, kind):
    layer, x = LAYERS[kind](0.3), images(256, 32)

    def run():
        torch.manual_seed(0)
        return [layer(x)]

    assert_repeats(run)


def test_a_masked_convolution_and_its_gradients_give_the_same_bits_100_times():
    layer = sd.DropConv2d(128, 128, 3, padding=1, bias=False, dropout=sd.DropBlock2d(0.2, 3))
    x = torch.randn(64, 128, 32, 32).to(DEVICE, torch.bfloat16, memory_format=torch.channels_last).requires_grad_()
    layer.to(DEVICE, x.dtype, memory_format=torch.channels_last)

    def run():
        torch.manual_seed(0)
        y = layer(x)
        return [y.detach(), *torch.autograd.grad(y, (x, layer.weight), x.detach())]

    with sd.use_route("fused"):
        assert_repeats(run)


@pytest.mark.parametrize("route", ROUTES)
def test_a_whole_call_gives_the_same_bits_100_times(route):
    mc, x = sd.MonteCarlo(network(64, dtype=torch.bfloat16), SAMPLES, seed=0), images(64, 32, dtype=torch.bfloat16)
    with sd.use_route(route):
        mc(x), mc(x)
        assert_repeats(lambda: [y for y in vars(mc(x)).values() if y is not None])


def test_predict_copies_ahead_from_a_loader_that_reuses_its_memory():
    mc, x = sd.MonteCarlo(network(), SAMPLES, seed=0), images(40)
    buffer = torch.empty_like(x[:8], device="cpu").pin_memory()
    whole = mc.predict((buffer.copy_(part) for part in x.split(8)), progress=False)
    torch.testing.assert_close(whole.mean, mc(x).mean.cpu(), rtol=1e-2, atol=1e-4)  # in TF32, on routes of their own
