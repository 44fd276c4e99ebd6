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
    plain_passes,
)
from support import plain_pass, randomise_norms, relative_error
from torch import nn

import structdrop_fast as sd
from structdrop_fast._kernels.gpu.triton.conv import kept_plan
from structdrop_fast._kernels.target import ALGORITHMS, FUSED

pytestmark = needs_device

GRAPHS = [False, True] if ON_GPU else [False]


def allocations_that_failed():
    return torch.cuda.memory_stats(DEVICE)["num_ooms"] if ON_GPU else 0


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16] if ON_GPU else [torch.bfloat16])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm(backend, algorithm, dtype):
    model, x = network(dtype=dtype), images(dtype=dtype)
    mc = sd.MonteCarlo(model, SAMPLES, seed=0, cuda_graphs=False)
    with sd.use_route(algorithm):
        result = mc.sample(x)
        plan = assert_planned(mc, x, backend, replayed=False)
    assert plan.count("[fused convolution" if algorithm == FUSED else "[PyTorch's convolution") == 3, plan
    assert_samples(result, model, x)


def test_a_first_call_with_nothing_set(monkeypatch):
    """The default backend, TF32, weights in PyTorch's layout, and then whatever autotuning chooses."""
    model, x = network(64).to(memory_format=torch.contiguous_format), images().contiguous()
    exact = plain_passes(copy.deepcopy(model).to("cpu", torch.float64), x.cpu().double(), 0, range(SAMPLES))
    bound = max(2**-9, 4 * relative_error(plain_passes(model, x, 0, range(SAMPLES)), exact)) if ON_GPU else 1e-4
    for when in ("earned", "now"):
        monkeypatch.setenv("STRUCTDROP_AUTOTUNE", when)
        mc = sd.MonteCarlo(model, SAMPLES, seed=0)
        for _ in range(CALLS):
            assert relative_error(mc.sample(x).cpu(), exact) <= bound
        plan = assert_planned(mc, x, "cuda" if ON_GPU else "cpu")
        assert ("has not run for long enough" in plan) == (ON_GPU and when == "earned")


def test_many_shapes_share_the_memory_of_their_graphs(backend):
    model, xs = network(), [images(count) for count in (3, 9, 2, 5)]
    mc = sd.MonteCarlo(model, SAMPLES, seed=0)
    for x in xs * (CALLS if ON_GPU else 1):
        assert_samples(mc.sample(x), model, x)
    assert_planned(mc, xs[0], backend)


@needs_gpu
def test_attention_over_more_rows_than_a_grid_takes():
    class Attends(nn.Dropout):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(super().forward(x), x, x)

    mc, x = sd.MonteCarlo(Attends(), 30, seed=0), torch.randn(4096, 2, 8, 32, device=DEVICE, dtype=torch.float16)
    assert mc.sample(x).isfinite().all()
    assert "30 samples, 15 in each pass" in mc.explain(x)


@needs_gpu
def test_a_users_graph_outlives_the_predictor(backend):
    model, x, graph = network(), images(), torch.cuda.CUDAGraph()
    mc = sd.MonteCarlo(model, SAMPLES, seed=0)
    mc.sample(x)
    with torch.cuda.graph(graph):
        result = mc.sample(x)
    del mc
    gc.collect()
    bystanders = [torch.full((64,), -1, device=DEVICE) for _ in range(256)]  # these take over any freed addresses
    graph.replay()
    assert_samples(result, model, x)
    del bystanders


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


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_stratified_masks_by_each_algorithm_and_replayed(backend, algorithm):
    model, x = network(), images()
    mc = sd.MonteCarlo(model, SAMPLES, stratified=True, chunk_size=3)
    on_cpu = copy.deepcopy(model).cpu()
    with sd.use_route(algorithm):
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
    with sd.use_route(FUSED):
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
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_host_never_waits(backend, algorithm, graphs):
    model, x = network(), images()
    mc = sd.MonteCarlo(model, SAMPLES, seed=0, chunk_size=3, cuda_graphs=graphs)
    with sd.use_route(algorithm):
        for _ in range(CALLS - 1):
            mc(x), mc.sample(x)
        with never_waiting():
            prediction, result = mc(x), mc.sample(x)
        assert_planned(mc, x, backend, replayed=graphs)  # the engine answers an error in a plan with plain passes
    assert_samples(result, model, x)
    torch.testing.assert_close(prediction.mean, result.softmax(2).mean(0))


@needs_gpu
@pytest.mark.parametrize("graphs", GRAPHS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_work_goes_to_the_current_stream(backend, algorithm, graphs):
    model = network()
    mc = sd.MonteCarlo(model, SAMPLES, seed=0, cuda_graphs=graphs)
    for _ in range(CALLS):
        x, stream = images(), torch.cuda.Stream()
        late = torch.zeros_like(x)
        torch.cuda.synchronize()
        with sd.use_route(algorithm), torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # a kernel on any other stream would read the input before it is set
            result = mc.sample(late.copy_(x)).clone()
        stream.synchronize()
        assert_samples(result, model, x)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_work_goes_to_the_tensors_own_device(backend, algorithm):
    model, x = network(device="cuda:1"), images(device="cuda:1")
    mc = sd.MonteCarlo(model, SAMPLES, seed=0)
    with sd.use_route(algorithm):
        for _ in range(CALLS):
            assert_samples(mc.sample(x), model, x)
        assert_planned(mc, x, backend)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16] if ON_GPU else [torch.bfloat16])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_autocast(backend, algorithm, dtype):
    model, x = network(), images()
    mc = sd.MonteCarlo(model, SAMPLES, seed=0)
    with sd.use_route(algorithm):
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
        with sd.use_route("unfused"):
            results = [mc.sample(x) for _ in range(CALLS)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)
    assert allocations_that_failed() > before
    chosen = [0, samples // 2, samples - 1]
    assert_samples(results[0][chosen], model, x, samples=chosen)
    assert max(relative_error(result, results[0]) for result in results) < 1e-4


@pytest.mark.skipif("ON_GPU and torch.cuda.mem_get_info(DEVICE)[1] < 30 << 30", reason="needs 30 GiB")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_chunk_past_two_to_the_31_values(backend, algorithm):
    count, size, width, samples = (32, 32, 64, 2**10 + 2) if ON_GPU else (2, 4, 16, 3)
    model, x = network(width, dtype=torch.bfloat16), images(count, size, dtype=torch.bfloat16)
    mc = sd.MonteCarlo(model, samples, seed=0, chunk_size=samples, cuda_graphs=False)
    before = allocations_that_failed()
    with sd.use_route(algorithm):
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
