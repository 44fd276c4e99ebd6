"""What a plan launches on a GPU, counted on fake CUDA tensors, and the machine code of its kernels."""

from collections import Counter
from dataclasses import replace

import pytest
from torch import nn

pytest.importorskip("triton.language")

import torch
from fake_gpu import GPU, Recorded, efficientnet, on_gpu, preact18, pretending, replay_of, resnet50

import structdrop_fast as sd
from structdrop_fast._compiler.graph import Site
from structdrop_fast._kernels import select
from structdrop_fast._kernels.target import ALGORITHMS
from structdrop_fast.mc._dataset.upload import Uploader

COPIES = ["copy_", "fill_", "_foreach_copy_", "_foreach_copy_"]  # the input, the seed, the measures and their counts
REDUCTION = {"zeros", "moments_kernel", "measures_kernel"}


def names(launches):
    return [launch.name for launch in launches]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", ["channel", "block", "layer"])
def test_a_replay_of_preact_resnet18(kind, algorithm):
    inside, outside = replay_of(lambda: preact18(kind), (256, 3, 32, 32), algorithm)
    assert len(inside) <= ({"channel": 28, "block": 44, "layer": 29}[kind] if algorithm == "fused" else 45)
    assert (names(inside).count("fold_kernel"), set(names(inside[-3:])), names(outside)) == (1, REDUCTION, COPIES)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_replay_of_resnet50(algorithm):
    pytest.importorskip("torchvision")
    inside, outside = replay_of(resnet50, (8, 3, 224, 224), algorithm)
    assert len(inside) <= (62 if algorithm == "fused" else 115)
    assert names(outside) == COPIES


def test_a_replay_of_the_first_stages_of_efficientnet():
    pytest.importorskip("torchvision")
    assert len(replay_of(lambda: efficientnet().features[:4], (8, 3, 64, 64), "unfused").inside) <= 76


@pytest.mark.parametrize(("make", "first", "convs"), [(preact18, 3, 2), (resnet50, 5, 3)])
def test_a_block_on_cudnn_passes_over_memory_twice_for_each_convolution_and_twice_for_its_sum(make, first, convs):
    """That is six times for two convolutions. Each network's second block starts at its convolution `first`."""
    inside = replay_of(make, (8, 3, 64, 64), "unfused").inside
    start = [at for at, launch in enumerate(inside) if launch.name == "convolution"][first]
    block = inside[start : start + 2 * convs]
    assert names(block) == ["convolution", "pointwise_kernel"] * convs
    passes = sum(x.is_floating_point() and x.numel() > 1 << 14 for one in block[1::2] for x in one.tensors)
    assert passes == 2 * convs + 2


@pytest.mark.parametrize(
    ("dims", "norm", "activation"),
    [(2, lambda: nn.GroupNorm(8, 32), nn.SiLU), (3, lambda: nn.InstanceNorm3d(32), nn.PReLU)],
)
@pytest.mark.parametrize("examples", [1, 2])
def test_pytorch_launches_no_norm_and_no_activation(dims, norm, activation, examples):
    def make():
        units = [
            [getattr(nn, f"Conv{dims}d")(32, 32, 3, padding=1), norm(), activation(), sd.Dropout(0.1)] for _ in range(3)
        ]
        return nn.Sequential(*[layer for unit in units for layer in unit])

    inside = names(replay_of(make, (examples, 32, *[32] * dims), "unfused").inside)
    sampled = inside[inside.index("convolution", 1) : inside.index("moments_kernel")]
    # One launch clears the counters of all the norms' sums, and one the reduction's sums.
    assert Counter(sampled) == {"convolution": 2, "group_norm_kernel": 2, "pointwise_kernel": 2, "zeros": 2}, inside


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_weights_in_pytorchs_default_layout_are_packed_in_one_launch(algorithm):
    last, default = (names(replay_of(preact18, (8, 3, 32, 32), algorithm, last=last).inside) for last in (True, False))
    assert Counter(default) - Counter(last) == {"weights_kernel": 1, "copy_": 1}  # the second transposes the input


def test_a_convolution_gathers_the_sums_of_the_norm_after_it():
    nets = pytest.importorskip("monai.networks.nets")
    inside = Counter(names(replay_of(lambda: nets.BasicUNet(3, dropout=0.1), (1, 1, 32, 32, 32), "fused").inside))
    assert (inside["gathered_conv_kernel"], inside["join_kernel"], inside["group_norm_kernel"]) == (19, 18, 0)
    assert (inside["convolution"], inside["repeat"]) == (4, 0)  # the transposed ones


