"""The GPU backends on real CUDA tensors. With a GPU, a backend that is missing or that did not run is a failure."""

import contextlib
from unittest import mock

import cuda_cases
import pytest
import torch
from cuda_cases import CASES, LARGE, Case, assert_same_bits, block

from structdrop_fast import use_backend
from structdrop_fast._kernels import select, self_check

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = torch.device("cuda", 0)
# Its boxes reach too far for one block, so every kernel runs, and with scratch memory.
WIDE = Case(block(3, count_kept=True), (2, 40, 4, 520), True, torch.float64, samples=3)


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    """Forces a backend, and fails the test if it launches nothing or if another one does."""
    name = request.param
    with use_backend(name), contextlib.ExitStack() as stack:
        module = select.load(name)
        spies = [mock.patch.object(module, f, wraps=getattr(module, f)) for f in ("bind_mask", "count_dropped")]
        calls = [stack.enter_context(spy) for spy in spies]
        other = select.load("triton" if name == "cuda" else "cuda")
        stack.enter_context(mock.patch.object(other, "bind_mask", side_effect=AssertionError("another backend ran")))
        yield name
        assert any(call.called for call in calls)
        torch.cuda.synchronize()


def test_cuda_is_the_default_and_its_self_check_draws_nothing(monkeypatch):
    monkeypatch.setattr(select, "_fastest", {})
    self_check.failure.cache_clear()
    before = torch.cuda.get_rng_state(GPU)
    assert select.target_of(GPU).name == "cuda", select.load("cuda").missing()
    assert torch.equal(torch.cuda.get_rng_state(GPU), before)


def test_self_check(backend):
    assert self_check.failure.__wrapped__(select.load(backend), GPU) is None


def chosen(names):
    """Triton compiles a kernel for nearly every case, so it takes every third."""
    return [("cuda", name) for name in names] + [("triton", name) for name in list(names)[::3]]


@pytest.mark.parametrize(("backend", "name"), chosen(CASES), indirect=["backend"])
def test_kernels_match_the_reference(backend, name):
    cuda_cases.check_forward(CASES[name], backend, GPU)
    cuda_cases.check_count(CASES[name], backend, GPU)


@pytest.mark.skipif("torch.cuda.is_available() and torch.cuda.mem_get_info(GPU)[1] < 14 << 30", reason="needs 14 GiB")
@pytest.mark.parametrize(("backend", "name"), chosen(LARGE), indirect=["backend"])
def test_a_tensor_past_two_to_the_31_values(backend, name):
    cuda_cases.check_large(LARGE[name], backend, GPU, lambda count, dtype: torch.zeros(count, dtype=dtype, device=GPU))


def inputs_on(device, state=cuda_cases.STATE):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(WIDE.shape, dtype=WIDE.dtype, generator=generator).contiguous(memory_format=torch.channels_last)
    return x.to(device), WIDE.call(state=state).to(device)


def step(x, call):
    shape = (call.mask.rows, *x.shape[1:])
    return call.run(x, torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last))


def assert_step(result, state=cuda_cases.STATE):
    x, call = inputs_on("cpu", state)
    assert_same_bits(result, call.expected(x))


def test_work_goes_to_the_current_stream_and_never_waits(backend):
    stream = torch.cuda.Stream(GPU)
    with torch.cuda.stream(stream):
        x, call = inputs_on(GPU)
        step(x, call)
        late = call._replace(state=torch.zeros_like(call.state))
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the state before it is set
        late.state.copy_(call.state)
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = step(x, late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_step(result)


def test_a_graph_replays_with_new_masks(backend):
    stream, graph = torch.cuda.Stream(GPU), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        x, call = inputs_on(GPU)
        step(x, call)
    with torch.cuda.graph(graph, stream=stream):
        result = step(x, call)
    for state in [(1, 2, 3), (4, 5, 6)]:
        call.state.copy_(torch.tensor(state))
        graph.replay()
        assert_step(result, state)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_goes_to_the_tensors_own_device(backend):
    second = torch.device("cuda", 1)
    result = step(*inputs_on(second))
    assert torch.cuda.current_device() == 0
    assert_step(result)
