"""The GPU backends on real CUDA tensors. With a GPU, a backend that is missing or that did not run is a failure."""

import contextlib
import importlib
from unittest import mock

import cuda_cases
import pytest
import torch
from cuda_cases import CASES, LARGE, Case, assert_same_bits, block

from structdrop_fast import _backends, use_backend
from structdrop_fast._backends import self_check
from structdrop_fast._keys import Activation
from structdrop_fast._ops import rate_tensor
from structdrop_fast._ops.fused import fused_drop
from structdrop_fast.reference import _masks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = torch.device("cuda", 0)
# Its boxes reach too far for one block, so every kernel runs, and with scratch memory.
WIDE = Case(block(3, count_kept=True), (2, 40, 4, 520), True, torch.float64, samples=3)


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    """Forces a backend, and fails the test if it launches nothing or if another one does."""
    name = request.param
    with use_backend(name), contextlib.ExitStack() as stack:
        module = _backends.load(name)
        spies = [mock.patch.object(module, f, wraps=getattr(module, f)) for f in ("drop", "count_dropped")]
        home = module if name == "cuda" else importlib.import_module(f"{module.__name__}.backward")
        spies.append(mock.patch.object(home, "drop_backward", wraps=home.drop_backward))
        calls = [stack.enter_context(spy) for spy in spies]
        other = _backends.load("triton" if name == "cuda" else "cuda")
        stack.enter_context(mock.patch.object(other, "drop", side_effect=AssertionError("another backend ran")))
        yield name
        assert any(call.called for call in calls)
        torch.cuda.synchronize()


def test_cuda_is_the_default_and_its_self_check_draws_nothing(monkeypatch):
    monkeypatch.setattr(_backends, "_fastest", {})
    _backends.failed_self_check.cache_clear()
    before = torch.cuda.get_rng_state(GPU)
    assert _backends.choose(GPU).NAME == "cuda", _backends.load("cuda").missing()
    assert torch.equal(torch.cuda.get_rng_state(GPU), before)


def test_self_check(backend):
    assert self_check.failure(_backends.load(backend), GPU) is None


def chosen(names):
    """Triton compiles a kernel for nearly every case, so it takes every third."""
    return [("cuda", name) for name in names] + [("triton", name) for name in list(names)[::3]]


@pytest.mark.parametrize(("backend", "name"), chosen(CASES), indirect=["backend"])
def test_kernels_match_the_reference(backend, name):
    cuda_cases.check_forward(CASES[name], backend, GPU)
    cuda_cases.check_backward(CASES[name], backend, GPU)
    if CASES[name].spec is not None:
        cuda_cases.check_count(CASES[name], backend, GPU)


@pytest.mark.skipif("torch.cuda.is_available() and torch.cuda.mem_get_info(GPU)[1] < 14 << 30", reason="needs 14 GiB")
@pytest.mark.parametrize(("backend", "name"), chosen(LARGE), indirect=["backend"])
def test_a_tensor_past_two_to_the_31_values(backend, name):
    cuda_cases.check_large(LARGE[name], backend, GPU, lambda count, dtype: torch.zeros(count, dtype=dtype, device=GPU))


def inputs_on(device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(WIDE.shape, dtype=WIDE.dtype, generator=generator).contiguous(memory_format=torch.channels_last)
    vectors = [torch.randn(WIDE.shape[1], dtype=WIDE.dtype, generator=generator) for _ in range(2)]
    return [t.to(device).requires_grad_() for t in (x, *vectors)]


def step(inputs, draw):
    x, scale, shift = inputs
    with torch.autograd.set_multithreading_enabled(False):  # `use_backend` holds only in the calling thread
        y = fused_drop(x, Activation(scale, shift, True), WIDE.spec, rate_tensor(WIDE.p), draw, samples=WIDE.samples)
        return y.detach(), *torch.autograd.grad(y, inputs, y.detach())


def assert_step(results, state=cuda_cases.STATE):
    x, scale, shift = inputs = inputs_on("cpu")
    y = _masks.drop(x, WIDE.mask(state=state), Activation(scale, shift, True))
    assert_same_bits(results[0], y.detach())
    torch.testing.assert_close([t.cpu() for t in results[1:]], list(torch.autograd.grad(y, inputs, y.detach())))


def test_work_goes_to_the_current_stream_and_never_waits(backend):
    stream = torch.cuda.Stream(GPU)
    with torch.cuda.stream(stream):
        inputs, draw = inputs_on(GPU), WIDE.mask(GPU).draw
        step(inputs, draw)
        late = draw._replace(state=torch.zeros_like(draw.state))
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the state before it is set
        late.state.copy_(draw.state)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = step(inputs, late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_step(results)


def test_a_graph_replays_with_new_masks(backend):
    stream, graph = torch.cuda.Stream(GPU), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        inputs, draw = inputs_on(GPU), WIDE.mask(GPU).draw
        step(inputs, draw)
    with torch.cuda.graph(graph, stream=stream):
        results = step(inputs, draw)
    for state in [(1, 2, 3), (4, 5, 6)]:
        draw.state.copy_(torch.tensor(state))
        graph.replay()
        assert_step(results, state)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_goes_to_the_tensors_own_device(backend):
    second = torch.device("cuda", 1)
    results = step(inputs_on(second), WIDE.mask(second).draw)
    assert torch.cuda.current_device() == 0
    assert_step(results)