@pytest.mark.parametrize(("dtype", "convolutions"), [(torch.float16, 1), (torch.float32, 0)], ids=str)
def test_sm_75_is_offered_no_convolution_that_needs_tensor_cores(dtype, convolutions):
    inside = replay_of(lambda: sd.DropConv2d(8, 8, 3, dropout=sd.Dropout()), (2, 8, 9, 9), "fused", dtype, 7).inside
    assert names(inside).count("convolution") == convolutions
    assert not any("tf32=True" in launch.variant() for launch in inside if launch.variant)


def vit():
    return pytest.importorskip("timm").create_model("vit_small_patch16_224", proj_drop_rate=0.1)


def bert():
    transformers = pytest.importorskip("transformers")

    class Encoder(transformers.BertModel):
        def forward(self, x):
            return super().forward(inputs_embeds=x).pooler_output

    return Encoder(transformers.BertConfig(num_hidden_layers=4))


def convnext():
    return pytest.importorskip("torchvision.models").convnext_tiny(stochastic_depth_prob=0.1)


@pytest.mark.parametrize(
    ("make", "shape", "most", "expected"),
    [
        (vit, (8, 3, 224, 224), 104, {"_scaled_dot_product_flash_attention": 12, "addmm": 49, "token_kernel": 37}),
        (bert, (8, 128, 768), 54, {"attention_kernel": 4, "addmm": 25, "token_kernel": 10}),
        (convnext, (8, 3, 224, 224), 124, {"addmm": 37, "token_kernel": 23}),
    ],
)
def test_a_linear_layer_is_cublas_and_at_most_one_kernel(make, shape, most, expected, monkeypatch):
    def flash(q, k, v, *args, **options):  # which PyTorch picks only on a real device
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]

    if make is vit:
        monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", flash)
    inside = Counter(names(replay_of(make, shape, "unfused", last=len(shape) == 4).inside))
    assert inside.total() <= most, dict(inside)
    assert {name: inside[name] for name in expected} == expected
    assert not {"native_layer_norm", "gelu", "drop_kernel", "bmm", "_softmax", "_safe_softmax"} & set(inside)


@pytest.mark.parametrize(("algorithm", "convolution"), [("unfused", "convolution"), ("fused", "boxed_conv_kernel")])
def test_a_replay_of_a_fast_plan_multiplies_in_bf16(algorithm, convolution):
    def make():
        return nn.Sequential(nn.Dropout2d(), nn.Conv2d(256, 256, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256 * 36, 1024))

    recorded = Recorded(make, (64, 256, 8, 8), torch.float32)
    with pretending() as log, sd.use_route(algorithm), sd.use_backend("triton"):
        inside = {launch.name: launch.tensors for launch in recorded.replay(log, fast=True).inside}
    assert [x.dtype for x in inside[convolution][:2]] == [torch.bfloat16] * 2
    assert [x.dtype for x in inside["mm"]] == [torch.bfloat16, torch.bfloat16, torch.float32]


def test_chunks_keep_attention_within_a_grid():
    class Attends(nn.Dropout):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(super().forward(x), x, x)

    recorded = Recorded(Attends, (4096, 2, 8, 32), last=False)
    with pretending():
        assert replace(recorded.settings, memory_budget=1 << 40).chunks(recorded.plan()) == [15, 15]


def test_the_cuda_backend_starts_with_what_needs_no_compiling_and_has_tritons_kernels_as_rivals():
    recorded = Recorded(lambda: nn.Sequential(nn.Dropout(), nn.GELU(), nn.Conv2d(8, 8, 3)), (2, 8, 9, 9))
    with pretending(backends=("cuda", "triton")):
        schedules = [step.op for step in recorded.plan().program(4).program.instructions if hasattr(step.op, "rivals")]
    assert [[(each.algorithm, each.target) for each in (first, *first.rivals)] for first in schedules] == [
        [("fused", "cuda"), ("fused", "triton")],
        [("unfused", "cuda"), ("unfused", "triton"), ("fused", "triton")],
    ]


