"""`MonteCarlo` on a GPU, against plain passes of the reference on the CPU."""

import copy
import gc
import itertools
import math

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
    needs_gpu,
    network,
    never_waiting,
)
from support import plain_pass, randomise_norms, relative_error
from torch import nn

import structdrop_fast as sd
from structdrop_fast._kernels.pins import FUSED, ROUTES, use_route
from structdrop_fast._kernels.triton.conv import kept_plan

pytestmark = needs_device

GRAPHS = [False, True] if ON_GPU else [False]


def allocations_that_failed():
    return torch.cuda.memory_stats(DEVICE)["num_ooms"] if ON_GPU else 0


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16] if ON_GPU else [torch.bfloat16])
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_pinned(backend, route, dtype):
    model, x = network(dtype=dtype), images(dtype=dtype)
    mc = sd.MonteCarlo(model, SAMPLES, seed=0, cuda_graphs=False)
    with use_route(route):
        result = mc.sample(x)
        plan = assert_planned(mc, x, backend, replayed=False)
    assert plan.count("[fused convolution" if route == FUSED else "[PyTorch's convolution") == 3, plan
    assert_samples(result, model, x)


@pytest.mark.filterwarnings("error:structdrop_fast drops the")
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_a_replay_follows_the_input_the_seed_and_the_weights(backend, chunk_size):
    model = network()
    mc = sd.MonteCarlo(model, SAMPLES, chunk_size=chunk_size)
    results = []
    for mc.seed in range(CALLS):
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point():
                tensor.data.mul_(1 + 0.2 * torch.rand_like(tensor))
        x = images()
        result = mc.sample(x)
        assert_samples(result, model, x, mc.seed)
        results.append((result, result.clone()))
    assert_planned(mc, x, backend)
    assert all(result.equal(copy) for result, copy in results), "a replay overwrote an earlier result"


@pytest.mark.parametrize("route", ROUTES)
def test_stratified_masks_on_each_route_and_replayed(backend, route):
    model, x = network(), images()
    mc = sd.MonteCarlo(model, SAMPLES, stratified=True, chunk_size=3)
    on_cpu = copy.deepcopy(model).cpu()
    with use_route(route):
        for mc.seed in range(CALLS if ON_GPU else 1):
            passes = [plain_pass(on_cpu, x.cpu(), seed=mc.seed, sample=t, strata=SAMPLES) for t in range(SAMPLES)]
            assert relative_error(mc.sample(x).cpu(), torch.stack(passes)) <= 1e-4
        assert_planned(mc, x, backend)


@pytest.mark.parametrize("stratified", [False, True])
def test_shared_masks_skip_other_channels_at_each_replay(backend, monkeypatch, stratified):
    monkeypatch.setattr(kept_plan, "FLOPS_PER_BYTE", {"float32": -math.inf})  # it pays at any size
    conv = sd.DropConv2d(136, 136, 3, padding=1, dropout=sd.DropChannel2d(0.5))
    model = nn.Sequential(nn.Conv2d(8, 136, 1), sd.DropLayer(nn.Sequential(nn.BatchNorm2d(136), nn.ReLU(), conv), 0.3))
    on_cpu, x = randomise_norms(model).eval(), images(size=13)
    model = copy.deepcopy(on_cpu).to(DEVICE, memory_format=torch.channels_last)
    mc = sd.MonteCarlo(model, SAMPLES, masks="shared", stratified=stratified, chunk_size=3)
    draw = {"masks": "shared", "strata": SAMPLES if stratified else None}
    with use_route(FUSED):
        for mc.seed in range(CALLS if ON_GPU else 1):
            passes = [plain_pass(on_cpu, x.cpu(), seed=mc.seed, sample=t, **draw) for t in range(SAMPLES)]
            assert relative_error(mc.sample(x).cpu(), torch.stack(passes)) <= 1e-4
        with never_waiting():
            mc.sample(x)
        assert "skips dropped rows, skips dropped channels" in assert_planned(mc, x, backend)


def test_a_replay_follows_weights_that_have_moved(backend):
    model, x = network(), images()
    mc = sd.MonteCarlo(model, SAMPLES, seed=0)
    for _ in range(CALLS):
        mc.sample(x)
    assert_planned(mc, x, backend)
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.2
    assert_samples(mc.sample(x), model, x)


def test_each_replay_has_fresh_masks(backend):
    model, x = network(), images()
    means = []
    for graphs in (False, True):
        mc = sd.MonteCarlo(model, SAMPLES, cuda_graphs=graphs)
        torch.manual_seed(1)
        means.append([mc(x).mean for _ in range(CALLS)])
        assert_planned(mc, x, backend, replayed=graphs and ON_GPU)
    assert not any(a.equal(b) for a, b in itertools.combinations(means[1], 2))
    assert max(map(relative_error, *means)) < 1e-4


@pytest.mark.parametrize("graphs", GRAPHS)
@pytest.mark.parametrize("route", ROUTES)
def test_the_host_never_waits(backend, route, graphs):
    model, x = network(), images()
    mc = sd.MonteCarlo(model, SAMPLES, seed=0, chunk_size=3, cuda_graphs=graphs)
    with use_route(route):
        for _ in range(CALLS - 1):
            mc(x), mc.sample(x)
        with never_waiting():
            prediction, result = mc(x), mc.sample(x)
        assert_planned(mc, x, backend, replayed=graphs)  # the engine answers an error in a plan with plain passes
    assert_samples(result, model, x)
    torch.testing.assert_close(prediction.mean, result.softmax(2).mean(0))