def test_a_batch_that_is_on_the_gpu_already_is_copied_before_the_loader_goes_on(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: "a stream")
    with pretending() as log:
        Uploader([], GPU)._move(torch.empty(4, device=GPU))
    assert names(log.taken()) == ["_to_copy"]


@pytest.mark.parametrize(
    ("make", "backends", "most"),
    [(resnet50, ("cuda", "triton"), 15), (efficientnet, ("cuda", "triton"), 15), (resnet50, ("triton",), 30)],
)
def test_a_first_call_compiles_few_kernels_and_a_new_size_none(make, backends, most):
    """That counts the self-checks, and the masks of the pass that is recorded."""
    pytest.importorskip("torchvision")
    variants, sizes = (
        [],
        [Recorded(make, shape, last=False) for shape in ((8, 3, 224, 224), (3, 3, 160, 200))],
    )
    with pretending(backends=backends) as log:
        for recorded in sizes:
            for node in [node for node in recorded.trace.nodes if isinstance(node.op, Site)]:
                x, state = on_gpu(of := node.outputs[0].type._replace(device=GPU)), torch.zeros(3, device=GPU).long()
                select.bind_mask(of, node.op.mask(of.shape, recorded.key, 1))(x, x, state)
            variants.append({launch.variant() for launch in recorded.replay(log, warm=False).inside if launch.variant})
    # Without the CUDA library, the mask kernel of the recorded pass has a variant for each width of vector.
    assert {new.partition("(")[0] for new in variants[1] - variants[0]} <= ({"drop_kernel"} if most > 15 else set())
    assert len(variants[0]) <= most


# By capability: a program's shared memory on the smallest device of that family, and its tensor-core instruction.
SHARED_BYTES = {"80": 99 * 1024, "90": 227 * 1024, "100": 99 * 1024}
TENSOR_CORES = {"80": "mma.sync", "90": "wgmma.mma_async", "100": "tcgen05.mma"}
PRODUCTS = ("3x3", "3x3-strided", "1x1-persistent")


@pytest.fixture(scope="module")
def kernels(compile_with):
    reports = compile_with("triton_plan_compile.py", SHARED_BYTES)
    return {(found["capability"], found["variant"]): found for found in reports}


def test_compiled_kernels_fit_without_spilling(kernels):
    assert len({kernel["name"] for kernel in kernels.values()}) == 12
    for (capability, name), kernel in kernels.items():
        assert kernel["spilled"] == 0, (capability, name)
        assert kernel["shared"] <= SHARED_BYTES[capability], (capability, name)
        if ("conv" in kernel["name"] or "pointwise" in kernel["name"]) and "summing" not in name:
            assert kernel["stores"] == [128], (capability, name)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_compiled_products_use_tensor_cores_and_tma(kernels, capability):
    for name in PRODUCTS:
        assert kernels[capability, name]["tensor_cores"] == [TENSOR_CORES[capability]], name
        assert kernels[capability, name]["tma"] == (capability != "80" and name != "3x3-strided"), name


def test_compiled_loops_of_3x3_convolutions_are_short(kernels):
    for name in ("3x3", "3x3-strided"):
        instructions, wgmmas = kernels["90", name]["loop"]
        assert wgmmas >= 4
        assert instructions * 4 / wgmmas <= 160, name


def test_no_compiled_wgmma_in_flight_reads_registers(kernels):
    for name in PRODUCTS:
        assert {source for source, _ in kernels["90", name]["wgmmas"]} == {"shared"}, name
    assert kernels["90", "first"]["wgmmas"] == [["registers", "awaited"]]


def test_compiled_attention_and_token_kernels(compile_with):
    for kernel in compile_with("triton_token_compile.py", SHARED_BYTES):
        capability, attends = kernel["capability"], kernel["name"] == "attention_kernel"
        assert (kernel["spilled"], kernel["stores"]) == (0, [128]), kernel
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert (kernel["tensor_cores"], kernel["pipelined"]) == ([TENSOR_CORES[capability]] * attends, attends), kernel
        assert ["registers", "in flight"] not in kernel["wgmmas"], kernel
        assert kernel["words"] <= 4, kernel  # 512 lanes on 128 threads: no word is drawn twice


def test_autotuning_compiles_in_threads_and_launches_nothing(compile_with):
    (found,) = compile_with("triton_parallel_compile.py", ["80"])
    assert found["compiled"] == 2
    assert found["in_main_thread"] == found["compiled_later"] == 0