@needs_gpu
@pytest.mark.parametrize("graphs", GRAPHS)
@pytest.mark.parametrize("route", ROUTES)
def test_work_goes_to_the_current_stream(backend, route, graphs):
    model = network()
    mc = sd.MonteCarlo(model, SAMPLES, seed=0, cuda_graphs=graphs)
    for _ in range(CALLS):
        x, stream = images(), torch.cuda.Stream()
        late = torch.zeros_like(x)
        torch.cuda.synchronize()
        with use_route(route), torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # a kernel on any other stream would read the input before it is set
            result = mc.sample(late.copy_(x)).clone()
        stream.synchronize()
        assert_samples(result, model, x)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("route", ROUTES)
def test_work_goes_to_the_tensors_own_device(backend, route):
    model, x = network(device="cuda:1"), images(device="cuda:1")
    mc = sd.MonteCarlo(model, SAMPLES, seed=0)
    with use_route(route):
        for _ in range(CALLS):
            assert_samples(mc.sample(x), model, x)
        assert_planned(mc, x, backend)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16] if ON_GPU else [torch.bfloat16])
@pytest.mark.parametrize("route", ROUTES)
def test_autocast(backend, route, dtype):
    model, x = network(), images()
    mc = sd.MonteCarlo(model, SAMPLES, seed=0)
    with use_route(route):
        for _ in range(CALLS):
            model[-1].weight.data.mul_(1.2)  # a graph must not read autocast's copy, which ends with the context
            with torch.autocast(DEVICE.type, dtype):
                result = mc.sample(x)
            assert result.dtype == dtype
            assert_samples(result, model, x, autocast=dtype)
        with torch.autocast(DEVICE.type, dtype):
            assert_planned(mc, x, backend)
        assert_samples(mc.sample(x), model, x)


@needs_gpu
@pytest.mark.parametrize("graphs", GRAPHS)
def test_chunks_shrink_when_memory_runs_out(backend, graphs):
    samples = 64
    model, x = network(), images(64, 64)  # a sample's map is 16 MiB, so that all of them are 1 GiB
    mc = sd.MonteCarlo(model, samples, seed=0, chunk_size=samples, cuda_graphs=graphs)
    gc.collect()
    torch.cuda.empty_cache()
    before = allocations_that_failed()
    allowed = torch.cuda.memory_reserved(DEVICE) + (768 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info(DEVICE)[1], DEVICE)
    try:
        with use_route("unfused"):
            results = [mc.sample(x) for _ in range(CALLS)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)
    assert allocations_that_failed() > before
    chosen = [0, samples // 2, samples - 1]
    assert_samples(results[0][chosen], model, x, samples=chosen)
    assert max(relative_error(result, results[0]) for result in results) < 1e-4


@pytest.mark.skipif("ON_GPU and torch.cuda.mem_get_info(DEVICE)[1] < 30 << 30", reason="needs 30 GiB")
@pytest.mark.parametrize("route", ROUTES)
def test_a_chunk_past_two_to_the_31_values(backend, route):
    count, size, width, samples = (32, 32, 64, 2**10 + 2) if ON_GPU else (2, 4, 16, 3)
    model, x = network(width, dtype=torch.bfloat16), images(count, size, dtype=torch.bfloat16)
    mc = sd.MonteCarlo(model, samples, seed=0, chunk_size=samples, cuda_graphs=False)
    before = allocations_that_failed()
    with use_route(route):
        result = mc.sample(x)
        assert f"{samples} in each pass" in assert_planned(mc, x, backend, replayed=False)
    assert allocations_that_failed() == before, "the chunk shrank"
    chosen = [0, samples - 1]
    assert_samples(result[chosen], model, x, samples=chosen)


@needs_gpu
def test_a_model_that_waits_for_the_device_runs_without_a_graph(backend):
    class Waits(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x) + x[x > 0].sum()

    mc, x = sd.MonteCarlo(Waits(sd.Dropout()), SAMPLES, seed=0), images()
    for _ in range(CALLS):
        assert_samples(mc.sample(x), mc.model, x)
    assert "waits for the device" in mc.explain(x)
    assert torch.rand(8, device=x.device).any()  # a failed capture would have broken the generator


@needs_gpu
def test_graphs_outlive_the_captures_of_torch_compile_and_each_other(backend):
    """Each capture of `torch.compile` frees cuBLAS's cached workspaces. A long sum to few outputs needs one."""
    model = nn.Sequential(sd.Dropout(0.2), nn.Linear(1 << 15, 16)).eval().to(DEVICE)
    x = torch.randn(4, 1 << 15, device=DEVICE)

    def captured():
        mc = sd.MonteCarlo(model, SAMPLES, seed=0)
        for _ in range(CALLS):
            mc.sample(x)
        assert_planned(mc, x, backend)
        return mc

    torch.compiler.reset()
    compiled = torch.compile(model[1], mode="reduce-overhead")
    before, freed = captured(), captured()
    with torch.no_grad():
        for _ in range(CALLS):
            compiled(x)
        after = captured()
        del freed
        gc.collect()
        torch.cuda.empty_cache()
        bystanders = [torch.ones(1 << 20, device=DEVICE) for _ in range(64)]  # these take over the freed addresses
        for mc in (before, after):
            assert_samples(mc.sample(x), model, x)
            assert_planned(mc, x, backend)
        assert relative_error(compiled(x), model[1](x)) <= 1e-4
    assert all(tensor.eq(1).all() for tensor in bystanders)
